"""Reads each cell of a column, or each value of a series, as a number in our units."""

import math
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from gpu_regime.collectors.dcgm.series import TWO_UNITS
from gpu_regime.core.quantities import HOUR, MINUTE
from gpu_regime.core.signals import Signal, Unit
from gpu_regime.files.logs.columns import COUNTERS, PERCENT_UNITS, Column
from gpu_regime.files.logs.rows import CellError, LogPass, quoted

_ABSENT = frozenset(
    {"", "-", "--", "\u2013", "\u2014", "n/a", "na", "#n/a", "nan", "null", "none", "err!", "error"}
    | {"not supported", "not available", "unknown error", "gpu is lost", "gpu requires reset"}
    | {"insufficient permissions", "no data", "not found", "deprecated", "unknown", "undefined"}
    | {"#div/0!", "#value!", "#num!", "#ref!", "#null!"}
    | {"-nan", "inf", "+inf", "-inf", "infinity", "-infinity"}
)
_NUMBER = re.compile(r"([-+]?[0-9.,]{1,80})(e[-+]?[0-9]+)? ?(\D{0,12})")
# Spaces and apostrophes only ever group digits.
_GROUPING = re.compile(r"(?<=\d)[ '\u2019](?=\d{3})")
_MAY_BE_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# DCGM writes a missing integer as 0x7ffffff0 or more, and a missing float as 2**47 or more.
_DCGM_BLANK = 0x7FFFFFF0
# No board draws this much, so it is NVML's own unit, milliwatts, under a title with no unit.
_LEAST_MILLIWATTS = 5000.0
_MOST_REMEMBERED = 2048
_HEXADECIMAL = re.compile("0x[0-9a-f]+")
_FLAGS = {"active": 1.0, "true": 1.0, "yes": 1.0, "not active": 0.0, "false": 0.0, "no": 0.0}
_RATIO_UNITS = frozenset({"ratio", "frac", "fraction", "0-1"})
_BYTE_UNITS = {"bytes": 1.0, "b": 1.0, "kb": 1e3, "mb": 1e6, "gb": 1e9}
_BYTE_UNITS |= {"kib": 2.0**10, "mib": 2.0**20, "gib": 2.0**30}
_PER_SECOND = ("", "/s", "_s", "/sec", "_sec", "_per_s", "_per_sec", "_per_second")
UNIT_SECONDS = {
    **dict.fromkeys(("ns", "nsec", "nsecond", "nanoseconds"), 1e-9),
    **dict.fromkeys(("us", "\u03bcs", "usec", "usecond", "microseconds"), 1e-6),
    **dict.fromkeys(("ms", "msec", "msecond", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1.0),
    **dict.fromkeys(("min", "mins", "minutes"), MINUTE),
    **dict.fromkeys(("h", "hr", "hrs", "hours"), HOUR),
}
# For each of our units: its name, and the factor from each unit that a log may state.
_UNITS = {
    Unit.MHZ: ("MHz", {"mhz": 1.0, "ghz": 1e3, "hz": 1e-6, "hertz": 1e-6}),
    Unit.WATTS: ("watts", {"w": 1.0, "watt": 1.0, "watts": 1.0, "mw": 1e-3, "kw": 1e3}),
    Unit.JOULES: (
        "joules",
        dict.fromkeys(("j", "joules", "joules_total"), 1.0)
        | {"mj": 1e-3, "kj": 1e3, "wh": 3600.0, "kwh": 3.6e6},
    ),
    Unit.BYTES_PER_SECOND: (
        "bytes a second",
        {unit + rate: factor for unit, factor in _BYTE_UNITS.items() for rate in _PER_SECOND},
    ),
}


def is_absent(cell: str) -> bool:
    return cell.strip().strip("[]<>").casefold() in _ABSENT


@lru_cache(_MOST_REMEMBERED)
def number(cell: str, decimal_marks: str = ".,") -> tuple[float, str] | None:
    """A cell's number and unit in any locale, or None if it is absent. Raises CellError.

    1,410 is 1.41 if its mark is among `decimal_marks`, and otherwise 1410.
    """
    text = " ".join(unicodedata.normalize("NFKC", cell).split())
    text = text.strip("'\"").casefold().replace("\u2212", "-")
    if is_absent(text):
        return None
    if match := _NUMBER.fullmatch(_GROUPING.sub("", text)):
        with suppress(ValueError):
            if math.isfinite(value := float(_plain(match[1], decimal_marks) + (match[2] or ""))):
                return value, match[3]
    raise CellError(f"{quoted(cell)} is not a number")


def _plain(digits: str, decimal_marks: str) -> str:
    """With no grouping, and with a point for the decimal mark. Raises ValueError."""
    *heads, tail = re.split("[.,]", digits)
    if not heads:
        return digits
    last = digits[-len(tail) - 1]
    is_decimal = digits.count(last) == 1
    if _MAY_BE_GROUPED.fullmatch(digits):
        is_decimal = last in decimal_marks
    elif len(heads) > 1 and len(heads[-1] if is_decimal else tail) != 3:
        raise ValueError
    elif not is_decimal and last in decimal_marks:
        raise ValueError  # The column's smaller numbers would be read a thousand times too small.
    return "".join(heads) + ("." if is_decimal else "") + tail


def is_number(cell: str) -> bool:
    """An absent value, such as N/A, counts as one."""
    try:
        number(cell)
    except CellError:
        return False
    return True


def size(cell: str) -> float:
    """A cell's number whatever its unit, or NaN."""
    try:
        return (number(cell) or (math.nan,))[0]
    except CellError:
        return math.nan


class Bare(float):
    """A share with no unit, which only its neighbours can show to be percent or a ratio."""


@dataclass(eq=False)
class Scale:
    """Whether bare shares are percent or ratios."""

    what: str | None  # for a note, if the values go against the usual
    usual: float
    full: float | None = None  # 100 or 1, once values have shown which


class Figure:
    """A column or a metric. One that is no signal only helps to read others, and has no name."""

    def __init__(self, column: Column, scale: Scale, reading: LogPass) -> None:
        self.column, self.title, self.reading = column, column.title, reading
        self.name = column.meaning.name if isinstance(column.meaning, Signal) else ""
        self.has_two_units = column.title.upper() == TWO_UNITS
        self.scale = Scale(None, 100) if self.has_two_units else scale

    def read(self, cell: str) -> float | None:
        """None for an absent value. Raises CellError."""
        return size(cell)

    def number(self, cell: str, decimal_marks: str = ".,") -> tuple[float, str] | None:
        try:
            return number(cell, decimal_marks)
        except CellError as error:
            raise CellError(f"{self.title}: {error}") from None


class Share(Figure):
    def __init__(self, column: Column, scale: Scale, reading: LogPass) -> None:
        super().__init__(column, scale, reading)
        unit = "" if self.has_two_units else column.unit
        # DCGM's device fields hold percent unless their name ends in _RATIO.
        is_percent = unit in PERCENT_UNITS or ("_dev_" in self.title.casefold() and not column.unit)
        self.stated_full = 100.0 if is_percent else 1.0 if unit in _RATIO_UNITS else None

    def read(self, cell: str) -> float | None:
        try:
            share, unit = float(cell.rstrip(" %\n")), "%" * ("%" in cell)
        except ValueError:
            if (found := self.number(cell)) is None:
                return None
            share, unit = found
        if unit and unit not in PERCENT_UNITS:
            raise CellError(f"{self.title}: {quoted(cell)} is not in a share of time")
        if full := 100.0 if unit else self.stated_full:
            return share / full if 0 <= share <= full else self.beyond(share, full, cell)
        full = None if self.has_two_units else self.scale.full
        return share / full if full and 0 <= share <= full else Bare(share)

    def beyond(self, share: float, full: float, cell: str) -> float | None:
        """A saturated unit may read a little over 1. Any other share out of range is absent."""
        if full == 1 and 1 < share <= Unit.RATIO.value:
            return 1.0
        if share < _DCGM_BLANK:
            cause = f"{self.title}: {quoted(cell)} is not from 0 to {'1' if full == 1 else '100%'}"
            self.reading.note("range", f"{cause} and was left out")
        return None


class _Quantity(Figure):
    def __init__(self, column: Column, scale: Scale, reading: LogPass) -> None:
        super().__init__(column, scale, reading)
        assert isinstance(column.meaning, Signal)
        self._signal = signal = column.meaning
        self._wanted, self._factors = _UNITS.get(signal.unit, ("", {}))
        is_stated = column.unit and self._factors
        # A bare number is in DCGM's unit.
        self._factor = self._factors.get(column.unit, math.nan) if is_stated else signal.dcgm_scale
        self._highest = _LEAST_MILLIWATTS if signal.unit is Unit.WATTS else signal.unit.value
        self._suffix = " W\n" if signal.unit is Unit.WATTS and self._factor == 1 else ""

    def read(self, cell: str) -> float | None:
        # The usual cells skip the general parser, which would add a fifth to the time for a log.
        try:
            if 0 <= (value := float(cell.rstrip(self._suffix)) * self._factor) < self._highest:
                return value
        except ValueError:
            pass
        kind = self._signal.unit
        if (found := self.number(cell, "" if kind is Unit.MHZ else ".,")) is None:
            return None
        factor = (
            self._factors.get(found[1], math.nan) if found[1] and self._wanted else self._factor
        )
        if math.isnan(factor):
            if kind in (Unit.MHZ, Unit.WATTS):
                raise CellError(f"{self.title}: {quoted(cell)} is not in {self._wanted}")
            title = quoted(self.title)
            self.reading.note_once(f"{title} is not in {self._wanted} and was left out")
        value = found[0] * factor
        is_milliwatts = kind is Unit.WATTS and value >= _LEAST_MILLIWATTS
        return self._signal.valid(value / 1000 if is_milliwatts else value)


class _Throttling(Figure):
    def read(self, cell: str) -> float | None:
        text, bits = cell.strip().casefold(), self.column.throttle_bits
        if text in _FLAGS:
            return bits * _FLAGS[text]
        value = int(text, 16) if _HEXADECIMAL.fullmatch(text) else size(cell)
        # People also log the reasons in words, and no verdict needs them.
        if not 0 <= value < _DCGM_BLANK:
            return None
        # dmon gives the share of the interval, where other tools give 0 or 1.
        is_set = value >= 50 if self.title.casefold() == "pviol" else value > 0
        return float(bits * is_set if bits else value)


def new_figures(reading: LogPass) -> Callable[[Column], Figure]:
    """The figures of one table or exporter, made as they are asked for.

    Counters share one scale and the utilisations another, because a pipe that never passes 1%
    looks like a ratio by itself.
    """
    counters, utilisation = Scale("counters", 1), Scale("utilisation", 100)

    def figure(column: Column) -> Figure:
        kind = Figure
        if isinstance(column.meaning, Signal):
            kind = {Unit.RATIO: Share, Unit.BITS: _Throttling}.get(column.meaning.unit, _Quantity)
        return kind(column, counters if column.meaning in COUNTERS else utilisation, reading)

    return lru_cache(_MOST_REMEMBERED)(figure)
