"""Keeps each GPU's last minutes of decode, and its usual state to set beside them.

It measures and does not judge. Whether tokens are slower than the load explains is a question for
the workload's curve, which needs more history than a node has.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from gpu_regime.core.gpus import GpuKey
from gpu_regime.core.ownership import owner_among
from gpu_regime.core.pipeline import Pipeline, Slot
from gpu_regime.core.quantities import DAY
from gpu_regime.core.regime.timeline import TIMELINE_SECONDS
from gpu_regime.core.sums import increase, ratio

POINT_SECONDS = 5.0
# Fewer points than this may be a pod that warms up, or one burst of long prompts.
LEAST_POINTS = 3
# Tokens that take this many times as long need attention whatever the cause. It is also where the
# default latency target lies.
MUCH_LONGER_RATIO = 2.0
# The hysteresis of that threshold.
_RECOVERED_RATIO = 1.5
# After a day, a changed state counts as the usual one.
_BEFORE_LASTS_SECONDS = DAY
# The usual state takes each point at first, and then one a minute, so that it spans an hour.
_USUAL_FIRST_POINTS, _USUAL_MOST_POINTS, _USUAL_EVERY_SECONDS = 12, 60, 60.0
_MOST_POINTS = int(TIMELINE_SECONDS / POINT_SECONDS)
_MOST_REVISIONS = 32
# Five ticks of 0.999 s must count as 5 s.
_JITTER = 0.97
# The present state is the median of this much time, so that one odd point does not move it.
_NOW_SECONDS = 60.0


class Point(NamedTuple):
    """Means over a few seconds of decode."""

    time: float  # Unix time
    dram_ratio: float | None
    inter_token_seconds: float | None  # as users get it, with the prefill that interrupts decode
    token_seconds: float | None  # of decode alone
    batch_size: float | None
    tokens_per_second: float | None

    @property
    def has_decode(self) -> bool:
        return self.dram_ratio is not None or self.token_seconds is not None

    def times_as_long_as(self, other: "Point") -> float | None:
        """The ratio of their inter-token latencies, or of decode's where the engine shows none."""
        as_users_see = ratio(self.inter_token_seconds, other.inter_token_seconds)
        return as_users_see or ratio(self.token_seconds, other.token_seconds)


class State(NamedTuple):
    """What one revision's decode was like for a while."""

    revision: str | None
    figures: Point  # the medians, with the time of the last point
    points: int


class Change(NamedTuple):
    since: float  # Unix time
    before: State
    now: State

    @property
    def ratio(self) -> float | None:
        return self.now.figures.times_as_long_as(self.before.figures)

    @property
    def is_rollout(self) -> bool:
        return self.before.revision != self.now.revision


class Trend(NamedTuple):
    points: tuple[Point, ...]
    change: Change | None  # if an earlier state is known, and the last minute had decode


class _Revision(NamedTuple):
    workload: tuple[str | None, ...]  # with the kind of GPU, since two kinds do not compare
    name: str | None


class _Tenure(Struct):
    """One revision's time on one GPU."""

    revision: _Revision
    start: float
    earlier: State | None  # the usual state of the revision before
    counters: dict[str, float]
    points: tuple[Point, ...]  # with those of the revisions before
    usual: State | None = None
    _usual_points: tuple[Point, ...] = ()
    _changed_at: float | None = None
    _recovered_points: int = 0

    def add(self, point: Point, start: float, threshold_ratio: float | None) -> None:
        reference = self._reference(point.time)
        if reference and self._differs(point, reference.figures, threshold_ratio or 0.0):
            self._changed_at, self._recovered_points = self._changed_at or start, 0
        elif reference and self._changed_at and self._recovered_points < LEAST_POINTS - 1:
            self._recovered_points += 1
        else:
            if self._changed_at and not reference:
                self.usual, self._usual_points = None, ()
            self._changed_at = None
            self._add_usual(point)

    def change(self, now: float) -> Change | None:
        before = self._reference(now) if self._changed_at else _if_usable(self.earlier, now)
        if not (before and self.points):
            return None
        since = self._changed_at or self.start
        start = max(since, self.points[-1].time - _NOW_SECONDS)
        recent = [each for each in self.points if each.time > start and each.has_decode]
        return Change(since, before, _state_of(self.revision.name, recent)) if recent else None

    def _reference(self, now: float) -> State | None:
        return _if_usable(self.usual, now) or _if_usable(self.earlier, now)

    def _differs(self, point: Point, usual: Point, threshold_ratio: float) -> bool:
        """Whether tokens take much longer than usual, or dram% has fallen under its threshold."""
        limit = _RECOVERED_RATIO if self._changed_at else MUCH_LONGER_RATIO
        if (point.times_as_long_as(usual) or 0.0) >= limit:
            return True
        now, before = point.dram_ratio, usual.dram_ratio
        return now is not None and before is not None and now < threshold_ratio <= before

    def _add_usual(self, point: Point) -> None:
        usual = self.usual
        is_young = usual is None or usual.points < _USUAL_FIRST_POINTS
        if is_young or (usual and point.time - usual.figures.time >= _USUAL_EVERY_SECONDS):
            self._usual_points = (*self._usual_points, point)[-_USUAL_MOST_POINTS:]
            self.usual = _state_of(self.revision.name, self._usual_points)


