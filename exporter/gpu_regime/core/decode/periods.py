"""A period is the time between two scrapes of one rank. It is decode, prefill and idle time."""

from msgspec import Struct

from gpu_regime.core.decode.deltas import Deltas
from gpu_regime.core.engines import When

# dram% divides by the share of the time that was decode, and so magnifies any error in that share:
# at this much prefill, a cost that is 5% off moves dram% by a tenth.
MOST_PREFILL_SHARE = 2 / 3
# The same limit while the cost of prompts is only assumed, and may be off by half.
MOST_ASSUMED_PREFILL_SHARE = 0.2
# A period is not judged if doubt about its prefill could move dram% by more than this share.
MOST_DOUBT_SHARE = 0.125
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
    mean_step_seconds: float = 0.0  # with its prompts. This and the next are for learning the cost
    step_prompt_tokens: float = 0.0  # in each step
    never_empty: bool = False  # by the counts of requests
    whole: bool = False  # busy throughout, by those counts or by the time of its steps
    timed: bool = False  # busy_seconds rests on the engine's own timing, or on `whole`
    exact: bool = False  # and is known well enough to divide a DRAM reading by
    cost_assumed: bool = False  # of its prompts
    tokens_to_cost_again: float = 0.0  # its prompt tokens, while a better cost for them may come
    has_prompt: bool = False  # the engine reported one
    has_long_prompt: bool = False  # too long for one cost a token to give its time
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
        if self.doubt_seconds > MOST_DOUBT_SHARE * self.decode_seconds:
            return False
        return self.prefill_seconds <= MOST_PREFILL_SHARE * self.busy_seconds

    def settle_cost(self) -> None:
        """Its prefill no longer rests on the cost that its prompts were first given."""
        self.tokens_to_cost_again, self.doubt_seconds, self.cost_assumed = 0.0, 0.0, False

    def count_steps(self, deltas: Deltas, running: float) -> None:
        """Fill in what was decoded. `running` stands for the batch where no counters give it."""
        after, decoded = deltas.after, deltas.request_steps
        if decoded == 0 or deltas.generated_tokens == 0:
            self.steps = self.batch = 0.0
        elif deltas.steps is None:
            self.steps, self.batch = (decoded or deltas.generated_tokens or 0.0) / running, running
        elif decoded is None or not deltas.steps:
            self.steps, self.batch = deltas.steps, running
        else:
            # A step that only gave a first token has no gap.
            self.steps = min(deltas.steps, decoded)
            self.batch = decoded / self.steps
        self.has_prompt, self.read_bytes = deltas.has_prompt, deltas.read_bytes
        # An engine's own timing of its prefill covers at least one pass over the weights.
        self.prefill_steps = deltas.prefill_steps or float(bool(deltas.prefill_seconds))
        self.tokens_per_request_step = after.tokens_per_request_step
        if deltas.token_gaps and deltas.times_each_step and (tokens := deltas.decoded_tokens):
            self.tokens_per_request_step = tokens / deltas.token_gaps
        if after.running and (cached := after.cached_tokens):
            self.context_tokens = cached / max(1.0, after.running)

    def divide_time(self, deltas: Deltas, prefill_seconds: float, usual_step: float) -> None:
        """Fill in how long the engine was busy, given the cost of its new prompts."""
        seconds, timing, running = self.seconds, deltas.after.timing, all(deltas.running)
        if sampled_seconds := deltas.sampled_step_seconds:
            self.steps = max(1.0, (seconds - prefill_seconds) / sampled_seconds)
        step_seconds = deltas.step_seconds if self.steps else None
        if step_seconds is None:
            self.whole = self.timed = self.exact = running and self.never_empty
            work = self.steps * usual_step + prefill_seconds
        else:
            # A step that only gave a first token is part of its prompt's prefill.
            if deltas.prefill_steps is None and deltas.steps and deltas.steps > self.steps:
                self.prefill_steps = min(deltas.steps - self.steps, deltas.prompts or 1.0)
                self.prefill_seconds = self.prefill_steps * step_seconds
            # Gaps hold the prompts that ran beside decode: the larger the batch, the more.
            beside = 1.0 if deltas.decode_seconds else 1 / max(1.0, self.batch)
            work = self.steps * step_seconds + self.prefill_seconds + beside * prefill_seconds
            steady = deltas.decode_seconds is not None or _is_steady(*deltas.running, self.batch)
            filled = steady and work >= _FILLED_SHARE * seconds
            self.whole, self.timed = running and (self.never_empty or filled), True
            counted = deltas.steps is not None and self.steps >= _FEWEST_STEPS_BESIDE_IDLE
            current = timing.token_gaps is timing.gauges is When.EACH_STEP
            mostly_busy = work >= (1 - MOST_IDLE_SHARE) * seconds
            self.exact = steady and counted and current and mostly_busy
            if self.whole:
                # The step that the scrape cut in two gets the benefit of the doubt.
                covered = work + step_seconds >= _COVERED_SHARE * seconds
                self.exact = covered or deltas.prefill_seconds is not None
        ends = bool(deltas.before.in_flight) + bool(deltas.after.in_flight)
        if self.whole or (ends == 2 and self.never_empty):
            work = seconds
        elif not (step_seconds or usual_step):
            # With nothing to time the work by, half of the period is least wrong.
            work = max(seconds * max(ends, 1) / 2, prefill_seconds)
        self.busy_seconds = min(seconds, work)
        if not self.steps:
            self.prefill_seconds = self.busy_seconds


def _is_steady(*batches: float) -> bool:
    return max(batches) <= max(_SMALL_BATCH, _STEADY_BATCH_FACTOR * min(batches) + 1)
