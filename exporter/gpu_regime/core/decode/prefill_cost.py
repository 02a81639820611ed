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
from collections.abc import Sequence

from gpu_regime.core.decode.deltas import Deltas
from gpu_regime.core.decode.periods import MOST_ASSUMED_PREFILL_SHARE, ScrapePeriod
from gpu_regime.core.engines import When

# Between A100 (153) and H100 (295).
DEFAULT_RIDGE = 200.0
# The assumed cost is taken to be right within this factor.
ASSUMED_ERROR_FACTOR = 2.0
# A cost rests on the newest estimates, so that it follows a change once half of them show it.
_FEWEST_ESTIMATES = 5
_MOST_ESTIMATES = 15
# Finished requests give noisier estimates, so more are kept until the newest differ by this share.
_MOST_REQUEST_ESTIMATES = 120
_NEWEST_REQUEST_ESTIMATES = 10
_LARGE_CHANGE = 0.35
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
_OFTEN_CUT_SHARE = 0.1
_MOSTLY_CUT_SHARE = 0.45
# No one cost fits prompts of more tokens, whose attention grows with the square of their length.
# Those, and any that take more seconds, also span many steps and scrapes, and wait for each other.
_LONG_PROMPT_TOKENS = 5000
_LONG_PROMPT_SECONDS = 0.45
# A request's prefill time tells the cost only while most steps have no prompt. Otherwise it is
# simply a few mean steps, whatever part of them the prompts are.
_MOST_PROMPTS_PER_STEP = 0.3
_FEWEST_STEPS = 20
# Each period, the recent sums keep this share of their value.
_KEPT_SHARE = 0.9


def tokens_worth_a_step(batch: float, ridge: float = DEFAULT_RIDGE) -> float:
    """The prompt tokens that are assumed to take as long as one decode step.

    This was fitted on vLLM with Llama-2-7B on an H100, at batch 1, 32 and 128.
    """
    return ridge / 2 + 2 * batch


