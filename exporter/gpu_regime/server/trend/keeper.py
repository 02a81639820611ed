"""Keeps each GPU's last minutes of decode, and what its decode was like before it changed.

Most ticks cost one comparison: the work is done once in POINT_SECONDS, from counters that the
pipeline keeps anyway. Only the daemon needs this, so it is not part of the pipeline.
"""

from typing import NamedTuple

from msgspec.structs import replace

from gpu_regime.core.gpus import GpuKey
from gpu_regime.core.ownership import owner_among, users_of
from gpu_regime.core.pipeline import Pipeline, Slot
from gpu_regime.core.regime.recent import TIMELINE_SECONDS
from gpu_regime.core.sums import added, increase
from gpu_regime.server.trend.records import DecodeSums, Trend, TrendPeriod, TrendPoint, with_point

POINT_SECONDS = 5.0
# A period's figures rest on its last one to two blocks of this much decode.
BLOCK_SECONDS = 120.0
# Less decode than this may be a pod that warms up or drains, and is nothing to compare with.
LEAST_BEFORE_SECONDS = 15.0
# After a day the present state is the usual one.
BEFORE_LASTS_SECONDS = 86400.0

_MOST_POINTS = int(TIMELINE_SECONDS / POINT_SECONDS)
_MOST_REVISIONS = 32
# Five ticks of 0.999 s must count as 5 s.
_JITTER = 0.97


class _Revision(NamedTuple):
    workload: tuple[str | None, ...]  # with the kind of GPU, since two kinds do not compare
    name: str | None


class _GpuTrend:
    def __init__(self, counters: DecodeSums) -> None:
        self.counters = counters
        self.points = b""
        self.revision: _Revision | None = None
        self.earlier: TrendPeriod | None = None  # of the revision before
        self.sound: TrendPeriod | None = None  # of this revision, at or over the threshold
        self.low: TrendPeriod | None = None  # the run under the threshold that goes on
        self._has_just_fallen = False

    def add(self, slot: Slot, start: float, end: float) -> None:
        counters = _counters(slot)
        sums, self.counters = _increase(self.counters, counters), counters
        point = point_of(sums, end)
        self.points = with_point(self.points, point, _MOST_POINTS)
        if not (self.revision and decode_seconds(sums)):
            return
        threshold, fresh = (
            slot.assignment.threshold_ratio,
            TrendPeriod(start, end, self.revision.name),
        )

        def is_low(ratio: float | None) -> bool:
            return ratio is not None and threshold is not None and ratio < threshold

        # A run begins with its first low point, and lasts until the window's mean has recovered.
        recovered = point.dram_ratio is not None and not is_low(slot.health.dram_ratio)
        if is_low(point.dram_ratio) or (self.low and not recovered):
            # The point in which it fell holds both states, so the next one takes its place.
            if self.low and self._has_just_fallen:
                self.low = replace(self.low, newer=DecodeSums())
            self._has_just_fallen = self.low is None and self.sound is not None
            self.low = _extended(self.low or fresh, sums, end)
        else:
            self.sound, self.low = _extended(self.sound or fresh, sums, end), None

    def trend(self, wall_time: float) -> Trend:
        before = self.sound if self.low and _is_usable(self.sound, wall_time) else self.earlier
        before = before if _is_usable(before, wall_time) else None
        return Trend(self.points, self.low or self.sound, before, self.low is not None)


