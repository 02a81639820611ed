"""The traffic between two readings of one scheduler, in the same terms for every engine."""

import math
from collections import deque

from msgspec import Struct

from gpu_regime.core.decode.deltas import Deltas
from gpu_regime.core.sums import added, increase, ratio
from gpu_regime.core.traffic import Shortage, TrafficTotals, why_queued

# Long enough for a mean over several requests, and for a burst to drain.
_RECENT_SECONDS = 60.0
_MARK_SECONDS = 5.0  # the minute moves on in steps of this length
# A queue counts once it has stood for the first of these times, and never emptied for the second.
_LASTING_SECONDS = 30.0
_EMPTY_SECONDS = 5.0


class _Mark(Struct):
    at: float
    totals: TrafficTotals  # up to that time
    most_running: float = 0.0  # from then until the next mark


class TrafficMeter:
    """One scheduler's counters, which survive its restarts, and its last minute."""

    def __init__(self) -> None:
        self.totals = TrafficTotals()
        self._marks: deque[_Mark] = deque()
        self._queued_since, self._queued_until = math.inf, -math.inf

    def add(self, start: float, end: float, deltas: Deltas) -> None:
        marks, after = self._marks, deltas.after
        if after.waiting:
            self._queued_since, self._queued_until = min(self._queued_since, start), end
        elif end - self._queued_until > _EMPTY_SECONDS:
            self._queued_since = math.inf
        if not marks or start - marks[-1].at >= _MARK_SECONDS or start == self._queued_since:
            marks.append(_Mark(start, self.totals))
        while len(marks) > 1 and marks[0].at < end - _RECENT_SECONDS:
            marks.popleft()
        marks[-1].most_running = max(marks[-1].most_running, after.running or 0.0)
        self.totals = added(self.totals, _traffic(end - start, deltas))

    def recent(self) -> TrafficTotals:
        return increase(self._marks[0].totals if self._marks else self.totals, self.totals)

    def shortage(self, has_room: bool | None) -> Shortage | None:
        """Judged on the part of the last minute for which the queue has stood."""
        marks = [each for each in self._marks if each.at >= self._queued_since]
        if not marks:
            return None
        queued = increase(marks[0].totals, self.totals)
        moving = queued.tokens or queued.prompt_tokens  # else it has stalled, or the page is stale
        if (seconds := queued.seconds) < _LASTING_SECONDS or not moving:
            return None
        return why_queued(
            waiting=(queued.waiting_seconds or 0.0) / seconds,
            running=ratio(queued.running_seconds, seconds),
            most_running=max(each.most_running for each in marks),
            requests_per_second=ratio(queued.requests, seconds),
            kv_usage_ratio=ratio(queued.kv_usage_seconds, seconds),
            preemptions_per_second=ratio(queued.preemptions, seconds),
            has_room=has_room,
        )


def _traffic(seconds: float, deltas: Deltas) -> TrafficTotals:
    before, after, own = deltas.before, deltas.after, deltas.own

    def held(first: float | None, last: float | None) -> float | None:
        return None if first is None or last is None else seconds * (first + last) / 2

    prompts, outputs = own(deltas.finished_prompt_tokens), own(deltas.finished_output_tokens)
    computed = (deltas.admitted_tokens, deltas.prefill_tokens, prompts)  # the most exact first
    running_seconds, gain = held(before.running, after.running), after.tokens_per_request_step
    # Where the engine times no tokens, a running request is between two of them nearly throughout.
    inter_token, tokens, request_steps = running_seconds, deltas.generated_tokens, None
    if deltas.finished_decode_seconds is not None:
        inter_token = own(deltas.finished_decode_seconds)
        tokens = max(0.0, (outputs or 0.0) - (own(deltas.finished) or 0.0))
    elif deltas.token_gap_seconds is not None and deltas.token_gaps is not None:
        inter_token, tokens = own(deltas.token_gap_seconds), own(deltas.token_gaps)
        if deltas.times_each_step:
            tokens, request_steps = deltas.decoded_tokens, deltas.token_gaps
    elif tokens is None and deltas.steps is not None:
        batch = max(1.0, sum(deltas.running) / 2)
        tokens = batch * deltas.steps
        if deltas.decode_seconds is not None:
            # A prompt interrupts every request but its own.
            inter_token = batch * deltas.decode_seconds + (batch - 1) * (
                deltas.prefill_seconds or 0
            )
    elif tokens is None:
        inter_token = None
    return TrafficTotals(
        seconds,
        inter_token,
        tokens,
        deltas.steps,
        ratio(tokens, gain) if request_steps is None else request_steps,
        next((each for each in computed if each is not None), None),
        own(deltas.finished),
        own(deltas.first_token_seconds),
        own(deltas.first_tokens),
        deltas.preemptions,
        deltas.prefix_hit_tokens,
        deltas.prefix_query_tokens,
        running_seconds,
        held(before.waiting, after.waiting),
        held(before.kv_usage_ratio, after.kv_usage_ratio),
        held(before.cached_tokens, after.cached_tokens),
        None if prompts is None or outputs is None else prompts + outputs / 2,
    )
