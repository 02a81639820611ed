"""The outcome for one workload, by the table that the pager uses (judging/slowdown.py).

The pager stays quiet when it cannot tell. A gate must say so, and that is all that is added here.
"""

import math
from typing import NamedTuple

from msgspec.structs import astuple, replace

from gpu_regime.core.slowdown import (
    ALIKE_RATIO,
    DRAM_DOWN_RATIO,
    FARTHEST_LOAD_RATIO,
    Figures,
    Finding,
    Row,
    judge,
)
from gpu_regime.fleet.compare.like_load import (
    ERRORS_AT_95_PERCENT,
    ERRORS_AT_99_PERCENT,
    STRETCHES,
    Decode,
    MeasuredChange,
    measure,
)
from gpu_regime.fleet.compare.records import Comparison, Outcome, Side, SideFigures
from gpu_regime.fleet.compare.sides import figures_of, points_of
from gpu_regime.fleet.compare.wording import (
    difference,
    differences,
    length,
    loads,
    percent,
    why_slower,
)

_ADVISED_SECONDS = 30
_MOST_TIMES_LONGER = 50
# Under this share of the decode, the reader is told that the rest was left out.
_MOST = 2 / 3
_SAME_LOAD = "Run both at the same batch and context."


class _Estimate(NamedTuple):
    """Time per token at like load, with the measurement moved by some standard errors."""

    forward: Finding  # after against before
    backward: Finding  # before against after
    time: float  # as measured

    def ratio(self, like_load: bool) -> float:
        """At unlike loads it is the nearest to 1 that the load can explain."""
        if like_load:
            return self.time
        return (self.forward.ratio or 1) if self.time >= 1 else 1 / (self.backward.ratio or 1)


def compare(before: Side, after: Side, tolerance: float) -> Comparison:
    old, new = (Decode(points_of(side), side.period_seconds) for side in (before, after))
    figures = figures_of(before, old.points), figures_of(after, new.points)
    result = Comparison(Outcome.INCONCLUSIVE, "", *figures, notes=tuple(differences(*figures)))
    if not (old.is_enough() and new.is_enough()):
        return replace(result, reason=_what_is_missing({"before": old, "after": new}, result))
    change = measure(old, new)
    if change.matched_share is not None and change.matched_share < _MOST:
        share = percent(change.matched_share)
        note = f"Only {share} of the decode after had a load seen before. The rest is left out."
        result = replace(result, notes=(*result.notes, note))
    whole = _decide(result, change, 1 + tolerance)
    if whole.outcome is Outcome.SLOWER:
        return whole
    return _slower_bucket(result, old, new, 1 + tolerance) or whole


def _slower_bucket(result: Comparison, old: Decode, new: Decode, line: float) -> Comparison | None:
    """Large batches make most of a sweep's tokens, and would hide a slowdown of the small ones.

    Each bucket is one more chance of a false alarm, so its whole interval must be over the line.
    """
    for label in result.after.token_seconds_by_batch:
        sides = old.in_bucket(label), new.in_bucket(label)
        if all(side.is_enough() for side in sides):
            found = _decide(result, measure(*sides), line)
            sure = found.like_load and found.ratio_range and found.ratio_range[0] > line
            if found.outcome is Outcome.SLOWER and sure:
                return replace(found, reason=f"Batches of {label} are slower. {found.reason}")
    return None


def _what_is_missing(sides: dict[str, Decode], result: Comparison) -> str:
    if empty := [word for word, side in sides.items() if not side.points]:
        return (
            f"No engine counted any decode {' or '.join(empty)}, so there is no time per token. "
            "Name the engine under `engines:` in the config, and send it requests while measuring."
        )
    had = (length(each.decode_seconds) for each in (result.before, result.after))
    needed = max(_ADVISED_SECONDS, *(STRETCHES * side.period_seconds for side in sides.values()))
    return "The data is too short: {} of decode before, and {} after. ".format(*had) + (
        f"Measure at least {length(needed)} of steady decode on each side."
    )


def _estimate(change: MeasuredChange, errors: float, line: float) -> _Estimate:
    factor, given = math.exp(errors * change.error), change.ratios
    time = (given.token_time or 1) * factor
    ratios = replace(given, token_time=time, step_time=given.step_time and given.step_time * factor)
    inverse: Figures[float | None] = Figures(*(each and 1 / each for each in astuple(ratios)))
    return _Estimate(judge(ratios, line), judge(inverse, line), time)


