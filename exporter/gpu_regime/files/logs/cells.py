"""From a cell's text to a figure in our units. Percent is never taken for a ratio unannounced."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from gpu_regime.core.signals import Signal, Unit
from gpu_regime.files.logs.columns import PERCENT_UNITS, Column
from gpu_regime.files.logs.rows import COUNTERS, LogPass, quoted

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_MOST_RATIO = Unit.RATIO.value
# Under MIG, DCGM gives ratios such as 1.24. Only a larger value shows that a column holds percent.
_MOST_FAULTY_RATIO = 2.0
# In a column that is known to hold ratios, a fault may be as large as a GPU has MIG slices.
_MOST_MIG_RATIO = 7.0
# A column of ratios may hold a few larger faults too.
_MOST_FAULTS_SHARE = 0.1
# DCGM writes a missing integer as 0x7ffffff0 or more, and a missing float as 2**47 or more.
_DCGM_BLANK = 0x7FFFFFF0
_CELLS_KEPT = 2048

_ABSENT = frozenset(
    {"", "-", "--", "\u2013", "\u2014", "n/a", "na", "#n/a", "nan", "null", "none", "err!", "error"}
    | {"not supported", "not available", "unknown error", "gpu is lost", "gpu requires reset"}
    | {"insufficient permissions", "no data", "not found", "deprecated", "unknown", "undefined"}
    | {"#div/0!", "#value!", "#num!", "#ref!", "#null!"}
)
_FLAGS = {"active": 1.0, "true": 1.0, "yes": 1.0, "not active": 0.0, "false": 0.0, "no": 0.0}
_NUMBER = re.compile(r"([-+]?[0-9.,][0-9.,' ]*(?:e[-+]?[0-9]+)?) ?(\D{0,12})")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:[,.][0-9]{3})+")
_RATIO_UNITS = frozenset({"ratio", "frac", "fraction", "0-1"})
_BYTE_UNITS = {"bytes": 1.0, "b": 1.0, "kb": 1e3, "mb": 1e6, "gb": 1e9}
_BYTE_UNITS |= {"kib": 2.0**10, "mib": 2.0**20, "gib": 2.0**30}
_PER_SECOND = ("", "/s", "_s", "/sec", "_sec", "_per_s", "_per_sec", "_per_second")
# For each of our units: its name, and the factor from each unit that a log may state. A bare
# number is in DCGM's unit.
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
# No board draws this much, so it is NVML's own unit, milliwatts, under a title with no unit.
_LEAST_MILLIWATTS = 5000.0


class CellError(ValueError):
    """A cell cannot be read. The text is the cause, without the file and line."""


class ScaleError(CellError):
    """A cell puts the unit of its whole column in doubt, so leaving it out would not do."""


class Memo(dict[_Key, _Value], Generic[_Key, _Value]):
    """Logs repeat their cells, and a dict look-up is several times faster than any parser."""

    def __init__(self, parse: Callable[[_Key], _Value], size: int = _CELLS_KEPT) -> None:
        self._parse = parse
        self._size = size

    def __missing__(self, key: _Key) -> _Value:
        if len(self) >= self._size:
            self.clear()
        value = self[key] = self._parse(key)
        return value


def is_absent(cell: str) -> bool:
    return cell.strip().strip("[]<>").casefold() in _ABSENT


def number(cell: str, *, grouped: bool = False) -> tuple[float, str] | None:
    """A cell's number and unit, or None if it is absent. With `grouped`, 1,410 is not 1.41."""
    text = " ".join(unicodedata.normalize("NFKC", cell).split())
    text = text.strip("'\"").casefold().replace("\u2212", "-")
    if is_absent(text):
        return None
    match = _NUMBER.fullmatch(text) if len(text) < 100 else None
    if match:
        digits = match[1].replace(" ", "").replace("'", "")
        if grouped and _GROUPED.fullmatch(digits):
            digits = digits.replace(",", "").replace(".", "")
        elif digits.rfind(",") > digits.rfind(".") and digits.count(",") == 1:
            digits = digits.replace(".", "").replace(",", ".")
        try:
            value = float(digits.replace(",", "") if "." in digits else digits)
        except ValueError:
            value = math.nan
        if math.isfinite(value):
            return value, match[2]
    raise CellError(f"{quoted(cell)} is not a number")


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


class Scale:
    """Whether the columns that do not say so hold percent or ratios.

    Counters share one scale and the two utilisations another, because a pipe that never passes 1%
    looks like a ratio by itself.
    """

    def __init__(self, reading: LogPass, what: str, usual: float) -> None:
        self._reading = reading
        self._what = what
        self.usual = usual
        self.full: float | None = None  # 100 or 1, once a value has shown which

    def learn(self, values: Iterable[float]) -> None:
        seen = [value for value in values if 0 < value <= 100]
        if self.full is not None or not seen:
            return
        in_doubt = _MOST_RATIO < max(seen) <= _MOST_FAULTY_RATIO and min(seen) < 1
        if in_doubt:
            self.full = self.usual
        elif max(seen) > _MOST_RATIO:
            self.full = 100.0
        elif min(seen) < 1:
            self.full = 1.0
        if in_doubt or self.full not in (None, self.usual):
            unit = "percent" if self.full == 100 else "ratios from 0 to 1"
            self._reading.note_once(f"{self._what} read as {unit}, going by the values")


