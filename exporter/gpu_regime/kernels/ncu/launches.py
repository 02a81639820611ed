"""From the cells of one launch to numbers. ncu writes them in the locale that it runs in."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_regime.core.errors import InputError
from gpu_regime.kernels.ncu.metric_names import STALL_PREFIX
from gpu_regime.kernels.records import KernelFigures, Launch

# Counters from different replay passes can add up to a little over the peak, but not to this.
HIGHEST_RATIO = 1.25
# Longer names are cut. The longest templates in PyTorch reach about 2,000 characters.
LONGEST_NAME_CHARACTERS = 4096

_PREFIX_SECONDS = {"n": 1e-9, "u": 1e-6, "\u00b5": 1e-6, "\u03bc": 1e-6, "m": 1e-3, "": 1.0}
_TIME_UNIT = re.compile(r"(.?)s(?:ec|econds?)?")
_WHOLE_NUMBERS = ("blocks", "sm_count", "count", "elapsed_cycles")
_NEEDED = ("seconds", "sm_ratio", "dram_ratio")
_ABSENT = ("", "n/a", "na", "#n/a", "-", "null", "none")
# Spaces of any width and apostrophes only ever group digits.
_GROUPING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
# The GUI adds the number of instances in braces.
_VALUE = re.compile(
    r"([-+]?[\d.,]{1,40})(e[-+]?\d{1,3})? ?(%|[^\W\d]{0,12})(?: ?\{\d+\})?", re.IGNORECASE
)
_GRID = re.compile(r"\(? *(\d{1,10}), +(\d{1,10}), +(\d{1,10}) *\)?|\((\d+),(\d+),(\d+)\)")


class Cell(NamedTuple):
    text: str
    unit: str
    line: int


@dataclass
class RawLaunch:
    name: str
    cells: dict[str, Cell] = field(default_factory=dict)  # by field

    def add(self, key: str, cell: Cell) -> None:
        """A metric may come under two names. The first that has a value stands."""
        if key not in self.cells and cell.text.removeprefix("(!)").strip().lower() not in _ABSENT:
            self.cells[key] = cell


def to_launch(raw: RawLaunch) -> Launch:
    mark = _decimal_mark(raw)
    values = {key: _value(key, cell, mark) for key, cell in raw.cells.items()}
    good = {key: value for key, value in values.items() if _possible(key, value)}
    if "active_cycles" in good and good.get("elapsed_cycles", 0) >= 1:
        good.setdefault("sm_active_ratio", good["active_cycles"] / good["elapsed_cycles"])
    stalls = {key: value for key, value in good.items() if key.startswith(STALL_PREFIX) and value}
    # Cycles and percentages cannot be compared, so cycles come first.
    stall = max(stalls, key=lambda key: (":ratio:" in key, stalls[key]), default=None)
    return Launch(
        name=raw.name[:LONGEST_NAME_CHARACTERS],
        figures=KernelFigures(
            **{key: good[key] for key in KernelFigures.__struct_fields__ if key in good}
        ),
        seconds=good.get("seconds"),
        count=max(round(good.get("count", 1)), 1),
        stall=stall and stall.split(":", 2)[2],
        failed=any(key in values and key not in good for key in _NEEDED),
    )


def _possible(key: str, value: float) -> bool:
    if key == "seconds":
        return 1e-12 < value < 1e9
    return 0 <= value <= (HIGHEST_RATIO if key.endswith("_ratio") else 1e18)


def _decimal_mark(raw: RawLaunch) -> str | None:
    """A percentage is under a thousand, so any mark in one is the decimal mark."""
    for key, cell in raw.cells.items():
        if key.endswith("_ratio"):
            for mark in ".,":
                if mark in cell.text:
                    return mark
    return None


def _value(key: str, cell: Cell, mark: str | None) -> float:
    text = cell.text.removeprefix("(!)").strip()
    if key == "blocks" and (grid := _GRID.fullmatch(text[:40])):
        return math.prod(int(each) for each in grid.groups() if each)
    if text.lower().lstrip("+-") in ("nan", "inf"):
        return math.nan
    match = _VALUE.fullmatch(_GROUPING.sub("", text).replace("\u2212", "-"))
    if match is None:
        raise _unreadable(cell)
    unit = (match[3] or cell.unit).strip().lower()
    if key.endswith("_ratio"):
        if unit not in ("%", ""):
            raise _unreadable(cell)
        return _float(match[1].replace(",", "."), match[2], cell) / 100
    scale = _seconds_in(unit, cell) if key == "seconds" else 1.0
    whole = key in _WHOLE_NUMBERS or scale == _PREFIX_SECONDS["n"]
    return _float(_plain(match[1], mark, cell, whole=whole), match[2], cell) * scale


def _seconds_in(unit: str, cell: Cell) -> float:
    match = _TIME_UNIT.fullmatch(unit)
    if match is None or match[1] not in _PREFIX_SECONDS:
        found = f'the unit "{unit[:20]}"' if unit else "no unit"
        raise InputError(
            f"line {cell.line}: the duration {cell.text[:40]} has {found}, and needs ns, us, ms "
            "or s. Keep the units that ncu wrote"
        )
    return _PREFIX_SECONDS[match[1]]


def _plain(digits: str, mark: str | None, cell: Cell, *, whole: bool) -> str:
    """The digits with no grouping, and with a point for the decimal mark."""
    *heads, tail = re.split("[.,]", digits)
    if not heads:
        return digits
    last = digits[-len(tail) - 1]
    first = heads[0].lstrip("+-")
    could_group = len(tail) == 3 and 0 < len(first) <= 3 and not first.startswith("0")
    if len(heads) > 1:
        is_decimal = digits.count(last) == 1
        if len(heads[-1] if is_decimal else tail) != 3:
            raise _unreadable(cell)
    elif not could_group or whole:
        is_decimal = not could_group
    elif mark is None:
        raise InputError(
            f"line {cell.line}: {digits} is ambiguous, as nothing shows whether "
            f'"{last}" marks decimals or thousands. Export again with --print-units base'
        )
    else:
        is_decimal = last == mark
    return "".join(heads) + ("." if is_decimal else "") + tail


def _float(digits: str, exponent: str | None, cell: Cell) -> float:
    try:
        return float(digits + (exponent or ""))
    except ValueError:
        raise _unreadable(cell) from None


def _unreadable(cell: Cell) -> InputError:
    return InputError(f'line {cell.line}: "{cell.text[:40]}" is not a number')
