"""How far one rank's counters moved between two scrapes, and whether they could have."""

from operator import attrgetter
from typing import Any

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

_counters = attrgetter(
    "steps_total",
    "generated_tokens_total",
    "prefill_tokens_total",
    "token_gap_seconds_total",
    "token_gaps_total",
    "finished_total",
    "prefill_seconds_total",
    "decode_seconds_total",
    "first_tokens_total",
    "finished_prefill_seconds_total",
    "finished_prefill_tokens_total",
    "read_bytes_total",
    "prefill_steps_total",
    "preemptions_total",
)


class Deltas(Struct):
    """The rise of each of `_counters`. None for one that the engine does not have."""

    steps: float | None
    tokens: float | None
    prompt_tokens: float | None
    gap_seconds: float | None
    gaps: float | None
    finished: float | None
    prefill_seconds: float | None
    decode_seconds: float | None
    first_tokens: float | None
    finished_prefill_seconds: float | None
    finished_prefill_tokens: float | None
    read_bytes: float | None
    prefill_steps: float | None
    preemptions: float | None
    admitted_tokens: float | None
    new_step: bool  # the gauge of the latest step's length changed
    rough_batch: float | None = None  # where `steps` was set aside, and the batch is small

    @property
    def worked(self) -> bool:
        return bool(self.steps or self.tokens or self.new_step or self.has_prompt)

    @property
    def begun(self) -> float:
        """The requests that had their first token. About as many begin as finish."""
        return (self.finished if self.first_tokens is None else self.first_tokens) or 0.0

    @property
    def decoded_tokens(self) -> float | None:
        """Each request's first token comes from its prefill, and each gap ends in a token."""
        return None if self.tokens is None else max(self.tokens - self.begun, self.gaps or 0.0)

    @property
    def has_prompt(self) -> bool:
        return bool(self.prompt_tokens or self.prefill_seconds)


def deltas_between(before: RankReading, after: RankReading) -> Deltas | None:
    """None when a counter fell, as after a restart."""
    deltas: list[Any] = []
    for old, new in zip(_counters(before), _counters(after), strict=True):
        if old is None or new is None:
            deltas.append(None)
        elif new - old >= _SMALLEST_DELTA:
            deltas.append(new - old)
        elif old - new >= _SMALLEST_DELTA:
            return None
        else:
            deltas.append(0.0)
    # This one is the difference of two counters, so it may dip with no restart.
    old, new = before.admitted_tokens_total, after.admitted_tokens_total
    deltas.append(None if old is None or new is None else max(0.0, new - old))
    deltas.append(before.latest_step_seconds != after.latest_step_seconds)
    found = Deltas(*deltas)
    if after.timing.prompts is not When.AT_FIRST_TOKEN:
        found.first_tokens = None  # they are counted at another moment than the prompts are
    return found


def in_flight(reading: RankReading) -> bool:
    return bool(reading.running or reading.waiting)


def request_steps(after: RankReading, deltas: Deltas) -> float | None:
    """Decode steps, summed over requests, where the counters show them."""
    if deltas.gaps is not None and after.timing.token_gaps is When.EACH_STEP:
        return deltas.gaps
    if deltas.tokens and after.tokens_per_request_step:
        return deltas.tokens / after.tokens_per_request_step
    return None


def timed_step_seconds(after: RankReading, deltas: Deltas) -> float | None:
    """The mean step by the engine's own timing, which has no idle time in it.

    A gap between tokens includes whatever prompts the engine computed meanwhile.
    """
    if deltas.decode_seconds and deltas.steps:
        return deltas.decode_seconds / deltas.steps
    if not (deltas.gaps and deltas.gap_seconds):
        return None
    # Where gaps are counted by the token, speculation puts several in a step.
    return deltas.gap_seconds / deltas.gaps * (after.tokens_per_request_step or 1.0)


def is_impossible(
    seconds: float,
    before: RankReading,
    after: RankReading,
    deltas: Deltas,
    usual_step_seconds: float | None,
) -> bool:
    """Whether the counters rose by more than one scheduler could do in this time."""
    decoded, tokens = request_steps(after, deltas), deltas.tokens
    if decoded is not None and tokens is not None:
        most_tokens = _MOST_TOKENS_PER_REQUEST_STEP * decoded + _TOKEN_MARGIN
        if tokens > most_tokens or decoded > 2 * tokens + _TOKEN_MARGIN:
            return True
    # The fewest steps that explain the counters: the step counter may count each one many times.
    fewest = deltas.steps
    if (made := tokens if decoded is None else decoded) is not None:
        ends = (before.running or 0.0, after.running or 0.0)
        known = all(ends) and seconds <= _BATCH_KNOWN_SECONDS
        by_batch = made / (max(ends) if known else _LARGEST_BATCH)
        fewest = min(fewest, by_batch) if fewest else by_batch
    step_seconds, usual = timed_step_seconds(after, deltas), usual_step_seconds
    # The first gaps after a stall are as long as the stall, and say nothing of the steps since.
    if step_seconds is None or (usual and step_seconds > _LONG_GAP_FACTOR * usual):
        step_seconds = 0.0
    fastest = max(_FASTEST_STEP_SECONDS, (usual or 0.0) / _LARGEST_SPEED_UP)
    step_seconds = max(fastest, min(step_seconds, usual or step_seconds))
    periodic = after.timing.gauges is When.PERIODICALLY
    lag = _PERIODIC_PAGE_LAG_SECONDS if periodic else _PAGE_LAG_SECONDS
    return (fewest or 0.0) * step_seconds > _WORK_FACTOR * seconds + lag