def _decide(result: Comparison, change: MeasuredChange, line: float) -> Comparison:
    growth = [each for each in (change.ratios.batch, change.ratios.cached_tokens) if each]
    apart = max(*growth, *(1 / each for each in growth))
    like_load = change.matched_share is not None or apart <= ALIKE_RATIO
    errors = ERRORS_AT_95_PERCENT, ERRORS_AT_99_PERCENT
    middle = _estimate(change, 0, line)
    low, lowest = (_estimate(change, -each, line) for each in errors)
    high, highest = (_estimate(change, each, line) for each in errors)
    ratio, *bounds = (each.ratio(like_load) for each in (middle, low, high))
    result = replace(result, ratio=ratio, ratio_range=(min(bounds), max(bounds)))
    result = replace(result, like_load=like_load)
    load = loads(result.before, result.after)
    finding = difference(ratio, bounds) if like_load else difference(middle.time) + f", {load}"
    finding = (
        f"At like load, a token takes {finding}." if like_load else f"A token takes {finding}."
    )

    def answer(outcome: Outcome, more: str) -> Comparison:
        return replace(result, outcome=outcome, reason=f"{finding} {more}".strip())

    if middle.forward.slower and lowest.ratio(like_load) > 1:
        causes, why = why_slower(_row(middle, change, result), result.before, result.after)
        beyond = "" if like_load else "The load does not explain that. "
        return replace(answer(Outcome.SLOWER, beyond + why), causes=causes)
    if middle.backward.slower and highest.ratio(like_load) < 1:
        return answer(Outcome.FASTER, "")
    if doubt := None if like_load else _doubt_about_load(change.ratios, apart, line):
        return replace(answer(Outcome.INCONCLUSIVE, doubt), ratio=None, ratio_range=None)
    if middle.forward.row is Row.CANNOT_TELL:
        cause = "The engine does not show its contexts, so they may have grown, and dram% shows no "
        return answer(
            Outcome.INCONCLUSIVE, f"{cause}gaps. If the requests were alike, it is slower."
        )
    if high.forward.slower or high.forward.row is Row.CANNOT_TELL:
        return answer(Outcome.INCONCLUSIVE, _how_much_more(result, change.error, line))
    if like_load:
        return answer(Outcome.SAME, f"That is no slower than the tolerance of {percent(line - 1)}.")
    if middle.time <= line and min(growth) > 1 / ALIKE_RATIO:
        return answer(Outcome.SAME, f"That is within {percent(line - 1)}, under more load.")
    note = f"The loads differ, and a slowdown could hide in what the load explains. {_SAME_LOAD}"
    return replace(answer(Outcome.SAME, "The load can explain that."), notes=(*result.notes, note))


def _doubt_about_load(ratios: Figures[float | None], apart: float, line: float) -> str | None:
    if apart > FARTHEST_LOAD_RATIO:
        return f"The loads do not overlap. {_SAME_LOAD}"
    no_slower_under_more = (ratios.batch or 1) >= 1 and (ratios.token_time or 1) <= line
    if ratios.dram and ratios.dram < DRAM_DOWN_RATIO and not no_slower_under_more:
        return f"dram% fell, which may be the load or may be gaps. {_SAME_LOAD}"
    return None


def _row(estimate: _Estimate, change: MeasuredChange, result: Comparison) -> Row:
    row, ratios = estimate.forward.row, change.ratios
    # The table's line for dram% suits the pager's 20%. For less, ask if gaps are most of it.
    if row is Row.MORE_BYTES and (ratios.dram or 1) < (ratios.step_time or estimate.time) ** -0.5:
        row = Row.GAPS
    if row in (Row.GAPS, Row.QUEUED_GAPS):
        return Row.QUEUED_GAPS if _queued(result.before, result.after) else Row.GAPS
    return row


def _queued(before: SideFigures, after: SideFigures) -> bool:
    """Matching like with like hides that the batch grew, so this looks at the whole sides."""
    return (after.batch or 0) > ALIKE_RATIO * (before.batch or math.inf)


def _how_much_more(result: Comparison, error: float, line: float) -> str:
    """An error shrinks with the square root of the time."""
    ratio = result.ratio or 1
    if ratio > line:
        margin = math.log(ratio) / ERRORS_AT_99_PERCENT
    else:
        margin = math.log(line / ratio) / ERRORS_AT_95_PERCENT
    if error >= margin * math.sqrt(_MOST_TIMES_LONGER):
        return f"That is too near the tolerance of {percent(line - 1)} to call."
    shorter = min(result.before.decode_seconds, result.after.decode_seconds)
    needed = length(shorter * max(math.ceil((error / margin) ** 2), 2))
    return (
        f"That is too uncertain for a tolerance of {percent(line - 1)}. "
        f"Measure about {needed} of decode on each side, after the warm-up."
    )