class Trends:
    def __init__(self) -> None:
        self.by_gpu: dict[GpuKey, Trend] = {}  # replaced and never changed, as reports hold it
        self._gpus: dict[GpuKey, _GpuTrend] = {}
        # Across the node, since a rollout's new pod often gets another GPU than the old one had.
        self._revisions: dict[_Revision, TrendPeriod] = {}
        self._arrangements = 0
        self._at, self._wall_time = float("-inf"), 0.0

    def add(self, pipeline: Pipeline, at: float, wall_time: float) -> None:
        """After each tick."""
        slots = pipeline.slots
        due = at - self._at >= POINT_SECONDS * _JITTER
        if not due and pipeline.arrangements == self._arrangements:
            return
        self._arrangements = pipeline.arrangements
        revisions = {key: found for key in slots if (found := _revision_on(slots[key], pipeline))}
        changed = [
            key
            for key, revision in revisions.items()
            if key not in self._gpus or self._gpus[key].revision != revision
        ]
        if not (due or changed):
            return
        self._gpus = {key: each for key, each in self._gpus.items() if key in slots}
        for key, gpu in self._gpus.items():
            gpu.add(slots[key], self._wall_time, wall_time)
            self._remember(gpu, wall_time)
        for key in changed:
            gpu = self._gpus.setdefault(key, _GpuTrend(_counters(slots[key])))
            gpu.revision, gpu.sound, gpu.low = revisions[key], None, None
            gpu.earlier = self._before(revisions[key])
        self._at, self._wall_time = at, wall_time
        self.by_gpu = {key: self._gpus[key].trend(wall_time) for key in revisions}

    def _remember(self, gpu: _GpuTrend, wall_time: float) -> None:
        period = gpu.low or gpu.sound
        if gpu.revision and period and period.end == wall_time and _is_usable(period, wall_time):
            self._revisions.pop(gpu.revision, None)
            self._revisions[gpu.revision] = period
            if len(self._revisions) > _MOST_REVISIONS:
                del self._revisions[next(iter(self._revisions))]

    def _before(self, revision: _Revision) -> TrendPeriod | None:
        others = (
            period
            for other, period in reversed(self._revisions.items())
            if other.workload == revision.workload and other.name != revision.name
        )
        return next(others, None)


def sums_of(period: TrendPeriod) -> DecodeSums:
    return added(period.older, period.newer)


def decode_seconds(sums: DecodeSums) -> float:
    timed = sum(each.seconds for each in sums.tokens.values())
    return timed or sum(each.seconds for each in sums.judged.values())


def point_of(sums: DecodeSums, time: float) -> TrendPoint:
    judged = sums.judged.values()
    timed = [each for each in sums.tokens.values() if each.request_seconds]
    counted = [each for each in timed if each.tokens]
    return TrendPoint(
        time,
        _quotient([(each.dram_seconds, each.seconds) for each in judged]),
        _quotient([(each.request_seconds, each.tokens) for each in counted]),
        _quotient([(each.request_seconds, each.seconds) for each in timed]),
    )


def _quotient(parts: list[tuple[float | None, float | None]]) -> float | None:
    bottom = sum(each or 0.0 for _, each in parts)
    return sum(each or 0.0 for each, _ in parts) / bottom if bottom else None


def _counters(slot: Slot) -> DecodeSums:
    return DecodeSums(slot.health.by_batch, slot.health.tokens_by_batch)


def _increase(before: DecodeSums, now: DecodeSums) -> DecodeSums:
    """Of the buckets that have moved, which are seldom more than one."""
    return DecodeSums(
        {
            label: increase(old, new)
            for label, new in now.judged.items()
            if new.seconds and new != (old := before.judged.get(label))
        },
        {
            label: increase(was, new)
            for label, new in now.tokens.items()
            if new != (was := before.tokens.get(label))
        },
    )


def _extended(period: TrendPeriod, sums: DecodeSums, end: float) -> TrendPeriod:
    if decode_seconds(period.newer) >= BLOCK_SECONDS:
        return replace(period, end=end, newer=sums, older=period.newer)
    return replace(period, end=end, newer=added(period.newer, sums))


def _is_usable(period: TrendPeriod | None, wall_time: float) -> bool:
    if period is None or wall_time - period.end > BEFORE_LASTS_SECONDS:
        return False
    return decode_seconds(period.older) + decode_seconds(period.newer) >= LEAST_BEFORE_SECONDS


def _revision_on(slot: Slot, pipeline: Pipeline) -> _Revision | None:
    """None for a GPU that has nothing to decode."""
    assignment = slot.assignment
    if not (assignment.engines or assignment.role):
        return None
    engines = [pipeline.engines[e.id] for e in assignment.engines if e.id in pipeline.engines]
    owner = owner_among(users_of(assignment.workloads), engines)
    kind = (slot.gpu.name, slot.instance.profile if slot.instance else None)
    return _Revision((owner.namespace, owner.workload, *kind), owner.revision)
