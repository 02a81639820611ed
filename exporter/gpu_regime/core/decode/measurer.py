"""Turns the movement of one rank's counters into a period, and learns from each."""

import math
from collections.abc import Sequence

from gpu_regime.core.decode import periods
from gpu_regime.core.decode.deltas import Deltas, request_steps, timed_step_seconds
from gpu_regime.core.decode.late_prompts import UnreportedPrompts, charge
from gpu_regime.core.decode.periods import ScrapePeriod
from gpu_regime.core.decode.preemption import PreemptedRequests
from gpu_regime.core.decode.prefill_cost import BusyPeriod, PrefillCost
from gpu_regime.core.engines import RankReading, When

# One odd period must not become the pace by which the next are found slow.
_USUAL_STEP_GROWTH = 1.25
# For a page that counts no finished requests. An engine that is idle a third of the time shows
# requests at this many scrapes in a row under 2% of the time. A lone request could be a probe that
# keeps step with us.
_CROWDED_SCRAPES = 10
_CROWD_REQUESTS = 2
# A step counter is too fast when its steps overfill the time by this factor. It is believed again
# when its steps hold the whole of a large batch: a small one could be one API server's by chance.
_OVERCOUNT_FACTOR = 1.25
_LARGE_BATCH = 6
# With this many, the requests that finish in a period had about the prompts of those that begin.
_REQUESTS_TO_MATCH_PROMPTS = 20


