"""A period is the time between two scrapes of one rank. It is decode, prefill and idle time."""

from msgspec import Struct

from gpu_regime.core.decode.deltas import Deltas, in_flight, request_steps, timed_step_seconds
from gpu_regime.core.engines import RankReading, When

# dram% divides by the share of the time that was decode, and so magnifies any error in that share:
# at this much prefill, a cost that is 5% off moves dram% by a tenth.
MOST_PREFILL_SHARE = 2 / 3
# The same limit while the cost of prompts is only assumed, and may be off by half.
MOST_ASSUMED_PREFILL_SHARE = 0.2
# A period is not judged if doubt about its prefill could move dram% by more than this share.
_MOST_DOUBT_SHARE = 0.125
# A scrape and a GPU sample are up to 100 ms apart, and where work starts or stops in that time the
# two disagree. With more idle time than this, that error is too large a part of the rest.
MOST_IDLE_SHARE = 3 / 8
# Where every request may have left between two scrapes, steps must account for this much of the
# time. The rest allows for the steps that the scrapes cut in two.
_FILLED_SHARE = 0.95
# With requests in flight, steps that account for less than this mean that a long one is under way.
_COVERED_SHARE = 0.8
# The mean gap between tokens is a mean over requests, so large batches weigh more in it. It stands
# for the mean step while the batch stays within this factor, or is too small to change the step.
_STEADY_BATCH_FACTOR = 2.0
_SMALL_BATCH = 8
# With fewer, the step that a scrape cuts in two is over a tenth of the decode time.
_FEWEST_STEPS_BESIDE_IDLE = 10


class ScrapePeriod(Struct):
    """Not frozen: a prompt that is reported late is charged to the periods that it took."""

    start: float
    end: float
    busy_seconds: float = 0.0  # with requests in flight
    prefill_seconds: float = 0.0  # the part of that which prompts added
    doubt_seconds: float = 0.0  # how far off that may be, where the cost has a known weakness
    steps: float = 0.0  # that decoded something
    prefill_steps: float = 0.0  # that computed only prompts
    batch: float = 0.0
    whole: bool = False  # busy throughout
    timed: bool = False  # busy_seconds rests on the engine's own timing, or on `whole`
    exact: bool = False  # and is known well enough to divide a DRAM reading by
    cost_assumed: bool = False  # of its prompts
    tokens_to_cost_again: float = 0.0  # its prompt tokens, while a better cost for them may come
    has_prompt: bool = False  # the engine reported one
    shares_prompt: bool = False  # with another period; the usual step decided how it was split
    may_hide_prompt: bool = False  # it may hold part of one that is not reported yet
    tokens_per_request_step: float | None = None
    context_tokens: float | None = None
    read_bytes: float | None = None

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def decode_seconds(self) -> float:
        return self.busy_seconds - self.prefill_seconds if self.steps else 0.0

    @property
    def reading_seconds(self) -> float:
        """The time in which the weights were being read: every step reads them once."""
        if not self.steps:
            return 0.0
        decode = self.busy_seconds - self.prefill_seconds
        shared = self.prefill_steps * decode / self.steps
        return decode + min(self.prefill_seconds, shared)

    @property
    def prefill_is_guessed(self) -> bool:
        most = MOST_ASSUMED_PREFILL_SHARE * self.busy_seconds
        return self.cost_assumed and self.prefill_seconds > most

    @property
    def judged(self) -> bool:
        if not (self.exact and self.steps) or self.prefill_is_guessed:
            return False
        if self.doubt_seconds > _MOST_DOUBT_SHARE * self.decode_seconds:
            return False
        return self.prefill_seconds <= MOST_PREFILL_SHARE * self.busy_seconds


def steps_and_batch(before: RankReading, after: RankReading, deltas: Deltas) -> tuple[float, float]:
    """The steps that decoded something, and how many requests each decoded."""
    first, last = before.running or after.running or 1.0, after.running or before.running or 1.0
    running = deltas.rough_batch or max(1.0, (first + last) / 2)
    decoded = request_steps(after, deltas)
    if decoded == 0 or deltas.tokens == 0:
        return 0.0, 0.0
    if deltas.steps is None:
        return (decoded or deltas.tokens or 0.0) / running, running
    if decoded is None or not deltas.steps:
        return deltas.steps, running
    # A step that only gave a first token has no gap.
    steps = min(deltas.steps, decoded)
    return steps, decoded / steps


