"""Each figure of decode, after over before, where the two loads are alike; and how sure that is."""

import math
from collections.abc import Callable, Hashable, Sequence
from statistics import pvariance
from typing import NamedTuple, TypeAlias

from gpu_regime.core.slowdown import Bucket, Figures, change
from gpu_regime.core.sums import added, scaled
from gpu_regime.fleet.compare.sides import DecodePoint, decode_seconds

# Each side is cut into this many stretches of time. Few and long, because a server's speed wanders
# for seconds at a time, and neighbouring seconds would agree too well.
STRETCHES = 8
# Student's t with STRETCHES - 1 degrees of freedom, which holds even if one side has all the noise.
ERRORS_AT_95_PERCENT = 2.36
ERRORS_AT_99_PERCENT = 3.50
# Thirty seconds of chat hold this much decode, beside their prefill.
LEAST_DECODE_SECONDS = 15.0
# Loads in one cell differ by at most this ratio, and their means by much less.
_CELL_RATIO = 1.25
# Of one side's decode. Less than this may be only the ramp at the start of a benchmark.
_LEAST_MATCHED_SHARE = 0.4

_Cells: TypeAlias = dict[Hashable, Bucket]


class Decode(NamedTuple):
    points: Sequence[DecodePoint]
    period_seconds: float

    def is_enough(self) -> bool:
        periods = {point.period for point in self.points}
        return len(periods) >= STRETCHES and decode_seconds(*self) >= LEAST_DECODE_SECONDS

    def in_bucket(self, label: str) -> "Decode":
        return self._replace(points=[point for point in self.points if point.label == label])

    def gpu_seconds(self) -> float:
        return sum(point.sums.totals.seconds for point in self.points)


class MeasuredChange(NamedTuple):
    ratios: Figures[float | None]
    error: float  # the standard error of the logarithm of the ratio of time per token
    matched_share: float | None  # of the later side's decode; None if the whole sides were taken


def measure(before: Decode, after: Decode) -> MeasuredChange:
    """From the loads that both sides saw, or else from all of both. Each must be enough."""
    cell = _cell_of(before.points, after.points)
    common = set(map(cell, before.points)) & set(map(cell, after.points))
    old, new = (
        Decode([point for point in side.points if cell(point) in common], side.period_seconds)
        for side in (before, after)
    )
    shares = old.gpu_seconds() / before.gpu_seconds(), new.gpu_seconds() / after.gpu_seconds()
    if old.is_enough() and new.is_enough() and max(shares) >= _LEAST_MATCHED_SHARE:
        return MeasuredChange(*_jackknife(old.points, new.points, cell), shares[1])
    return MeasuredChange(*_jackknife(before.points, after.points, lambda _: None), None)


def _cell_of(
    before: Sequence[DecodePoint], after: Sequence[DecodePoint]
) -> Callable[[DecodePoint], Hashable]:
    """Where a workload runs on several GPU models, each is held to its own past."""
    models = [{point.owner.gpu_model for point in side} for side in (before, after)]
    by_model = bool(models[0] & models[1])
    by_context = all(any(point.cached_tokens for point in side) for side in (before, after))

    def rung(load: float | None) -> int | None:
        return round(math.log(load, _CELL_RATIO)) if load else None

    return lambda point: (
        by_model and point.owner.gpu_model,
        rung(point.batch),
        by_context and rung(point.cached_tokens),
    )


def _jackknife(
    before: Sequence[DecodePoint],
    after: Sequence[DecodePoint],
    cell: Callable[[DecodePoint], Hashable],
) -> tuple[Figures[float | None], float]:
    """The error comes from how far the ratio moves when each stretch in turn is left out."""
    old, new = _stretches(before, cell), _stretches(after, cell)
    all_old, all_new = _merged(old), _merged(new)
    trials = (
        [_ratios(_merged(old[:n] + old[n + 1 :]), all_new) for n in range(STRETCHES)],
        [_ratios(all_old, _merged(new[:n] + new[n + 1 :])) for n in range(STRETCHES)],
    )
    variance = sum(
        (STRETCHES - 1) * pvariance([math.log(t.token_time) for t in side if t.token_time])
        for side in trials
    )
    return _ratios(all_old, all_new), math.sqrt(variance)


def _stretches(
    points: Sequence[DecodePoint], cell: Callable[[DecodePoint], Hashable]
) -> list[_Cells]:
    periods = sorted({point.period for point in points})
    stretches: list[_Cells] = [{} for _ in range(STRETCHES)]
    of_period = {each: stretches[n * STRETCHES // len(periods)] for n, each in enumerate(periods)}
    for point in points:
        cells, key = of_period[point.period], cell(point)
        cells[key] = added(cells[key], point.sums) if key in cells else point.sums
    return stretches


def _merged(stretches: Sequence[_Cells]) -> _Cells:
    cells: _Cells = {}
    for each in stretches:
        cells = added(cells, each)
    return cells


def _ratios(before: _Cells, after: _Cells) -> Figures[float | None]:
    """A cell counts for little if either side has little of it (Mantel and Haenszel's weights)."""
    old, new = {}, {}
    for key in (key for key in after if key in before):
        share = before[key].totals.seconds / (
            before[key].totals.seconds + after[key].totals.seconds
        )
        old[str(key)], new[str(key)] = before[key], scaled(after[key], share)
    return change(old, new)
