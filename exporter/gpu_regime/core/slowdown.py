"""Whether decode has become slower at like load, and why.

The alert rules are generated from the figures and lines here, and a test holds their PromQL to
`judge`. docs/how-it-works/slowdown.md explains the table.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import Generic, TypeVar

from msgspec import Struct, structs

from gpu_regime.core.decode.records import TokenTotals

_T = TypeVar("_T")

# The lines are judgements, checked on simulated traffic. Each is a ratio to the baseline.
# Halfway between noise of 10%, which must be quiet, and steps 30% slower, which must not.
SLOWER_RATIO = 1.2
# Within this, two loads or two step times are alike.
ALIKE_RATIO = 1.1
# Steps 20% slower for the same bytes leave 0.83, so any slowdown from gaps is under this.
DRAM_DOWN_RATIO = 0.87
# A step grows more slowly than its load, since the weights are read once whatever the batch. The
# steepest healthy case is a mixture of experts at a small batch, with about this exponent.
STEEPEST_LOAD_EXPONENT = 0.75
# With dram% unchanged, only this much more batch for this few more tokens a second shows a queue.
QUEUED_BATCH_RATIO = 1.75
NO_MORE_TOKENS_RATIO = 1.05
# The table is checked up to four times the traffic, which is about five times the batch. Beyond
# this ratio of loads, a gate does not pass what the table finds harmless.
FARTHEST_LOAD_RATIO = 6.0
# Decode's intensity is about its batch, and the lowest ridge (H20) is 37 FLOPs a byte. Under this
# batch, busy pipes come from prefill.
LEAST_COMPUTE_BOUND_BATCH = 12


class Row(StrEnum):
    """A row of the table."""

    GAPS = "gaps"
    MORE_BYTES = "more_bytes"
    FEWER_TOKENS = "fewer_tokens"
    QUEUED_GAPS = "queued_gaps"
    SLOWER_STEPS = "slower_steps"
    TRAFFIC = "traffic"
    CANNOT_TELL = "cannot_tell"
    FASTER = "faster"
    SAME = "same"


# The rows that mean "slower", in the order in which they are tried.
SLOWER_ROWS = (Row.FEWER_TOKENS, Row.QUEUED_GAPS, Row.GAPS, Row.MORE_BYTES, Row.SLOWER_STEPS)
MEANINGS = {
    Row.GAPS: "gaps: dram% fell at like load, as in eager mode or a host stall",
    Row.MORE_BYTES: "more bytes: dram% held, as when quantisation is lost",
    Row.FEWER_TOKENS: "fewer tokens a step: steps are as fast, as when speculation dies",
    Row.QUEUED_GAPS: "gaps, and the queue made the batch: dram% fell, for no more tokens a second",
    Row.SLOWER_STEPS: "slower steps: there is no dram% to tell gaps from more bytes",
    Row.TRAFFIC: "traffic: a larger batch or context can explain it",
    Row.CANNOT_TELL: "cannot tell: the engine does not show its contexts, which may have grown",
    Row.FASTER: "faster",
    Row.SAME: "no change",
}


class Figures(Struct, Generic[_T], frozen=True):
    """The five figures of decode, or something about each, such as its ratio to a baseline."""

    token_time: _T
    step_time: _T
    batch: _T
    cached_tokens: _T  # of the whole batch
    dram: _T


# A figure is the first sum over the second.
QUOTIENTS = Figures(
    token_time=("request_seconds", "tokens"),
    step_time=("request_seconds", "request_steps"),
    batch=("request_seconds", "seconds"),
    cached_tokens=("cached_token_seconds", "seconds"),
    dram=("dram_seconds", "judged_seconds"),
)


class Bucket(Struct, frozen=True):
    """Sums over the decode in one batch-size bucket."""

    totals: TokenTotals
    judged_seconds: float = 0.0  # in which dram% is known and the GPU is not compute-bound
    dram_seconds: float = 0.0

    def parts(self, quotient: tuple[str, str]) -> tuple[float, float] | None:
        top, bottom = (getattr(self.totals, name, getattr(self, name, None)) for name in quotient)
        return (top, bottom) if top and bottom else None


class Finding(Struct, frozen=True):
    row: Row
    ratio: float | None  # time per token over the baseline's, less what the load may explain

    @property
    def slower(self) -> bool:
        return self.row in SLOWER_ROWS


def change(before: Mapping[str, Bucket], after: Mapping[str, Bucket]) -> Figures[float | None]:
    """Each figure over its baseline, bucket by bucket, so that a shift between them is no change.

    A bucket with no baseline is held to the smallest batch seen if it is under that, and else to
    the largest.
    """

    def figure(bucket: Bucket | None, quotient: tuple[str, str]) -> float | None:
        parts = bucket.parts(quotient) if bucket else None
        return parts[0] / parts[1] if parts else None

    def batch(bucket: Bucket) -> float:
        return figure(bucket, QUOTIENTS.batch) or 0.0

    seen = sorted(filter(batch, before.values()), key=batch)

    def stand_in(bucket: Bucket) -> Bucket | None:
        return seen[0 if batch(bucket) < batch(seen[0]) else -1] if seen else None

    def ratio(quotient: tuple[str, str]) -> float | None:
        actual = expected = 0.0
        for label, bucket in after.items():
            usual = figure(before.get(label), quotient) or figure(stand_in(bucket), quotient)
            if usual and (parts := bucket.parts(quotient)):
                actual += parts[0]
                expected += parts[1] * usual
        return actual / expected if expected else None

    return Figures(*(ratio(getattr(QUOTIENTS, name)) for name in QUOTIENTS.__struct_fields__))


def judge(ratios: Figures[float | None], slower_ratio: float = SLOWER_RATIO) -> Finding:
    """The row of the table for these ratios to the baseline."""
    time, batch = ratios.token_time, ratios.batch
    if time is None or batch is None:
        return Finding(Row.CANNOT_TELL, None)
    load = max(batch, ratios.cached_tokens or 0)
    step = ratios.step_time or time
    dram_down = ratios.dram is not None and ratios.dram < DRAM_DOWN_RATIO
    context_known = ratios.cached_tokens is not None

    # At most, a step grows in proportion to its load. And load explains only a longer step.
    explained = max(step, 1)
    if context_known or dram_down:
        explained = min(explained, max(load / ALIKE_RATIO, 1))
    # At a fixed request rate slower steps make the batch, and then the batch explains nothing.
    queued = (dram_down and time > min(load / ALIKE_RATIO, load**STEEPEST_LOAD_EXPONENT)) or (
        context_known
        and ratios.dram is not None
        and batch > QUEUED_BATCH_RATIO
        and time > load / NO_MORE_TOKENS_RATIO
    )
    ratio = time if queued else time / explained

    if ratio > slower_ratio:
        return Finding(_cause(time / step, step, batch, ratios.dram), ratio)
    if time > slower_ratio:
        by_load = time <= slower_ratio * max(load / ALIKE_RATIO, 1)
        return Finding(Row.TRAFFIC if by_load else Row.CANNOT_TELL, ratio)
    return Finding(Row.FASTER if time < 1 / slower_ratio else Row.SAME, ratio)


def without_drift(ratios: Figures[float | None]) -> Figures[float | None]:
    """Ratios to a baseline from another time of day, whose requests had other text.

    How many speculated tokens are accepted depends on the text. A fall that is too small to count
    by itself is therefore traffic, and is not added to a change in the steps.
    """
    time, step = ratios.token_time, ratios.step_time
    if time and step and step < time <= step * SLOWER_RATIO:
        return structs.replace(ratios, token_time=step)
    return ratios


def against_baseline(baseline: Mapping[str, Bucket], now: Mapping[str, Bucket]) -> Finding:
    """What GpuDecodeSlower finds."""
    return judge(without_drift(change(baseline, now)))


def _cause(steps_per_token: float, step: float, batch: float, dram: float | None) -> Row:
    if steps_per_token > step:
        return Row.FEWER_TOKENS
    if dram is None:
        return Row.SLOWER_STEPS
    if dram >= DRAM_DOWN_RATIO:
        return Row.MORE_BYTES
    return Row.QUEUED_GAPS if batch > ALIKE_RATIO else Row.GAPS
