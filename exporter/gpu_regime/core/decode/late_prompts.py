"""Engines report a prompt when its prefill ends. This finds the periods that it took.

Going back from its report, a prompt takes the time that steps of the usual length do not explain.
"""

import math
from collections.abc import Sequence

from gpu_regime.core.decode.deltas import Deltas
from gpu_regime.core.decode.periods import ScrapePeriod
from gpu_regime.core.engines import When

# Steps this much slower than the last judged ones may be the chunks of a long prompt.
_SLOW_STEP_FACTOR = 1.5
# A prompt's cost is linear in its length and attention is not: at 128,000 tokens, Llama-3-8B does
# about three times the arithmetic that its weights account for.
_LONG_PROMPT_FACTOR = 4.0
# In a longer period, the cost of long prompts holds their waits for each other. With this much
# doubt about it, such a period is not judged if it is over 55% prefill.
_SHORT_PERIOD_SECONDS = 3.0
_LONG_PROMPT_DOUBT_SHARE = 0.1
# A smaller share of a period is ordinary variation, and no sign of a prompt.
_NOTABLE_SHARE = 0.2
# However much prefill is reported, a period's steps keep this share of their usual time.
_LEAST_STEP_SHARE = 0.5
# One odd period must not become the pace by which the next are found slow.
_USUAL_STEP_GROWTH = 1.25
# Steps with no long prompt beside them stand for those of this much time. Slower steps pass for
# prefill no longer than that, and with scrapes 15 s apart they never do.
_CLEAR_STEP_SECONDS = 14.0


