"""The report in a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gpu_regime.core.quantities import ABSENT, counted, listed, percent
from gpu_regime.core.regime.records import Confidence, Regime
from gpu_regime.fleet.history.records import Log
from gpu_regime.fleet.report import wording
from gpu_regime.fleet.report.build import added_up
from gpu_regime.fleet.report.records import FleetReport, NamespaceRow, Totals, WorkloadRow
from gpu_regime.fleet.report.table_columns import COLUMNS
from gpu_regime.terminal.drawing import Cell, fields, line, table, text
from gpu_regime.terminal.regime_row import COLOURS, timeline

_BAR_CELLS = 10
_FIRST_STEPS = 3
_HOSTS_NAMED = 8
_MOST_NAME_CELLS = 48
_FEWEST_FIGURES = 2
_GAP_CELLS = 2
_RECLAIMABLE = (
    "Reclaimable hours are those held and idle, plus the time with no kernel running in hours that "
    "have gaps or recurring waits. Spare hours are those of replicas that the traffic did not "
    "need. No hour is both, and both are upper bounds."
)


def report_parts(
    report: FleetReport, console: Console, top: int | None
) -> Iterator[RenderableType]:
    """`top` bounds each list."""
    yield text(f"{report.source}: {wording.time_range(report)}", "dim")
    if report.partial:
        yield text("PARTIAL DATA: some of it could not be read. See the end.", "bold red")
    yield text(_headline(report), "bold")
    if report.prices and not report.is_snapshot:
        prices = ((wording.money(x, report, exact=True), y) for y, x in report.prices.items())
        each = (f"{price} for {model or 'a GPU'}" for price, model in prices)
        yield text(f"An hour costs {', '.join(each)}.", "dim")
    if rows := report.workloads:
        yield from ("", _workloads(report, console, top), _legend(report))
    logs = [(x.name if len(report.logs) > 1 else "-", _log(x)) for x in report.logs]
    yield from _section("Logs", logs, top)
    troubled = {x.title for x in report.would_have_fired if x.firing and "Dram" not in x.alert}
    steps = [(row.title, row.first_step) for row in rows if row.first_step]
    steps.sort(key=lambda each: each[0] not in troubled)
    yield from _section("Try first", steps[: top and min(len(troubled), top) + _FIRST_STEPS], None)
    fired = [(each.title, f"{each.alert}: {each.text}") for each in report.would_have_fired]
    yield from _section("Would have fired", fired, top)
    if report.quiet_values:
        yield text("These have always been under the threshold. To keep them quiet:", "dim")
        yield from map(line, report.quiet_values.splitlines())
    capacities = [(row.title, words) for row in rows if (words := _capacity(row))]
    yield from _section("Capacity", capacities, top)
    if len(report.namespaces) > 1 and report.gpu_hours and not report.is_snapshot:
        names: list[list[Cell]] = [[each.title] for each in report.namespaces[:top]]
        yield from ("", _table(["Namespace"], names, report.namespaces, report, console))
    gaps = [("-", f"{each.text} {each.fix or ''}") for each in report.data_gaps]
    yield from _section("What the data cannot show", gaps, None)
    if report.gpus and not report.is_snapshot:
        yield from ("", text(f"{_RECLAIMABLE} {wording.sampling(report) or ''}", "dim"))


def _headline(report: FleetReport) -> str:
    if not report.gpus or report.gpu_hours is None:
        return "There are no GPU series, so this tells only of the engines"
    if report.is_snapshot:
        gpus, idle = (sum(getattr(x, name) for x in report.logs) for name in ("gpus", "idle_gpus"))
        return f"{counted(gpus, 'GPU')}, {idle:,} idle at that moment"
    parts = [
        f"{wording.gpu_time(hours, short=True)} {what} ({_share(hours, report)}"
        + (")" if cost is None else f", cost {wording.money(cost, report)})")
        for what, hours, cost in (
            ("reclaimable", report.reclaimable_gpu_hours, report.reclaimable_cost),
            ("spare", report.spare_gpu_hours, report.spare_cost),
            ("unallocated", report.unallocated_gpu_hours, report.unallocated_cost),
        )
        if hours is not None
    ]
    cost = "" if report.cost is None else f" (cost {wording.money(report.cost, report)})"
    return f"{wording.gpu_time(report.gpu_hours)}{cost}: {', '.join(parts)}"


def _workloads(report: FleetReport, console: Console, top: int | None) -> Table:
    lines: list[list[Cell]] = [
        [x.title, _bar(x.hours), text(wording.label(x), COLOURS.get(x.regime, ""))]
        for x in report.workloads[:top]
    ]
    drawn = _table(["Workload", "Time", "Regime"], lines, report.workloads, report, console)
    drawn.columns[1].no_wrap = drawn.columns[2].no_wrap = True
    return drawn


def _table(
    titles: list[str],
    lines: list[list[Cell]],
    rows: Sequence[NamespaceRow],
    report: FleetReport,
    console: Console,
) -> Table:
    """Adds the figures that fit to the lines of the first rows, and a line for all the others."""
    shown: list[Totals] = [*rows[: len(lines)]]
    if rest := rows[len(lines) :]:
        shown.append(Totals(**added_up(rest)))
        lines.append([f"{len(rest)} more (--top 0)", *[""] * len(titles[1:])])
    widths = (max(text(x).cell_len for x in each) for each in zip(titles, *lines, strict=True))
    room = console.width - sum(min(each, _MOST_NAME_CELLS) + _GAP_CELLS for each in widths)
    sides = "<" * len(titles)
    for column in COLUMNS:
        cells = [column.cell(row, report) or ABSENT for row in shown]
        if set(cells) == {ABSENT}:
            continue
        width = max(map(len, [*cells, *column.title.split("\n")]))
        if width > room and sides.count(">") >= _FEWEST_FIGURES:
            break
        titles, sides, room = [*titles, column.title], sides + ">", room - width - _GAP_CELLS
        lines = [[*each, cell] for each, cell in zip(lines, cells, strict=True)]
    return table(titles, lines, sides)


def _capacity(row: WorkloadRow) -> str | None:
    is_slower = any(found.is_slower for _, found in row.assessments)
    return wording.capacity(row.capacity, is_slower=is_slower) if row.capacity else row.no_capacity


def _log(log: Log) -> str:
    words = f"{wording.time_range(log)}{', with no dates' * (not log.dated)}: "
    words += f"{counted(log.gpus, 'GPU')}, {log.idle_gpus:,} idle"
    idle = [f"{x.host} ({x.idle_gpus} of {x.gpus})" for x in log.hosts if x.host and x.idle_gpus]
    return f"{words}, on {listed(idle, _HOSTS_NAMED)}" if idle else words


def _bar(hours: Mapping[Regime, float | None], cells: int = _BAR_CELLS) -> Text:
    edges = [0.0, *accumulate(each or 0.0 for each in hours.values())]
    spans = zip(edges, edges[1:], hours, strict=False)
    return timeline(spans, cells, edges[-1] / cells) if edges[-1] else Text()


def _legend(report: FleetReport) -> Text:
    legend = Text()
    for regime, hours in report.hours.items():
        if hours:
            legend.append(_bar({regime: hours}, cells=1))
            legend.append(f" {regime} {_share(hours, report)}  ", "dim")
    if any(row.confidence is Confidence.LOW for row in report.workloads):
        legend.append("(regime?: low confidence)", "dim")
    return legend


def _share(hours: float, report: FleetReport) -> str:
    return percent(hours / report.gpu_hours if report.gpu_hours else None)


def _section(title: str, items: list[tuple[str, str]], top: int | None) -> Iterator[Cell | Padding]:
    if top and len(items) > top:
        items[top:] = [("", f"and {len(items) - top} more (--top 0)")]
    if items:
        yield from ("", text(title, "bold"), fields(items))
