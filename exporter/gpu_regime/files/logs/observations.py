"""Gathers rows into the observations that the daemon would have made."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from gpu_regime.collectors.dcgm.series import DcgmOwner, workload_of
from gpu_regime.core.cluster import MOST_OWNERS_OF_A_GPU, ClusterView
from gpu_regime.core.gpus import (
    DcgmSample,
    Gpu,
    GpuKey,
    GpuSample,
    GpuSelector,
    MigInstance,
    NvmlReport,
)
from gpu_regime.core.readings import Values, counters_of, sample_of
from gpu_regime.core.selectors import selector_of
from gpu_regime.core.signals import SIGNAL_NAMED, Unit
from gpu_regime.core.snapshot import Observation
from gpu_regime.files.logs.order import LEAST_SET_BACK_SECONDS
from gpu_regime.files.logs.rows import (
    GOOD_COMMAND,
    MEMORY_BUSY,
    MOST_GPUS,
    NO_TIME,
    SHARES,
    TOO_MANY_GPUS,
    Entity,
    LogPass,
    Owners,
    Row,
)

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
    gpus = _Gpus(reading, seconds)
    # A GPU's next round starts the next tick. Hosts sample at different moments of the interval,
    # so a GPU that this tick lacks may join it until it ends.
    next_round = seconds - interval / 2
    set_back = max(2 * interval, LEAST_SET_BACK_SECONDS)
    tick: dict[_Tracked, list[Values]] = {}
    known = gpus.known
    start = math.nan
    at = 0.0
    for line, time, entity, figures, owners in rows:
        if time is None:
            raise reading.error(line, NO_TIME)
        gpu = known.get(entity)
        if not -set_back <= time - start < (next_round if gpu in tick else seconds):
            if tick:
                yield gpus.observe(at, start, tick)
                if time < start:
                    reading.note("back", f"line {line} goes back in time; taken as what came next")
                at += time - start if time > start else seconds
                tick = {}
            start = time
        if gpu is None:
            gpu = gpus.add(entity, line)
        if owners != gpu.owners:
            gpus.set_owners(gpu, owners)
        if gpu not in tick:
            tick[gpu] = [figures]
        elif len(tick[gpu]) < _MOST_SAMPLES_A_TICK:
            tick[gpu].append(figures)
        else:
            reading.note("crowded", f"line {line} was left out: too many rows share its time")
    if tick:
        yield gpus.observe(at, start, tick)
        if not gpus.has_shares:
            reading.note_once(
                f"no sample says how busy a GPU was; without MIG, this does: {GOOD_COMMAND}"
            )


class _Tracked:
    """A GPU or a MIG instance of the log."""

    def __init__(self, key: GpuKey, entity: Entity) -> None:
        self.key = key
        self.from_gpm = entity.from_gpm
        # GB10 reports utilization.memory as 0 whatever runs.
        self.lacks_memory_busy = (entity.name or "").endswith("GB10")
        self.owners: Owners = ()


class _Gpus:
    """The GPUs that the log has named so far, and who holds them."""

    def __init__(self, reading: LogPass, seconds: float) -> None:
        self._reading = reading
        self._seconds = seconds
        self._by_uuid: dict[str, Gpu] = {}
        self._models: dict[str, str] = {}
        self._by_key: dict[GpuKey, _Tracked] = {}
        self._on_host: Counter[str | None] = Counter()
        # Both are None after a change, and otherwise the same object from tick to tick.
        self._gpus: tuple[Gpu, ...] | None = None
        self._cluster: ClusterView | None = None
        self.known: dict[Entity, _Tracked] = {}
        self.has_shares = False

    def add(self, entity: Entity, line: int) -> _Tracked:
        place = entity.label if entity.number is None else str(entity.number)
        made_up = MADE_UP_UUID_PREFIX + "-".join(filter(None, (entity.host, place or "0")))
        name = entity.name if entity.instance is None else None
        if name and self._models.setdefault(made_up, name) != name:
            made_up += f"-{name}"  # Another model is another host's GPU.
        key = GpuKey(entity.uuid or made_up, entity.instance)
        self.known[entity] = tracked = self._by_key.setdefault(key, _Tracked(key, entity))
        if len(self._by_key) > MOST_GPUS or len(self.known) > 10 * MOST_GPUS:
            raise self._reading.error(line, TOO_MANY_GPUS)
        gpu = self._by_uuid.get(key.uuid)
        if gpu is None:
            index = self._on_host[entity.host] if entity.number is None else entity.number
            gpu = Gpu(key.uuid, index, entity.name, node=entity.host)
            self._on_host[entity.host] += 1
        if entity.instance is not None:
            profiles = {each.gpu_instance_id: each.profile for each in gpu.mig_instances}
            profiles[entity.instance] = entity.profile or profiles.get(entity.instance)
            instances = tuple(MigInstance(each, profiles[each]) for each in sorted(profiles))
            gpu = replace(gpu, mig_enabled=True, mig_instances=instances)
        self._by_uuid[key.uuid] = gpu
        self._gpus = None
        return tracked

    def set_owners(self, gpu: _Tracked, owners: Owners) -> None:
        gpu.owners = owners
        self._cluster = None

    def observe(
        self, at: float, wall_time: float, tick: dict[_Tracked, list[Values]]
    ) -> Observation:
        if self._gpus is None:
            gpus = self._by_uuid.values()
            self._gpus = tuple(sorted(gpus, key=lambda each: (each.node or "", each.index)))
        if self._cluster is None:
            self._cluster = self._cluster_view()
        samples: dict[str, GpuSample] = {}
        dcgm = []
        for gpu, rows in tick.items():
            uuid, instance = gpu.key
            figures = rows[0] if len(rows) == 1 else _mean(rows)
            if not self.has_shares:
                self.has_shares = any(figures.get(each.name) is not None for each in SHARES)
            counters = counters_of(figures)
            if counters is not None and not gpu.from_gpm:
                dcgm.append(DcgmSample(gpu.key, counters, self._seconds, at))
            if instance is None:
                if gpu.lacks_memory_busy:
                    figures = {**figures, MEMORY_BUSY.name: None}
                samples[uuid] = sample_of(uuid, figures, counters if gpu.from_gpm else None)
            elif uuid not in samples:
                samples[uuid] = sample_of(uuid, {name: figures.get(name) for name in _OF_WHOLE_GPU})
        report = NvmlReport(self._gpus, (*samples.values(),))
        return Observation(at, wall_time, report, (*dcgm,), cluster=self._cluster)

    def _cluster_view(self) -> ClusterView:
        held: dict[DcgmOwner, list[GpuSelector]] = defaultdict(list)
        for key, gpu in self._by_key.items():
            for owner in gpu.owners[:MOST_OWNERS_OF_A_GPU]:
                held[owner].append(selector_of(*key))
        return ClusterView(tuple(workload_of(owner, tuple(gpus)) for owner, gpus in held.items()))


def _mean(rows: list[Values]) -> Values:
    """A mask or a running total has no mean, so the last one stands."""
    known: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            if value is not None:
                known.setdefault(name, []).append(value)
    return {
        name: each[-1] if SIGNAL_NAMED[name].unit in _NOT_AVERAGED else sum(each) / len(each)
        for name, each in known.items()
    }
