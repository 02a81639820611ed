"""Which day the dates of a log mean, where their spelling leaves a doubt."""

import re
from contextlib import suppress
from datetime import date, datetime
from itertools import pairwise

from dateutil import parser

from gpu_regime.files.logs.rows import LogPass, quoted

# A spreadsheet counts days from 1899-12-30. These are the years 2009 to 2064.
SERIAL_DAYS = (40000, 60000)
SERIAL_UNIX_DAY = 25569

_UNIX_DAY = date(1970, 1, 1).toordinal()
# Dates that are not known start here, which is too early for a GPU's log and so marks it undated.
_UNDATED_DAY = 10_000
# With no year, as syslog and `ts` write a date, the day after 28 February may be either.
_YEAR_DAYS = {"leap year": 366, "common year": 365}
_WORDS = parser.parserinfo()


class Days:
    """Follows the dates of one log, in days since 1970."""

    def __init__(self, first_dates: list[str], reading: LogPass) -> None:
        self._reading = reading
        self._first = [each for each in map(_readings, dict.fromkeys(first_dates)) if each]
        self._text = ""
        self._readings: dict[str, int] = {}  # of the latest date
        self._day = 0
        self.are_known = True  # or else only the days between them are

    def day(self, text: str) -> int | None:
        """None for a text that is no date."""
        if text == self._text:
            return self._day
        if not (readings := _readings(text)):
            return None
        if steps := _steps(self._readings, readings).values():
            # The reading that moves the date forward least is the right one.
            self._day += min(steps, key=lambda step: (step < 0, abs(step)))
        else:
            self._day = self._first_day(text, readings)
        self._text, self._readings = text, readings
        return self._day

    def _first_day(self, text: str, readings: dict[str, int]) -> int:
        orders = {order for order in readings if all(order in each for each in self._first)}
        changes = [_steps(*pair) for pair in pairwise(self._first)]
        daily = {order for order in orders if all(abs(each[order]) <= 1 for each in changes)}
        days = sorted({readings[order] for order in daily or orders or readings})
        has_year = readings.keys().isdisjoint(_YEAR_DAYS)
        self.are_known = has_year and len(days) == 1
        if has_year and not self.are_known:
            either = " or ".join(str(date.fromordinal(each + _UNIX_DAY)) for each in days)
            self._reading.note_once(
                f"the date {quoted(text)} may be {either}, so the log is taken as undated; "
                "write the year first, with four digits"
            )
        return days[0] if self.are_known else _UNDATED_DAY


def is_calendar_word(word: str) -> bool:
    return _WORDS.month(word[:3]) is not None or _WORDS.weekday(word[:3]) is not None


def _steps(before: dict[str, int], after: dict[str, int]) -> dict[str, int]:
    steps = {order: day - before[order] for order, day in after.items() if order in before}
    for order in steps.keys() & _YEAR_DAYS:  # 1 January follows 31 December
        half = _YEAR_DAYS[order] // 2
        steps[order] = (steps[order] + half) % _YEAR_DAYS[order] - half
    return steps


def _readings(text: str) -> dict[str, int]:
    """Each day that the text could mean, by the way that it is read."""
    is_in_words = any(_WORDS.month(word[:3]) for word in re.findall(r"[a-z]+", text))
    dates = _in_words(text) if is_in_words else _in_numbers(text)
    return {order: each.toordinal() - _UNIX_DAY for order, each in dates.items()}


def _in_words(text: str) -> dict[str, date]:
    # Most languages share the first three letters of most months.
    text = re.sub(r"(?<=[a-z]{3})[a-z]+", "", text)
    dates: dict[str, date] = {}
    with suppress(ValueError, ArithmeticError):
        # What the text lacks comes from the default, and so differs between the two.
        one, other = (
            parser.parse(text, default=datetime(year, 1, day), fuzzy=True, ignoretz=True)  # noqa: DTZ001
            for year, day in ((2000, 1), (2004, 2))
        )
        if one == other:
            return {"words": one}
        if one.day == other.day:
            dates["leap year"] = one
            dates["common year"] = one.replace(year=2001)
    return dates


def _in_numbers(text: str) -> dict[str, date]:
    parts = re.findall(r"[0-9]+", text)
    if len(parts) == 1 and SERIAL_DAYS[0] < int(parts[0]) < SERIAL_DAYS[1]:
        return {"serial": date.fromordinal(int(parts[0]) - SERIAL_UNIX_DAY + _UNIX_DAY)}
    if len(parts) == 1 and len(parts[0]) == len("YYYYMMDD"):
        parts = [parts[0][:4], parts[0][4:6], parts[0][6:]]
    dates = {}
    for order in ("mdy", "dmy", "ymd") if len(parts) == len("ymd") else ():
        year, month, day = (int(parts[order.index(letter)]) for letter in "ymd")
        with suppress(ValueError, OverflowError):
            dates[order] = date(year + 2000 if year < 100 else year, month, day)
    # Where dates are written with points, the day comes before the month.
    return {"dmy": dates["dmy"]} if "dmy" in dates and text.count(".") == 2 else dates
