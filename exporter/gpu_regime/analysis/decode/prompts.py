"""Engines report a prompt after the time that it took. This puts it back where it belongs."""

import math
from collections.abc import Reversible

from msgspec.structs import replace

from gpu_regime.analysis.decode.spans import MOST_PREFILL_SHARE, Moved, Span, in_flight
from gpu_regime.records.engines import Moves, RankReading

# Steps this much slower than the last judged ones may be the chunks of a long prompt.
_SLOW_STEP_FACTOR = 1.5
# The estimate is linear in a prompt's length and attention is not: at 128,000 tokens, Llama-3-8B
# does about three times the arithmetic that its weights account for.
_LONG_PROMPT_FACTOR = 4.0


class Prompts:
    """What is known of one scheduler's prompts that have begun and are not reported yet."""

    def __init__(self) -> None:
        self._under_way: bool | None = None  # None when there may be one
        self._missed_tokens = math.inf  # at most this many of their tokens missed the cache

    def without_cache_hits(self, moved: Moved, after: RankReading) -> Moved:
        if moved.admitted_tokens is None or moved.prompt_tokens is None:
            return moved
        self._missed_tokens += moved.admitted_tokens
        computed = min(moved.prompt_tokens, self._missed_tokens)
        self._missed_tokens -= computed
        all_decode = (moved.gaps or 0) >= ((after.running or 0) - 0.5) * (moved.steps or 1)
        if not after.waiting and all_decode and not moved.admitted_tokens:
            self._missed_tokens = 0.0  # what is left was aborted, or looked up more than once
        return replace(moved, prompt_tokens=computed)

    def note_quiet(self, before: RankReading, after: RankReading) -> None:
        if not in_flight(after):
            self._under_way, self._missed_tokens = False, 0.0
        elif (after.running or 0) > (before.running or 0):
            self._under_way = True

    def note_work(
        self,
        span: Span,
        earlier: Reversible[Span],
        before: RankReading,
        after: RankReading,
        moved: Moved,
        usual_step_seconds: float | None,
    ) -> None:
        if moved.prompt_tokens or moved.prefill_seconds:
            _charge(span, earlier, moved, usual_step_seconds)
            self._under_way = False
        elif after.habits.prompts is Moves.AT_FIRST_TOKEN:
            self._suspect(span, before, after, moved, usual_step_seconds)

    def _suspect(
        self, span: Span, before: RankReading, after: RankReading, moved: Moved, usual: float | None
    ) -> None:
        """A long prompt's chunks look like slow decode until it ends."""
        slow = usual is not None and span.seconds > _SLOW_STEP_FACTOR * usual * span.steps
        was_running, running = before.running or 0, after.running or 0
        if after.habits.token_gaps is Moves.EACH_STEP and moved.gaps is not None:
            silent_request = span.batch <= running - 0.5 and running >= was_running
            span.may_hide_prompt = span.judged and silent_request and (slow or usual is None)
            return
        if running > was_running:
            self._under_way = True
        elif running < was_running and self._under_way:
            self._under_way = None  # its client may have given up
        elif running == was_running and moved.gaps and not self._under_way:
            self._under_way = None  # one request ended, and another took its place
        if self._under_way:
            span.prefill_seconds = span.busy_seconds
        span.may_hide_prompt = span.judged and (slow or self._under_way is None)


def _charge(latest: Span, earlier: Reversible[Span], moved: Moved, usual: float | None) -> None:
    """Going back, the prompt takes the time that steps at their usual pace do not explain."""
    if moved.prefill_seconds is not None:
        owed = moved.prefill_seconds - (_spare_seconds(latest, usual) if usual else 0.0)
    elif latest.mostly_decode:
        owed = 0.0
    elif usual is None:
        owed = math.inf
    else:
        owed = _LONG_PROMPT_FACTOR * latest.prompt_steps * usual - latest.prefill_seconds
    for span in reversed(earlier):
        spare = _spare_seconds(span, usual) if usual or span.may_hide_prompt else 0.0
        if owed <= 0 or spare <= MOST_PREFILL_SHARE * span.busy_seconds:
            break
        span.prefill_seconds = max(span.prefill_seconds, min(spare, owed))
        owed -= spare
    for span in reversed(earlier):
        span.may_hide_prompt = False


def _spare_seconds(span: Span, usual_step_seconds: float | None) -> float:
    return max(0.0, span.busy_seconds - span.steps * (usual_step_seconds or 0.0))
