"""The seconds that one prompt token adds to an engine's steps.

It is in seconds and not in steps, so that slower steps do not look like more prefill. There are
three ways to know it, and the first that is available is used:

1. From neighbouring periods. The mean step is a decode step plus the price times the prompt tokens
   in each step, so two periods with the same batch and different prompts give the price.
2. From the engine's timing of each finished request's prefill, less the steps that it spans.
3. Assumed, from the fastest steps so far and the GPU's ridge point.
"""

import math
from collections import deque
from typing import NamedTuple

# Between A100 (153) and H100 (295).
DEFAULT_RIDGE = 200.0
# The assumed price is taken to be right within this factor.
_ASSUMED_ERROR_FACTOR = 2.0
# About two minutes of a busy server's estimates are kept.
_ESTIMATES_KEPT = 120
_FEWEST_ESTIMATES = 5
# On chat traffic, neighbouring periods mostly give a price within the first of these times. Where
# they give no estimate for the second, the prompts are too even for a price to come soon.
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
# A prompt that takes over this share of a period is often cut in two by a scrape.
_LONG_PROMPT_SHARE = 0.1
# Past this share most are, and finished requests give the better price.
_LONGEST_PROMPT_SHARE = 0.45
# A request's prefill time tells the price only while most steps have no prompt. Otherwise it is
# simply a few mean steps, whatever part of them the prompts are.
_MOST_PROMPTS_PER_STEP = 0.3
_FEWEST_STEPS = 20
_KEPT_SHARE = 0.9  # of the recent sums, at each period


class Load(NamedTuple):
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


