"""The prefill cost: the seconds that one prompt token adds to an engine's steps.

It is in seconds and not in steps, so that slower steps do not look like more prefill. There are
three ways to know it, and the first that is available is used:

1. From neighbouring periods. The mean step is a decode step plus the cost times the prompt tokens
   in each step, so two periods with the same batch and different prompts give the cost.
2. From the engine's timing of each finished request's prefill, less the steps that it spans.
3. Assumed, from the fastest steps so far and the GPU's ridge point.

A cost that is too low turns prefill into slow decode, and raises a false alert. One that is too
high leaves fewer seconds to judge and reads high, which is the lesser harm.
"""

import math
from collections import deque
from typing import NamedTuple

from gpu_regime.core.decode.estimates import add_estimate, quartiles

# Between A100 (153) and H100 (295).
DEFAULT_RIDGE = 200.0
# The assumed cost is taken to be right within this factor.
ASSUMED_ERROR_FACTOR = 2.0
_FEWEST_ESTIMATES = 5
# On chat traffic, neighbouring periods mostly give a cost within the first of these times. Where
# they give no estimate for the second, the prompts are too even for a cost to come soon.
_LEARNING_SECONDS = 20.0
_LEARNING_PAUSE_SECONDS = 8.0
# The median is believed once its standard error is under this share of it.
_LARGEST_ERROR_SHARE = 0.15
# The prompts of two periods must differ by this share, and by several times as much as their
# batches, because a larger batch also makes a step longer.
_LEAST_PROMPT_CHANGE = 0.1
_PROMPT_OVER_BATCH_CHANGE = 3.0
# Where a prompt counts only when it ends, a scrape in the middle of one moves all of its tokens to
# the next period. A difference of about one prompt may be no more than that.
_FEWEST_PROMPTS_OF_DIFFERENCE = 1.5
# Prompts that would take this many times their period began before it, and the period is no guide.
_OVERFULL_FACTOR = 1.25
# A prompt that takes over the first share of a period is often cut in two by a scrape. Past the
# second, most are, and finished requests give the better cost.
_LONG_PROMPT_SHARE = 0.1
_LONGEST_PROMPT_SHARE = 0.45
# A request's prefill time tells the cost only while most steps have no prompt. Otherwise it is
# simply a few mean steps, whatever part of them the prompts are.
_MOST_PROMPTS_PER_STEP = 0.3
_FEWEST_STEPS = 20
# Each period, the recent sums keep this share of their value.
_KEPT_SHARE = 0.9


class BusyPeriod(NamedTuple):
    """A period that was busy throughout."""

    start: float
    end: float
    steps: float
    step_seconds: float  # with its prompts
    prompt_tokens: float  # in each step
    batch: float


def tokens_worth_a_step(batch: float, ridge: float = DEFAULT_RIDGE) -> float:
    """The prompt tokens that are assumed to take as long as one decode step.

    This was fitted on vLLM with Llama-2-7B on an H100, at batch 1, 32 and 128.
    """
    return ridge / 2 + 2 * batch


