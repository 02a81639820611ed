"""Compares two recordings."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from gpu_regime.core.errors import InputError
from gpu_regime.core.profile.profiler import Profiler
from gpu_regime.core.profile.records import Profile
from gpu_regime.core.profile.totals import grouped
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation
from gpu_regime.fleet.compare.choosing import among, listed
from gpu_regime.fleet.compare.outcome import Comparison, compare, worst_of
from gpu_regime.fleet.compare.sides import Side, decode_seconds, load_of
from gpu_regime.fleet.serving.reader import WINDOW_SECONDS
from gpu_regime.fleet.serving.recorded import RecordedReplicas

# An engine's counters are too coarse for less.
_SHORTEST_WINDOW_SECONDS = 1.0
_MOST_PERIODS = 500
# Few windows and long ones, because a server's speed wanders for seconds at a time, and
# neighbouring seconds would agree too well.
_WINDOWS = 10


class Recording(NamedTuple):
    name: str
    replicas: RecordedReplicas
    profile: Profile
    tick_seconds: float

    def side(self, seconds: float, workload: str | None, revision: str | None) -> Side:
        """In windows of about this length. Raises InputError for a name that it does not have."""
        parts = self.profile
        if workload is not None:
            names = sorted({x.key.title for x in parts} - {""})
            workload = among("workload", workload, names, self.name)
            parts = {x: sums for x, sums in parts.items() if x.key.title == workload}
        if revision is not None:
            names = sorted({x.key.revision or "" for x in parts} - {""})
            revision = among("revision", revision, names, self.name)
            parts = {x: sums for x, sums in parts.items() if x.key.revision == revision}
        window = self.tick_seconds * max(round(seconds / self.tick_seconds), 1)
        workloads = {
            key: [each for each in replicas if revision in (None, each.revision)]
            for key, replicas in self.replicas.replicas(window).items()
            if workload in (None, key.title)
        }
        periods, owners = grouped(parts, lambda x: x.period).values(), [x.key for x in parts]
        return Side(self.name, {k: each for k, each in workloads.items() if each}, periods, owners)


def recording_of(name: str, ticks: Iterable[tuple[Observation, Settings]]) -> Recording:
    """Raises InputError."""
    ticks = iter(ticks)
    if (first := next(ticks, None)) is None:
        raise InputError(f"{name}: holds no samples")
    period = max(first[1].interval, _SHORTEST_WINDOW_SECONDS)
    profiler, replicas = Profiler(_MOST_PERIODS), RecordedReplicas(period)
    for observation, settings in chain([first], ticks):
        profiler.add(observation, settings)
        replicas.add(profiler.pipeline, observation)
    return Recording(name, replicas, profiler.profile(), period)


def compare_recordings(
    recordings: tuple[Recording, Recording],
    tolerance: float,
    workload: str | None = None,
    revisions: tuple[str | None, str | None] = (None, None),
) -> Comparison:
    """Raises InputError."""

    def sides(seconds: float, *names: str | None) -> list[Side]:
        chosen = zip(recordings, names, revisions, strict=True)
        return [each.side(seconds, name, revision) for each, name, revision in chosen]

    def compared(*names: str | None) -> Comparison:
        shorter = min(decode_seconds(load_of(each.workloads)) for each in sides(0, *names))
        before, after = sides(min(shorter / _WINDOWS, WINDOW_SECONDS), *names)
        return compare(before, after, tolerance)

    old, new = (
        sorted({k.title for k, x in each.items() if decode_seconds(load_of({k: x}))})
        for each in (side.workloads for side in sides(0, workload, workload))
    )
    if not (old and new):
        return compared(workload, workload)
    # An engine is named after its port by default, and a second run may well use another.
    if len(old) == len(new) == 1:
        return compared(*old, *new)
    results = {name: compared(name, name) for name in old if name in new}
    if not results:
        raise InputError(
            f"no workload decodes on both sides: {recordings[0].name} has {listed(old)}, and "
            f"{recordings[1].name} has {listed(new)}. Give an engine the same name in both configs"
        )
    result = worst_of(results, "workloads", "--workload")
    if alone := sorted({*old} ^ {*new}):
        return result.noted(f"Not compared, having decode on one side only: {listed(alone)}.")
    return result
