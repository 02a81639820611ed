"""Walks through a workload's history as the pager would have: what was healthy, and what paged.

The walk keeps nothing between calls, so a service that restarts gives the same answers.
"""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gpu_regime.core.quantities import DAY, HOUR
from gpu_regime.fleet.arrays import grouped
from gpu_regime.fleet.curve import judge
from gpu_regime.fleet.curve.judge import SLOWER_RATIO, Ratios, Reference
from gpu_regime.fleet.curve.load import Column, Mask, Replica, Steps, steps_of
from gpu_regime.fleet.curve.records import Ending, Outcome, Slowdown

# A little under an hour, as an hour of history has its first and last window inside it.
LEAST_BASELINE_SECONDS = 55 * 60.0
LEAST_BASELINE_WINDOWS = 10
_LONGEST_BASELINE_SECONDS = 7 * DAY
# A stretch is the last windows of a revision, however long it took to have that many. Each has the
# number of them that must be slow, so that a few bad minutes page nobody. The longer one finds
# what light or bursty traffic hides in the shorter.
SHORT, LONG = 12, 36
_FEWEST_SLOW = {SHORT: 9, LONG: 20}
FIXED_RATIO = 1.1  # under SLOWER_RATIO, for hysteresis
# A revision has left once others have served without it for this long.
GONE_SECONDS = 180.0
# With no others, it may only be restarting, or Prometheus may have lost it.
_GONE_ALONE_SECONDS = 1200.0
_LONGEST_REFIT_HOURS = 32
# A load is a known one if the top of the curve's range is within this factor of the curve.
_KNOWN_LOAD_RATIO = 1.1
# The curve is fitted again on the quarter hour, once half an hour has had this many healthy windows
# at other loads.
_NEW_LOAD_WINDOWS, _NEW_LOAD_SECONDS = 5, 900.0
_ROLLOUT_WINDOWS = 5
# A new revision's own windows join its baseline only after this, or it would pass its own gate.
_UNPROVEN_SECONDS = 3 * HOUR


class Revision(Struct, eq=False):
    name: str | None
    replicas: list[Replica]
    rows: Mask  # its windows, among the workload's steps
    first_seen: float
    last_seen: float
    left_at: Column  # each time that it stopped serving, and then infinity
    own_since: float | None = None  # since then it has been its own baseline
    slowdown: Slowdown | None = None
    faster_since: float = math.inf
    fixed_at: float = -math.inf  # when its last page ended
    reference: Reference | None = None

    @property
    def serving(self) -> bool:
        return self.last_seen not in self.left_at

    def returned_before(self, at: float) -> float:
        """The last time that it had stopped serving."""
        return float(self.left_at[self.left_at < at].max(initial=-np.inf))


