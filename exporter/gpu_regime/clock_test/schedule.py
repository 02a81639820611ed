"""Keeps track of the open window. Imported only when the test is on, as APScheduler takes 3 MB."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from apscheduler.schedulers.asyncio import AsyncIOScheduler
from apscheduler.triggers.base import BaseTrigger

from gpu_regime.clock_test.windows import open_or_next
from gpu_regime.core.clock_test_settings import MaintenanceWindow
from gpu_regime.system.clock import Clock

# NTP slews by under 1 ms a second, so more than this between two looks is a step.
_STEP_SECONDS = 1.0


class _WindowEdges(BaseTrigger):  # type: ignore[misc]
    """Fires when a window opens or ends.

    APScheduler's own CronTrigger is not cron: its weekday 0 is Monday, and it fires twice, or not
    at all, on the days that DST changes.
    """

    def __init__(self, windows: Sequence[MaintenanceWindow], clock: Clock) -> None:
        self._windows, self._clock = windows, clock

    def get_next_fire_time(self, _previous: datetime | None, now: datetime) -> datetime | None:
        wall = self._clock.wall()
        span = open_or_next(self._windows, wall)
        if span is None:
            return None
        edge = span[0] if span[0] > wall else span[1]
        # APScheduler read `now` before we read the clock, so this is never late: if it is early,
        # it fires again.
        return now + timedelta(seconds=edge - wall, microseconds=1)


class Schedule:
    """Make it on the loop that will use it."""

    def __init__(self, windows: Sequence[MaintenanceWindow], clock: Clock) -> None:
        self.windows, self._clock = windows, clock
        self._scheduler = AsyncIOScheduler(timezone=UTC)
        self._scheduler.start()
        self._arm()

    def open_or_next(self) -> tuple[float, float] | None:
        # APScheduler sleeps on the monotonic clock, and would miss a step of the wall clock.
        wall = self._clock.wall()
        stepped = abs(wall - self._clock.monotonic() - self._offset) > _STEP_SECONDS
        if stepped or (self._span and self._span[1] <= wall):
            self._arm()
        return self._span

    def open_now(self) -> tuple[float, float] | None:
        """Checked against the wall clock, so a late scheduler never stretches a window."""
        span = self.open_or_next()
        return span if span and span[0] <= self._clock.wall() < span[1] else None

    def close(self) -> None:
        self._scheduler.shutdown(wait=False)

    def _arm(self) -> None:
        self._offset = self._clock.wall() - self._clock.monotonic()
        self._scheduler.add_job(
            self._on_edge,
            _WindowEdges(self.windows, self._clock),
            id="window",
            replace_existing=True,
            coalesce=True,
            misfire_grace_time=None,  # by default, a job that is one second late is dropped
        )
        self._span = open_or_next(self.windows, self._clock.wall())

    async def _on_edge(self) -> None:
        self._span = open_or_next(self.windows, self._clock.wall())