class FigureParser:
    """Reads the cells of one column."""

    def __init__(self, column: Column, signal: Signal, scale: Scale, reading: LogPass) -> None:
        self._column = column
        self._signal = signal
        self._scale = scale
        self._reading = reading
        self._stated_full = _stated_full(column)

    def parser(self) -> Callable[[str], float | None]:
        if self._signal.unit is Unit.BITS:
            return self._throttle
        return self._share if self._signal.unit is Unit.RATIO else self._quick_quantity()

    def unscaled(self, cells: Iterable[str]) -> list[float]:
        """The bare numbers among these cells, if nothing but their size can tell their unit."""
        if self._signal.unit is not Unit.RATIO:
            return []
        values = [value for value in map(Memo(_bare_number).__getitem__, cells) if value > 0]
        if self._column.unit in PERCENT_UNITS and 0 < max(values, default=0) < 1:
            title = quoted(self._column.title)
            self._reading.note_once(f"{title} read as percent, though its first rows are under 1")
        if self._stated_full:
            return []
        if "_prof_" in self._column.title.casefold() and max(values, default=0) <= _MOST_MIG_RATIO:
            return [value for value in values if value <= _MOST_RATIO]
        # Stray values must not turn a column of ratios into percent.
        fractions = sum(value < 1 for value in values)
        strays = max(1, fractions * _MOST_FAULTS_SHARE if self._signal in COUNTERS else 0)
        if fractions > 1 and sum(_MOST_RATIO < value <= 100 for value in values) <= strays:
            return [value for value in values if value <= _MOST_RATIO]
        return values

    def _number(self, cell: str, *, grouped: bool = False) -> tuple[float, str] | None:
        try:
            return number(cell, grouped=grouped)
        except CellError as error:
            raise CellError(f"{self._column.title}: {error}") from None

    def _share(self, cell: str) -> float | None:
        full = self._stated_full or self._scale.full
        try:
            value = float(cell)
        except ValueError:
            found = self._number(cell)
            if found is None:
                return None
            value, unit = found
            if unit in PERCENT_UNITS:
                full = 100.0
            elif unit:
                raise self._wrong_unit(cell, "a share of time") from None
        if full is None:
            self._scale.learn([value])
            full = self._scale.full or self._scale.usual
        if 0 <= value <= full:
            return value / full
        if full == 1 and 1 < value <= _MOST_RATIO:
            return 1.0
        most_faulty = _MOST_MIG_RATIO if self._signal in COUNTERS else _MOST_FAULTY_RATIO
        if full == 1 and most_faulty < value <= 100 and not self._stated_full:
            raise ScaleError(
                f"{self._column.title}: {quoted(cell)} is over 1 in a column read as ratios so "
                'far; if it holds percent, end its title with "[%]"'
            )
        if value < _DCGM_BLANK:
            where = f"{self._column.title}: {quoted(cell)}"
            highest = "1" if full == 1 else "100%"
            self._reading.note("range", f"{where} is not from 0 to {highest} and was left out")
        return None

    def _quick_quantity(self) -> Callable[[str], float | None]:
        """Power and energy differ in every row, so their usual cells skip the general parser."""
        signal, general = self._signal, self._quantity
        factors = _UNITS[signal.unit][1] if signal.unit in _UNITS else {}
        factor = factors.get(self._column.unit) if self._column.unit else signal.dcgm_scale
        if factor is None:
            return general
        highest = _LEAST_MILLIWATTS if signal.unit is Unit.WATTS else signal.unit.value
        suffix = " W\n" if signal.unit is Unit.WATTS and factor == 1 else ""

        def parse(cell: str) -> float | None:
            try:
                value = float(cell.rstrip(suffix)) * factor
            except ValueError:
                return general(cell)
            return value if 0 <= value < highest else general(cell)

        return parse

    def _quantity(self, cell: str) -> float | None:
        signal = self._signal
        try:
            value, unit = float(cell), ""
        except ValueError:
            found = self._number(cell, grouped=signal.unit is Unit.MHZ)
            if found is None:
                return None
            value, unit = found
        factor: float | None = signal.dcgm_scale
        if (unit := unit or self._column.unit) and signal.unit in _UNITS:
            wanted, factors = _UNITS[signal.unit]
            if (factor := factors.get(unit)) is None:
                if signal.unit in (Unit.MHZ, Unit.WATTS):
                    raise self._wrong_unit(cell, wanted)
                title = quoted(self._column.title)
                self._reading.note_once(f"{title} is not in {wanted} and was left out")
        if factor is None:
            return None
        value *= factor
        if signal.unit is Unit.WATTS and value >= _LEAST_MILLIWATTS:
            value /= 1000
        return signal.valid(value)

    def _throttle(self, cell: str) -> float | None:
        text = cell.strip().casefold()
        bits = self._column.throttle_bits
        if text in _FLAGS:
            return bits * _FLAGS[text]
        try:
            value = float(int(text, 16)) if text.startswith("0x") else (number(cell) or (-1,))[0]
        except (ValueError, OverflowError):
            return None  # people also log the reasons in words, and no verdict needs them
        if not 0 <= value < _DCGM_BLANK:
            return None
        if not bits:
            return value
        # dmon gives the share of the interval, where other tools give 0 or 1.
        return bits * float(value >= 50 if self._column.title.casefold() == "pviol" else value > 0)

    def _wrong_unit(self, cell: str, wanted: str) -> CellError:
        return CellError(f"{self._column.title}: {quoted(cell)} is not in {wanted}")


def _bare_number(cell: str) -> float:
    try:
        found = number(cell)
    except CellError:
        found = None  # reported with its line when the row's turn comes
    return found[0] if found and not found[1] else math.nan


def _stated_full(column: Column) -> float | None:
    # DCGM's device fields hold percent unless their name ends in _RATIO.
    if column.unit in PERCENT_UNITS or ("_dev_" in column.title.casefold() and not column.unit):
        return 100.0
    return 1.0 if column.unit in _RATIO_UNITS else None
