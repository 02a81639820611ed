"""How one rank's figures moved between two scrapes, what that shows, and whether it can be true."""

from operator import attrgetter

from msgspec import Struct

from gpu_regime.core.engines import RankReading, When

# Less than this is rounding in the page's text, and nothing to divide by.
_SMALLEST_DELTA = 1e-6
# Steps may seem to take this many times the time that passed, plus the seconds by which a loaded
# server's page can trail its scheduler. More than that is a contradiction.
_WORK_FACTOR = 2.0
_PAGE_LAG_SECONDS = 3.0
_PERIODIC_PAGE_LAG_SECONDS = 30.0  # Ray publishes every 10 s by default
# No release makes steps this much faster at once.
_LARGEST_SPEED_UP = 10.0
_FASTEST_STEP_SECONDS = 0.0002
# Token gaps this many times the usual step are taken to hold a stall.
_LONG_GAP_FACTOR = 4.0
# Between scrapes further apart, the batch may have been far larger than at either.
_BATCH_KNOWN_SECONDS = 5.0
_LARGEST_BATCH = 1024
# Speculation gives a request a handful of tokens in a step. The margin is for a page whose series
# were not all read at one instant.
_MOST_TOKENS_PER_REQUEST_STEP = 64
_TOKEN_MARGIN = 10_000


