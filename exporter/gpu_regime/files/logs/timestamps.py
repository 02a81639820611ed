"""From the many spellings of a time to seconds."""

import re
import time
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import lru_cache
from itertools import pairwise
from statistics import median

from dateutil import parser

from gpu_regime.core.quantities import DAY, HOUR, MINUTE
from gpu_regime.files.logs.cells import UNIT_SECONDS, number, size
from gpu_regime.files.logs.columns import Column
from gpu_regime.files.logs.rows import MOST_GPUS_A_NODE, CellError, LogPass, quoted

LOCAL_TIME_NOTE = "the times give no offset from UTC, and were read as local time; TZ sets its zone"

# Dates that are not known start here, which is too early for a GPU's log and so marks it undated.
_UNDATED_DAY = 10_000
# The ways to read a time that lacks its year, date or hour, and how soon each comes round again.
# With no year, as syslog and `ts` write a date, the day after 28 February may be either of two.
_PERIODS = {"leap year": 366 * DAY, "common year": 365 * DAY, "day": DAY, "hour": HOUR}
# A spreadsheet counts days from 1899-12-30. These are the years 2009 to 2064, and 1970-01-01.
_SERIAL_DAYS, _SERIAL_UNIX_DAY = range(40000, 60000), 25569
_UNIX_DAY = date(1970, 1, 1).toordinal()
_WORDS = parser.parserinfo()
# Unix time in seconds passes this in the year 5138, and in milliseconds it did so in 1973.
_MOST_UNIX_SECONDS = 1e11
_MOST_SERIAL_STEP_DAYS = 0.005
_LONGEST_TIME = 80
_CELLS_TRIED = 50
_MOSTLY = 0.75
_NEARLY_ALL = 0.95

_CLOCK = re.compile(
    r"(?<![\d:+])(\d{1,2}):(\d\d)(?::(\d\d))?(?:[.,:](\d+))? ?(?:([ap])(?:\.?m\.?)?(?![a-z]))?"
    r" ?(?P<utc>z|utc|gmt)? ?(?:(?P<sign>[-+])(\d\d):?(\d\d)?)?",
    re.ASCII,
)
# A date and a time as in a file's name: 20260314-100000, 2026-03-14_10-00-00 or 260314100000.
_COMPACT = re.compile(
    r"(?:20)?(\d\d)[-_.:]?(0[1-9]|1[0-2])[-_.:]?([0-3]\d)[t_ .:-]?"
    r"([0-2]\d)[-_.]?([0-5]\d)[-_.]?([0-6]\d)(\.\d+)?(z?)",
    re.ASCII,
)
# A time of day as `date +%H%M%S` writes it. Its leading zeros may have been dropped.
_BARE_CLOCK = re.compile(r"([01]\d|2[0-3])([0-5]\d)([0-5]\d)(\.\d+)?", re.ASCII)
# Seconds that are counted look like that six times in ten, so it takes this many to be sure.
_LEAST_BARE_CLOCKS = 30
# As `date` writes it. Such a name can mean several zones.
_ZONE_NAME = re.compile(r"\b[A-Z]{2,4}T\b")
_ANY_CLOCK = re.compile(r".*\d:\d\d.*")
_DATED = re.compile(
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}[t ]\d\d?:\d\d:\d\d(?:[.,]\d+)? ?(?:z|utc|[ap]m|[-+][\d:]+)?",
    re.ASCII,
)


class TimeParser:
    """Reads one log's times in order. Its first cells settle what a time with no colons is."""

    def __init__(self, column: Column | None, first_cells: list[str], reading: LogPass) -> None:
        self._unit = UNIT_SECONDS.get(column.unit) if column else None
        self.clock = Clock(column.title if column else "", first_cells, reading)
        self._latest: tuple[str | None, float] = None, 0.0  # as written, and in seconds
        self._has_colons = bool(first_cells) and _are_mostly(_ANY_CLOCK, first_cells)
        self._are_serial_days = not self._unit and _are_serial_days(first_cells)
        self._are_bare_clocks = not self._unit and _are_bare_clocks(first_cells)
        # A count of nanoseconds can have the digits of a date by chance, but not in every row.
        self._may_be_compact = not self._unit and _are_mostly(_COMPACT, first_cells)

    def parse(self, cell: str) -> float:
        # The rows of one round mostly differ in the fraction of a second alone.
        whole, _, digits = cell.rpartition(".")
        is_unix_time = len(whole) == len("1800000000") and whole.isdecimal() and not self._unit
        if not (digits.isdecimal() and (is_unix_time or whole[-3:-2] == whole[-6:-5] == ":")):
            whole, digits = cell, ""
        if whole != self._latest[0]:
            try:
                self._latest = whole, self._parse(whole)
            except (ValueError, OverflowError, OSError):
                example = "such as 2026-01-31 14:05:09 or a number of seconds"
                raise CellError(f"{quoted(cell)} is not a time {example}") from None
        return self._latest[1] + float("0." + digits)

    def _parse(self, cell: str) -> float:
        text = cell.strip().casefold()
        if len(text) > _LONGEST_TIME:
            raise ValueError
        if ":" in text:
            return self.clock.follow(cell)
        if self._are_bare_clocks and (bare := _bare_clock(text)):
            return self.clock.follow("{}:{}:{}{}".format(*bare.groups("")))
        if self._may_be_compact and (compact := _COMPACT.fullmatch(text)):
            return self.clock.follow("20{}{}{} {}:{}:{}{}{}".format(*compact.groups("")))
        found = (float(text), "") if text.replace(".", "", 1).isdecimal() else number(text)
        # Among clock times, this is a number that the job printed.
        if found is None or self._has_colons or self._are_bare_clocks:
            raise ValueError
        value, unit = found
        if self._are_serial_days:
            return self.clock.from_local(round((value - _SERIAL_UNIX_DAY) * DAY, 3))
        value = unix_seconds(value * (UNIT_SECONDS.get(unit) or self._unit or 1.0))
        if abs(value) > _MOST_UNIX_SECONDS or (unit and unit not in UNIT_SECONDS):
            raise ValueError
        return value


