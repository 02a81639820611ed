"""Takes the time from `date` lines, for the rows below them that have none of their own."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from statistics import median_low

from gpu_regime.files.logs.cells import CellError
from gpu_regime.files.logs.days import is_calendar_word
from gpu_regime.files.logs.rows import LOOKAHEAD_ROWS, MOST_GPUS_A_NODE, LogPass, Row
from gpu_regime.files.logs.timestamps import TimeParser

_DATE_LINE = re.compile(
    r"[\s=#*>\[\"'-]*+(?:(?:current |system )?(?:time ?stamp|time|date)\s*+[:=]?\s*+)?"
    r"([^=#*<\]\"'\n]{8,60}?)(?:[\s=#*<\]\"',;:-]*+)",
    re.IGNORECASE,
)
_TIME = re.compile(r"\d:\d\d(?::\d\d| [AP]M)|^1\d{9}(?:\.\d+|\d{3})?$")
_DATE = re.compile(r"\d[-/.]\d+[-/.]\d|[A-Za-z]{3} +\d|\d{4}\D")
_WORD = re.compile(r"[A-Za-z]+")
_ZONE = re.compile(r"[A-Z]{1,4}T|UTC|MSK|WIB|[TZ]|[APap][Mm]")
_LONGEST_LINE = 200


class DateLines:
    """Follows the dates of one log."""

    def __init__(self, reading: LogPass) -> None:
        self.reading = reading
        self._parser = TimeParser(None, [], reading)
        self._fullness = 0
        self.time: float | None = None  # of the latest

    def read(self, text: str) -> bool:
        """Whether the line holds a time and nothing else."""
        found = _DATE_LINE.fullmatch(text) if len(text) < _LONGEST_LINE else None
        if not found or not _TIME.search(found[1]):
            return False
        words = _WORD.findall(found[1])
        if not all(is_calendar_word(word) or _ZONE.fullmatch(word) for word in words):
            return False
        # A job may print a time of day or a long number, which is no date beside real ones.
        fullness = 1 if ":" not in found[1] else 2 if _DATE.search(found[1]) else 0
        if fullness < self._fullness:
            return False
        self._fullness = fullness
        try:
            self.time = self._parser.parse(found[1])
        except CellError:
            return False
        return True


def with_usable_dates(rows: Iterator[Row], reading: LogPass) -> Iterator[Row]:
    """Keeps the dates only if each round of samples has one, and not just a job's start and end."""
    first = list(islice(rows, LOOKAHEAD_ROWS))
    times = list(dict.fromkeys(row[1] for row in first if row[1] is not None))
    rows = chain(first, rows)
    if not times:
        return _untimed(rows)
    repeats = median_low(Counter(row[1:3] for row in first).values())
    step = median_low([abs(later - early) for early, later in pairwise(times)] or [0.0])
    if repeats == 1 and (step or len({row[2] for row in first}) == len(first)):
        return _from(times[0] - step, rows)
    if 0 < step <= 1 and any(row[2].is_named for row in first):
        return _from(times[0] - step, rows)  # several rounds a second
    if len(times) > 2 and repeats <= MOST_GPUS_A_NODE and not any(row[2].is_named for row in first):
        reading.note("bursts", f"no column names the GPU; each date's {repeats} rows taken as GPUs")
        return _numbered(_from(times[0] - step, rows))
    return _untimed(rows)


def _untimed(rows: Iterator[Row]) -> Iterator[Row]:
    return ((line, None, entity, values, owners) for line, _, entity, values, owners in rows)


def _from(start: float, rows: Iterator[Row]) -> Iterator[Row]:
    """A loop that runs `date` last has a round above its first date."""
    for row in rows:
        yield row if row[1] is not None else (row[0], start, *row[2:])


def _numbered(rows: Iterator[Row]) -> Iterator[Row]:
    latest: float | None = None
    counts: Counter[str | None] = Counter()
    for line, time, entity, values, owners in rows:
        if time != latest:
            latest = time
            counts.clear()
        yield line, time, entity._replace(number=counts[entity.host]), values, owners
        counts[entity.host] += 1
