"""Gathers rows into the observations that the daemon would have made."""

import math
from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from gpu_regime.collectors.dcgm.series import workload_of
from gpu_regime.core.cluster import MOST_OWNERS_OF_A_GPU, ClusterView
from gpu_regime.core.gpus import (
    DcgmSample,
    Gpu,
    GpuKey,
    GpuSample,
    MigInstance,
    NvmlReport,
    Values,
    counters_of,
    sample_of,
)
from gpu_regime.core.selectors import selector_of
from gpu_regime.core.signals import SIGNAL_NAMED, Unit
from gpu_regime.core.snapshot import Observation
from gpu_regime.files.logs.columns import SHARES
from gpu_regime.files.logs.order import LEAST_SET_BACK_SECONDS
from gpu_regime.files.logs.rows import GOOD_COMMAND, NO_TIME, Entity, LogPass, Owners, Row

# Faster logs are averaged to the daemon's own pace: at 50 ms every launch gap looks like idleness.
TICK_SECONDS = 1.0
# What stands in for a UUID in a log that has none.
MADE_UP_UUID_PREFIX = "log-"

# A MIG instance's row repeats these figures of its whole GPU.
_OF_WHOLE_GPU = ("power_watts", "power_limit_watts", "energy_joules")
_NOT_AVERAGED = (Unit.BITS, Unit.JOULES)
_MOST_SAMPLES_A_TICK = 2000


def tick_seconds(interval: float) -> float:
    """How far apart the observations of a log with this sampling interval are."""
    return interval * max(round(TICK_SECONDS / interval), 1)


def observe_rows(rows: Iterator[Row], interval: float, reading: LogPass) -> Iterator[Observation]:
    seconds = tick_seconds(interval)
    node = _Node(reading, seconds)
    # A GPU's next round starts the next tick. Hosts sample at different moments of the interval,
    # so a GPU that this tick lacks may join it until it ends.
    next_round = seconds - interval / 2
    set_back = max(2 * interval, LEAST_SET_BACK_SECONDS)
    tick: dict[GpuKey, list[Row]] = {}
    start, at = math.nan, 0.0
    for row in rows:
        line, time = row.line, row.time
        if time is None:
            raise reading.error(line, NO_TIME)
        key = node.keys.get(row.entity)
        if not -set_back <= time - start < (next_round if key in tick else seconds):
            if tick:
                yield node.observe(at, start, tick)
                if time < start:
                    reading.note("back", f"line {line} goes back in time; taken as what came next")
                at += time - start if time > start else seconds
            tick, start = {}, time
        own = tick.setdefault(key or node.add(row.entity, line), [])
        if len(own) < _MOST_SAMPLES_A_TICK:
            own.append(row)
        else:
            reading.note("crowded", f"line {line} was left out: too many rows share its time")
    yield node.observe(at, start, tick)
    if not node.has_shares:
        remedy = f"without MIG, this does: {GOOD_COMMAND}"
        reading.note_once(f"no sample says how busy a GPU was; {remedy}")


class _Node:
    """The GPUs and MIG instances that the log has named so far, and who holds them."""

    def __init__(self, reading: LogPass, seconds: float) -> None:
        self._reading, self._seconds = reading, seconds
        self.keys: dict[Entity, GpuKey] = {}
        self._gpus: dict[str, Gpu] = {}  # by UUID
        self._models: dict[str, str] = {}
        self._owners: dict[GpuKey, Owners] = {}
        self._cluster = ClusterView()
        self.has_shares = False

    def add(self, entity: Entity, line: int) -> GpuKey:
        place = entity.label if entity.number is None else str(entity.number)
        made_up = MADE_UP_UUID_PREFIX + "-".join(filter(None, (entity.host, place or "0")))
        name = entity.name if entity.instance is None else None
        if name and self._models.setdefault(made_up, name) != name:
            made_up += f"-{name}"  # Another model is another host's GPU.
        key = self.keys[entity] = GpuKey(entity.uuid or made_up, entity.instance)
        self._owners.setdefault(key, ())
        self._reading.limit_gpus(max(len(self._owners), len(self.keys) / 10), line)
        if (index := entity.number) is None:
            index = sum(each.node == entity.host for each in self._gpus.values())
        gpu = self._gpus.get(key.uuid) or Gpu(key.uuid, index, entity.name, node=entity.host)
        if entity.instance is not None:
            profiles = {each.gpu_instance_id: each.profile for each in gpu.mig_instances}
            profiles[entity.instance] = entity.profile or profiles.get(entity.instance)
            instances = tuple(MigInstance(each, profiles[each]) for each in sorted(profiles))
            gpu = replace(gpu, mig_enabled=True, mig_instances=instances)
        self._gpus[key.uuid] = gpu
        return key

    def observe(self, at: float, time: float, tick: dict[GpuKey, list[Row]]) -> Observation:
        samples: dict[str, GpuSample] = {}
        dcgm = []
        for key, rows in tick.items():
            (uuid, instance), entity = key, rows[0].entity
            values: Values = rows[0].numbers if len(rows) == 1 else _mean(rows)
            if not self.has_shares:
                self.has_shares = any(values.get(each.name) is not None for each in SHARES)
            counters = counters_of(values)
            if counters is not None and not entity.from_gpm:
                dcgm.append(DcgmSample(key, counters, self._seconds, at))
            if (self._gpus[uuid].name or "").endswith("GB10"):  # It reports 0 whatever runs.
                values = {**values, "memory_busy_ratio": None}
            if instance is None:
                samples[uuid] = sample_of(uuid, values, counters if entity.from_gpm else None)
            elif uuid not in samples:
                samples[uuid] = sample_of(uuid, {name: values.get(name) for name in _OF_WHOLE_GPU})
        owners = self._owners | {key: rows[-1].owners for key, rows in tick.items()}
        if owners != self._owners:
            self._owners, self._cluster = owners, _cluster_view(owners)
        gpus = sorted(self._gpus.values(), key=lambda each: (each.node or "", each.index))
        report = NvmlReport((*gpus,), (*samples.values(),))
        return Observation(at, time, report, (*dcgm,), cluster=self._cluster)


def _cluster_view(owners: dict[GpuKey, Owners]) -> ClusterView:
    held = defaultdict(list)
    for key, own in owners.items():
        for owner in own[:MOST_OWNERS_OF_A_GPU]:
            held[owner].append(selector_of(*key))
    return ClusterView(tuple(workload_of(owner, tuple(gpus)) for owner, gpus in held.items()))


def _mean(rows: list[Row]) -> Values:
    """A mask or a running total has no mean, so the last one stands."""
    known: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.numbers.items():
            if value is not None:
                known.setdefault(name, []).append(value)
    return {
        name: each[-1] if SIGNAL_NAMED[name].unit in _NOT_AVERAGED else sum(each) / len(each)
        for name, each in known.items()
    }
