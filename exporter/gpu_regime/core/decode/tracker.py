"""Joins what the engines say to what their GPUs read, once a tick."""

from collections.abc import Sequence

from gpu_regime.core.decode.engine_watch import Engine
from gpu_regime.core.decode.gpu import GpuCounters
from gpu_regime.core.decode.rank import Limits
from gpu_regime.core.decode.records import Blindness, DecodeHealth, DecodeInput
from gpu_regime.core.engines import EngineSample, EngineStatus, EngineTarget
from gpu_regime.core.gpus import GpuKey
from gpu_regime.core.settings import Settings

# Two missed ticks or one slow scrape are bridged. Anything longer, such as a suspended process,
# is left out of every counter.
_LONGEST_GAP_INTERVALS = 3.5
_LONGEST_GAP_SECONDS = 5.0

NO_ENGINE = DecodeHealth(
    Blindness.NO_ENGINE,
    "No engine is known on this GPU: list its metrics URL under engines (in Kubernetes, "
    "annotate its pod with gpu-regime/port), or declare role: decode if it only decodes.",
)


class DecodeTracker:
    def __init__(self) -> None:
        self._engines: dict[str, Engine] = {}
        self._counters: dict[GpuKey, GpuCounters] = {}
        self._last_tick: float | None = None

    def step(
        self,
        now: float,
        settings: Settings,
        targets: Sequence[EngineTarget],
        samples: Sequence[EngineSample],
        gpus: Sequence[DecodeInput],
    ) -> tuple[dict[GpuKey, DecodeHealth], dict[str, EngineStatus]]:
        """Whatever is not listed in `targets` or `gpus` is forgotten."""
        limits = Limits(
            settings.interval,
            max(_LONGEST_GAP_SECONDS, _LONGEST_GAP_INTERVALS * settings.interval),
            settings.decode.stall_after,
            settings.window,
        )
        before, self._engines = self._engines, {}
        statuses = {}
        for target in targets:
            name = target.id
            own = [each for each in samples if each.engine_id == name]
            if own or name in before or not target.tentative:
                engine = self._engines[name] = before.get(name) or Engine()
                its_gpus = [gpu for gpu in gpus if name in gpu.engine_ids]
                statuses[name] = engine.step(now, target, own, its_gpus, limits)
        start, self._last_tick = self._last_tick, now
        if start is not None and not 0 < now - start <= limits.longest_gap_seconds:
            start = None
        known, self._counters = self._counters, {}
        healths = {}
        for gpu in gpus:
            if gpu.role is None and self._engines.keys().isdisjoint(gpu.engine_ids):
                healths[gpu.key] = NO_ENGINE
            else:
                counters = self._counters[gpu.key] = known.get(gpu.key) or GpuCounters()
                healths[gpu.key] = counters.step(start, now, gpu, self._engines, limits)
        return healths, statuses
