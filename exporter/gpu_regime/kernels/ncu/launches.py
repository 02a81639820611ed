"""From the cells of one launch to numbers. ncu writes them in the locale that it runs in."""

import math
import re

from gpu_regime.core.errors import InputError
from gpu_regime.kernels.ncu.metric_names import STALL_PREFIX
from gpu_regime.kernels.ranking import Launch
from gpu_regime.kernels.verdict import KernelFigures

# Counters from different replay passes can add up to a little over the peak, but not to this.
HIGHEST_RATIO = 1.25
# Longer names are cut. The longest templates in PyTorch reach about 2,000 characters.
LONGEST_NAME_CHARACTERS = 4096

_PREFIX_SECONDS = {"n": 1e-9, "u": 1e-6, "\u00b5": 1e-6, "\u03bc": 1e-6, "m": 1e-3, "": 1.0}
_UNIT_SECONDS = {
    prefix + unit: seconds
    for prefix, seconds in _PREFIX_SECONDS.items()
    for unit in ("s", "sec", "second", "seconds")
}
_MAY_BE_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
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


class RawLaunch:
    def __init__(self, name: str) -> None:
        self.name = name[:LONGEST_NAME_CHARACTERS]
        self.cells: dict[str, tuple[str, str, int]] = {}  # by field: its text, unit and line

    def add(self, field: str, cell: str, unit: str, line: int) -> None:
        """A metric may come under two names. The first that has a value stands."""
        if (text := cell.removeprefix("(!)").strip()).lower() not in _ABSENT:
            self.cells.setdefault(field, (text, unit, line))

    def parsed(self) -> Launch:
        # A percentage is under a thousand, so any mark in one is the decimal mark.
        shares = (text for field, (text, _, _) in self.cells.items() if field.endswith("_ratio"))
        mark = next((mark for text in shares for mark in ".," if mark in text), None)
        good = {}
        for field, (text, unit, line) in self.cells.items():
            try:
                if _possible(field, value := _value(field, text, unit, mark)):
                    good[field] = value
            except InputError as error:
                raise InputError(f"line {line}: {error}") from None
            except ValueError:
                raise InputError(f'line {line}: "{text[:40]}" is not a number') from None
        if "active_cycles" in good and good.get("elapsed_cycles", 0) >= 1:
            good.setdefault("sm_active_ratio", good["active_cycles"] / good["elapsed_cycles"])
        stalls = [field for field in good if field.startswith(STALL_PREFIX) and good[field]]
        # Cycles and percentages cannot be compared, so cycles come first.
        stall = max(stalls, key=lambda field: (":ratio:" in field, good[field]), default=None)
        return Launch(
            self.name,
            KernelFigures(*map(good.get, KernelFigures.__struct_fields__)),
            good.get("seconds"),
            count=max(round(good.get("count", 1)), 1),
            stall=stall and stall.split(":", 2)[2],
            failed=any(field in self.cells and field not in good for field in _NEEDED),
        )


def _possible(field: str, value: float) -> bool:
    if field == "seconds":
        return 1e-12 < value < 1e9
    return 0 <= value <= (HIGHEST_RATIO if field.endswith("_ratio") else 1e18)


def _value(field: str, text: str, unit: str, mark: str | None) -> float:
    """Raises ValueError for a text that is no number, and InputError for one that is unclear."""
    if field == "blocks" and (grid := _GRID.fullmatch(text[:40])):
        return math.prod(int(each) for each in grid.groups() if each)
    if text.lower().lstrip("+-") in ("nan", "inf"):
        return math.nan
    if (match := _VALUE.fullmatch(_GROUPING.sub("", text).replace("\u2212", "-"))) is None:
        raise ValueError
    digits, exponent, unit = match[1], match[2] or "", (match[3] or unit).strip().lower()
    if field.endswith("_ratio"):
        if unit not in ("%", ""):
            raise ValueError
        return float(digits.replace(",", ".") + exponent) / 100
    if (scale := _UNIT_SECONDS.get(unit) if field == "seconds" else 1.0) is None:
        found = f'the unit "{unit[:20]}"' if unit else "no unit"
        raise InputError(
            f"the duration {text[:40]} has {found}, and needs ns, us, ms or s. "
            "Keep the units that ncu wrote"
        )
    is_whole = field in _WHOLE_NUMBERS or scale == _UNIT_SECONDS["ns"]
    return float(_plain(digits, mark, is_whole) + exponent) * scale


def _plain(digits: str, mark: str | None, is_whole: bool) -> str:
    """The digits with no grouping, and with a point for the decimal mark."""
    *heads, tail = re.split("[.,]", digits)
    if not heads:
        return digits
    last = digits[-len(tail) - 1]
    if len(heads) > 1:
        is_decimal = digits.count(last) == 1
        if len(heads[-1] if is_decimal else tail) != 3:
            raise ValueError
    elif not _MAY_BE_GROUPED.fullmatch(digits):
        is_decimal = True
    elif is_whole or mark:
        is_decimal = not is_whole and last == mark
    else:
        raise InputError(
            f'{digits} is ambiguous, as nothing shows whether "{last}" marks decimals or '
            "thousands. Export again with --print-units base"
        )
    return "".join(heads) + ("." if is_decimal else "") + tail