class Measurer:
    """Holds what is learnt of one run of an engine, and is replaced when the engine restarts."""

    def __init__(self) -> None:
        self.usual_step_seconds: float | None = None  # of decode alone
        self.prompts = UnreportedPrompts()
        self.cost = PrefillCost()
        self._preempted = PreemptedRequests()
        self._steps_overcounted = False
        self._unfilled_seconds = 0.0
        self._crowded_scrapes = 0

    def correct(
        self, seconds: float, before: RankReading, after: RankReading, deltas: Deltas
    ) -> None:
        """Take cache hits out of the prompt tokens, and drop a step count that is too high.

        Each of a vLLM's API servers counts the steps in which it had a request.
        """
        crowded = (after.running or 0.0) >= _CROWD_REQUESTS
        self._crowded_scrapes = self._crowded_scrapes + 1 if crowded else 0
        self.prompts.remove_cache_hits(deltas)
        decoded, step_seconds = request_steps(after, deltas), timed_step_seconds(after, deltas)
        if not (deltas.steps and decoded and step_seconds):
            return
        if not (after.timing.token_gaps is after.timing.gauges is When.EACH_STEP):
            return  # its figures are not of the same moment, so they cannot check each other
        running = min(before.running or 0.0, after.running or 0.0)
        # Busy time that the steps before did not fill may belong to these, if the page was behind.
        available = _OVERCOUNT_FACTOR * seconds + self._unfilled_seconds
        self._unfilled_seconds = max(0.0, seconds - deltas.steps * step_seconds) if running else 0.0
        if running >= _LARGE_BATCH and _OVERCOUNT_FACTOR * decoded / deltas.steps >= running:
            self._steps_overcounted = False
        elif (deltas.steps - 1) * step_seconds > available:
            self._steps_overcounted = True
        if self._steps_overcounted:
            # Two looks at the running requests give a large batch well, and a small one badly.
            most = max(before.running or 0.0, after.running or 0.0)
            full = decoded * step_seconds >= most * seconds
            full = full or periods.was_never_empty(before, after, deltas)
            filled = 0 < running < _LARGE_BATCH and full
            deltas.steps = min(deltas.steps, seconds / step_seconds) if filled else None
            if most < _LARGE_BATCH and not filled:
                # Next to a rest the batch is one, and the steps must fit in the time.
                between = (max(1.0, running) + max(1.0, most)) / 2
                deltas.rough_batch = max(between, decoded * step_seconds / seconds)

    def measure(
        self,
        period: ScrapePeriod,
        earlier: Sequence[ScrapePeriod],
        before: RankReading,
        after: RankReading,
        deltas: Deltas,
        ridge: float | None,
    ) -> None:
        """Fill in a period in which counters moved. `ridge` is None where prompts cost nothing."""
        never_empty = periods.was_never_empty(before, after, deltas) or (
            deltas.finished is None and self._crowded_scrapes >= _CROWDED_SCRAPES
        )
        if ridge is None:
            prefill = deltas.prefill_seconds or 0.0
        elif deltas.prefill_seconds is None:
            prefill = self._prefill_seconds(period, before, after, deltas, ridge, never_empty)
            self._cost_again(earlier)
        else:
            prefill = deltas.prefill_seconds
        usual = self.usual_step_seconds
        periods.count_steps(period, before, after, deltas, prefill)
        periods.divide_time(
            period,
            before,
            after,
            deltas,
            prefill_seconds=prefill,
            never_empty=never_empty,
            usual_step_seconds=usual,
        )
        late = ridge is not None and after.timing.prompts in (When.LATE, When.AT_FIRST_TOKEN)
        if prefill:
            timed = deltas.prefill_seconds is not None
            charge(period, earlier if late else (), prefill, usual, timed_by_engine=timed)
        if late and deltas.has_prompt:
            # Prompts are computed in turn, so any that was under way before this one has ended.
            for each in earlier:
                each.may_hide_prompt = False
            if after.timing.gauges is When.AT_REQUEST_END and earlier and not period.judged:
                # It may have begun just after the page last moved, and no step count can tell.
                earlier[-1].exact = False
        if late and after.timing.prompts is When.AT_FIRST_TOKEN:
            self.prompts.note_work(period, before, after, deltas, usual)

    def awaits_cost(self, period: ScrapePeriod, now: float) -> bool:
        """Early estimates can be several times too high, so a period with many prompts waits."""
        much = period.prefill_seconds > periods.MOST_ASSUMED_PREFILL_SHARE * period.busy_seconds
        return much and period.tokens_to_cost_again > 0 and self.cost.is_being_learnt(now)

    def _cost_again(self, earlier: Sequence[ScrapePeriod]) -> None:
        if (cost := self.cost.neighbours_cost) is None:
            return
        for each in earlier:
            if each.tokens_to_cost_again:
                each.prefill_seconds = min(each.busy_seconds, cost * each.tokens_to_cost_again)
                each.tokens_to_cost_again, each.doubt_seconds, each.cost_assumed = 0.0, 0.0, False

    def note_final(self, period: ScrapePeriod) -> None:
        # A period whose prefill rests on the usual step would confirm it, however wrong it is.
        if period.judged and not period.shares_prompt:
            slowest = _USUAL_STEP_GROWTH * (self.usual_step_seconds or math.inf)
            self.usual_step_seconds = min(period.decode_seconds / period.steps, slowest)

    def _prefill_seconds(
        self,
        period: ScrapePeriod,
        before: RankReading,
        after: RankReading,
        deltas: Deltas,
        ridge: float,
        never_empty: bool,
    ) -> float:
        """The seconds that the period's prompts took, for an engine that does not say."""
        cost, timing = self.cost, after.timing
        steps, batch = periods.steps_and_batch(before, after, deltas)
        tokens = deltas.prompt_tokens or 0.0
        if timing.prompts is When.AT_REQUEST_END:
            # That count is right only on average. What the cache gained beyond decode is a floor.
            gained = (after.kv_used_tokens or 0.0) - (before.kv_used_tokens or 0.0)
            tokens = max(tokens, gained - steps * batch)
        timed = timed_step_seconds(after, deltas) if timing.token_gaps is When.EACH_STEP else None
        prompts = deltas.begun
        # A resumed request computes anything from none to all of its context again.
        again = self._preempted.resumed_tokens(before, after, deltas) / 2
        tokens += again
        cost.count(steps, prompts, tokens)
        if timed and deltas.finished and deltas.finished_prefill_seconds:
            computed = deltas.finished_prefill_tokens
            if computed is None and deltas.finished >= _REQUESTS_TO_MATCH_PROMPTS:
                computed = tokens
            if computed:
                own_steps = timing.steps_in_prefill * deltas.finished * timed
                cost.add_requests(period.end, deltas.finished_prefill_seconds - own_steps, computed)
        if sampled := periods.sampled_step_seconds(before, after):
            cost.assume(sampled, 1.0, 0.0, max(1.0, after.running or 0.0), ridge)
        elif steps:
            step_seconds = timed or period.seconds / steps
            # A request has no gap in the step that computes its own prompt.
            in_steps = tokens * (1 - 1 / max(1.0, batch)) if timed else tokens
            if never_empty:
                cost.assume(period.seconds, steps, tokens, batch, ridge)
            else:
                cost.assume(steps * step_seconds, steps, in_steps, batch, ridge)
            if never_empty and batch >= 2 and timing.prompts is not When.AT_REQUEST_END:
                load = BusyPeriod(
                    period.start, period.end, steps, step_seconds, in_steps / steps, batch
                )
                if cost.holds_its_prompts(load):
                    cost.add_period(load, whole_prompts=timing.prompts is When.AT_FIRST_TOKEN)
                    period.tokens_to_cost_again = tokens if cost.neighbours_cost is None else 0.0
        period.cost_assumed = not cost.measured
        per_token = cost.seconds_per_token
        seconds = period.seconds / 2 * bool(tokens) if per_token is None else per_token * tokens
        # An older vLLM's prefill time spans a second step if it was told to schedule ahead.
        unsure_steps = prompts if deltas.finished_prefill_tokens is None else 0.0
        period.doubt_seconds = cost.doubt_seconds(seconds, steps, unsure_steps * (timed or 0.0))
        period.doubt_seconds += again * (per_token or 0.0)
        if timing.prompts is When.AT_REQUEST_END:
            prefilling = (bool(before.prefilling) + bool(after.prefilling)) / 2
            return max(seconds, prefilling * period.seconds)
        return seconds