class PrefillCost:
    def __init__(self) -> None:
        self.neighbours_cost: float | None = None
        self._requests_cost: float | None = None
        self._assumed_cost = math.inf
        self._highest_cost = math.inf  # that the neighbours allow, before they agree on one
        self._by_neighbours: list[float] = []
        self._by_requests: list[float] = []
        self._estimated_at = deque([-math.inf], maxlen=_FEWEST_ESTIMATES)  # by neighbours
        self._first_prompt_at: float | None = None
        self._latest: BusyPeriod | None = None
        self._periods = 0
        # Recent sums. In the work, each step counts as the prompt tokens that it is worth.
        self._steps = self._prompts = self._tokens = self._busy_seconds = self._work_tokens = 0.0

    def is_being_learnt(self, now: float) -> bool:
        """Whether neighbouring periods may soon give a cost."""
        if self.neighbours_cost is not None or self._first_prompt_at is None:
            return False
        pause = now - max(self._first_prompt_at, self._estimated_at[-1])
        return now - self._first_prompt_at < _LEARNING_SECONDS and pause < _LEARNING_PAUSE_SECONDS

    @property
    def measured(self) -> bool:
        return self.neighbours_cost is not None or self._requests_cost is not None

    @property
    def seconds_per_token(self) -> float | None:
        if self.neighbours_cost is not None:
            return self.neighbours_cost
        if self._requests_cost is not None:
            # After a burst of requests this is far too high, so two weaker signs may bound it.
            assumed = self._assumed_cost
            most = max(assumed / ASSUMED_ERROR_FACTOR, self._highest_cost)
            return min(self._requests_cost, most, assumed * ASSUMED_ERROR_FACTOR)
        return None if self._assumed_cost == math.inf else self._assumed_cost

    @property
    def _prompts_per_step(self) -> float:
        return self._prompts / max(1.0, self._steps)

    def doubt_seconds(self, prefill_seconds: float, steps: float, unsure_seconds: float) -> float:
        """How far off a period's prefill time may be.

        `unsure_seconds` are those of steps that a request's own timing may or may not span.
        """
        if self.neighbours_cost is not None:
            # A scrape cuts a step in two, and all of its prompts count in the second period. Where
            # steps carry many prompts, as under overload, the first would pass for slow decode.
            usual = self.neighbours_cost * self._tokens / max(1.0, self._steps)
            return max(usual / 2, prefill_seconds / max(1.0, steps))
        if self._requests_cost is None:
            return 0.0
        return self._prompts_per_step * prefill_seconds + unsure_seconds

    def count(self, steps: float, prompts: float, prompt_tokens: float) -> None:
        """Call this first for each period."""
        self._steps = _KEPT_SHARE * self._steps + steps
        self._prompts = _KEPT_SHARE * self._prompts + prompts
        self._tokens = _KEPT_SHARE * self._tokens + prompt_tokens

    def holds_its_prompts(self, period: BusyPeriod) -> bool:
        return self._assumed_cost * period.prompt_tokens <= _OVERFULL_FACTOR * period.step_seconds

    def add_period(self, two: BusyPeriod, *, whole_prompts: bool) -> None:
        """Learn from a period that holds its prompts."""
        if self._first_prompt_at is None and two.prompt_tokens:
            self._first_prompt_at = two.start
        one, self._latest = self._latest, two
        if one is None or one.end != two.start or not _differ_in_prompts(one, two):
            return
        more_tokens = two.prompt_tokens - one.prompt_tokens
        prompt = self._tokens / self._prompts if whole_prompts and self._prompts else 0.0
        prompt_seconds = prompt * min(self._requests_cost or 0.0, self._assumed_cost)
        if prompt_seconds > _LONGEST_PROMPT_SHARE * (two.end - two.start):
            return
        if abs(more_tokens) * min(one.steps, two.steps) < _FEWEST_PROMPTS_OF_DIFFERENCE * prompt:
            return
        add_estimate(self._by_neighbours, (two.step_seconds - one.step_seconds) / more_tokens)
        self._estimated_at.append(two.end)
        count = len(self._by_neighbours)
        _, median, high, error = quartiles(self._by_neighbours)
        # An estimate in which a prompt was cut in two is too low.
        cost = high if high * prompt > _LONG_PROMPT_SHARE * (two.end - two.start) else median
        self._highest_cost = cost + 2 * error if count > 1 and median > error else math.inf
        agreed = count >= _FEWEST_ESTIMATES and error < _LARGEST_ERROR_SHARE * median
        # A few estimates can agree by chance, and a median of those and more is never worse.
        if agreed or (self.neighbours_cost is not None and median > 0):
            self.neighbours_cost = cost

    def add_requests(self, at: float, prefill_seconds: float, prompt_tokens: float) -> None:
        """Learn from finished requests, whose steps have been taken out of `prefill_seconds`."""
        if self._prompts_per_step > _MOST_PROMPTS_PER_STEP or self._steps < _FEWEST_STEPS:
            return
        # The two mean steps that were taken out held 2 x prompts_per_step of a prompt. Prompts
        # that arrive at random make up for that by sharing steps, and evenly spaced ones do not.
        # The middle is taken, which may be off by prompts_per_step either way.
        estimate = max(0.0, prefill_seconds) / ((1 - self._prompts_per_step) * prompt_tokens)
        changed = add_estimate(self._by_requests, estimate)
        # Prompts that arrive together each count the others' time too, so the high ones are wrong.
        self._requests_cost = sorted(self._by_requests)[len(self._by_requests) // 3]
        if changed and at - self._estimated_at[0] > _LEARNING_SECONDS:
            # Neighbours give too few estimates in this traffic to follow the change themselves.
            self._by_neighbours, self.neighbours_cost, self._highest_cost = [], None, math.inf

    def assume(
        self, seconds: float, steps: float, tokens: float, batch: float, ridge: float
    ) -> None:
        self._busy_seconds = _KEPT_SHARE * self._busy_seconds + seconds
        work_tokens = tokens + steps * tokens_worth_a_step(batch, ridge)
        self._work_tokens = _KEPT_SHARE * self._work_tokens + work_tokens
        self._periods += 1
        # Once the sums are steady it never rises, so that slower steps do not raise it.
        before = self._assumed_cost if self._periods > _FEWEST_ESTIMATES else math.inf
        self._assumed_cost = min(before, self._busy_seconds / self._work_tokens)


def _differ_in_prompts(one: BusyPeriod, two: BusyPeriod) -> bool:
    # Slower steps change either the prompt tokens in a step or those in a second. Only a change in
    # the prompts themselves moves both.
    per_step = _change(one.prompt_tokens, two.prompt_tokens)
    per_second = _change(one.prompt_tokens / one.step_seconds, two.prompt_tokens / two.step_seconds)
    least = max(
        _LEAST_PROMPT_CHANGE, _PROMPT_OVER_BATCH_CHANGE * abs(_change(one.batch, two.batch))
    )
    same_way = per_step * per_second > 0
    return same_way and abs(per_step) >= least and abs(per_second) >= _LEAST_PROMPT_CHANGE / 2


def _change(old: float, new: float) -> float:
    return (new - old) / max(old, new) if old or new else 0.0
