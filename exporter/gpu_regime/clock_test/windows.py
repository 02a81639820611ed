"""Maintenance windows: intervals that open on a cron schedule and last for a fixed time."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from gpu_regime.core.clock_test_settings import ClockTestSettings, MaintenanceWindow
from gpu_regime.core.errors import SettingError, did_you_mean

if TYPE_CHECKING:
    from zoneinfo import ZoneInfo

# Taking the permit, starting the guard and waiting for the first sample after each phase.
_OVERHEAD_SECONDS = 10.0
# Bounds the search for windows that are still open.
_LONGEST_WINDOW_SECONDS = 7 * 86400.0
# A phase's first quarter may be left out, and what remains needs three samples.
_FEWEST_INTERVALS_PER_PHASE = 5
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


def seconds_needed(settings: ClockTestSettings) -> float:
    """How much of a window must be left for a test to start."""
    return 3 * settings.phase + _OVERHEAD_SECONDS


def short_phase(settings: ClockTestSettings, interval_seconds: float) -> str | None:
    """What is wrong with a phase that holds too few samples for any test to run."""
    if settings.phase >= _FEWEST_INTERVALS_PER_PHASE * interval_seconds:
        return None
    return (
        f"is {settings.phase:g}s, "
        f"and needs {_FEWEST_INTERVALS_PER_PHASE} intervals of {interval_seconds:g}s"
    )


def check(settings: ClockTestSettings, interval_seconds: float) -> None:
    if settings.enabled and (fault := short_phase(settings, interval_seconds)):
        raise SettingError("perturbation.phase", fault)
    if settings.enabled and not settings.maintenance_windows:
        raise SettingError(
            "perturbation.maintenance_windows",
            "the test is enabled and has no window, so it would never run: "
            'add one, such as {cron: "0 3 * * 0", duration: 1h}',
        )
    for index, window in enumerate(settings.maintenance_windows):
        key = f"perturbation.maintenance_windows[{index}]"
        _check_cron(f"{key}.cron", window, _checked_zone(f"{key}.timezone", window.timezone))
        if not seconds_needed(settings) < window.duration <= _LONGEST_WINDOW_SECONDS:
            raise SettingError(
                f"{key}.duration",
                f"is {window.duration:g}s and must be over the {seconds_needed(settings):g}s that "
                f"one test takes with a phase of {settings.phase:g}s, and at most 7d",
            )


def upcoming(
    windows: Sequence[MaintenanceWindow], now: float, count: int
) -> list[tuple[datetime, datetime]]:
    """The first windows that have not ended, so with any that is open now."""
    merged = heapq.merge(
        *(_unended(window, now) for window in windows), key=lambda span: span[0].timestamp()
    )
    return list(itertools.islice(merged, count))


def open_or_next(windows: Sequence[MaintenanceWindow], now: float) -> tuple[float, float] | None:
    """Unix start and end. Windows that are open together count as one."""
    spans = []
    for window in windows:
        for start, end in _unended(window, now):
            spans.append((start.timestamp(), end.timestamp()))
            if start.timestamp() > now:
                break
    if opened := [span for span in spans if span[0] <= now]:
        return min(start for start, _ in opened), max(end for _, end in opened)
    return min(spans, default=None)


def _unended(window: MaintenanceWindow, now: float) -> Iterator[tuple[datetime, datetime]]:
    from zoneinfo import ZoneInfo

    zone = ZoneInfo(window.timezone)
    for start in _starts(window, datetime.fromtimestamp(now - window.duration, zone)):
        # In Unix time, since adding to a local time would stretch a window over a DST change.
        end = start.timestamp() + window.duration
        if end > now:
            yield start, datetime.fromtimestamp(end, zone)


def _starts(window: MaintenanceWindow, after: datetime) -> Iterator[datetime]:
    from cronsim import CronSim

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


def _checked_zone(key: str, name: str) -> "ZoneInfo":
    from zoneinfo import ZoneInfo, available_timezones

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        hint = did_you_mean(name, available_timezones())
        raise SettingError(key, f'unknown zone "{name}"{hint}') from None


def _check_cron(key: str, window: MaintenanceWindow, zone: "ZoneInfo") -> None:
    from cronsim import CronSimError

    # cronsim would read a sixth field as seconds, and so shift the meaning of all the others.
    if window.cron not in _NICKNAMES and len(window.cron.split()) != _CRON_FIELDS:
        raise SettingError(
            key,
            f'"{window.cron}" must have five fields (minute, hour, day, month, weekday), '
            'as in "0 3 * * 0"',
        )
    try:
        first = next(_starts(window, datetime(2000, 1, 1, tzinfo=zone)), None)
    except (CronSimError, ValueError) as error:
        raise SettingError(key, f'"{window.cron}": {str(error).lower()}') from None
    if first is None:
        raise SettingError(key, f'"{window.cron}" matches no date')
