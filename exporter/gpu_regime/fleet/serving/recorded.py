"""The same replicas from a recording, which the pipeline plays tick by tick."""

from collections import defaultdict

import numpy as np
from msgspec.structs import astuple, replace

from gpu_regime.core.device_tracker import is_held_back
from gpu_regime.core.ownership import owner_among, users_of
from gpu_regime.core.pipeline import Pipeline, Slot
from gpu_regime.core.snapshot import Observation
from gpu_regime.core.sums import increase
from gpu_regime.core.traffic import TrafficTotals
from gpu_regime.fleet.arrays import Groups, added_up, quotient
from gpu_regime.fleet.curve.load import Column, Load, Replica, WorkloadKey, Workloads
from gpu_regime.fleet.serving.load_columns import columns_of

_SUMS = (*TrafficTotals.__struct_fields__, "dram", "dram_readings", "throttled", "readings")
_NO_LOAD = Load.of([])


class RecordedReplicas:
    """Call `add` after each tick of the pipeline."""

    def __init__(self, shortest_window_seconds: float) -> None:
        self._resolution = shortest_window_seconds
        self._counters: dict[tuple[str, str | None], TrafficTotals] = {}
        # By each window's number. A replica here is one with no load.
        self._sums: dict[tuple[WorkloadKey, Replica], dict[int, Column]] = defaultdict(dict)
        self._to_wall: float | None = None

    def add(self, pipeline: Pipeline, observation: Observation) -> None:
        if self._to_wall is None:
            self._to_wall = observation.wall_time - observation.at
        window = int((observation.at + self._to_wall) // self._resolution)
        for engine in pipeline.engines.values():
            slots = [x for x in pipeline.slots.values() if engine in pipeline.engines_on(x)]
            for rank, counters in engine.traffic.items():
                grown = increase(self._counters.get((engine.id, rank)), counters)
                self._counters[engine.id, rank] = counters
                # A clock test slows the GPU on purpose.
                if not slots or any(each.key.uuid in observation.under_test for each in slots):
                    continue
                pods, gpu = users_of(slots[0].assignment.workloads), slots[0].gpu
                owner = owner_among(pods, [engine], gpu)
                key = WorkloadKey(
                    None, owner.namespace, owner.workload or engine.id, owner.model, gpu.name
                )
                name = f"{engine.id}/{rank}" if len(engine.traffic) > 1 else engine.id
                pod = pods[0].pod if len(pods) == 1 else engine.id
                gpus = None if slots[0].instance else len(slots) / len(engine.traffic)
                replica = Replica(name, _NO_LOAD, owner.revision, pod, gpu.node, engine.kind, gpus)
                row = np.array([*astuple(grown), *_gpu_sums(slots)], dtype=np.float32)
                windows = self._sums[key, replica]
                windows[window] = added_up(windows[window], row) if window in windows else row

    def replicas(self, window_seconds: float) -> Workloads:
        """The length of a window should be a multiple of the shortest."""
        workloads: Workloads = defaultdict(list)
        for (key, replica), windows in self._sums.items():
            longer = Groups(each * self._resolution // window_seconds for each in windows)
            rows = np.array([*windows.values()])
            # A figure stays absent if it is in all of the shorter windows.
            summed = longer.sum(np.nan_to_num(rows)) + 0 * longer.max(rows)
            sums = dict(zip(_SUMS, summed.T, strict=True))
            load = Load.of(
                (np.array(longer.keys) + 1) * window_seconds,
                **columns_of(sums),
                dram_active_ratio=quotient(sums["dram"], sums["dram_readings"]),
                throttled_ratio=quotient(sums["throttled"], sums["readings"]),
            )
            if len(load := load[load.tokens_per_second >= 0]):
                workloads[key].append(replace(replica, load=load))
        return dict(workloads)


def _gpu_sums(slots: list[Slot]) -> tuple[float, ...]:
    drams = [
        x.evidence.dram_ratio for x in slots if x.evidence and x.evidence.dram_ratio is not None
    ]
    samples = [each.device.sample for each in slots if each.device.sample]
    return sum(drams), len(drams), sum(map(is_held_back, samples)), len(samples)
