"""From the cells of one launch to its figures, under any of their names and in any locale."""

import math
import re

from gpu_regime.files.logs.cells import UNIT_SECONDS, number
from gpu_regime.files.logs.rows import CellError, LogPass, quoted
from gpu_regime.kernels.verdict import STALLS, KernelFigures, Launch

# Counters from different replay passes can add up to a little over the peak, but not to this.
HIGHEST_RATIO = 1.25
# Longer names are cut. The longest templates in PyTorch reach about 2,000 characters.
LONGEST_NAME_CHARACTERS = 4096

_PEAK = "avg.pct_of_peak_sustained_elapsed"
# The names of raw metrics, then the labels of the details page, then its labels before 2021.
_NAMES = {
    "seconds": ("gpu__time_duration.sum", "gpu__time_duration.avg", "duration"),
    "sm_ratio": (
        f"sm__throughput.{_PEAK}",
        "compute (sm) throughput",
        "compute (sm) [%]",
        "sm [%]",
        "sol sm",
    ),
    "dram_ratio": (
        f"dram__throughput.{_PEAK}",
        f"gpu__dram_throughput.{_PEAK}",
        "dram throughput",
        "sol dram",
        "sol fb",
    ),
    "memory_ratio": (f"gpu__compute_memory_throughput.{_PEAK}", "memory throughput", "memory [%]"),
    "l1_ratio": (
        f"l1tex__throughput.{_PEAK}",
        "l1tex__throughput.avg.pct_of_peak_sustained_active",
        "l1/tex cache throughput",
        "sol l1/tex cache",
        "sol tex",
    ),
    "l2_ratio": (f"lts__throughput.{_PEAK}", "l2 cache throughput", "sol l2 cache", "sol l2"),
    "load_store_ratio": (f"sm__memory_throughput.{_PEAK}", "mem pipes busy"),
    "sm_active_ratio": (f"sm__cycles_active.{_PEAK}",),
    "active_cycles": ("sm__cycles_active.avg", "sm active cycles"),
    "elapsed_cycles": ("gpc__cycles_elapsed.max", "elapsed cycles"),
    "occupancy_ratio": ("sm__warps_active.avg.pct_of_peak_sustained_active", "achieved occupancy"),
    "theoretical_occupancy_ratio": (
        "sm__maximum_warps_per_active_cycle_pct",
        "theoretical occupancy",
    ),
    "blocks": ("launch__grid_size", "grid size"),
    "sm_count": ("launch__sm_count", "device__attribute_multiprocessor_count", "# sms"),
    "waves": ("launch__waves_per_multiprocessor", "waves per sm"),
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names}

# A stall's field is this prefix, then the kind of figure, a colon and the reason.
_STALL_PREFIX = "stall:"
_STALL_METRIC = re.compile(
    r"smsp__(?:average_warps|warp)_issue_stalled_(\w{1,40})_per_(?:issue|warp)_active\.(ratio|pct)"
)
# The details page has no stall metrics. Its advice names the reason in words.
_STALL_SENTENCE = re.compile(r"spends (\d[\d.,]{0,12}) cycles being stalled ([^.]{1,200})")

_WHOLE_NUMBERS = ("blocks", "sm_count", "count", "elapsed_cycles")
_NEEDED = ("seconds", "sm_ratio", "dram_ratio")
_ABSENT = ("", "n/a", "na", "#n/a", "-", "null", "none")
# ncu marks a doubtful value, and its GUI adds the number of instances in braces.
_REMARKS = re.compile(r"^\(!\)|\{\d+\}$")
_GRID = re.compile(r"\(? *(\d{1,10}), +(\d{1,10}), +(\d{1,10}) *\)?|\((\d+),(\d+),(\d+)\)")


def field_of(metric: str, unit: str = "") -> str | None:
    """Our name for a metric, or None for one that we do not use."""
    name = metric.strip().lower()
    if field := _FIELDS.get(name):
        # "Memory Throughput" is a share of peak in one section and bytes a second in another.
        return None if field.endswith("_ratio") and "/" in unit else field
    stall = _STALL_METRIC.fullmatch(name)
    # A warp that was chosen to issue, or could have been, is not stalled.
    if stall and stall[1] not in ("selected", "not_selected"):
        return f"{_STALL_PREFIX}{stall[2]}:{stall[1]}"
    return None


def stall_in(prose: str) -> tuple[str, str] | None:
    """The field and the cycles of a stall that a rule's description reports."""
    if match := _STALL_SENTENCE.search(" ".join(prose.lower().split())):
        reason = next((name for name, (words, _) in STALLS.items() if words in match[2]), match[2])
        return f"{_STALL_PREFIX}ratio:{reason}", match[1]
    return None


class RawLaunch:
    def __init__(self, name: str) -> None:
        self.name = name[:LONGEST_NAME_CHARACTERS]
        self.cells: dict[str, tuple[str, str, int]] = {}  # by field: its text, unit and line

    def add(self, field: str, cell: str, unit: str, line: int) -> None:
        """A metric may come under two names. The first that has a value stands."""
        if (text := _REMARKS.sub("", cell).strip()).lower() not in _ABSENT:
            self.cells.setdefault(field, (text, unit, line))

    def parsed(self, reading: LogPass) -> Launch:
        # A percentage is under a thousand, so any mark in one is the decimal mark.
        shares = (text for field, (text, _, _) in self.cells.items() if field.endswith("_ratio"))
        mark = next((mark for text in shares for mark in ".," if mark in text), None)
        good = {}
        for field, (text, unit, line) in self.cells.items():
            try:
                if _possible(field, value := _value(field, text, unit, mark)):
                    good[field] = value
            except CellError as error:
                raise reading.error(line, str(error)) from None
        if "active_cycles" in good and good.get("elapsed_cycles", 0) >= 1:
            good.setdefault("sm_active_ratio", good["active_cycles"] / good["elapsed_cycles"])
        stalls = [field for field in good if field.startswith(_STALL_PREFIX) and good[field]]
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
    """`mark` is the launch's decimal mark, if a percentage shows it. Raises CellError."""
    if field == "blocks" and (grid := _GRID.fullmatch(text[:40])):
        return math.prod(int(each) for each in grid.groups() if each)
    if (as_grouped := number(text, "")) is None:
        return math.nan
    has_one_mark = text.count(".") + text.count(",") == 1
    as_decimal = (number(text) if has_one_mark else None) or as_grouped
    unit = as_decimal[1] or unit.strip().casefold()
    if field.endswith("_ratio"):
        if unit not in ("%", ""):
            raise CellError(f"{quoted(text)} is not a number in percent")
        return as_decimal[0] / 100
    if (scale := UNIT_SECONDS.get(unit) if field == "seconds" else 1.0) is None:
        found = f"the unit {quoted(unit)}" if unit else "no unit"
        raise CellError(
            f"the duration {text[:40]} has {found}, and needs ns, us, ms or s. "
            "Keep the units that ncu wrote"
        )
    if as_decimal == as_grouped or field in _WHOLE_NUMBERS or scale == UNIT_SECONDS["ns"]:
        return as_grouped[0] * scale
    if mark is None:
        raise CellError(
            f"{text} is ambiguous, as nothing shows whether its mark is for decimals or "
            "thousands. Export again with --print-units base"
        )
    return (as_decimal if mark in text else as_grouped)[0] * scale