def count_steps(
    period: ScrapePeriod,
    before: RankReading,
    after: RankReading,
    deltas: Deltas,
    prefill_seconds: float,
) -> None:
    """Fill in what was decoded in a period in which counters moved."""
    period.steps, period.batch = steps_and_batch(before, after, deltas)
    if sampled_seconds := sampled_step_seconds(before, after):
        period.steps = max(1.0, (period.seconds - prefill_seconds) / sampled_seconds)
    period.has_prompt, period.read_bytes = deltas.has_prompt, deltas.read_bytes
    # An engine's own timing of its prefill covers at least one pass over the weights.
    period.prefill_steps = deltas.prefill_steps or float(bool(deltas.prefill_seconds))
    period.tokens_per_request_step = after.tokens_per_request_step
    if deltas.decoded_tokens and deltas.gaps and after.timing.token_gaps is When.EACH_STEP:
        period.tokens_per_request_step = deltas.decoded_tokens / deltas.gaps
    if after.cached_tokens and after.running:
        period.context_tokens = after.cached_tokens / max(1.0, after.running)


def divide_time(
    period: ScrapePeriod,
    before: RankReading,
    after: RankReading,
    deltas: Deltas,
    *,
    prefill_seconds: float,
    never_empty: bool,
    usual_step_seconds: float | None,
) -> None:
    """Fill in how long the engine was busy. `prefill_seconds` is the cost of its new prompts."""
    seconds, timing = period.seconds, after.timing
    step_seconds = timed_step_seconds(after, deltas) if period.steps else None
    running = bool(before.running and after.running)
    if step_seconds is None:
        period.whole = period.timed = period.exact = running and never_empty
        work = period.steps * (usual_step_seconds or 0.0) + prefill_seconds
    else:
        # A step that only gave a first token is part of its prompt's prefill.
        if deltas.prefill_steps is None and deltas.steps and deltas.steps > period.steps:
            period.prefill_steps = min(deltas.steps - period.steps, deltas.first_tokens or 1.0)
            period.prefill_seconds = period.prefill_steps * step_seconds
        # Gaps hold the prompts that were computed beside decode: the larger the batch, the more.
        beside = 1.0 if deltas.decode_seconds else 1 / max(1.0, period.batch)
        work = period.steps * step_seconds + period.prefill_seconds + beside * prefill_seconds
        steady = deltas.decode_seconds is not None or _is_steady(before, after, period.batch)
        # A step that is still under way gets the benefit of the doubt, unless requests have left.
        under_way = step_seconds if never_empty else 0.0
        filled = steady and work + under_way >= _FILLED_SHARE * seconds
        period.whole = running and (never_empty or filled)
        period.timed = True
        if period.whole:
            covered = work + under_way >= _COVERED_SHARE * seconds
            period.exact = covered or deltas.prefill_seconds is not None
        else:
            counted = deltas.steps is not None and period.steps >= _FEWEST_STEPS_BESIDE_IDLE
            current = timing.token_gaps is timing.gauges is When.EACH_STEP
            mostly_busy = work >= (1 - MOST_IDLE_SHARE) * seconds
            period.exact = steady and counted and current and mostly_busy
    ends = in_flight(before) + in_flight(after)
    if period.whole or (ends == 2 and never_empty):
        period.busy_seconds = seconds
    elif not (step_seconds or usual_step_seconds) or timing.gauges is When.AT_REQUEST_END:
        # With nothing to time the work by, half of the period is least wrong.
        period.busy_seconds = min(seconds, max(seconds * max(ends, 1) / 2, prefill_seconds))
    else:
        period.busy_seconds = min(seconds, work)
    if not period.steps:
        period.prefill_seconds = period.busy_seconds


def was_never_empty(before: RankReading, after: RankReading, deltas: Deltas) -> bool:
    """Whether the counts alone show that the engine had a request at every moment."""
    if before.waiting and after.waiting:
        return True
    running = before.running or 0.0
    if deltas.finished is not None:
        # A client that disconnects is not counted as finished, but it leaves the running ones.
        left = (deltas.first_tokens or 0.0) + running - (after.running or 0.0)
        return max(deltas.finished, left) < running
    if after.timing.token_gaps is When.AT_REQUEST_END and deltas.gaps is not None:
        return deltas.gaps == 0
    # An idle gap ends with a new request, and so with a prompt.
    prompt = deltas.prefill_seconds if deltas.prompt_tokens is None else deltas.prompt_tokens
    return after.timing.prompts is not When.AT_REQUEST_END and not deltas.gaps and prompt == 0


def sampled_step_seconds(before: RankReading, after: RankReading) -> float | None:
    """For an engine that counts no steps, and shows how long the latest took."""
    if after.latest_step_seconds is None:
        return None
    ends = [each for each in (before, after) if (each.latest_step_seconds or 0) > 1e-6]
    ends = [each for each in ends if not each.prefilling] or ends
    return sum(each.latest_step_seconds or 0.0 for each in ends) / len(ends) if ends else None


def _is_steady(before: RankReading, after: RankReading, batch: float) -> bool:
    batches = (before.running or 0.0, after.running or 0.0, batch)
    return max(batches) <= max(_SMALL_BATCH, _STEADY_BATCH_FACTOR * min(batches) + 1)
