"""What the engines on a GPU did in one of its intervals, from the periods that overlap it."""

from collections.abc import Sequence

from msgspec import Struct

from gpu_regime.core.decode.periods import ScrapePeriod
from gpu_regime.core.decode.records import TokenTotals
from gpu_regime.core.sums import total

_ROUNDING_SECONDS = 1e-6


class IntervalWork(Struct):
    known_seconds: float = 0.0
    busy_seconds: float = 0.0
    decode_seconds: float = 0.0
    prefill_seconds: float = 0.0
    reading_seconds: float = 0.0  # as in a period
    steps: float = 0.0
    whole: bool = False  # busy throughout
    judged: bool = False  # the decode time is known well enough to divide a DRAM reading by
    idle: bool = False  # known to have had nothing to do throughout
    totals: TokenTotals | None = None


def of_ranks(
    periods: Sequence[ScrapePeriod], ranks: int, start: float, end: float, slack_seconds: float
) -> IntervalWork:
    """The mean rank. Nothing says which GPU a rank is on, so all must be at work to be judged.

    Scrapes and GPU samples are never quite in step: `slack_seconds` at each end is forgiven.
    """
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
