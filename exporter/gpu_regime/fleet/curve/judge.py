"""The one measure of "slower": a stretch's inter-token latency over a reference curve's."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from gpu_regime.core.quantities import duration, percent
from gpu_regime.fleet.curve.causes import cause_of
from gpu_regime.fleet.curve.fit import Curve
from gpu_regime.fleet.curve.load import Column, Load, Steps, Table, quantile, steps_of
from gpu_regime.fleet.curve.records import Judgement, Outcome

# Unchanged real servers stay under 1.1, and a fifth slower is worth a page.
SLOWER_RATIO = 1.15
FEWEST_WINDOWS = 3
FARTHEST_RATIO = 1.5  # of a window from the median one
# How far a ratio may be off, in median errors of one window over the root of their number. It
# is two standard errors.
_MEDIAN_ERRORS = 3.7
# Windows are noisy where the worst are this far off, and have this few requests each.
_NOISY_ERROR_RATIO = 1.1
_NOISY_REQUESTS = 20
# A level at which the reference itself spent this share of its time is one of its normal ones.
_USUAL_SHARE = 0.1
_RUN_WINDOWS = 9  # whose median is a level
_MOST_USUAL_WINDOWS = 3000
# Only a replica whose users wait this much longer than the median one's is looked into.
_SUSPECT_RATIO = 1.1
_FEWEST_SUSPECT_WINDOWS = 8


class Ratios(Table, frozen=True):
    """Measured inter-token latency over the curve's, for each window or each time."""

    least: Column  # over the top of the curve's range
    likely: Column
    most: Column
    measured_seconds: Column
    hidden: Column  # the part of the range that is for what the engine does not show

    def by_time(self) -> "Ratios":
        """Replicas are as slow as the median one. Where that is two, both count in the range."""
        if np.diff(self.end).all():
            return self
        order = np.lexsort((self.likely, self.end))
        firsts = np.flatnonzero(np.diff(self.end, prepend=-np.inf))
        counts = np.diff(firsts, append=len(order))
        faster, slower = order[firsts + (counts - 1) // 2], order[firsts + counts // 2]
        return replace(self[faster], most=self.most[slower])


class Reference:
    """Healthy windows and their curve."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.curve = Curve(steps)

    def ratios(self, stretch: Steps) -> Ratios:
        low, likely, high, hidden = self.curve.at(stretch)
        low_gain, gain = self.curve.tokens_per_step
        measured = stretch.inter_token_seconds
        # How many drafted tokens are accepted depends on the text, within what has been seen.
        least = measured * stretch.tokens_per_step.clip(low_gain, gain) / high
        # A noisy window's load is noisy too, and looks newer than it is. `weigh` counts that noise.
        least *= math.exp(self.curve.error_ratio)
        ratio, most = measured * gain / likely, measured * gain / low
        return Ratios(stretch.end, np.minimum(least, ratio), ratio, most, measured, hidden)

    def judge(self, stretch: Steps, slower_ratio: float = SLOWER_RATIO) -> Judgement:
        return self.explained(self.weigh(self.ratios(stretch).by_time(), slower_ratio), stretch)

    def weigh(self, ratios: Ratios, slower_ratio: float = SLOWER_RATIO) -> Judgement:
        """The outcome for ratios by time, as yet with no cause."""
        count = len(ratios)
        if count < FEWEST_WINDOWS:
            return _too_short("It", count)
        least, ratio, most = map(_typical, (ratios.least, ratios.likely, ratios.most))
        own_error = quantile(np.abs(np.log(ratios.likely / ratio)))
        own_chance = max(own_error, self.curve.error_ratio) / math.sqrt(count)
        curve_chance = self.curve.error_ratio / math.sqrt(len(self.steps))
        margin = math.exp(_MEDIAN_ERRORS * math.hypot(own_chance, curve_chance))
        low, high = least / margin, most * margin
        seconds = quantile(ratios.measured_seconds)
        times = f"{duration(seconds)} a token, against {duration(seconds / ratio)} at like load"
        # The ratio must pass the threshold, and chance must not account for half of the way.
        halfway = math.sqrt(slower_ratio)
        if least >= slower_ratio and low > halfway and low > self._usual_high:
            outcome, said = Outcome.SLOWER, f"Tokens take {percent(ratio - 1)} longer ({times})."
        elif most <= 1 / slower_ratio and high < 1 / halfway:
            outcome, said = Outcome.FASTER, f"Tokens take {percent(1 - ratio)} less time ({times})."
        elif most < slower_ratio and high < slower_ratio * halfway:
            outcome = Outcome.SAME
            said = f"Tokens are no slower than the threshold allows ({times})."
        else:
            outcome, said = Outcome.CANNOT_TELL, _doubt(low, high, unseen=most / least > margin)
        return Judgement(outcome, said, ratio, (low, high))

    def explained(self, found: Judgement, stretch: Steps) -> Judgement:
        if found.outcome is not Outcome.SLOWER:
            return found
        return replace(found, cause=cause_of(self.curve, self.steps, stretch))

    @cached_property
    def is_noisy(self) -> bool:
        """Whether a few long requests can make a quarter of an hour look slow."""
        few = quantile(self.steps.requests) < _NOISY_REQUESTS
        return few and self.curve.high_error_ratios[-1] > _NOISY_ERROR_RATIO

    @cached_property
    def _usual_high(self) -> float:
        ratios = self.ratios(self.steps[-_MOST_USUAL_WINDOWS:]).by_time().least
        runs = ratios[len(ratios) % _RUN_WINDOWS :].reshape(-1, _RUN_WINDOWS)
        levels = np.sort(runs)[:, _RUN_WINDOWS // 2]
        return quantile(levels, 1 - _USUAL_SHARE) if len(runs) else 1.0


def is_surely_slower(found: Judgement, slower_ratio: float = SLOWER_RATIO) -> bool:
    """Whether its whole range is over the threshold."""
    return found.outcome is Outcome.SLOWER and min(found.ratio_range or (0,)) > slower_ratio


def _doubt(low: float, high: float, *, unseen: bool) -> str:
    """`unseen` is whether the curve's own range, and not chance, leaves the outcome open."""
    lack = "The reference has not seen a load like this" if unseen else "The windows vary too much"
    return f"{lack}: tokens take from {low:.2f} to {high:.2f} times as long as at like load."


def _too_short(what: str, windows: int) -> Judgement:
    has = f"{what} has {windows} windows with enough decode to measure"
    return Judgement(Outcome.CANNOT_TELL, f"{has}, and {FEWEST_WINDOWS} are needed.")


def _typical(ratios: Column) -> float:
    """The mean, since users feel every slow window, but with no window far from the rest."""
    median = quantile(ratios)
    return float(ratios.clip(median / FARTHEST_RATIO, median * FARTHEST_RATIO).mean())


def judge(reference: Load, stretch: Load, slower_ratio: float = SLOWER_RATIO) -> Judgement:
    """Either load may join several replicas, if their windows end at the same times."""
    known = steps_of([reference])
    if len(known) < FEWEST_WINDOWS:
        return _too_short("What it is compared with", len(known))
    return Reference(known).judge(steps_of([stretch]), slower_ratio)


def slower_than_siblings(recent: Steps) -> Iterator[tuple[int, Judgement]]:
    """`recent` has the same minutes of each replica, so a change to all of it is no difference."""
    latency = recent.inter_token_seconds
    usual = {each: quantile(latency[recent.replica == each]) for each in np.unique(recent.replica)}
    if len(usual) < 2:
        return
    limit = _SUSPECT_RATIO * sorted(usual.values())[(len(usual) - 1) // 2]
    suspects = [each for each, seconds in usual.items() if seconds > limit]
    siblings = recent[~np.isin(recent.replica, suspects)]
    if not suspects or len(siblings) < FEWEST_WINDOWS:
        return
    reference = Reference(siblings)
    for position in suspects:
        own = recent[recent.replica == position]
        found = reference.judge(own)
        if len(own) >= _FEWEST_SUSPECT_WINDOWS and found.outcome is Outcome.SLOWER:
            yield int(position), found