class Deltas(Struct):
    """Each figure is the rise of the reading's `_total` of that name, or None if it has none."""

    seconds: float
    before: RankReading
    after: RankReading
    admitted_tokens: float | None
    steps: float | None
    generated_tokens: float | None
    prefill_tokens: float | None
    token_gap_seconds: float | None
    token_gaps: float | None
    finished: float | None
    prefill_seconds: float | None
    decode_seconds: float | None
    prefill_steps: float | None
    first_tokens: float | None
    first_token_seconds: float | None
    finished_prefill_seconds: float | None
    finished_prefill_tokens: float | None
    finished_prompt_tokens: float | None
    finished_output_tokens: float | None
    finished_decode_seconds: float | None
    prefix_hit_tokens: float | None
    prefix_query_tokens: float | None
    preemptions: float | None
    read_bytes: float | None

    @property
    def has_prompt(self) -> bool:
        return bool(self.prefill_tokens or self.prefill_seconds)

    @property
    def worked(self) -> bool:
        new_step = self.before.latest_step_seconds != self.after.latest_step_seconds
        return bool(self.steps or self.generated_tokens or new_step or self.has_prompt)

    @property
    def running(self) -> tuple[float, float]:
        return self.before.running or 0.0, self.after.running or 0.0

    @property
    def times_each_step(self) -> bool:
        return self.after.timing.token_gaps is When.EACH_STEP

    @property
    def prompts(self) -> float | None:
        """The requests that had their first token, where they count along with their prompts."""
        return self.first_tokens if self.after.timing.prompts is When.AT_FIRST_TOKEN else None

    @property
    def begun(self) -> float:
        """About as many requests begin as finish."""
        return (self.finished if self.prompts is None else self.prompts) or 0.0

    @property
    def decoded_tokens(self) -> float | None:
        """Each request's first token comes from its prefill, and each gap ends in a token."""
        tokens = self.generated_tokens
        return None if tokens is None else max(tokens - self.begun, self.token_gaps or 0.0)

    @property
    def request_steps(self) -> float | None:
        """Decode steps, summed over requests, where the counters show them."""
        if self.token_gaps is not None and self.times_each_step:
            return self.token_gaps
        if self.generated_tokens and self.after.tokens_per_request_step:
            return self.generated_tokens / self.after.tokens_per_request_step
        return None

    @property
    def step_seconds(self) -> float | None:
        """The mean step by the engine's own timing: without idle time, and with its prompts."""
        if self.decode_seconds and self.steps:
            return self.decode_seconds / self.steps
        gaps, seconds = self.token_gaps, self.token_gap_seconds
        if not (gaps and seconds):
            return None
        may_have_resumed = self.after.preemptions_total and (
            self.before.waiting or self.preemptions
        )
        if may_have_resumed and self.times_each_step:
            # A preempted request's wait is in its next gap, but those that ran had only this time.
            batch = max(gaps / self.steps if self.steps else 1.0, min(self.running))
            seconds = min(seconds, batch * self.seconds)
        # Where gaps are counted by the token, speculation puts several in a step.
        return seconds / gaps * (self.after.tokens_per_request_step or 1.0)

    @property
    def sampled_step_seconds(self) -> float | None:
        """For an engine that counts no steps, and shows how long the latest took."""
        if self.after.latest_step_seconds is None:
            return None
        ends = [
            x for x in (self.before, self.after) if (x.latest_step_seconds or 0) > _SMALLEST_DELTA
        ]
        ends = [each for each in ends if not each.prefilling] or ends
        return sum(each.latest_step_seconds or 0.0 for each in ends) / len(ends) if ends else None

    @property
    def never_empty(self) -> bool:
        """Whether the counts show that some request was running at every moment."""
        (first, last), timing = self.running, self.after.timing
        if self.finished is not None:
            # A client that disconnects is not counted as finished, but it leaves the running ones.
            return max(self.finished, (self.prompts or 0.0) + first - last) < first
        if timing.token_gaps is When.AT_REQUEST_END and self.token_gaps is not None:
            return self.token_gaps == 0
        # An idle gap ends with a new request, and so with a prompt.
        prompt = self.prefill_seconds if self.prefill_tokens is None else self.prefill_tokens
        return timing.prompts is not When.AT_REQUEST_END and not self.token_gaps and prompt == 0

    def own(self, of_front_end: float | None) -> float | None:
        """This rank's share of a figure that may be counted for several together."""
        return of_front_end and self.after.front_end_share * of_front_end

    def is_impossible(self, usual: float) -> bool:
        """Whether the counters rose by more than a scheduler with the `usual` step could do."""
        decoded, tokens = self.request_steps, self.generated_tokens
        if decoded is not None and tokens is not None:
            most_tokens = _MOST_TOKENS_PER_REQUEST_STEP * decoded + _TOKEN_MARGIN
            if tokens > most_tokens or decoded > 2 * tokens + _TOKEN_MARGIN:
                return True
        # The fewest steps that explain the counters: the step counter may count each many times.
        fewest = self.steps
        if (made := tokens if decoded is None else decoded) is not None:
            known = all(self.running) and self.seconds <= _BATCH_KNOWN_SECONDS
            by_batch = made / (max(self.running) if known else _LARGEST_BATCH)
            fewest = min(fewest, by_batch) if fewest else by_batch
        step_seconds = self.step_seconds
        # The first gaps after a stall are as long as the stall, and say nothing of the steps since.
        if step_seconds is None or (usual and step_seconds > _LONG_GAP_FACTOR * usual):
            step_seconds = 0.0
        fastest = max(_FASTEST_STEP_SECONDS, usual / _LARGEST_SPEED_UP)
        step_seconds = max(fastest, min(step_seconds, usual or step_seconds))
        periodic = self.after.timing.gauges is When.PERIODICALLY
        lag = _PERIODIC_PAGE_LAG_SECONDS if periodic else _PAGE_LAG_SECONDS
        return (fewest or 0.0) * step_seconds > _WORK_FACTOR * self.seconds + lag


_totals = attrgetter(*(f"{name}_total" for name in Deltas.__struct_fields__[3:]))


def deltas_between(seconds: float, before: RankReading, after: RankReading) -> Deltas | None:
    """None when a counter fell, as after a restart."""
    rises: list[float | None] = []
    for old, new in zip(_totals(before), _totals(after), strict=True):
        if old is None or new is None:
            rises.append(None)
        elif new - old >= _SMALLEST_DELTA:
            rises.append(new - old)
        elif old - new >= _SMALLEST_DELTA and rises:
            return None
        else:
            # The first is the difference of two counters, so it may dip with no restart.
            rises.append(0.0)
    return Deltas(seconds, before, after, *rises)
