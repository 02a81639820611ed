"""The charts' geometry. They stretch to any width, so the template sets their text in HTML."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from gpu_regime.core.quantities import duration
from gpu_regime.core.regime.records import Regime
from gpu_regime.fleet.curve.records import Assessment, Point
from gpu_regime.fleet.history.records import EARLIEST_DATE
from gpu_regime.fleet.pages import times
from gpu_regime.fleet.pages.times import DAY, HOUR
from gpu_regime.fleet.pages.waste import Shares, Waste
from gpu_regime.fleet.report.records import FleetReport, LogRow, Period, WorkloadRow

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
_WASTE_STEPS = {"none": 0.1, "some": 0.35, "half": 0.65, "most": 0.9, "all": math.inf}
_WASTE_KEY = ("under 10%", "10\N{EN DASH}35%", "35\N{EN DASH}65%", "65\N{EN DASH}90%", "over 90%")


class Mark(NamedTuple):
    style: str  # its CSS class
    path: str
    meaning: str | None = None  # for the key


class Label(NamedTuple):
    percent: float  # from the left, or from the top
    text: str


class Chart(NamedTuple):
    title: str
    marks: Sequence[Mark]
    x_labels: Sequence[Label]
    y_labels: Sequence[Label]
    x_title: str | None = None
    style: str = "over-time"


class _Span(NamedTuple):
    """The time that a chart covers."""

    start: float
    end: float
    period_seconds: float


class _Axis(NamedTuple):
    first: float
    last: float
    ticks: Sequence[tuple[float, str]]

    def at(self, value: float) -> int:
        return round(SIZE * (value - self.first) / ((self.last - self.first) or 1))

    @property
    def labels(self) -> list[Label]:
        return [Label(100 * self.at(value) / SIZE, text) for value, text in self.ticks]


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


def gpus_over_time(of: FleetReport | LogRow | WorkloadRow) -> Chart | None:
    span = _Span(of.start, of.end, of.period_seconds)
    # A sample counts whole in one period, which must not make more GPUs than there are.
    most = math.inf if isinstance(of, WorkloadRow) else of.gpus or math.inf
    stacks = {}
    for period in of.periods:
        start, end = _bounds(period.start, span)
        hours = hours_by_kind(period.hours, period.gap_gpu_hours, period.unallocated_gpu_hours)
        # A sliver of a period at either end holds too few samples to count GPUs by.
        if end - start > span.period_seconds / 4:
            length = max((end - start) / HOUR, sum(hours.values()) / most)
            stacks[period.start] = {kind: each / length for kind, each in hours.items()}
    if len(stacks) < 2:
        return None
    x, y = _time_axis(span), _up_to(max(sum(each.values()) for each in stacks.values()), whole=True)
    marks: list[Mark] = []
    tops = dict.fromkeys(stacks, 0.0)
    for kind, meaning in KINDS.items():
        if any(kind in each for each in stacks.values()):
            tops = {start: top + stacks[start].get(kind, 0.0) for start, top in tops.items()}
            # Each layer reaches down to the axis, and is drawn behind those that are below it.
            marks.insert(
                0, Mark(f"area {kind}", _steps(tops, span, x, y, filled=True), f"{kind}: {meaning}")
            )
    return _chart("GPUs", marks, x, y)


def latency_over_time(row: WorkloadRow, assessments: Sequence[Assessment]) -> Chart | None:
    title = "Inter-token latency, ms"
    values = _known(row, lambda period: period.inter_token_seconds, 1000)
    if not values:
        title = "Time per token of decode only, ms"
        values = _known(row, lambda period: period.token_seconds, 1000)
    if len(values) < 2:
        return None
    span = _Span(row.start, row.end, row.period_seconds)
    x, y = _time_axis(span), _up_to(max(values.values()))
    slow = "".join(
        f"M{x.at(each.since)} 0H{x.at(each.until or row.end)}V{SIZE}H{x.at(each.since)}Z"
        for assessment in assessments
        for each in assessment.slowdowns
    )
    marks = [Mark("area slow", slow, "slower at like load"), _rollouts(row, x)]
    return _chart(title, [*marks, Mark("line", _steps(values, span, x, y))], x, y)


def dram_over_time(row: WorkloadRow) -> Chart | None:
    values = _known(row, lambda period: period.decode_dram_active_ratio, 100)
    if len(values) < 2:
        return None
    span = _Span(row.start, row.end, row.period_seconds)
    x, y = _time_axis(span), _up_to(100, "%")
    return _chart(
        "Decode dram%", [_rollouts(row, x), Mark("line", _steps(values, span, x, y))], x, y
    )


def replicas_over_time(waste: Waste) -> Chart | None:
    if len(waste.replicas) < 2:
        return None
    span = _Span(min(waste.replicas), max(waste.replicas) + HOUR, HOUR)
    needed = {at: each for at, each in waste.needed.items() if at + HOUR <= waste.slower_since}
    x, y = _time_axis(span), _up_to(max(*waste.replicas.values(), *needed.values()), whole=True)
    marks = [
        Mark("area running", _steps(waste.replicas, span, x, y, filled=True), "running"),
        Mark("line", _steps(needed, span, x, y), "needed"),
    ]
    return _chart("Replicas", marks, x, y)


def waste_by_hour(waste: Waste) -> Chart | None:
    """A row for each day, and a cell for each hour."""
    shares: Shares = waste.total
    if waste.period_seconds != HOUR or len(shares) < 2 or min(shares) < EARLIEST_DATE:
        return None
    if max(shares.values()) < _WASTE_STEPS["none"]:
        return None
    days = range(int(min(shares) // DAY * DAY), int(max(shares)) + 1, DAY)
    x = _Axis(0, DAY, [(hour * HOUR, f"{hour:02}:00") for hour in range(0, 25, 3)])
    y = _Axis(days[0], days[-1] + DAY, [(each + DAY / 2, times.day(each)) for each in days])
    cells = {
        start: next(name for name, most in _WASTE_STEPS.items() if share < most)
        for start, share in sorted(shares.items())
    }
    paths: dict[str, str] = defaultdict(str)
    for start, step in cells.items():
        left, top = x.at(start % DAY), start // DAY * DAY
        paths[step] += f"M{left} {y.at(top)}H{x.at(start % DAY + HOUR)}V{y.at(top + DAY)}H{left}Z"
    marks = [
        Mark(f"area {step}", paths[step] or "M0 0", key)
        for step, key in zip(_WASTE_STEPS, _WASTE_KEY, strict=True)
    ]
    borders = [f"M{x.at(hour * HOUR)} 0V{SIZE}" for hour in range(1, 24)]
    borders += [f"M0 {y.at(each)}H{SIZE}" for each in days[1:]]
    title = "Share of its GPUs that was idle, waiting or spare, by the hour (UTC)"
    return Chart(
        title, [*marks, Mark("borders", "".join(borders))], x.labels, y.labels, style="hours"
    )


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
    marks = [
        Mark(
            "area range",
            f"M{line(plot.curve, 1)} {line(plot.curve[::-1], 3)}Z",
            "the curve's range",
        ),
        Mark("line curve", f"M{line(plot.curve, 2)}", "usual at this load"),
        Mark("dots baseline", dots(plot.baseline), "baseline minutes"),
        Mark("dots recent", dots(p for p in plot.recent if p not in slow), "recent minutes"),
        Mark("dots slower", dots(slow), "recent minutes, slower"),
    ]
    if target:
        marks.append(
            Mark("line target", f"M0 {y.at(1000 * target)}H{SIZE}", f"target, {duration(target)}")
        )
    if ends := plot.capacity_batch:
        path = f"M{x.at(ends)} 0H{SIZE}V{SIZE}H{x.at(ends)}Z"
        marks.insert(0, Mark("area beyond", path, f"past capacity, which ends at {ends:,.0f}"))
    chart = _chart("Inter-token latency, ms", marks, x, y)
    return chart._replace(
        x_title="Load: requests that one replica decodes at once", style="by-load"
    )


def _chart(title: str, marks: Sequence[Mark], x: _Axis, y: _Axis) -> Chart:
    grid = "".join(f"M0 {y.at(value)}H{SIZE}" for value, _ in y.ticks)
    return Chart(
        title, [Mark("grid", grid), *(each for each in marks if each.path)], x.labels, y.labels
    )


def _time_axis(span: _Span) -> _Axis:
    return _Axis(span.start, span.end, times.ticks(span.start, span.end))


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


def _bounds(start: float, span: _Span) -> tuple[float, float]:
    return max(start, span.start), min(start + span.period_seconds, span.end)


def _steps(
    values: Mapping[float, float], span: _Span, x: _Axis, y: _Axis, *, filled: bool = False
) -> str:
    """A level for each period, broken where a period has no value."""
    stretches: list[list[tuple[int, int, int]]] = []
    for start, value in sorted(values.items()):
        left, right = map(x.at, _bounds(start, span))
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


def _known(
    row: WorkloadRow, read: Callable[[Period], float | None], scale: float
) -> dict[float, float]:
    return {each.start: scale * value for each in row.periods if (value := read(each)) is not None}


def _rollouts(row: WorkloadRow, x: _Axis) -> Mark:
    path = "".join(
        f"M{x.at(each.first_seen)} 0V{SIZE}"
        for each in row.revisions
        if each.first_seen > row.start + row.period_seconds
    )
    return Mark("line rollout", path if len(row.revisions) > 1 else "", "a new revision")