class Walk:
    def __init__(self, replicas: Sequence[Replica], now: float) -> None:
        self.steps = steps = steps_of([each.load for each in replicas])
        self.revisions = _revisions(replicas, steps, now)
        self.ended: list[Slowdown] = []
        # When each window may enter a baseline.
        self._healthy_from = steps.end.copy()
        if not len(steps):
            return
        began = steps.end[0] - steps.seconds[0]
        start = began + LEAST_BASELINE_SECONDS
        for revision in self.revisions:
            # What serves at the start of the history has nothing before it to be held to.
            earlier = np.unique(steps.end[steps.end <= revision.first_seen])
            if len(earlier) < LEAST_BASELINE_WINDOWS:
                revision.own_since = began
                first_hour = self._rows(revision, began, start)
                for position, _ in judge.slower_than_siblings(steps[first_hour]):
                    self._healthy_from[first_hour & (steps.replica == position)] = np.inf
            else:
                self._healthy_from[self._rows(revision, began, start)] = np.inf
        while start < now:
            # The curve is fitted again whenever the history has grown by about half.
            hours = 2 ** math.floor(math.log2((start - began) / HOUR))
            period = HOUR * min(hours, _LONGEST_REFIT_HOURS)
            end = min((start // period + 1) * period, now)
            for revision in self.revisions:
                if revision.first_seen < end and (revision.last_seen > start or revision.slowdown):
                    at = max(start, revision.first_seen)
                    while at < end:
                        at = self._follow(revision, at, end)
            start = end

    def healthy(self, revision: Revision, at: float, *, with_new_loads: bool = False) -> Mask:
        """The windows that a revision is held to at this time."""
        end = self.steps.end
        healthy = self._healthy_from <= at + DAY * with_new_loads
        healthy &= end > at - _LONGEST_BASELINE_SECONDS
        own = healthy & revision.rows
        if revision.own_since is not None:
            return own & (end > revision.own_since)
        if own.any() and np.ptp(end[own]) >= DAY:
            return own
        before = healthy & (end <= revision.first_seen)
        # It is held to the revisions of the day before it came, but not to an aborted canary,
        # which left before an older revision did.
        since, earlier = end[before].max(initial=-np.inf) - DAY, np.zeros_like(own)
        for older in self.revisions[: self.revisions.index(revision)]:
            rows = healthy & older.rows & (end > (older.own_since or -math.inf))
            served_until = end[rows & before].max(initial=-np.inf)
            if older.own_since is None and served_until > since:
                earlier |= rows
            # One that has a speed of its own counts alone, if it has taken over from the others.
            elif served_until > since + 2 * GONE_SECONDS * earlier.any():
                earlier = rows
            since = max(since, end[earlier & before].max(initial=-np.inf) - GONE_SECONDS)
        if earlier.any() and not with_new_loads:
            own &= end <= at - _UNPROVEN_SECONDS
        return own | earlier

    def _follow(self, revision: Revision, start: float, end: float) -> float:
        """Judges with one fit of the curve for as long as that serves, and returns until when."""
        baseline = self.steps[self.healthy(revision, start)]
        least = LEAST_BASELINE_SECONDS if revision.own_since is not None else 1
        if baseline_seconds(baseline) < least:
            revision.reference = None
            # Where traffic began late or is sparse, judging starts as soon as there is enough.
            times = np.unique(self.steps.end[self.healthy(revision, end)])
            hour = times.min(initial=np.inf) + LEAST_BASELINE_SECONDS
            enough = times[LEAST_BASELINE_WINDOWS - 1 :]
            return float(enough[(enough >= hour) & (enough > start)].min(initial=end))
        revision.reference = reference = Reference(baseline)
        earlier = np.unique(self.steps.end[self._rows(revision, -np.inf, start)])
        rows = self._rows(revision, earlier[:-LONG].max(initial=-np.inf), end)
        if (self.steps.end[rows] > start).any():
            ratios = reference.ratios(self.steps[rows])
            end = min(end, _learned_at(ratios.between(start).by_time()))
            by_time = ratios.between(-np.inf, end).by_time()
            due = self._lasting_gain(revision, reference, by_time)
            if start <= due < end and not revision.slowdown:
                # One curve cannot fit two speeds, so a gain that lasts starts a new baseline.
                self._start_afresh(revision, revision.faster_since)
                return due
            new = ratios.between(start, end)
            held_out = np.fmax(_held_out_seconds(new), DAY * np.isin(new.end, _in_doubt(by_time)))
            self._healthy_from[self._rows(revision, start, end)] += held_out
            changed_at = start
            while changed_at < math.inf:
                changed_at = self._next_change(revision, reference, by_time, changed_at)
        if slowdown := revision.slowdown:
            self._healthy_from[self._rows(revision, slowdown.since, end)] = np.inf
            until, ending = _latest_end(revision, slowdown)
            if until < end:
                self._end(revision, slowdown, until, ending)
                return until
        return end

    def _rows(self, revision: Revision, start: float, end: float) -> Mask:
        return revision.rows & (self.steps.end > start) & (self.steps.end <= end)

    def _lasting_gain(self, revision: Revision, reference: Reference, ratios: Ratios) -> float:
        """Notes since when it has been faster, and gives when that will have lasted, if ever."""
        surely = ratios.most <= 1 / SLOWER_RATIO
        since = revision.faster_since
        if since == math.inf:
            for last in _reaching(surely, SHORT)[:1]:
                first = max(last + 1 - SHORT, 0)
                since = float(ratios.end[first + surely[first:].argmax()])
        if since < math.inf:
            # A new revision's speed is its own. Another gain may pass, as when a neighbour rests.
            lasting = min(baseline_seconds(reference.steps), DAY)
            due = since + (HOUR if self._is_new(revision, since) else lasting)
            last_of_it = ratios.between(-np.inf, due)[-SHORT:]
            if reference.weigh(last_of_it).outcome is Outcome.FASTER:
                revision.faster_since = since
                return due
        revision.faster_since = math.inf
        return math.inf

    def _start_afresh(self, revision: Revision, since: float) -> None:
        rows = self._rows(revision, since, np.inf)
        self._healthy_from[rows] = self.steps.end[rows]
        revision.own_since, revision.faster_since = since, math.inf

    def _is_new(self, revision: Revision, at: float) -> bool:
        """Whether it had only just been rolled out."""
        earlier = np.unique(self.steps.end[self._rows(revision, revision.returned_before(at), at)])
        return revision is not self.revisions[0] and len(earlier) <= _ROLLOUT_WINDOWS

    def _next_change(
        self, revision: Revision, reference: Reference, ratios: Ratios, after: float
    ) -> float:
        """Finds the next time at which a page begins or is fixed. Infinite if there is none."""
        slowdown = revision.slowdown
        shown = ratios.likely < FIXED_RATIO if slowdown else ratios.least >= FIXED_RATIO
        # What came before the last change is no evidence for the next.
        shown &= ratios.end > (slowdown.since if slowdown else revision.fixed_at)
        if np.count_nonzero(shown) < _FEWEST_SLOW[SHORT]:
            return math.inf
        every = np.arange(len(ratios))
        # Windows at loads that tell nothing must not outvote those that do.
        known = every if slowdown else every[ratios.likely <= _KNOWN_LOAD_RATIO * ratios.least]
        candidates = {
            tuple(rows[: last + 1][-windows:].tolist())
            for rows, windows in product((every, known), _FEWEST_SLOW)
            for last in _reaching(shown[rows], windows)
            if ratios.end[rows[last]] > after
        }
        for rows in sorted(candidates, key=lambda each: (each[-1], -each[0])):
            at = float(ratios.end[rows[-1]])
            if slowdown and at > _latest_end(revision, slowdown)[0]:
                break
            found = reference.weigh(ratios[np.array(rows)])
            is_back = found.outcome in (Outcome.SAME, Outcome.FASTER)
            if slowdown and is_back and (found.ratio or 0) < FIXED_RATIO:
                self._end(revision, slowdown, at, Ending.FIXED)
                return at
            # Where traffic is noisy, a short stretch must be slower throughout its range.
            is_enough = len(rows) > SHORT or judge.is_surely_slower(found) or not reference.is_noisy
            if not slowdown and found.outcome is Outcome.SLOWER and is_enough:
                served = ratios.between(max(revision.returned_before(at), revision.fixed_at), at)
                first = float(served.end[_onset(served.likely)])
                slow = self.steps[revision.rows & (self.steps.end >= first)].between(-np.inf, at)
                found, is_new = reference.explained(found, slow), self._is_new(revision, first)
                since = first - float(slow.seconds[0])
                revision.slowdown = Slowdown(revision.name, since, at, found, is_new)
                return at
        return math.inf

    def _end(self, revision: Revision, slowdown: Slowdown, at: float, ending: Ending) -> None:
        self._healthy_from[self._rows(revision, slowdown.since, at)] = np.inf
        if ending is Ending.EXPIRED:
            self._start_afresh(revision, slowdown.since)
        self.ended.append(replace(slowdown, until=at, ending=ending))
        revision.slowdown, revision.fixed_at = None, at


def _held_out_seconds(ratios: Ratios) -> Column:
    """A window at another speed stays out. At a new load it is in after a day with no page."""
    other_speed = (ratios.least >= SLOWER_RATIO) | (ratios.most <= 1 / SLOWER_RATIO)
    return np.where(other_speed, np.inf, DAY * (ratios.likely >= SLOWER_RATIO * ratios.hidden))


def _in_doubt(ratios: Ratios) -> Column:
    """The times of each short stretch that looks slower as a whole, though it may not page yet.

    Otherwise the curve would learn a slowdown from those of its windows that chance made faster.
    """
    excess, ones = ratios.least.clip(max=judge.FARTHEST_RATIO) - 1, np.ones(SHORT)
    is_last = np.convolve(excess, ones)[: len(excess)] / SHORT >= FIXED_RATIO - 1
    return ratios.end[np.convolve(is_last, ones)[SHORT - 1 :] > 0]


def _learned_at(ratios: Ratios) -> float:
    """When the baseline will have gained enough windows at new loads to be worth another fit."""
    new = ratios.likely > _KNOWN_LOAD_RATIO * ratios.hidden * ratios.least
    times = ratios.end[new & (_held_out_seconds(ratios) == 0)]
    firsts, lasts = times[: 1 - _NEW_LOAD_WINDOWS], times[_NEW_LOAD_WINDOWS - 1 :]
    at = lasts[lasts - firsts <= 2 * _NEW_LOAD_SECONDS].min(initial=np.inf)
    return float(np.ceil(at / _NEW_LOAD_SECONDS) * _NEW_LOAD_SECONDS)


def baseline_seconds(baseline: Steps) -> float:
    """Its span, and 0 where it has too few windows to fit."""
    if np.count_nonzero(np.diff(baseline.end)) + 1 < LEAST_BASELINE_WINDOWS:
        return 0.0
    return float(baseline.end[-1] - baseline.end[0] + baseline.seconds[0])


def _latest_end(revision: Revision, slowdown: Slowdown) -> tuple[float, Ending]:
    # On the hour, so that it stays put when older history is read at fewer times.
    expiry = math.ceil(slowdown.since / HOUR) * HOUR + DAY
    left = float(revision.left_at[revision.left_at >= slowdown.paged_at][0])
    if left < expiry:
        return left, Ending.REMOVED
    return max(expiry, slowdown.paged_at), Ending.EXPIRED


def _reaching(shown: Mask, windows: int) -> np.ndarray:
    """The positions at which enough of the last windows show something."""
    counts = np.convolve(np.append(shown, False), np.ones(windows))[: len(shown)]
    return np.flatnonzero(counts >= _FEWEST_SLOW[windows])


def _onset(ratios: Column) -> int:
    """Where the last run of mostly slow windows starts."""
    votes = np.where(ratios >= FIXED_RATIO, 1, -1)
    return len(votes) - 1 - int(np.cumsum(votes[::-1]).argmax())


def departures(times: Column, all_times: Column) -> Mask:
    """Of a revision's times, those after which others served on without it."""
    others = all_times[all_times.searchsorted(np.append(times[1:], np.inf)) - 1]
    return others - times >= GONE_SECONDS


def _revisions(replicas: Sequence[Replica], steps: Steps, now: float) -> list[Revision]:
    """The oldest first."""
    revisions = []
    all_times = np.unique(np.concatenate([[], *(each.load.end for each in replicas)]))
    for name, own in grouped(replicas, lambda each: each.revision).items():
        times = np.unique(np.concatenate([each.load.end for each in own]))
        left = departures(times, all_times)
        left[-1] |= now - times[-1] >= _GONE_ALONE_SECONDS
        rows = np.array([each.revision == name for each in replicas])[steps.replica]
        first = min(float(each.load.end[0] - each.load.seconds[0]) for each in own)
        left_at = np.append(times[left], np.inf)
        revisions.append(Revision(name, own, rows, first, float(times[-1]), left_at))
    return sorted(revisions, key=lambda each: (each.first_seen, each.name or ""))