class Clock:
    """Follows the dates and times of day of one log.

    A text may be read in several ways, and the one that moves the time forward least is right.
    """

    def __init__(self, title: str, first_cells: list[str], reading: LogPass) -> None:
        self._reading = reading
        self._is_utc = bool(re.search("utc|gmt", title.casefold()))
        clocks = (_CLOCK.search(cell[:_LONGEST_TIME].casefold()) for cell in first_cells)
        self._first_dates = list(dict.fromkeys(_date_in(each) for each in clocks if each))
        self._is_dated = False
        # The seconds shown by each way of reading, and the time, of the latest row and the first.
        self._latest: tuple[dict[str, int], int] = ({}, 0)
        self._first = self._latest
        self._universal = 0.0
        self.may_start_again = False  # as the next GPU does in a file that is sorted by GPU

    def follow(self, cell: str) -> float:
        """Raises ValueError."""
        if (match := _CLOCK.search(cell.strip().casefold())) is None:
            raise ValueError
        seconds, fraction, period = _time_of_day(match)
        date_text = _date_in(match)
        ways = _days_of(date_text) if date_text else {period: 0}
        if not (shown := {way: day * DAY + seconds for way, day in ways.items()}):
            raise ValueError
        step, before = _step(self._latest[0], shown), self._latest[1]
        if self.may_start_again and (again := _step(self._first[0], shown)) is not None:
            step, before = (again, self._first[1]) if abs(again) < MINUTE else (step, before)
        now = self._first_day(date_text) * DAY + seconds if step is None else before + step
        self._latest, self.may_start_again = (shown, now), False
        if step is None:
            self._first = self._latest
        if not self._is_dated or match["utc"] or match["sign"]:
            return now + fraction
        for name in _ZONE_NAME.findall(cell) if step is None else ():
            if name not in time.tzname and not is_calendar_word(name):
                self._reading.note_once(f"times in {name} were read as local time; set TZ to match")
        return self.from_local(now) + fraction

    def from_local(self, seconds: float) -> float:
        """nvidia-smi and spreadsheets write local time, and `report --since` takes it too."""
        if self._is_utc:
            return seconds
        shown = datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)
        # When summer time ends, an hour comes twice. The one nearer to the row above is meant.
        times = shown.timestamp(), shown.replace(fold=1).timestamp()
        self._universal = min(times, key=lambda each: abs(each - self._universal))
        if round(self._universal - seconds):
            self._reading.note_once(LOCAL_TIME_NOTE)
        return self._universal

    def _first_day(self, text: str) -> int:
        """Read in the ways that fit the log's other dates, and best take it on a day at a time."""
        self._is_dated = False
        if not text or (days := _days_of(text)).keys() & _PERIODS:
            return _UNDATED_DAY if text else 0
        others = [*filter(None, map(_days_of, self._first_dates))]
        ways = [way for way in days if all(way in each for each in others)]
        daily = [way for way in ways if all(abs(b[way] - a[way]) <= 1 for a, b in pairwise(others))]
        likeliest = sorted({days[way] for way in daily or ways or days})
        if len(likeliest) > 1:
            either = " or ".join(str(date.fromordinal(each + _UNIX_DAY)) for each in likeliest)
            self._reading.note_once(
                f"the date {quoted(text)} may be {either}, so the log is taken as undated; "
                "write the year first, with four digits"
            )
            return _UNDATED_DAY
        self._is_dated = True
        return likeliest[0]


