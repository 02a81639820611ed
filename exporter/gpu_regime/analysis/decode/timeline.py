"""One scheduler's recent past, as spans that are settled once no late report can change them."""

from collections import deque
from typing import NamedTuple

from gpu_regime.analysis.decode.spans import (
    MOST_PREFILL_SHARE,
    Moved,
    Span,
    in_flight,
    measure,
    moved_between,
    steps_and_batch,
)
from gpu_regime.records.engines import RankReading

# How long a span waits for the report of a prompt that ran in it: 3 s is some 60,000 tokens of a
# 7B model on an H100. One that shows signs of such a prompt waits up to the longer time.
_SETTLE_SECONDS = 3.0
_LONGEST_HOLD_SECONDS = 60.0
# Steps this much slower than the last judged ones are such a sign.
_SLOW_STEP_FACTOR = 1.5
# The estimate is linear in a prompt's length and attention is not: at 128,000 tokens, Llama-3-8B
# does about three times the arithmetic that its weights account for.
_LONG_PROMPT_FACTOR = 4.0
# A step that takes longer than this is not decode, however patient `decode.stall_after` is.
_LONGEST_STEP_SECONDS = 30.0
LONGEST_WAIT_SECONDS = _LONGEST_STEP_SECONDS + _LONGEST_HOLD_SECONDS + _SETTLE_SECONDS


class Limits(NamedTuple):
    longest_gap_seconds: float  # of what happened between two looks further apart, we know nothing
    stall_after_seconds: float
    window_seconds: float


class _Scrape(NamedTuple):
    at: float
    reading: RankReading


class Timeline:
    def __init__(self) -> None:
        self.settled: deque[Span] = deque()
        self.steps_total = 0.0
        self.quiet_seconds = 0.0  # watched, with requests in flight and no sign of progress
        self.in_flight = False  # throughout the time between the last two scrapes
        self._pending: deque[Span] = deque()
        self._last: _Scrape | None = None
        # Where the next span begins. It stays put while a step outlasts the time between scrapes.
        self._anchor: _Scrape | None = None
        self._usual_step_seconds: float | None = None
        self._prompt_due = True  # a request may have begun since the last report of a prompt

    def add(self, at: float, reading: RankReading, ridge: float | None, limits: Limits) -> None:
        last, anchor, scrape = self._last, self._anchor, _Scrape(at, reading)
        if last and at <= last.at:
            return
        self._last = self._anchor = scrape
        self.in_flight = False
        moved = moved_between(last.reading, reading) if last else None
        if last is None or moved is None:
            self.quiet_seconds, self._usual_step_seconds, self._prompt_due = 0.0, None, True
            return
        self.steps_total += moved.steps or steps_and_batch(last.reading, reading, moved)[0]
        waited = in_flight(last.reading) and in_flight(reading)
        # vLLM counts no step while it works through a lone prompt, but its cache fills.
        filling = (reading.kv_usage_ratio or 0.0) > (last.reading.kv_usage_ratio or 0.0)
        if moved.worked or filling or not waited:
            self.quiet_seconds = 0.0
        if anchor is None or at - last.at > limits.longest_gap_seconds:
            return
        span = Span(anchor.at, at)
        if moved.worked:
            self._add_work(span, anchor.reading, reading, moved, ridge)
            return
        self.in_flight = waited
        if waited and not filling:
            self.quiet_seconds += at - last.at
            if self.quiet_seconds < min(limits.stall_after_seconds, _LONGEST_STEP_SECONDS):
                self._anchor = anchor
                return
        if waited:
            span.busy_seconds = span.seconds
            span.prefill_seconds = span.seconds if filling else 0.0
        elif in_flight(last.reading) or in_flight(reading):
            span.busy_seconds = last.at - anchor.at + (at - last.at) / 2
        self._prompt_due = True
        self._pending.append(span)

    def settle(self, now: float, limits: Limits) -> float:
        """Settle what can be, and return the time before which nothing will change any more."""
        if self._last and now - self._last.at > limits.longest_gap_seconds:
            self._anchor, self.in_flight = None, False
        late = self._last is not None and self._last.reading.habits.prompts_late
        while self._pending:
            span = self._pending[0]
            wait = _LONGEST_HOLD_SECONDS if span.may_hide_prompt else _SETTLE_SECONDS
            if late and now - span.end < wait:
                break
            if span.judged:
                self._usual_step_seconds = span.decode_seconds / span.steps
            self.settled.append(self._pending.popleft())
        horizon = now - LONGEST_WAIT_SECONDS - limits.longest_gap_seconds
        while self.settled and self.settled[0].end < horizon:
            self.settled.popleft()
        if self._pending:
            return self._pending[0].start
        return self._anchor.at if self._anchor else now

    def since(self, start: float) -> list[Span]:
        """The settled spans that end after `start`, latest first."""
        spans = []
        for span in reversed(self.settled):
            if span.end <= start:
                break
            spans.append(span)
        return spans

    def _add_work(
        self, span: Span, before: RankReading, after: RankReading, moved: Moved, ridge: float | None
    ) -> None:
        usual = self._usual_step_seconds
        measure(span, before, after, moved, ridge=ridge, usual_step_seconds=usual)
        self.in_flight = (
            in_flight(before) and in_flight(after) and span.busy_seconds == span.seconds
        )
        if after.habits.prompts_late and ridge is not None:
            if moved.prompt_tokens or moved.prefill_seconds:
                self._charge_earlier_spans(span, moved)
                self._prompt_due = False
            else:
                self._prompt_due |= (after.running or 0) > (before.running or 0)
                span.may_hide_prompt = span.judged and self._suspect(span, before, after, moved)
        self._pending.append(span)

    def _suspect(self, span: Span, before: RankReading, after: RankReading, moved: Moved) -> bool:
        """Whether this may be a long prompt's chunks, which look like slow decode until it ends."""
        usual = self._usual_step_seconds
        slow = usual is not None and span.seconds > _SLOW_STEP_FACTOR * usual * span.steps
        if after.habits.gap_per_request_step and moved.gaps and moved.steps:
            silent_request = span.batch <= min(before.running or 0, after.running or 0) - 0.5
            return silent_request and (slow or usual is None)
        return slow or self._prompt_due

    def _charge_earlier_spans(self, latest: Span, moved: Moved) -> None:
        usual = self._usual_step_seconds
        if moved.prefill_seconds is not None:
            owed = moved.prefill_seconds - _unexplained_seconds(latest, usual)
        elif latest.mostly_decode:
            owed = 0.0
        elif usual is None:
            owed = _LONGEST_HOLD_SECONDS
        else:
            owed = _LONG_PROMPT_FACTOR * latest.prompt_steps * usual - latest.prefill_seconds
        for span in reversed(self._pending):
            room = _unexplained_seconds(span, usual) - span.prefill_seconds
            if owed <= 0 or room <= MOST_PREFILL_SHARE * span.busy_seconds:
                break
            if usual is None and moved.prefill_seconds is None and not span.may_hide_prompt:
                break
            span.prefill_seconds += min(room, owed)
            owed -= room
        for span in self._pending:
            span.may_hide_prompt = False


def _unexplained_seconds(span: Span, usual_step_seconds: float | None) -> float:
    """The busy time that its steps would not have needed at their usual pace."""
    return max(0.0, span.busy_seconds - span.steps * (usual_step_seconds or 0.0))
