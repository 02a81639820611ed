"""Logs what changes from one tick to the next."""

import structlog

from gpu_regime.core.gpus import GpuKey
from gpu_regime.core.pipeline import Pipeline
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.snapshot import Snapshot
from gpu_regime.system.faults import FaultLog

log = structlog.get_logger()


class Narrator:
    def __init__(self) -> None:
        self._sources = FaultLog("source")
        self._gpus = FaultLog("gpu")
        self._engines = FaultLog("engine")
        self._placements = FaultLog("engine placement")
        self._regimes: dict[GpuKey, Regime | None] = {}
        self._state: object = None

    def tell(self, pipeline: Pipeline) -> None:
        """Most ticks change none of what is logged, and then no snapshot is built."""
        observation = pipeline.observation
        state = (
            pipeline.arrangements,
            observation.source_faults,
            observation.nvml.gpu_faults,
            [slot.device.gpm_fault for slot in pipeline.slots.values()],
            [(slot.device.sample is None, slot.regime.regime) for slot in pipeline.slots.values()],
            {name: engine.fault for name, engine in pipeline.engines.items()},
        )
        if state != self._state:
            self._state = state
            self._log_changes(pipeline.snapshot())

    def _log_changes(self, snapshot: Snapshot) -> None:
        self._sources.report_all(snapshot.source_faults)
        # With the driver away, its one line says it all.
        if not snapshot.source_faults.get("nvml"):
            self._gpus.report_all({gpu.key.uuid: gpu.fault for gpu in snapshot.gpus})
        self._engines.report_all({engine.id: engine.fault for engine in snapshot.engines})
        self._placements.report_all(snapshot.unplaced_engines)

        before, self._regimes = self._regimes, {}
        for gpu in snapshot.gpus:
            self._regimes[gpu.key] = gpu.verdict.regime if gpu.verdict else None
            if (now := gpu.verdict) and now.regime is not before.get(gpu.key):
                place = {"gpu": gpu.gpu.index, "gpu_instance_id": gpu.key.gpu_instance_id}
                log.debug("regime changed", **place, regime=now.regime.value, reason=now.reason)
