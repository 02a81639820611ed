"""What the engines on a GPU did in one of its intervals, from the periods that overlap it."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from gpu_regime.core.decode.periods import ScrapePeriod
from gpu_regime.core.decode.records import BATCH_BUCKETS, UNKNOWN_BATCH, TokenTotals
from gpu_regime.core.sums import total

# A scrape lands up to about 100 ms from the GPU's sample (llama.cpp answers between two steps).
_SLACK_SHARE = 0.1
_MOST_SLACK_SECONDS = 0.25
_ROUNDING_SECONDS = 1e-6


class Interval(NamedTuple):
    """The time between two samples of the GPUs. After time that was not watched, it is empty."""

    start: float
    end: float
    slack_seconds: float  # forgiven at each end, as scrapes and samples are never quite in step


def interval_between(start: float, end: float) -> Interval:
    return Interval(start, end, min(_SLACK_SHARE * (end - start), _MOST_SLACK_SECONDS))


class IntervalWork(Struct, dict=True):
    known_seconds: float = 0.0
    busy_seconds: float = 0.0
    decode_seconds: float = 0.0
    reading_seconds: float = 0.0  # as in a period
    prefill_seconds: float = 0.0
    steps: float = 0.0
    whole: bool = False  # busy throughout
    judged: bool = False  # the decode time is known well enough to divide a DRAM reading by
    idle: bool = False  # known to have had nothing to do throughout
    totals: TokenTotals | None = None

    @cached_property
    def batch_label(self) -> str:
        if self.totals is None:
            return UNKNOWN_BATCH
        batch = (self.totals.request_seconds or 0.0) / self.totals.seconds
        return next(label for label, largest in BATCH_BUCKETS.items() if batch < largest + 0.5)


def of_ranks(periods: Sequence[ScrapePeriod], ranks: int, interval: Interval) -> IntervalWork:
    """The mean rank. Nothing says which GPU a rank is on, so all must be at work to be judged."""
    start, end, slack_seconds = interval
    work = IntervalWork(whole=True, judged=True, idle=True)
    covered = timed = tokens = request_seconds = request_steps = 0.0
    cached: float | None = None
    for period in periods:
        overlap = (min(end, period.end) - max(start, period.start)) / ranks
        if overlap <= 0:
            continue
        part = overlap / period.seconds
        decode, steps = part * period.decode_seconds, part * period.steps
        work.known_seconds += overlap
        work.busy_seconds += part * period.busy_seconds
        work.prefill_seconds += part * period.prefill_seconds
        work.decode_seconds += decode
        work.reading_seconds += part * period.reading_seconds
        work.steps += steps
        if decode and period.timed:
            timed += decode
            request_seconds += decode * period.batch
            request_steps += steps * period.batch
            tokens += steps * period.batch * (period.tokens_per_request_step or 1.0)
            if period.context_tokens is not None:
                cached = (cached or 0.0) + decode * period.batch * period.context_tokens
        inner = min(end - slack_seconds, period.end) - max(start + slack_seconds, period.start)
        if inner > 0:
            covered += inner / ranks
            # Nothing says where in a period its idle time was, so it must lie inside the interval.
            inside = start - slack_seconds <= period.start and period.end <= end + slack_seconds
            work.whole &= period.whole
            work.judged &= period.judged and (period.whole or (inside and ranks == 1))
            work.idle &= not (period.busy_seconds or period.steps)
    if covered < end - start - 2 * slack_seconds - _ROUNDING_SECONDS or not periods:
        work.whole = work.judged = work.idle = False
    if timed:
        work.totals = TokenTotals(timed, tokens, request_seconds, request_steps, cached)
    return work


def of_engines(engines: Sequence[IntervalWork]) -> IntervalWork:
    """A GPU has one DRAM reading, so each engine on it must be at work throughout, or idle."""
    working = [each for each in engines if not each.idle]
    if len(working) <= 1:
        return (working or engines or [IntervalWork()])[0]
    busy = max(each.busy_seconds for each in working)
    prefill = max(each.prefill_seconds for each in working)
    decode = min(max(each.decode_seconds for each in working), busy - prefill)
    return IntervalWork(
        known_seconds=min(each.known_seconds for each in working),
        busy_seconds=busy,
        decode_seconds=decode,
        reading_seconds=decode,
        prefill_seconds=prefill,
        steps=sum(each.steps for each in working),
        whole=all(each.whole for each in working),
        judged=all(each.whole and each.judged for each in working),
        totals=total([each.totals for each in working], None),
    )
