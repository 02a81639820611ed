"""Which group of GPUs is tried next, and how long one waits after a skip."""

import random
from collections.abc import Iterable

from gpu_regime.clock_test.records import Reason
from gpu_regime.system.backoff import Backoff

Group = tuple[str, ...]

# A skipped group is tried again after this many phases, since an idle GPU may get work.
_RETRY_PHASES = 6
# These say nothing about the GPUs and soon pass, so the wait is one phase.
_PASSING = (Reason.OTHER_TEST, Reason.RESTORE_PENDING, Reason.SOURCE_LOST)
# Each of these costs a baseline in the fleet's slot. At a fixed wait, one node with eight such
# GPUs would never let go of it.
_AFTER_A_BASELINE = (Reason.UNSTEADY, Reason.NO_RATE, Reason.PINNED)
_LONGEST_RETRY_PHASES = 16 * _RETRY_PHASES
# Gently, so that in a small fleet a slot that comes free is soon taken.
_SLOT_WAIT_GROWTH = 1.25
# At the default phase, 1000 waiting nodes ask 5 times a second, and a free slot waits under 4 min.
_LONGEST_SLOT_WAIT_PHASES = 8.0


class GroupQueue:
    """Times are monotonic. The back-offs count in phases, whose length a reload may change."""

    def __init__(self, *, shares_slots: bool) -> None:
        self._shares_slots = shares_slots
        self.forget()

    def forget(self) -> None:
        self._due_at: dict[Group, float] = {}
        self._retries: dict[Group, Backoff] = {}
        self._ask_at = 0.0
        self._slot_wait = Backoff(1, _LONGEST_SLOT_WAIT_PHASES, _SLOT_WAIT_GROWTH)

    def due(self, groups: Iterable[Group], now: float) -> list[Group]:
        """The longest waiting first, so that a group that is always skipped blocks no other."""
        due_at = {group: self._due_at.get(group, 0.0) for group in groups}
        due = [group for group, at in due_at.items() if max(at, self._ask_at) <= now]
        return sorted(due, key=due_at.__getitem__)

    def postpone(self, group: Group, until: float) -> None:
        self._due_at[group] = until

    def ended(self, group: Group, reason: Reason | None, now: float, phase_seconds: float) -> None:
        """`reason` is None for a test that ran to its end."""
        # Spread, so that the nodes that wait for one slot do not all ask at once.
        unit_seconds = phase_seconds * random.uniform(1, 1.5)
        if reason is Reason.NO_PERMIT:  # which is the answer for the node's other groups too
            self._ask_at = now + self._slot_wait.next_seconds() * unit_seconds
            return
        phases: float = 1 if reason in _PASSING else _RETRY_PHASES
        if reason is None:
            self._slot_wait.reset()
            self._retries.pop(group, None)
        elif reason in _AFTER_A_BASELINE and self._shares_slots:
            first = Backoff(_RETRY_PHASES, _LONGEST_RETRY_PHASES)
            phases = self._retries.setdefault(group, first).next_seconds()
        self.postpone(group, now + phases * unit_seconds)
