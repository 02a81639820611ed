"""Times in sentences and on axes. They are in UTC, or count from the start of an undated log."""

import math
from datetime import UTC, datetime

from gpu_regime.core.time_units import DAY, HOUR, MINUTE
from gpu_regime.fleet.history.records import EARLIEST_DATE

_TICK_SECONDS = (
    *(1, 2, 5, 10, 15, 30),
    *(MINUTE * each for each in (1, 2, 5, 10, 15, 30)),
    *(HOUR * each for each in (1, 2, 3, 6, 12)),
    *(DAY * each for each in (1, 2, 4, 7, 14, 28, 56)),
)
_MOST_TICKS = 8


def moment(at: float, step_seconds: float = MINUTE) -> str:
    """As exact as a time that is known to this step can be."""
    return _written(at, "%b %d %H:%M" + ":%S" * (step_seconds < MINUTE))


def day(at: float) -> str:
    return _written(at, "%a %b %d")


def ticks(start: float, end: float) -> list[tuple[float, str]]:
    """Round times and their labels. Midnight has the date."""
    least = (end - start) / _MOST_TICKS
    step = next((each for each in _TICK_SECONDS if each >= least), math.ceil(least / DAY) * DAY)
    clock = "%H:%M:%S" if step < MINUTE else "%H:%M"
    times = range(math.ceil(start / step) * step, math.floor(end) + 1, step)
    return [(at, _written(at, clock if at % DAY else "%b %d")) for at in times]


def _written(at: float, pattern: str) -> str:
    if at >= EARLIEST_DATE:
        return datetime.fromtimestamp(at, UTC).strftime(pattern)
    minutes, seconds = divmod(round(at), MINUTE)
    return f"+{minutes // 60}:{minutes % 60:02}:{seconds:02}"