class PrefillCost:
    def __init__(self) -> None:
        self._neighbours_cost: float | None = None
        self._requests_cost: float | None = None
        self._assumed_cost = math.inf
        self._highest_cost = math.inf  # that the neighbours allow, before they agree on one
        self._by_neighbours: dict[float, float] = {}  # by the time of each estimate
        self._by_requests: list[float] = []
        self._first_prompt_at = math.inf
        self._latest: ScrapePeriod | None = None
        self._periods = 0
        self._preempted = 0.0  # requests that wait to run again
        # Recent sums. In the work, each step counts as the prompt tokens that it is worth.
        self._steps = self._prompts = self._tokens = self._busy_seconds = self._work_tokens = 0.0

    @property
    def seconds_per_token(self) -> float | None:
        if self._neighbours_cost is not None:
            return self._neighbours_cost
        if self._requests_cost is not None:
            # After a burst of requests this is far too high, so two weaker signs may bound it.
            most = max(self._assumed_cost / ASSUMED_ERROR_FACTOR, self._highest_cost)
            return min(self._requests_cost, most, ASSUMED_ERROR_FACTOR * self._assumed_cost)
        return None if self._assumed_cost == math.inf else self._assumed_cost

    def is_being_learnt(self, now: float) -> bool:
        """Whether neighbouring periods may soon give a cost."""
        pause = now - max([self._first_prompt_at, *self._by_neighbours])
        is_early = 0 <= now - self._first_prompt_at < _LEARNING_SECONDS
        return self._neighbours_cost is None and is_early and pause < _LEARNING_PAUSE_SECONDS

    def is_awaited_by(self, period: ScrapePeriod, now: float) -> bool:
        """Early estimates can be several times too high, so a period with many prompts waits."""
        much = period.prefill_seconds > MOST_ASSUMED_PREFILL_SHARE * period.busy_seconds
        return period.tokens_to_cost_again > 0 and much and self.is_being_learnt(now)

    def seconds_of(
        self, period: ScrapePeriod, earlier: Sequence[ScrapePeriod], deltas: Deltas, ridge: float
    ) -> float:
        """Learn from a period whose steps are counted, and return what its prompts took."""
        before, after, tokens = deltas.before, deltas.after, deltas.prefill_tokens or 0.0
        prefilling_share = 0.0
        if after.timing.prompts is When.AT_REQUEST_END:
            # That count is right only on average. What the cache gained beyond decode is a floor.
            gained = (after.kv_used_tokens or 0.0) - (before.kv_used_tokens or 0.0)
            tokens = max(tokens, gained - period.steps * period.batch)
            prefilling_share = (bool(before.prefilling) + bool(after.prefilling)) / 2
        # A resumed request computes anything from none to all of its context again.
        again = self._resumed_tokens(deltas) / 2
        self._learn(period, deltas, tokens + again, ridge)
        cost = self.seconds_per_token or 0.0
        seconds = cost * (tokens + again)
        if self.seconds_per_token is None and tokens + again:
            seconds = period.seconds / 2
        period.doubt_seconds = again * cost
        if tokens and deltas.prompts:
            length = max(tokens / deltas.prompts, self._tokens / max(1.0, self._prompts))
            period.has_long_prompt = (
                length > _LONG_PROMPT_TOKENS or length * cost > _LONG_PROMPT_SECONDS
            )
        if self._neighbours_cost is not None:
            # A scrape cuts a step in two, and all of its prompts count in the second period. Where
            # steps carry many prompts, as under overload, the first would pass for slow decode.
            usual = self._neighbours_cost * self._tokens / max(1.0, self._steps)
            period.doubt_seconds += max(usual / 2, seconds / max(1.0, period.steps))
            _cost_again(earlier, self._neighbours_cost)
        elif self._requests_cost is not None:
            period.doubt_seconds += seconds * self._prompts / max(1.0, self._steps)
        else:
            period.cost_assumed = True
        return max(seconds, prefilling_share * period.seconds)

    def _resumed_tokens(self, deltas: Deltas) -> float:
        """The contexts of preempted requests that ran again. No counter shows that work."""
        after, (was_running, running) = deltas.after, deltas.running
        if not after.preemptions_total or after.timing.prompts is not When.AT_FIRST_TOKEN:
            return 0.0
        preempted = deltas.preemptions or 0.0
        admitted = running - was_running + (deltas.finished or 0.0) + preempted
        # They are admitted before any others.
        resumed = min(self._preempted + preempted, max(0.0, admitted))
        self._preempted = min(self._preempted + preempted - resumed, after.waiting or 0.0)
        return resumed * (after.cached_tokens or 0.0) / max(1.0, running)

    def _learn(self, period: ScrapePeriod, deltas: Deltas, tokens: float, ridge: float) -> None:
        steps, batch, prompts = period.steps, period.batch, deltas.after.timing.prompts
        self._steps = _KEPT_SHARE * self._steps + steps
        self._prompts = _KEPT_SHARE * self._prompts + deltas.begun
        self._tokens = _KEPT_SHARE * self._tokens + tokens
        timed = deltas.step_seconds if deltas.times_each_step else None
        if timed:
            self._add_requests(period.end, deltas, timed)
        if sampled := deltas.sampled_step_seconds:
            self._assume(sampled, tokens_worth_a_step(max(1.0, deltas.running[1]), ridge))
        elif steps:
            step_seconds = timed or period.seconds / steps
            # A request has no gap in the step that computes its own prompt.
            in_steps = tokens * (1 - 1 / max(1.0, batch)) if timed else tokens
            self._assume(steps * step_seconds, in_steps + steps * tokens_worth_a_step(batch, ridge))
            fits = self._assumed_cost * in_steps <= _OVERFULL_FACTOR * steps * step_seconds
            if period.never_empty and fits and batch >= 2 and prompts is not When.AT_REQUEST_END:
                period.mean_step_seconds, period.step_prompt_tokens = step_seconds, in_steps / steps
                self.add_period(period, whole_prompts=prompts is When.AT_FIRST_TOKEN)
                period.tokens_to_cost_again = tokens if self._neighbours_cost is None else 0.0

    def add_period(self, two: ScrapePeriod, *, whole_prompts: bool) -> None:
        """Learn from one that was busy throughout, and from the one before it."""
        if two.step_prompt_tokens:
            self._first_prompt_at = min(self._first_prompt_at, two.start)
        one, self._latest = self._latest, two
        if one is None or one.end != two.start or not _differ_in_prompts(one, two):
            return
        more_tokens = two.step_prompt_tokens - one.step_prompt_tokens
        prompt = self._tokens / self._prompts if whole_prompts and self._prompts else 0.0
        least_cost = min(self._requests_cost or 0.0, self._assumed_cost)
        if prompt * least_cost > _MOSTLY_CUT_SHARE * two.seconds:
            return
        if abs(more_tokens) * min(one.steps, two.steps) < _FEWEST_PROMPTS_OF_DIFFERENCE * prompt:
            return
        estimates = self._by_neighbours
        estimates[two.end] = (two.mean_step_seconds - one.mean_step_seconds) / more_tokens
        if len(estimates) > _MOST_ESTIMATES:
            del estimates[min(estimates)]
        ordered, count = sorted(estimates.values()), len(estimates)
        low, median, high = (ordered[count * quarters // 4] for quarters in (1, 2, 3))
        error = (high - low) / math.sqrt(count)
        # An estimate in which a prompt was cut in two is too low.
        cost = high if high * prompt > _OFTEN_CUT_SHARE * two.seconds else median
        self._highest_cost = cost + 2 * error if count > 1 and median > error else math.inf
        agreed = count >= _FEWEST_ESTIMATES and error < _LARGEST_ERROR_SHARE * median
        # A few estimates can agree by chance, and a median of more is better unless it is noise.
        if agreed or (self._neighbours_cost is not None and median > error):
            self._neighbours_cost = cost

    def _add_requests(self, at: float, deltas: Deltas, step_seconds: float) -> None:
        seconds, tokens = deltas.finished_prefill_seconds, deltas.finished_prefill_tokens
        crowding = self._prompts / max(1.0, self._steps)
        has_room = crowding <= _MOST_PROMPTS_PER_STEP and self._steps >= _FEWEST_STEPS
        if not (deltas.finished and seconds and tokens and has_room):
            return
        seconds -= deltas.after.timing.steps_in_prefill * deltas.finished * step_seconds
        # The two mean steps that were taken out held 2 x crowding of a prompt. Prompts that arrive
        # at random make up for that by sharing steps, and evenly spaced ones do not. The middle is
        # taken, which may be off by the crowding either way.
        self._by_requests.append(max(0.0, seconds) / ((1 - crowding) * tokens))
        del self._by_requests[:-_MOST_REQUEST_ESTIMATES]
        newest = self._by_requests[-_NEWEST_REQUEST_ESTIMATES:]
        self._requests_cost = _low_third(self._by_requests)
        if abs(_change(self._requests_cost, _low_third(newest))) > _LARGE_CHANGE:
            # The older estimates of both kinds would outvote the new ones for minutes.
            self._by_requests, self._requests_cost = newest, _low_third(newest)
            kept = {t: x for t, x in self._by_neighbours.items() if at - t < _LEARNING_SECONDS}
            if len(kept) < min(_FEWEST_ESTIMATES, len(self._by_neighbours)):
                self._neighbours_cost, self._highest_cost = None, math.inf
            self._by_neighbours = kept

    def _assume(self, seconds: float, work_tokens: float) -> None:
        self._busy_seconds = _KEPT_SHARE * self._busy_seconds + seconds
        self._work_tokens = _KEPT_SHARE * self._work_tokens + work_tokens
        self._periods += 1
        # Once the sums are steady it never rises, so that slower steps do not raise it.
        before = self._assumed_cost if self._periods > _FEWEST_ESTIMATES else math.inf
        self._assumed_cost = min(before, self._busy_seconds / self._work_tokens)


def _low_third(estimates: list[float]) -> float:
    """Prompts that arrive together each count the others' time too, so the high ones are wrong."""
    return sorted(estimates)[len(estimates) // 3]


def _cost_again(periods: Sequence[ScrapePeriod], cost: float) -> None:
    for each in periods:
        if each.tokens_to_cost_again:
            each.prefill_seconds = min(each.busy_seconds, cost * each.tokens_to_cost_again)
            each.settle_cost()


def _differ_in_prompts(one: ScrapePeriod, two: ScrapePeriod) -> bool:
    # Slower steps change either the prompt tokens in a step or those in a second. Only a change in
    # the prompts themselves moves both.
    per_step = _change(one.step_prompt_tokens, two.step_prompt_tokens)
    per_second = _change(*(each.step_prompt_tokens / each.mean_step_seconds for each in (one, two)))
    by_batch = _PROMPT_OVER_BATCH_CHANGE * abs(_change(one.batch, two.batch))
    least = max(_LEAST_PROMPT_CHANGE, by_batch)
    same_way = per_step * per_second > 0
    return same_way and abs(per_step) >= least and abs(per_second) >= _LEAST_PROMPT_CHANGE / 2


def _change(old: float, new: float) -> float:
    return (new - old) / max(old, new) if old or new else 0.0
