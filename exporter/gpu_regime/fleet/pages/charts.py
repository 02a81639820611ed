"""The charts' geometry. They stretch to any width, so the template sets their text in HTML."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from gpu_regime.core.quantities import DAY, HOUR, MINUTE, duration
from gpu_regime.core.regime.records import Regime
from gpu_regime.fleet.curve.records import Assessment, Point
from gpu_regime.fleet.history.records import EARLIEST_DATE, Log
from gpu_regime.fleet.pages.waste import Waste
from gpu_regime.fleet.report.records import FleetReport, WorkloadRow
from gpu_regime.fleet.report.wording import moment

SIZE = 1000  # of a drawing's box, both ways
# What a GPU's time can be, from the bottom of a stack to its top.
KINDS = {
    "compute": "limited by arithmetic",
    "memory": "limited by memory bandwidth",
    "balanced": "using both well",
    "latency": "working, far from both limits",
    "unknown": "the data cannot tell",
    "gaps": "waiting, with no kernel running",
    "idle": "held, and doing nothing",
    "unallocated": "idle, with no known owner",
}
# For each CSS class: the share under which an hour has it, and its words in the key.
_WASTE_STEPS = {
    "none": (0.1, "under 10%"),
    "some": (0.35, "10\N{EN DASH}35%"),
    "half": (0.65, "35\N{EN DASH}65%"),
    "most": (0.9, "65\N{EN DASH}90%"),
    "all": (math.inf, "over 90%"),
}
_TICK_SECONDS = (
    *(1, 2, 5, 10, 15, 30),
    *(MINUTE * each for each in (1, 2, 5, 10, 15, 30)),
    *(HOUR * each for each in (1, 2, 3, 6, 12)),
    *(DAY * each for each in (1, 2, 4, 7, 14, 28, 56)),
)
_MOST_TICKS = 8


class Mark(NamedTuple):
    style: str  # its CSS class
    path: str  # a mark with none is left out, also of the key
    meaning: str | None = None  # for the key


class _Axis(NamedTuple):
    first: float
    last: float
    ticks: Sequence[tuple[float, str]]

    def at(self, value: float) -> int:
        return round(SIZE * (value - self.first) / ((self.last - self.first) or 1))


class Chart(NamedTuple):
    title: str
    marks: Sequence[Mark]
    x: _Axis
    y: _Axis
    style: str = "over-time"
    x_title: str | None = None


def hours_by_kind(
    hours: Mapping[Regime, float], gap_hours: float, unallocated_hours: float = 0.0
) -> dict[str, float]:
    """Gaps are not work, so they come off the regimes that they were counted in."""
    found = {str(regime): each for regime, each in hours.items()}
    rest = gap_hours
    for kind in ("latency", "compute", "memory", "balanced", "unknown"):
        taken = min(rest, found.get(kind, 0.0))
        found[kind], rest = found.get(kind, 0.0) - taken, rest - taken
    found |= {"gaps": gap_hours - rest, "unallocated": unallocated_hours}
    return {kind: found[kind] for kind in KINDS if found.get(kind, 0.0) > 0}


def gpus_over_time(of: FleetReport | Log | WorkloadRow) -> Chart | None:
    # A sample counts whole in one period, which must not make more GPUs than there are.
    most = math.inf if isinstance(of, WorkloadRow) else of.gpus or math.inf
    stacks = {}
    for period in of.periods:
        start, end = max(period.start, of.start), min(period.start + of.period_seconds, of.end)
        gaps, free = period.gap_gpu_hours or 0.0, period.unallocated_gpu_hours or 0.0
        hours = hours_by_kind(period.hours, gaps, free)
        # A sliver of a period at either end holds too few samples to count GPUs by.
        if hours and end - start > of.period_seconds / 4:
            length = max((end - start) / HOUR, sum(hours.values()) / most)
            stacks[period.start] = {kind: each / length for kind, each in hours.items()}
    if len(stacks) < 2:
        return None
    x = time_axis(of.start, of.end)
    y = _up_to(max(sum(each.values()) for each in stacks.values()), whole=True)
    marks: list[Mark] = []
    tops = dict.fromkeys(stacks, 0.0)
    for kind, meaning in KINDS.items():
        if any(kind in each for each in stacks.values()):
            tops = {start: top + stacks[start].get(kind, 0.0) for start, top in tops.items()}
            path = _steps(tops, of.period_seconds, x, y, filled=True)
            # Each layer reaches down to the axis, and is drawn behind those that are below it.
            marks.insert(0, Mark(f"area {kind}", path, f"{kind}: {meaning}"))
    return Chart("GPUs", marks, x, y)


def latency_over_time(row: WorkloadRow, assessments: Sequence[Assessment]) -> Chart | None:
    title, values = "Inter-token latency, ms", _known(row, "inter_token_seconds", 1000)
    if not values:
        title, values = "Time per token of decode only, ms", _known(row, "token_seconds", 1000)
    x = time_axis(row.start, row.end)
    slowdowns = (each for found in assessments for each in found.slowdowns)
    slow = "".join(_band(x.at(each.since), x.at(each.until or row.end)) for each in slowdowns)
    y = _up_to(max(values.values(), default=0))
    return _line(title, row, values, y, Mark("area slow", slow, "slower at like load"))


def dram_over_time(row: WorkloadRow) -> Chart | None:
    values = _known(row, "decode_dram_active_ratio", 100)
    return _line("Decode dram%", row, values, _up_to(100, "%"))


def _line(
    title: str, row: WorkloadRow, values: Mapping[float, float], y: _Axis, *behind: Mark
) -> Chart | None:
    x = time_axis(row.start, row.end)
    starts = [each.first_seen for each in row.revisions] if len(row.revisions) > 1 else []
    later = "".join(f"M{x.at(at)} 0V{SIZE}" for at in starts if at > row.start + row.period_seconds)
    rollouts = Mark("line rollout", later, "a new revision")
    line = Mark("line", _steps(values, row.period_seconds, x, y))
    return Chart(title, [*behind, rollouts, line], x, y) if len(values) > 1 else None


def replicas_over_time(waste: Waste) -> Chart | None:
    if len(waste.replicas) < 2:
        return None
    needed = {at: each for at, each in waste.needed.items() if at + HOUR <= waste.slower_since}
    x = time_axis(min(waste.replicas), max(waste.replicas) + HOUR)
    y = _up_to(max(*waste.replicas.values(), *needed.values()), whole=True)
    running = Mark("area running", _steps(waste.replicas, HOUR, x, y, filled=True), "running")
    return Chart("Replicas", [running, Mark("line", _steps(needed, HOUR, x, y), "needed")], x, y)


def waste_by_hour(waste: Waste) -> Chart | None:
    """A row for each day, and a cell for each hour."""
    shares = waste.total
    if waste.period_seconds != HOUR or len(shares) < 2 or min(shares) < EARLIEST_DATE:
        return None
    if max(shares.values()) < _WASTE_STEPS["none"][0]:
        return None
    days = range(int(min(shares) // DAY * DAY), int(max(shares)) + 1, DAY)
    x = _Axis(0, DAY, [(hour * HOUR, f"{hour:02}:00") for hour in range(0, 25, 3)])
    y = _Axis(
        days[0], days[-1] + DAY, [(each + DAY / 2, moment(each, "%a %b %d")) for each in days]
    )
    paths: dict[str, str] = defaultdict(str)
    for start, share in sorted(shares.items()):
        step = next(name for name, (most, _) in _WASTE_STEPS.items() if share < most)
        left, top = x.at(start % DAY), start // DAY * DAY
        paths[step] += f"M{left} {y.at(top)}H{x.at(start % DAY + HOUR)}V{y.at(top + DAY)}H{left}Z"
    marks = [Mark(f"area {k}", paths[k] or "M0 0", key) for k, (_, key) in _WASTE_STEPS.items()]
    title = "Share of its GPUs that was idle, waiting or spare, by the hour (UTC)"
    return Chart(title, marks, x, y, "hours")


def latency_by_load(assessment: Assessment) -> Chart | None:
    plot, capacity = assessment.plot, assessment.capacity
    if plot is None or not plot.curve:
        return None
    points = (*plot.baseline, *plot.recent)
    target = capacity.token_time_target_seconds if capacity else 0.0
    highest = max(target, plot.curve[-1][2], *(each.inter_token_seconds for each in points))
    y = _up_to(1050 * highest)
    x = _up_to(max(plot.curve[-1][0], *(each.batch for each in points)), whole=True, across=True)

    def line(rows: Iterable[tuple[float, ...]], column: int) -> str:
        return " ".join(
            f"{x.at(each[0])} {y.at(1000 * min(each[column], 9 * highest))}" for each in rows
        )

    def dots(chosen: Iterable[Point]) -> str:
        return "".join(f"M{x.at(p.batch)} {y.at(1000 * p.inter_token_seconds)}h0" for p in chosen)

    slower = {each.revision: each.slowdown.since for each in assessment.revisions if each.slowdown}
    slow = [each for each in plot.recent if each.at > slower.get(each.revision, math.inf)]
    ends = plot.capacity_batch or 0
    beyond, limit = _band(x.at(ends), SIZE), f"M0 {y.at(1000 * target)}H{SIZE}"
    spread = f"M{line(plot.curve, 1)} {line(plot.curve[::-1], 3)}Z"
    marks = [
        Mark("area beyond", beyond if ends else "", f"past capacity, which ends at {ends:,.0f}"),
        Mark("area range", spread, "the curve's range"),
        Mark("line curve", f"M{line(plot.curve, 2)}", "usual at this load"),
        Mark("dots baseline", dots(plot.baseline), "baseline minutes"),
        Mark("dots recent", dots(p for p in plot.recent if p not in slow), "recent minutes"),
        Mark("dots slower", dots(slow), "recent minutes, slower"),
        Mark("line target", limit if target else "", f"target, {duration(target)}"),
    ]
    x_title = "Load: requests that one replica decodes at once"
    return Chart("Inter-token latency, ms", marks, x, y, "by-load", x_title)


def _band(left: int, right: int) -> str:
    return f"M{left} 0H{right}V{SIZE}H{left}Z"


def time_axis(start: float, end: float) -> _Axis:
    """Its ticks are round times. Midnight has the date."""
    least = (end - start) / _MOST_TICKS
    step = next((each for each in _TICK_SECONDS if each >= least), math.ceil(least / DAY) * DAY)
    clock = "%H:%M:%S" if step < MINUTE else "%H:%M"
    times = range(math.ceil(start / step) * step, math.floor(end) + 1, step)
    return _Axis(start, end, [(at, moment(at, clock if at % DAY else "%b %d")) for at in times])


def _up_to(most: float, unit: str = "", *, whole: bool = False, across: bool = False) -> _Axis:
    """From 0 up to a round figure, or across to `most` itself."""
    least = max(most / 5, 1 if whole else 1e-3)
    decade = 10 ** math.floor(math.log10(least))
    step = next(each * decade for each in (1, 2, 5, 10) if each * decade >= least * 0.999)
    values = [step * each for each in range(max(math.ceil(most / step - 0.01), 1) + 1)]
    ticks = [(each, f"{each:,g}{unit}") for each in values]
    if across:
        return _Axis(0, most, [each for each in ticks if each[0] <= most])
    return _Axis(values[-1], 0, ticks)


def _steps(
    values: Mapping[float, float], seconds: float, x: _Axis, y: _Axis, *, filled: bool = False
) -> str:
    """A level for each period, broken where a period has no value."""
    stretches: list[list[tuple[int, int, int]]] = []
    for start, value in sorted(values.items()):
        left, right = x.at(max(start, x.first)), x.at(min(start + seconds, x.last))
        if not stretches or left - stretches[-1][-1][1] > 1:
            stretches.append([])
        stretches[-1].append((left, right, y.at(value)))
    path = ""
    for stretch in stretches:
        left, _, level = stretch[0]
        path += f"M{left} {SIZE if filled else level}"
        for level, same in groupby(stretch, lambda each: each[2]):
            path += f"V{level}H{[*same][-1][1]}"
        path += f"V{SIZE}Z" * filled
    return path


def _known(row: WorkloadRow, name: str, scale: float) -> dict[float, float]:
    figures = ((each.start, getattr(each, name)) for each in row.periods)
    return {start: scale * value for start, value in figures if value is not None}
