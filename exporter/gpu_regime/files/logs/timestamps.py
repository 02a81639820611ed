"""From the many spellings of a time to seconds."""

import re
import time
from datetime import UTC, datetime
from itertools import pairwise
from statistics import median

from gpu_regime.files.logs.cells import CellError, Memo, number
from gpu_regime.files.logs.columns import Column
from gpu_regime.files.logs.days import SERIAL_DAYS, SERIAL_UNIX_DAY, Days, is_calendar_word
from gpu_regime.files.logs.rows import MOST_GPUS_A_NODE, LogPass, quoted

LOCAL_TIME_NOTE = "the times give no offset from UTC, and were read as local time; TZ sets its zone"

_DAY_SECONDS = 86400.0
_HOUR_SECONDS = 3600.0
# Every change of a zone's offset falls on a quarter of an hour.
_ZONE_STEP_SECONDS = 900
_UNIT_SECONDS = {
    spelling: seconds
    for seconds, spellings in (
        (1e-9, "ns nanoseconds"),
        (1e-6, "us \u03bcs usec microseconds"),
        (1e-3, "ms msec millis milliseconds"),
        (1.0, "s"),
        (60.0, "min mins minutes"),
        (_HOUR_SECONDS, "h hr hrs hours"),
    )
    for spelling in spellings.split()
}
# Unix time in seconds passes this in the year 5138, and in milliseconds it did so in 1973.
_MOST_UNIX_SECONDS = 1e11
_MOST_SERIAL_STEP_DAYS = 0.005
_LONGEST_TIME = 80
_CELLS_TRIED = 50
_MOSTLY = 0.75
_NEARLY_ALL = 0.95
_SAME_START_SECONDS = 60.0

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
    """Reads one log's times in order."""

    def __init__(self, column: Column | None, first_cells: list[str], reading: LogPass) -> None:
        self._reading = reading
        self._factor = _UNIT_SECONDS.get(column.unit) if column else None
        self._is_utc = bool(column and re.search("utc|gmt", column.title.casefold()))
        self._offsets = Memo(_local_offsets)
        self._serial = self._factor is None and _are_serial_days(first_cells)
        # A count of nanoseconds can have the digits of a date by chance, but not in every row.
        self._may_be_compact = self._factor is None and _are_mostly(_COMPACT, first_cells)
        self._bare_clock = self._factor is None and _are_bare_clocks(first_cells)
        self._text: str | None = None
        self._seconds = 0.0
        self._whole: tuple[str | None, float] = (None, 0.0)
        clocks = (_CLOCK.search(cell[:_LONGEST_TIME].casefold()) for cell in first_cells)
        self._days = Days([_date_in(each) for each in clocks if each], reading)
        self._wrapped = 0.0
        self._first_time_of_day: float | None = None
        self._may_start_again = False
        self._has_clock = bool(first_cells) and _are_mostly(_ANY_CLOCK, first_cells)

    def expect_new_series(self) -> None:
        """In a file sorted by GPU, a time without a date may now be of the first day again."""
        self._may_start_again = True

    def parse(self, text: str) -> float:
        if text == self._text:
            return self._seconds
        # The rows of one round mostly differ in the fraction of a second alone.
        whole, _, digits = text.rpartition(".")
        if whole == self._whole[0] and digits.isdecimal():
            seconds = self._whole[1] + float(f".{digits}")
        elif digits.isdecimal() and self._has_whole_seconds(whole):
            self._whole = (whole, self._parse(whole))
            seconds = self._whole[1] + float(f".{digits}")
        else:
            seconds = self._parse(text)
        self._text, self._seconds = text, seconds
        return seconds

    def _has_whole_seconds(self, text: str) -> bool:
        is_unix_time = len(text) == len("1800000000") and text.isdecimal()
        return text[-3:-2] == text[-6:-5] == ":" or (is_unix_time and self._factor in (None, 1))

    def _parse(self, cell: str) -> float:
        text = cell.strip().casefold()
        if len(text) > _LONGEST_TIME:
            raise _not_a_time(cell)
        if self._bare_clock and (bare := _bare_clock(text)):
            text = "{}:{}:{}{}".format(*bare.groups(""))
        if ":" not in text:
            if not (compact := self._may_be_compact and _COMPACT.fullmatch(text)):
                return self._from_number(cell)
            text = "20{}{}{} {}:{}:{}{}{}".format(*compact.groups(""))
        match = _CLOCK.search(text)
        if match is None:
            raise _not_a_time(cell)
        seconds, period = _time_of_day(match, cell)
        if date_text := _date_in(match):
            return self._on_day(date_text, seconds, bool(match["utc"] or match["sign"]), cell)
        if self._first_time_of_day is None:
            self._first_time_of_day = seconds
        elif self._may_start_again and abs(seconds - self._first_time_of_day) < _SAME_START_SECONDS:
            self._wrapped = 0.0
        elif seconds + self._wrapped < self._seconds - period / 2:
            self._wrapped += period
        self._may_start_again = False
        return seconds + self._wrapped

    def _from_number(self, cell: str) -> float:
        if self._has_clock or self._bare_clock:  # so this is a number that the job printed
            raise _not_a_time(cell)
        try:
            plain = cell.replace(".", "", 1).isdecimal()
            value, unit = (float(cell), "") if plain else number(cell) or (None, "")
        except CellError:
            raise _not_a_time(cell) from None
        if value is None or (unit and unit not in _UNIT_SECONDS):
            raise _not_a_time(cell)
        if self._serial:
            return self._local(round((value - SERIAL_UNIX_DAY) * _DAY_SECONDS, 3))
        value = unix_seconds(value * (_UNIT_SECONDS.get(unit) or self._factor or 1.0))
        if abs(value) > _MOST_UNIX_SECONDS:
            raise _not_a_time(cell)
        return value

    def _on_day(self, date_text: str, seconds: float, has_zone: bool, cell: str) -> float:
        if (day := self._days.day(date_text)) is None:
            raise _not_a_time(cell)
        seconds += day * _DAY_SECONDS
        if has_zone or not self._days.are_known:
            return seconds
        for name in _ZONE_NAME.findall(cell) if self._text is None else ():
            if name not in time.tzname and not is_calendar_word(name):
                self._reading.note_once(f"times in {name} were read as local time; set TZ to match")
        return self._local(seconds)

    def _local(self, seconds: float) -> float:
        """nvidia-smi and spreadsheets write local time, and `report --since` takes it too."""
        if self._is_utc:
            return seconds
        first, second = self._offsets[seconds // _ZONE_STEP_SECONDS]
        if first or second:
            self._reading.note_once(LOCAL_TIME_NOTE)
        # When summer time ends, an hour comes twice. The one nearer to the row above is meant.
        step = seconds - self._seconds
        return seconds - (first if abs(step - first) <= abs(step - second) else second)


def _local_offsets(steps: float) -> tuple[float, float]:
    """How far local time is ahead of UTC, the first and the last time that the clock shows this."""
    shown = steps * _ZONE_STEP_SECONDS
    try:
        local = datetime.fromtimestamp(shown, UTC).replace(tzinfo=None)
        return shown - local.timestamp(), shown - local.replace(fold=1).timestamp()
    except (ValueError, OverflowError, OSError):
        return 0.0, 0.0


def unix_seconds(value: float) -> float:
    """From seconds, milliseconds, microseconds or nanoseconds, which differ plainly in size."""
    for _ in ("ms", "us", "ns"):
        if value > _MOST_UNIX_SECONDS:
            value /= 1000
    return value


def _time_of_day(match: re.Match[str], cell: str) -> tuple[float, float]:
    """The seconds that the clock shows, less its zone, and the period at which it wraps."""
    first, second, third, fraction, half, _, sign, zone_hours, zone_minutes = match.groups()
    part = float(f"0.{fraction}") if fraction else 0.0
    if third is None and fraction:  # a spreadsheet shows 01:17:36.754 as 17:36.8
        return int(first) * 60 + int(second) + part, _HOUR_SECONDS
    hours, minutes, seconds = int(first), int(second), int(third or 0)
    if hours > 24 or minutes > 59 or seconds > 60:
        raise _not_a_time(cell)
    if half:
        hours = hours % 12 + (12 if half == "p" else 0)
    zone = int(zone_hours or 0) * 60 + int(zone_minutes or 0)
    minutes += hours * 60 + (zone if sign == "-" else -zone)
    return minutes * 60 + seconds + part, _DAY_SECONDS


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
    try:
        values = [(number(cell) or (0.0,))[0] for cell in (cells[0], cells[-1])] if cells else [0.0]
    except CellError:
        return False
    step = abs(values[-1] - values[0]) / max(len(set(cells)) - 1, 1)
    return SERIAL_DAYS[0] < values[0] < SERIAL_DAYS[1] and 0 < step < _MOST_SERIAL_STEP_DAYS


def _not_a_time(cell: str) -> CellError:
    return CellError(
        f"{quoted(cell)} is not a time such as 2026-01-31 14:05:09 or a number of seconds"
    )