@lru_cache(64)
def _days_of(text: str) -> dict[str, int]:
    """Counted from 1970, by each way in which the date can be read."""
    is_in_words = any(_WORDS.month(word[:3]) for word in re.findall(r"[a-z]+", text))
    dates = _in_words(text) if is_in_words else _in_numbers(text)
    return {way: each.toordinal() - _UNIX_DAY for way, each in dates.items()}


def is_calendar_word(word: str) -> bool:
    return _WORDS.month(word[:3]) is not None or _WORDS.weekday(word[:3]) is not None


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
    if len(parts) == 1 and int(parts[0]) in _SERIAL_DAYS:
        return {"serial": date.fromordinal(int(parts[0]) - _SERIAL_UNIX_DAY + _UNIX_DAY)}
    if len(parts) == 1 and len(parts[0]) == len("YYYYMMDD"):
        parts = [parts[0][:4], parts[0][4:6], parts[0][6:]]
    dates = {}
    for order in ("mdy", "dmy", "ymd") if len(parts) == len("ymd") else ():
        year, month, day = (int(parts[order.index(letter)]) for letter in "ymd")
        with suppress(ValueError, OverflowError):
            dates[order] = date(year + 2000 if year < 100 else year, month, day)
    # Where dates are written with points, the day comes before the month.
    return {"dmy": dates["dmy"]} if "dmy" in dates and text.count(".") == 2 else dates


def _step(before: dict[str, int], after: dict[str, int]) -> int | None:
    """None if no way of reading fits both."""
    steps = []
    for way in before.keys() & after:
        step, period = after[way] - before[way], _PERIODS.get(way)
        steps.append((step + period // 2) % period - period // 2 if period else step)
    return min(steps, key=lambda step: (step < 0, abs(step)), default=None)


def unix_seconds(value: float) -> float:
    """From seconds, milliseconds, microseconds or nanoseconds, which differ plainly in size."""
    for _ in ("ms", "us", "ns"):
        if value > _MOST_UNIX_SECONDS:
            value /= 1000
    return value


def _time_of_day(match: re.Match[str]) -> tuple[int, float, str]:
    """The seconds that the clock shows less its zone, their fraction, and what they are part of."""
    first, second, third, fraction, half, _, sign, zone_hours, zone_minutes = match.groups()
    part = float(f"0.{fraction or 0}")
    if third is None and fraction:  # a spreadsheet shows 01:17:36.754 as 17:36.8
        return int(first) * MINUTE + int(second), part, "hour"
    hours, minutes, seconds = int(first), int(second), int(third or 0)
    if hours > 24 or minutes > 59 or seconds > 60:
        raise ValueError
    if half:
        hours = hours % 12 + (12 if half == "p" else 0)
    zone = int(zone_hours or 0) * HOUR + int(zone_minutes or 0) * MINUTE
    return hours * HOUR + minutes * MINUTE + seconds + (zone if sign == "-" else -zone), part, "day"


def _date_in(clock: re.Match[str]) -> str:
    return f"{clock.string[: clock.start()]} {clock.string[clock.end() :]}".strip()


def are_dated(cells: list[str]) -> bool:
    """Whether a column holds a date and a time that moves on, whatever its title."""
    times = set(cells)
    return 1 < len(times) >= len(cells) / MOST_GPUS_A_NODE and _are_mostly(_DATED, cells)


def _are_mostly(pattern: re.Pattern[str], cells: list[str]) -> bool:
    some = cells[:: len(cells) // _CELLS_TRIED + 1]
    texts = [cell.strip().casefold()[:_LONGEST_TIME] for cell in some]
    return sum(bool(pattern.fullmatch(text)) for text in texts) >= _MOSTLY * len(texts)


def _bare_clock(text: str) -> re.Match[str] | None:
    whole, point, fraction = text.strip().partition(".")
    return _BARE_CLOCK.fullmatch(whole.zfill(len("HHMMSS")) + point + fraction) if whole else None


def _are_bare_clocks(cells: list[str]) -> bool:
    """Whether the numbers go from 59 to 100 as a clock's do, where a count would go on to 60."""
    times = [int("".join(each.groups()[:3])) for each in map(_bare_clock, cells) if each]
    if len(times) < _NEARLY_ALL * len(cells) or len(set(times)) < _LEAST_BARE_CLOCKS:
        return False
    within, across = (
        [b - a for a, b in pairwise(times) if a < b and b // 100 - a // 100 == minutes]
        for minutes in (0, 1)
    )
    return bool(within and across) and abs(median(across) - median(within) - (100 - 60)) <= 1


def _are_serial_days(cells: list[str]) -> bool:
    first, last = (size(cells[0]), size(cells[-1])) if cells else (0.0, 0.0)
    step = abs(last - first) / max(len(set(cells)) - 1, 1)
    return 0 < step < _MOST_SERIAL_STEP_DAYS and int(first) in _SERIAL_DAYS
