"""Opens and closes the maintenance windows. Imported only when the test is on, to save 3 MB."""

import math
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta

from apscheduler.schedulers.asyncio import AsyncIOScheduler
from apscheduler.triggers.date import DateTrigger

from gpu_regime.clock_test.windows import open_or_next
from gpu_regime.core.clock_test_settings import MaintenanceWindow
from gpu_regime.system.clock import Clock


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
        if self.open_or_next:
            self._scheduler.add_job(
                self._job,
                DateTrigger(datetime.now(UTC) + timedelta(seconds=self._spell[1] - now), UTC),
                id="window",
                replace_existing=True,
                max_instances=2,  # A job that fires a moment early schedules the next as it runs.
                misfire_grace_time=None,  # By default, a job that is one second late is dropped.
            )
