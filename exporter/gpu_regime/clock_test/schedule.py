"""Opens and closes the maintenance windows, and says which group of GPUs is due in one.

It is imported only when the test is on, to save 3 MB.
"""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta

from apscheduler.schedulers.asyncio import AsyncIOScheduler
from apscheduler.triggers.date import DateTrigger

from gpu_regime.clock_test.judging.groups import Group
from gpu_regime.clock_test.records import Reason
from gpu_regime.clock_test.windows import open_or_next
from gpu_regime.core.clock_test_settings import MaintenanceWindow
from gpu_regime.system.backoff import Backoff
from gpu_regime.system.clock import Clock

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


class Schedule:
    """APScheduler runs one job at each start and end of a window. Make it on the loop to use.

    The times come from `windows.py`, because APScheduler's CronTrigger is not cron: its weekday 0
    is Monday, and it fires twice, or not at all, on the days that daylight saving changes.
    """

    def __init__(
        self, windows: Sequence[MaintenanceWindow], clock: Clock, changed: Callable[[], None]
    ) -> None:
        """`changed` is called whenever a window has opened or closed."""
        self.windows, self._clock, self._changed = windows, clock, changed
        self._scheduler = AsyncIOScheduler(timezone=UTC)
        self._scheduler.start()
        self._move_on()

    def open_now(self) -> tuple[float, float] | None:
        """A job that is late never stretches a window."""
        return self._spell if self._spell == self.open_or_next and self._is_on_time() else None

    def catch_up(self) -> None:
        """Call it each tick. APScheduler's timer misses a step of the wall clock, or a suspend."""
        if not self._is_on_time():
            self._move_on()
            self._changed()

    def due(self, groups: Iterable[Group]) -> list[Group]:
        """The longest waiting first, so that a group that is always skipped blocks no other."""
        now = self._clock.monotonic()
        due_at = {group: self._due_at.get(group, 0.0) for group in groups}
        due = [group for group, at in due_at.items() if max(at, self._ask_at) <= now]
        return sorted(due, key=due_at.__getitem__)

    def postpone(self, group: Group, seconds: float) -> None:
        self._due_at[group] = self._clock.monotonic() + seconds

    def ended(
        self, group: Group, reason: Reason | None, phase_seconds: float, *, shares_slots: bool
    ) -> None:
        """`reason` is None for a test that ran to its end."""
        # Spread, so that the nodes that wait for one slot do not all ask at once.
        unit_seconds = phase_seconds * random.uniform(1, 1.5)
        if reason is Reason.NO_PERMIT:  # which is the answer for the node's other groups too
            self._ask_at = self._clock.monotonic() + self._slot_wait.next_seconds() * unit_seconds
            return
        phases: float = 1 if reason in _PASSING else _RETRY_PHASES
        if reason is None:
            self._slot_wait.reset()
            self._retries.pop(group, None)
        elif reason in _AFTER_A_BASELINE and shares_slots:
            first = Backoff(_RETRY_PHASES, _LONGEST_RETRY_PHASES)
            phases = self._retries.setdefault(group, first).next_seconds()
        self.postpone(group, phases * unit_seconds)

    def close(self) -> None:
        self._scheduler.shutdown(wait=False)

    def _is_on_time(self) -> bool:
        return self._spell[0] <= self._clock.wall() < self._spell[1]

    async def _job(self) -> None:
        if self._scheduler.running:
            self._move_on()
            self._changed()

    def _move_on(self) -> None:
        now = self._clock.wall()
        self.open_or_next = open_or_next(self.windows, now)  # Unix start and end
        start, end = self.open_or_next or (math.inf, math.inf)
        self._spell = (start, end) if start <= now else (now, start)  # the window, or the wait
        # Each window starts with no waits. Back-offs count in phases, which a reload may change.
        self._due_at: dict[Group, float] = {}  # monotonic
        self._retries: dict[Group, Backoff] = {}
        self._ask_at = 0.0  # monotonic, for a slot
        self._slot_wait: Backoff = Backoff(1, _LONGEST_SLOT_WAIT_PHASES, _SLOT_WAIT_GROWTH)
        if self.open_or_next:
            self._scheduler.add_job(
                self._job,
                DateTrigger(datetime.now(UTC) + timedelta(seconds=self._spell[1] - now), UTC),
                id="window",
                replace_existing=True,
                max_instances=2,  # A job that fires a moment early schedules the next as it runs.
                misfire_grace_time=None,  # By default, a job that is one second late is dropped.
            )
