"""What preemption does to vLLM's counters.

A preempted request waits in the queue, and that wait is in its next gap between tokens. Then it
computes again whatever the prefix cache no longer holds of it, which no counter shows.
"""

from gpu_regime.core.decode.deltas import Deltas
from gpu_regime.core.engines import RankReading, When


def remove_waits(seconds: float, before: RankReading, after: RankReading, deltas: Deltas) -> None:
    """Make the gaps time the steps again: the requests that ran had no more than `seconds` each."""
    may_have_resumed = after.preemptions_total and (before.waiting or deltas.preemptions)
    timed_by_step = after.timing.token_gaps is When.EACH_STEP
    if may_have_resumed and timed_by_step and deltas.gap_seconds and deltas.gaps:
        # Several API servers inflate the steps, and then the running requests are the better guide.
        running = min(before.running or 0.0, after.running or 0.0)
        batch = max(deltas.gaps / deltas.steps if deltas.steps else 1.0, running)
        deltas.gap_seconds = min(deltas.gap_seconds, batch * seconds)


class PreemptedRequests:
    def __init__(self) -> None:
        self._waiting = 0.0

    def resumed_tokens(self, before: RankReading, after: RankReading, deltas: Deltas) -> float:
        """The contexts of the requests that ran again. Those are admitted before any others."""
        if not after.preemptions_total or after.timing.prompts is not When.AT_FIRST_TOKEN:
            return 0.0
        preempted, running = deltas.preemptions or 0.0, after.running or 0.0
        admitted = running - (before.running or 0.0) + (deltas.finished or 0.0) + preempted
        resumed = min(self._waiting + preempted, max(0.0, admitted))
        self._waiting = min(self._waiting + preempted - resumed, after.waiting or 0.0)
        return resumed * (after.cached_tokens or 0.0) / max(1.0, running)
