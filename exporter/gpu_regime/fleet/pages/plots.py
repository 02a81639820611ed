"""Plots in inline SVG. They stretch to any width, so their text is HTML beside them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from gpu_regime.core.regime.records import Regime
from gpu_regime.fleet.pages.markup import Child, Markup, tag
from gpu_regime.fleet.report import wording
from gpu_regime.fleet.report.records import FleetReport, Period

UNALLOCATED = "unallocated"
_WIDTH = 1000
_HEIGHT = 100
_ROUND_FIGURES = (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10)


def bar(hours: Mapping[str, float], whole: float) -> Markup:
    """Hours by regime, as a share of `whole`."""
    return tag(
        "div.bar",
        (
            tag(
                f"i.{name}",
                style=f"width:{100 * value / whole:.2f}%",
                title=f"{name}: {wording.amount(value)} GPU-hours",
            )
            for name, value in hours.items()
            if value > 0
        ),
    )


def gpus_over_time(title: str, periods: Sequence[Period], report: FleetReport) -> Markup:
    """Stacked steps: how many GPUs were in each regime."""
    stacks = []
    for period in periods:
        start, end = _bounds(period, report)
        hours = [*(period.hours.get(each, 0.0) for each in Regime), period.unallocated_gpu_hours]
        stacks.append((start, end, [3600 * each / (end - start) for each in hours]))
    top = _round_up(max((sum(gpus) for _, _, gpus in stacks), default=1.0))
    layers = []
    for level, name in enumerate((*Regime, UNALLOCATED)):
        outline = "".join(
            f"M{_x(start, report)} {_y(sum(gpus[:level]), top)}H{_x(end, report)}"
            f"V{_y(sum(gpus[: level + 1]), top)}H{_x(start, report)}Z"
            for start, end, gpus in stacks
            if gpus[level] > 0
        )
        if outline:
            layers.append(tag(f"path.{name}", d=outline))
    return _figure(title, layers, top, "", report)


def line_over_time(
    title: str,
    periods: Sequence[Period],
    read: Callable[[Period], float | None],
    report: FleetReport,
    *,
    as_percent: bool = False,
    changes: Sequence[float] = (),
) -> Markup | None:
    """Broken where there is no value, and with a rule at each time in `changes`."""
    points = [(period, value) for period in periods if (value := read(period)) is not None]
    if not points:
        return None
    top = 100.0 if as_percent else _round_up(1.1 * max(value for _, value in points))
    path = ""
    reached = None
    for period, value in points:
        start, end = (_x(at, report) for at in _bounds(period, report))
        path += f"{'L' if start == reached else 'M'}{start} {_y(value, top)}H{end}"
        reached = end
    rules = (tag("path.change", d=f"M{_x(at, report)} 0V{_HEIGHT}") for at in changes)
    return _figure(title, [*rules, tag("path.line", d=path)], top, "%" * as_percent, report)


def _figure(title: str, marks: Child, top: float, unit: str, report: FleetReport) -> Markup:
    grid = "".join(f"M0 {_y(share, 1)}H{_WIDTH}" for share in (0, 0.5, 1))
    return tag(
        "figure",
        tag("figcaption", title),
        tag("div.y", (tag("span", f"{top * share:,g}{unit}") for share in (1, 0.5, 0))),
        tag(
            "svg",
            tag("path.grid", d=grid),
            marks,
            viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
            preserveAspectRatio="none",
            role="img",
            aria_label=title,
        ),
        tag("div.x", (tag("span", each) for each in _times(report))),
    )


def _times(report: FleetReport) -> Iterator[str]:
    seconds = report.end - report.start
    pattern = "%b %d" if seconds > 3 * 86400 else "%a %H:%M" if seconds > 600 else "%H:%M:%S"
    return (wording.moment(report.start + share * seconds, pattern) for share in (0, 0.5, 1))


def _bounds(period: Period, report: FleetReport) -> tuple[float, float]:
    return max(period.start, report.start), min(period.start + report.period_seconds, report.end)


def _x(at: float, report: FleetReport) -> str:
    return f"{_WIDTH * (at - report.start) / (report.end - report.start):.1f}"


def _y(value: float, top: float) -> str:
    return f"{_HEIGHT * (1 - value / top):.1f}"


def _round_up(value: float) -> float:
    if value <= 0:
        return 1.0
    unit = 10.0 ** math.floor(math.log10(value))
    return next(each * unit for each in _ROUND_FIGURES if each * unit >= value * 0.999)