class Trends:
    def __init__(self) -> None:
        self.by_gpu: dict[GpuKey, Trend] = {}  # replaced and never changed, as reports hold it
        self._tenures: dict[GpuKey, _Tenure] = {}
        # Across the node, since a rollout's new pod often gets another GPU than the old one had.
        self._usual: dict[_Revision, State] = {}
        self._arrangements = 0
        self._at, self._wall_time = float("-inf"), 0.0

    def add(self, pipeline: Pipeline, at: float, wall_time: float) -> None:
        """Call after each tick. It does its work once in POINT_SECONDS, and when a pod changes."""
        due = at - self._at >= POINT_SECONDS * _JITTER
        if not due and pipeline.arrangements == self._arrangements:
            return
        self._arrangements = pipeline.arrangements
        before, self._tenures, self.by_gpu = self._tenures, {}, {}
        for key, slot in pipeline.slots.items():
            tenure, revision = before.get(key), _revision_on(slot, pipeline)
            if revision and (tenure is None or tenure.revision != revision):
                counters, points = _counters(slot, pipeline), tenure.points if tenure else ()
                tenure = _Tenure(revision, wall_time, self._earlier(revision), counters, points)
            elif tenure and due:
                # Also with no pod, whose time is then a gap in the charts.
                self._measure(tenure, slot, pipeline, wall_time)
            if tenure:
                self._tenures[key] = tenure
            if tenure and revision:
                self.by_gpu[key] = Trend(tenure.points, tenure.change(wall_time))
        if due:
            self._at, self._wall_time = at, wall_time

    def _measure(self, tenure: _Tenure, slot: Slot, pipeline: Pipeline, now: float) -> None:
        counters = _counters(slot, pipeline)
        point, tenure.counters = _point(now, increase(tenure.counters, counters)), counters
        tenure.points = (*tenure.points, point)[-_MOST_POINTS:]
        if not point.has_decode:
            return
        tenure.add(point, self._wall_time, slot.assignment.threshold_ratio)
        if usual := _if_usable(tenure.usual, now):
            self._usual.pop(tenure.revision, None)
            self._usual[tenure.revision] = usual
            if len(self._usual) > _MOST_REVISIONS:
                del self._usual[next(iter(self._usual))]

    def _earlier(self, revision: _Revision) -> State | None:
        for other, state in reversed(self._usual.items()):
            if other.workload == revision.workload and other.name != revision.name:
                return state
        return None


def _if_usable(state: State | None, now: float) -> State | None:
    if state is None or now - state.figures.time > _BEFORE_LASTS_SECONDS:
        return None
    return state if state.points >= LEAST_POINTS else None


def _counters(slot: Slot, pipeline: Pipeline) -> dict[str, float]:
    judged, timed = slot.health.by_batch.values(), slot.health.tokens_by_batch.values()
    ranks = [rank for engine in pipeline.engines_on(slot) for rank in engine.traffic.values()]
    return {
        "judged_seconds": sum(each.seconds for each in judged),
        "dram_seconds": sum(each.dram_seconds for each in judged),
        "decode_seconds": sum(each.seconds for each in timed),
        "request_seconds": sum(each.request_seconds or 0.0 for each in timed),
        "decode_tokens": sum(each.tokens or 0.0 for each in timed),
        "watched_seconds": sum(each.seconds for each in ranks),
        "inter_token_seconds": sum(each.inter_token_seconds or 0.0 for each in ranks),
        "tokens": sum(each.tokens or 0.0 for each in ranks),
    }


def _point(time: float, grown: dict[str, float]) -> Point:
    # There is no timed decode under a clock lock, whose slow tokens are no change to warn of.
    tokens = grown["tokens"] if grown["decode_seconds"] and grown["tokens"] else None
    return Point(
        time,
        ratio(grown["dram_seconds"], grown["judged_seconds"]),
        ratio(grown["inter_token_seconds"] or None, tokens),
        ratio(grown["request_seconds"] or None, grown["decode_tokens"]),
        ratio(grown["request_seconds"] or None, grown["decode_seconds"]),
        ratio(tokens, grown["watched_seconds"]),
    )


def _revision_on(slot: Slot, pipeline: Pipeline) -> _Revision | None:
    """None for a GPU that has nothing to decode."""
    assignment = slot.assignment
    if not (assignment.engines or assignment.role):
        return None
    owner = owner_among(assignment.workloads, pipeline.engines_on(slot), slot.gpu)
    kind = (slot.gpu.name, slot.instance.profile if slot.instance else None)
    return _Revision((owner.namespace, owner.workload, *kind), owner.revision)


def _state_of(revision: str | None, points: Sequence[Point]) -> State:
    _, *columns = zip(*points, strict=True)
    return State(revision, Point(points[-1].time, *map(_median, columns)), len(points))


def _median(column: Sequence[float | None]) -> float | None:
    """Not the standard library's, whose imports would cost the daemon memory."""
    known = sorted(each for each in column if each is not None)
    return (known[len(known) // 2] + known[(len(known) - 1) // 2]) / 2 if known else None