class PromptPrice:
    def __init__(self) -> None:
        self._latest: Load | None = None
        self._steps = self._prompts = self._tokens = 0.0  # recent sums
        self._busy_seconds = self._work_tokens = 0.0  # likewise, with steps counted as tokens
        self._by_neighbours: deque[float] = deque(maxlen=_ESTIMATES_KEPT)
        self._by_requests: deque[float] = deque(maxlen=_ESTIMATES_KEPT)
        self.neighbours_price: float | None = None
        self._requests_price: float | None = None
        self._periods = 0
        self._assumed_price = math.inf
        self._highest_price = math.inf  # that the neighbours allow, before they agree on one
        self._first_prompt_at: float | None = None
        self._estimated_at = -math.inf

    def is_being_learnt(self, now: float) -> bool:
        """Whether neighbouring periods may soon give a price."""
        if self.neighbours_price is not None or self._first_prompt_at is None:
            return False
        pause = now - max(self._first_prompt_at, self._estimated_at)
        return now - self._first_prompt_at < _LEARNING_SECONDS and pause < _LEARNING_PAUSE_SECONDS

    @property
    def measured(self) -> bool:
        return self.neighbours_price is not None or self._requests_price is not None

    @property
    def seconds_per_token(self) -> float | None:
        if self.neighbours_price is not None:
            return self.neighbours_price
        if self._requests_price is not None:
            # After a burst of requests that is far too high, so two weaker signs may bound it.
            assumed = self._assumed_price
            most = max(assumed / _ASSUMED_ERROR_FACTOR, self._highest_price)
            return min(self._requests_price, most, assumed * _ASSUMED_ERROR_FACTOR)
        return None if self._assumed_price == math.inf else self._assumed_price

    @property
    def _prompts_per_step(self) -> float:
        return self._prompts / max(1.0, self._steps)

    def doubt_seconds(self, prefill_seconds: float, unsure_seconds: float) -> float:
        """How far off a prefill time may be that rests on the timing of finished requests.

        `unsure_seconds` are those of steps that this timing may or may not span.
        """
        if self.neighbours_price is not None or self._requests_price is None:
            return 0.0
        return self._prompts_per_step * prefill_seconds + unsure_seconds

    def count(self, steps: float, prompts: float, prompt_tokens: float) -> None:
        """Call this first for each period."""
        self._steps = _KEPT_SHARE * self._steps + steps
        self._prompts = _KEPT_SHARE * self._prompts + prompts
        self._tokens = _KEPT_SHARE * self._tokens + prompt_tokens

    def holds_its_prompts(self, load: Load) -> bool:
        return self._assumed_price * load.prompt_tokens <= _OVERFULL_FACTOR * load.step_seconds

    def add_period(self, two: Load, *, whole_prompts: bool) -> None:
        """Learn from a period that holds its prompts."""
        if self._first_prompt_at is None and two.prompt_tokens:
            self._first_prompt_at = two.start
        one, self._latest = self._latest, two
        if one is None or one.end != two.start or not _differ_in_prompts(one, two):
            return
        more_tokens = two.prompt_tokens - one.prompt_tokens
        prompt = self._tokens / self._prompts if whole_prompts and self._prompts else 0.0
        prompt_seconds = prompt * min(self._requests_price or 0.0, self._assumed_price)
        if prompt_seconds > _LONGEST_PROMPT_SHARE * (two.end - two.start):
            return
        if abs(more_tokens) * min(one.steps, two.steps) < _FEWEST_PROMPTS_OF_DIFFERENCE * prompt:
            return
        self._by_neighbours.append((two.step_seconds - one.step_seconds) / more_tokens)
        self._estimated_at = two.end
        ordered, count = sorted(self._by_neighbours), len(self._by_neighbours)
        low, median, high = (ordered[count * quarters // 4] for quarters in (1, 2, 3))
        error = (high - low) / math.sqrt(count)
        # An estimate in which a prompt was cut in two is too low.
        price = high if high * prompt > _LONG_PROMPT_SHARE * (two.end - two.start) else median
        self._highest_price = price + 2 * error if count > 1 and median > error else math.inf
        agreed = count >= _FEWEST_ESTIMATES and error < _LARGEST_ERROR_SHARE * median
        # A few estimates can agree by chance, and a median of those and more is never worse.
        refined = self.neighbours_price is not None and count < _ESTIMATES_KEPT and median > 0
        if agreed or refined:
            self.neighbours_price = price

    def add_requests(self, prefill_seconds: float, prompt_tokens: float) -> None:
        """Learn from finished requests, whose steps have been taken out of `prefill_seconds`."""
        sparse = self._prompts_per_step <= _MOST_PROMPTS_PER_STEP
        if self.neighbours_price is None and sparse and self._steps >= _FEWEST_STEPS:
            # The two mean steps that were taken out held 2 x prompts_per_step of a prompt. Prompts
            # that arrive at random make up for that by sharing steps, and evenly spaced ones do
            # not. The middle is taken, which may be off by prompts_per_step either way.
            kept_share = 1 - self._prompts_per_step
            self._by_requests.append(max(0.0, prefill_seconds) / (kept_share * prompt_tokens))
            # Prompts that arrive together each count the others' time too, so the high ones are
            # the wrong ones.
            self._requests_price = sorted(self._by_requests)[len(self._by_requests) // 3]

    def assume(
        self, seconds: float, steps: float, tokens: float, batch: float, ridge: float
    ) -> None:
        self._busy_seconds = _KEPT_SHARE * self._busy_seconds + seconds
        self._work_tokens = (
            _KEPT_SHARE * self._work_tokens + tokens + steps * tokens_worth_a_step(batch, ridge)
        )
        self._periods += 1
        # Once the sums are steady it never rises, so that slower steps do not raise it.
        before = self._assumed_price if self._periods > _FEWEST_ESTIMATES else math.inf
        self._assumed_price = min(before, self._busy_seconds / self._work_tokens)


def _differ_in_prompts(one: Load, two: Load) -> bool:
    # When steps slow down, one of these two changes by itself. Both change only with prompts.
    per_step = _change(one.prompt_tokens, two.prompt_tokens)
    per_second = _change(one.prompt_tokens / one.step_seconds, two.prompt_tokens / two.step_seconds)
    least = max(
        _LEAST_PROMPT_CHANGE, _PROMPT_OVER_BATCH_CHANGE * abs(_change(one.batch, two.batch))
    )
    same_way = per_step * per_second > 0
    return same_way and abs(per_step) >= least and abs(per_second) >= _LEAST_PROMPT_CHANGE / 2


def _change(old: float, new: float) -> float:
    return (new - old) / max(old, new) if old or new else 0.0
