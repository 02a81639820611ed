"""Takes the time from `date` lines, for the rows below them that have none of their own."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from statistics import median_low

from gpu_regime.files.logs.days import is_calendar_word
from gpu_regime.files.logs.pacing import numbered
from gpu_regime.files.logs.rows import MOST_GPUS_A_NODE, CellError, LogPass, Row, peeked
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
        self._reading = reading
        self._parser = TimeParser(None, [], reading)
        self._fullness = 0
        self._time: float | None = None
        self._are_asked_for = False

    def latest(self) -> float | None:
        """For a row that has no time of its own."""
        self._are_asked_for = True
        return self._time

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
            self._time = self._parser.parse(found[1])
        except CellError:
            return False
        return True

    def where_usable(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Keeps the dates only if each round has one, and not just a job's start and end."""
        first, rows = peeked(rows)
        if not self._are_asked_for:
            return rows
        times = list(dict.fromkeys(row[1] for row in first if row[1] is not None))
        if times:
            repeats = median_low(Counter(row[1:3] for row in first).values())
            step = median_low([abs(later - early) for early, later in pairwise(times)] or [0.0])
            is_named = any(row[2].is_named for row in first)
            # A loop that runs `date` last has a round above its first date.
            dated = (r if r[1] is not None else (r[0], times[0] - step, *r[2:]) for r in rows)
            if repeats == 1 and (step or len({row[2] for row in first}) == len(first)):
                return dated
            if is_named and 0 < step <= 1:
                return dated  # several rounds a second
            if not is_named and len(times) > 2 and repeats <= MOST_GPUS_A_NODE:
                return numbered(dated, repeats, self._reading, apart_seconds=0)
        return ((line, None, entity, numbers, owners) for line, _, entity, numbers, owners in rows)
