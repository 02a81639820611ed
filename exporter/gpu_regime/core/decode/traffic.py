"""The traffic between two readings of one scheduler, in the same terms for every engine."""

import math
from collections import deque

from msgspec import Struct

from gpu_regime.core.decode.deltas import Deltas, deltas_between
from gpu_regime.core.engines import RankReading, When
from gpu_regime.core.queueing import Shortage, why_queued
from gpu_regime.core.sums import added, increase
from gpu_regime.core.traffic_totals import TrafficTotals, ratio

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

    def add(self, start: float, end: float, before: RankReading, after: RankReading) -> None:
        marks = self._marks
        if after.waiting:
            self._queued_since, self._queued_until = min(self._queued_since, start), end
        elif end - self._queued_until > _EMPTY_SECONDS:
            self._queued_since = math.inf
        if not marks or start - marks[-1].at >= _MARK_SECONDS or start == self._queued_since:
            marks.append(_Mark(start, self.totals))
        while len(marks) > 1 and marks[0].at < end - _RECENT_SECONDS:
            marks.popleft()
        marks[-1].most_running = max(marks[-1].most_running, after.running or 0.0)
        if traffic := traffic_between(end - start, before, after):
            self.totals = added(self.totals, traffic)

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


def traffic_between(
    seconds: float, before: RankReading, after: RankReading
) -> TrafficTotals | None:
    """None if the engine restarted in between."""
    deltas = deltas_between(before, after)
    if deltas is None:
        return None

    def held(name: str) -> float | None:
        first, last = getattr(before, name), getattr(after, name)
        return None if first is None or last is None else seconds * (first + last) / 2

    def rise(name: str, share: float = 1.0) -> float | None:
        first, last = getattr(before, name), getattr(after, name)
        return None if first is None or last is None else share * max(0.0, round(last - first, 6))

    share = after.front_end_share
    prompts = rise("finished_prompt_tokens_total", share)
    outputs = rise("finished_output_tokens_total", share)
    computed = (deltas.admitted_tokens, deltas.prompt_tokens, prompts)  # the most exact first
    tokens: float | None
    if (inter_token := rise("finished_decode_seconds_total", share)) is not None:
        tokens = max(0.0, (outputs or 0.0) - share * (deltas.finished or 0.0))
        request_steps = ratio(tokens, after.tokens_per_request_step)
    else:
        inter_token, tokens, request_steps = _decoded(held("running") or 0.0, before, after, deltas)
    return TrafficTotals(
        seconds,
        inter_token,
        tokens,
        deltas.steps,
        request_steps,
        next((each for each in computed if each is not None), None),
        rise("finished_total", share),
        rise("first_token_seconds_total", share),
        rise("first_tokens_total", share),
        deltas.preemptions,
        rise("prefix_hit_tokens_total"),
        rise("prefix_query_tokens_total"),
        held("running"),
        held("waiting"),
        held("kv_usage_ratio"),
        held("cached_tokens"),
        None if prompts is None or outputs is None else prompts + outputs / 2,
    )


def _decoded(
    running_seconds: float, before: RankReading, after: RankReading, deltas: Deltas
) -> tuple[float | None, float | None, float | None]:
    """The time between tokens, the tokens and the steps, each summed over requests."""
    if deltas.gap_seconds is not None and deltas.gaps is not None:
        if after.timing.token_gaps is When.EACH_STEP:
            return deltas.gap_seconds, deltas.decoded_tokens, deltas.gaps
        # These gaps are counted by the token, and may be those of all ranks together.
        share = after.front_end_share
        tokens = share * deltas.gaps
        return share * deltas.gap_seconds, tokens, ratio(tokens, after.tokens_per_request_step)
    # The engine times no tokens, but a running request is between two of them nearly throughout.
    if deltas.tokens is not None:
        return running_seconds, deltas.tokens, ratio(deltas.tokens, after.tokens_per_request_step)
    if deltas.steps is None:
        return None, None, None
    batch = max(1.0, ((before.running or 0.0) + (after.running or 0.0)) / 2)
    if deltas.decode_seconds is not None:
        # A prompt interrupts every request but its own.
        interrupted = (batch - 1) * (deltas.prefill_seconds or 0.0)
        running_seconds = batch * deltas.decode_seconds + interrupted
    return running_seconds, batch * deltas.steps, None
