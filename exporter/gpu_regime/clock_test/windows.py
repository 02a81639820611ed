"""Maintenance windows: intervals that open on a cron schedule and last for a fixed time."""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from gpu_regime.core.clock_test_settings import ClockTestSettings, MaintenanceWindow
from gpu_regime.core.errors import SettingError, did_you_mean
from gpu_regime.core.quantities import DAY

# Bounds the search for windows that are still open.
_LONGEST_WINDOW_SECONDS = 7 * DAY
_CRON_FIELDS = 5
_HOURS_IN_A_DAY = 24
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}

_Span = tuple[datetime, datetime]


def check(settings: ClockTestSettings, interval_seconds: float) -> None:
    if settings.enabled and (fault := settings.phase_fault(interval_seconds)):
        raise SettingError("perturbation.phase", fault)
    if settings.enabled and not settings.maintenance_windows:
        raise SettingError(
            "perturbation.maintenance_windows",
            "the test is enabled and has no window, so it would never run: "
            'add one, such as {cron: "0 3 * * 0", duration: 1h}',
        )
    for index, window in enumerate(settings.maintenance_windows):
        key = f"perturbation.maintenance_windows[{index}]"
        _check_schedule(key, window)
        if not settings.test_seconds < window.duration <= _LONGEST_WINDOW_SECONDS:
            raise SettingError(
                f"{key}.duration",
                f"is {window.duration:g}s and must be over the {settings.test_seconds:g}s that "
                f"one test takes with a phase of {settings.phase:g}s, and at most 7d",
            )


def upcoming(windows: Sequence[MaintenanceWindow], now: float, count: int) -> list[_Span]:
    """The first windows that have not ended, so with any that is open now."""
    return list(itertools.islice(_in_order(windows, now), count))


def open_or_next(windows: Sequence[MaintenanceWindow], now: float) -> tuple[float, float] | None:
    """Unix start and end. Windows that are open together count as one."""
    found = None
    for start, end in map(_in_unix_time, _in_order(windows, now)):
        if found and start > now:
            break
        found = (found[0], max(found[1], end)) if found else (start, end)
    return found


def _in_order(windows: Sequence[MaintenanceWindow], now: float) -> Iterable[_Span]:
    return heapq.merge(*(_unended(window, now) for window in windows), key=_in_unix_time)


def _in_unix_time(span: _Span) -> tuple[float, float]:
    return span[0].timestamp(), span[1].timestamp()


def _unended(window: MaintenanceWindow, now: float) -> Iterator[_Span]:
    zone = ZoneInfo(window.timezone)
    for start in _starts(window, datetime.fromtimestamp(now - window.duration, zone)):
        # In Unix time, since adding to a local time would stretch a window over a DST change.
        end = start.timestamp() + window.duration
        if end > now:
            yield start, datetime.fromtimestamp(end, zone)


def _starts(window: MaintenanceWindow, after: datetime) -> Iterator[datetime]:
    cron = _NICKNAMES.get(window.cron, window.cron)
    local_times = CronSim(cron, after.replace(tzinfo=None))
    if len(local_times.hours) == _HOURS_IN_A_DAY:
        # Every hour has its windows, also the one that autumn repeats. cronsim follows real time
        # only for an hour field that starts with a star.
        minutes, _, *days = cron.split()
        yield from CronSim(" ".join([minutes, "*", *days]), after)
        return
    # Left to cronsim, "*/30 2" would open twice as often in autumn, and not at all in spring.
    latest = after.timestamp()
    for local in local_times:
        start = local.replace(tzinfo=after.tzinfo, fold=0)
        while _is_skipped(start):
            start += timedelta(minutes=1)
        if start.timestamp() > latest:
            latest = start.timestamp()
            yield start


def _is_skipped(time: datetime) -> bool:
    """Whether a change to daylight saving leaves this local time out."""
    real = datetime.fromtimestamp(time.timestamp(), time.tzinfo)
    return real.replace(tzinfo=None) != time.replace(tzinfo=None)


def _check_schedule(key: str, window: MaintenanceWindow) -> None:
    try:
        zone = ZoneInfo(window.timezone)
    except (KeyError, ValueError, OSError):
        hint = did_you_mean(window.timezone, available_timezones())
        raise SettingError(f"{key}.timezone", f'unknown zone "{window.timezone}"{hint}') from None
    key, cron = f"{key}.cron", f'"{window.cron}"'
    # cronsim would read a sixth field as seconds, and so shift the meaning of all the others.
    if window.cron not in _NICKNAMES and len(window.cron.split()) != _CRON_FIELDS:
        names = "minute, hour, day, month, weekday"
        raise SettingError(key, f'{cron} must have five fields ({names}), as in "0 3 * * 0"')
    try:
        first = next(_starts(window, datetime(2000, 1, 1, tzinfo=zone)), None)
    except (CronSimError, ValueError) as error:
        raise SettingError(key, f"{cron}: {str(error).lower()}") from None
    if first is None:
        raise SettingError(key, f"{cron} matches no date")
