"""The report on one screen."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gpu_regime.core.palette import REGIME_COLOURS
from gpu_regime.core.regime.records import Confidence, Regime
from gpu_regime.fleet.report import wording
from gpu_regime.fleet.report.records import FleetReport, WorkloadRow
from gpu_regime.fleet.report.wording import amount
from gpu_regime.terminal.printable import printable

_BAR_CELLS = 10
_LETTERS = dict(zip(Regime, "CMBL.?", strict=True))
_FIRST_STEPS = 3
_NAME_CELLS = (16, 48)  # the least and the most
_GAP_CELLS = 2


class _Column(NamedTuple):
    title: str
    cell: Callable[[WorkloadRow], str]
    total: Callable[[Sequence[WorkloadRow]], str] = lambda _rows: ""


class _Unit(NamedTuple):
    name: str
    per_hour: int


def _summed(title: str, read: Callable[[WorkloadRow], float | None], scale: float = 1) -> _Column:
    def total(rows: Sequence[WorkloadRow]) -> str:
        known = [value for row in rows if (value := read(row)) is not None]
        return amount(scale * sum(known) if len(known) == len(rows) else None)

    return _Column(title, lambda row: total([row]), total)


def _columns(unit: _Unit) -> tuple[_Column, ...]:
    """On a narrow terminal the last ones are left out."""
    time = f"GPU-{unit.name[0]}"
    energy, per_kwh = ("kWh", 1) if unit.per_hour == 1 else ("Wh", 1000)
    return (
        _summed(time, lambda row: row.gpu_hours, unit.per_hour),
        _summed(f"reclaim\n{time}", lambda row: row.reclaimable_gpu_hours, unit.per_hour),
        _summed("reclaim\ncost", lambda row: row.reclaimable_cost),
        _Column("decode\ndram%", lambda row: wording.percent(row.decode_dram_active_ratio)),
        _Column("ms per\ntoken", lambda row: wording.milliseconds(row.token_seconds)),
        _Column("tokens\n/GPU-h", lambda row: wording.count(row.tokens_per_gpu_hour)),
        _summed(energy, lambda row: row.energy_kwh, per_kwh),
    )


def print_report(report: FleetReport, console: Console, top: int) -> None:
    """`top` bounds each list, and 0 shows everything."""
    with console.capture() as captured:
        for each in _parts(report, console, top or None):
            console.print(each, crop=False)
    # Tables pad their lines, which would wrap when pasted somewhere narrower.
    console.file.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def _parts(report: FleetReport, console: Console, top: int | None) -> Iterator[RenderableType]:
    def text(words: str, style: str = "") -> Text:
        return _text(words, console, style)

    yield text(f"{report.source}: {wording.time_range(report)}", "dim")
    if report.partial:
        yield text("PARTIAL DATA: some of it could not be read. See the end.", "bold red")
    # In a snapshot or a short log, hours would all be zeros.
    unit = _Unit("hours", 1) if report.gpu_hours >= 1 else _Unit("seconds", 3600)
    yield text(_headline(report, unit), "bold")
    if report.workloads:
        yield ""
        yield _table(report.workloads, unit, console, top)
        yield _legend(report, console)
    steps = [(row.title, row.first_step) for row in report.workloads if row.first_step]
    yield from _section("Try first", steps[: top and _FIRST_STEPS], console)
    fired = [(each.title, f"{each.alert}: {each.text}") for each in report.would_have_fired]
    if top and len(fired) > top:
        fired[top:] = [("", f"and {len(fired) - top} more")]
    yield from _section("Would have fired", fired, console)
    if report.quiet_values:
        yield text("These values would keep the first day quiet:", "dim")
        for line in report.quiet_values.splitlines():
            yield Text(_text(line, console).plain, no_wrap=True, overflow="ignore")
    gaps = [("-", f"{each.text} {each.fix or ''}") for each in report.data_gaps]
    yield from _section("What the data cannot show", gaps, console)
    yield ""
    yield text(f"{wording.RECLAIMABLE} {wording.sampling(report) or ''}", "dim")


def _headline(report: FleetReport, unit: _Unit) -> str:
    def part(hours: float, cost: float | None, what: str) -> str:
        money = "" if cost is None else f", cost {amount(cost)}"
        return f"{amount(hours * unit.per_hour)} {what} ({wording.share(hours, report)}{money})"

    cost = "" if report.cost is None else f" (cost {amount(report.cost)})"
    return (
        f"{amount(report.gpu_hours * unit.per_hour)} GPU-{unit.name}{cost}: "
        f"{part(report.reclaimable_gpu_hours, report.reclaimable_cost, 'reclaimable')} and "
        f"{part(report.unallocated_gpu_hours, report.unallocated_cost, 'unallocated')}"
    )


def _table(rows: Sequence[WorkloadRow], unit: _Unit, console: Console, top: int | None) -> Table:
    shown = rows if top is None or len(rows) <= top + 1 else rows[:top]
    rest = rows[len(shown) :]
    names = [_text(row.title, console) for row in shown]
    labels = [wording.label(row) for row in shown]
    least, most = _NAME_CELLS
    wanted = max(min(max(name.cell_len for name in names), most), least)
    room = console.width - _BAR_CELLS - max(map(len, [*labels, "regime"])) - 2 * _GAP_CELLS
    columns: list[tuple[_Column, list[str]]] = []
    for column in _columns(unit):
        cells = [*map(column.cell, shown), column.total(rest) if rest else ""]
        width = max(map(len, [*cells, *column.title.split("\n")])) + _GAP_CELLS
        if set(cells[:-1]) == {wording.ABSENT}:
            continue
        if len(columns) > 1 and room - width < wanted:
            break
        columns.append((column, cells))
        room -= width

    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("workload", max_width=max(room, least), overflow="fold")
    table.add_column("time", no_wrap=True)
    table.add_column("regime", no_wrap=True)
    for column, _ in columns:
        table.add_column(column.title, justify="right", no_wrap=True)
    for number, row in enumerate(shown):
        label = Text(labels[number], REGIME_COLOURS[row.regime])
        figures = (cells[number] for _, cells in columns)
        table.add_row(names[number], _bar(row.hours, console), label, *figures)
    if rest:
        hours = {regime: sum(row.hours[regime] for row in rest) for regime in Regime}
        totals = (cells[-1] for _, cells in columns)
        table.add_row(f"{len(rest)} more (--top 0)", _bar(hours, console), "", *totals)
    return table


def _bar(hours: Mapping[Regime, float], console: Console) -> Text:
    total = sum(hours.values())
    bar = Text()
    passed = 0.0
    for regime in Regime:
        passed += hours.get(regime, 0.0)
        cells = round(_BAR_CELLS * passed / total) - len(bar) if total else 0
        bar.append(_mark(regime, console) * cells, REGIME_COLOURS[regime])
    return bar


def _mark(regime: Regime, console: Console) -> str:
    """Letters, where there is no colour to tell blocks apart."""
    if console.no_color or console.color_system is None or console.options.ascii_only:
        return _LETTERS[regime]
    return {Regime.IDLE: "\N{LIGHT SHADE}", Regime.UNKNOWN: "?"}.get(regime, "\N{BLACK SQUARE}")


def _legend(report: FleetReport, console: Console) -> Text:
    legend = Text()
    for regime in Regime:
        if report.hours[regime]:
            legend.append(_mark(regime, console), REGIME_COLOURS[regime])
            legend.append(f" {regime} {wording.share(report.hours[regime], report)}  ", "dim")
    if any(row.confidence is Confidence.LOW for row in report.workloads):
        legend.append("(regime?: low confidence)", "dim")
    return legend


def _section(
    title: str, items: Iterable[tuple[str, str | None]], console: Console
) -> Iterator[RenderableType]:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(max_width=console.width // 3, overflow="fold")
    grid.add_column(overflow="fold")
    for name, words in items:
        grid.add_row(_text(name, console), _text(words or "", console))
    if grid.row_count:
        yield ""
        yield Text(title, "bold")
        yield Padding.indent(grid, 2)


def _text(words: str, console: Console, style: str = "") -> Text:
    """Never read as markup, and with nothing that a terminal would act on or fail to encode."""
    encoding = console.encoding
    return Text(printable(words).encode(encoding, "backslashreplace").decode(encoding), style)