class LatePrompts:
    """What is known of one rank's usual step, and of prompts that are not reported yet."""

    def __init__(self) -> None:
        self.usual_step_seconds = 0.0  # of decode alone, and 0 until a period is judged
        self._clear_step_at = -math.inf
        self.suspected = False  # the latest period may be part of one, and so may those before it
        self._under_way: bool | None = None  # None when the counts of requests cannot tell
        self._missed_tokens = math.inf  # at most this many of their tokens missed the cache

    def lose_track(self, pending: Sequence[ScrapePeriod]) -> None:
        """A missed scrape hides whether suspect periods held prefill, so they are not judged."""
        for period in pending if self.suspected else ():
            period.exact &= not period.may_hide_prompt
        self.suspected, self._under_way, self._missed_tokens = False, None, math.inf

    def note_final(self, period: ScrapePeriod) -> None:
        # A period whose prefill rests on the usual step would confirm it, however wrong it is.
        if period.judged and not period.shares_prompt:
            slowest = _USUAL_STEP_GROWTH * (self.usual_step_seconds or math.inf)
            self.usual_step_seconds = min(period.decode_seconds / period.steps, slowest)
            self._clear_step_at = period.start

    def remove_cache_hits(self, deltas: Deltas) -> None:
        """For a page whose count of prompt tokens includes those that were cached."""
        if deltas.admitted_tokens is not None and deltas.prefill_tokens is not None:
            self._missed_tokens += deltas.admitted_tokens
            deltas.prefill_tokens = min(deltas.prefill_tokens, self._missed_tokens)
            self._missed_tokens -= deltas.prefill_tokens

    def note_quiet(self, deltas: Deltas) -> None:
        if not (deltas.after.in_flight or deltas.admitted_tokens):
            self.suspected, self._under_way, self._missed_tokens = False, False, 0.0
        elif deltas.running[1] > deltas.running[0]:
            self._under_way = True

    def charge(
        self, period: ScrapePeriod, earlier: Sequence[ScrapePeriod], deltas: Deltas, seconds: float
    ) -> None:
        """Add `seconds` of prefill to the period that reported it, and the overflow to others."""
        usual = self.usual_step_seconds
        if earlier and deltas.prefill_tokens and deltas.prefill_seconds is None:
            # Among many short prompts, a long one shows as slow steps in which none was reported.
            period.has_long_prompt |= earlier[-1].may_hide_prompt and not earlier[-1].has_prompt
        began = next((each for each in earlier if each.may_hide_prompt), period).start
        is_clear = began - self._clear_step_at < _CLEAR_STEP_SECONDS
        if by_steps := period.has_long_prompt and is_clear:
            # The cost says little of a long prompt, so it takes all that the steps do not explain.
            seconds = _LONG_PROMPT_FACTOR * seconds
            period.settle_cost()
        elif period.has_long_prompt:
            # With no second free of prompts, the steps around this one share what its cost leaves.
            spanned = [*earlier, period][-1 - math.ceil(seconds / period.seconds) :]
            left = sum(_spare_seconds(each, 0.0) for each in spanned) - seconds
            usual = max(0.0, left) / max(1.0, sum(each.steps for each in spanned)) or usual
            if period.seconds > _SHORT_PERIOD_SECONDS:
                period.doubt_seconds += _LONG_PROMPT_DOUBT_SHARE * seconds
        if period.has_long_prompt:
            # The period before may hold its start, and must not pass for a clear one.
            (earlier[-1] if earlier else period).shares_prompt = period.shares_prompt = True
        here = min(seconds, _spare_seconds(period, usual))
        owed = seconds - here
        for each in reversed(earlier):
            spare = _spare_seconds(each, usual) if usual or each.may_hide_prompt else 0.0
            if owed <= 0 or spare <= _NOTABLE_SHARE * each.busy_seconds:
                break
            each.prefill_seconds += min(spare, owed)
            each.shares_prompt = period.shares_prompt = True
            owed -= spare
        room = _spare_seconds(period, usual if by_steps else _LEAST_STEP_SHARE * usual)
        period.prefill_seconds += min(room, here + max(0.0, owed))
        if deltas.has_prompt and earlier:
            # Prompts are computed in turn, so any that was under way before this one has ended.
            for each in earlier:
                each.may_hide_prompt = False
            if deltas.after.timing.gauges is When.AT_REQUEST_END:
                # It may have begun just after the page last moved, and no step count can tell.
                earlier[-1].exact &= period.judged

    def note_work(self, period: ScrapePeriod, deltas: Deltas) -> None:
        """Until it ends, a long prompt's chunks look like slow steps beside the usual ones."""
        seconds, usual = period.busy_seconds - period.prefill_seconds, self.usual_step_seconds
        slow = usual > 0 and seconds > _SLOW_STEP_FACTOR * usual * period.steps
        if deltas.times_each_step and deltas.token_gaps is not None:
            # Some request is running and gets no tokens.
            silent = period.batch <= max(deltas.running) - 0.5
            # With no step counter the batch is the running requests, so none would seem silent.
            silent |= deltas.steps is None and not deltas.has_prompt
            self.suspected = silent and (slow or (not usual and deltas.steps is not None))
            if not (silent or slow or deltas.after.waiting):
                # Anything older was aborted, or looked up more than once.
                self._missed_tokens = min(self._missed_tokens, deltas.admitted_tokens or 0.0)
        else:
            self._count_requests(*deltas.running, deltas)
            if deltas.generated_tokens is not None:  # these steps were not all prompt
                self.suspected = bool(self._under_way) and (slow or not usual)
            else:
                self.suspected = slow or self._under_way is not False
                if self._under_way:
                    period.prefill_seconds = period.busy_seconds
        period.may_hide_prompt = self.suspected or slow

    def _count_requests(self, was_running: float, running: float, deltas: Deltas) -> None:
        if deltas.has_prompt:
            self._under_way = False
        elif running > was_running:
            self._under_way = True
        elif running < was_running and self._under_way:
            self._under_way = None  # its client may have given up
        elif running == was_running and deltas.token_gaps and not self._under_way:
            self._under_way = None  # one request ended, and another took its place


def _spare_seconds(period: ScrapePeriod, step_seconds: float) -> float:
    return max(0.0, period.busy_seconds - period.prefill_seconds - period.steps * step_seconds)
