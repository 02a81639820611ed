"""The report in a terminal."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.text import Text

from gpu_regime.core.palette import REGIME_COLOURS
from gpu_regime.core.quantities import ABSENT, percent
from gpu_regime.core.regime.records import Confidence, Regime
from gpu_regime.core.time_units import HOUR
from gpu_regime.fleet.curve.records import LIMITS
from gpu_regime.fleet.report import wording
from gpu_regime.fleet.report.records import FleetReport, LogRow, WorkloadRow
from gpu_regime.fleet.report.wording import amount, milliseconds
from gpu_regime.terminal.drawing import Cell, fields, line, table, text

_BAR_CELLS = 10
_LETTERS = dict(zip(Regime, "CMBL.?", strict=True))
_FIRST_STEPS = 3
_HOSTS_NAMED = 8
_NAME_CELLS = (16, 48)  # the least and the most
_GAP_CELLS = 2


class _Column(NamedTuple):
    title: str
    field: str
    shown: Callable[[float | None], str] = amount
    adds_up: bool = False

    def cells(self, rows: Sequence[Any], rest: Sequence[Any]) -> list[str]:
        """One for each row, and one for the rest together."""
        known = [value for row in rest if (value := getattr(row, self.field)) is not None]
        total = self.shown(sum(known) if known else None) if self.adds_up else ""
        return [self.shown(getattr(row, self.field)) for row in rows] + [total] * bool(rest)


class _Unit(NamedTuple):
    """What GPU time is counted in. In a short log, hours would all be zeros."""

    name: str
    title: str
    per_hour: float

    def amount(self, hours: float | None) -> str:
        if hours is None or self.name != "GPUs":
            return amount(hours and hours * self.per_hour)
        return f"{round(hours * self.per_hour, 1):,g}"


def report_parts(
    report: FleetReport, console: Console, top: int | None
) -> Iterator[RenderableType]:
    """`top` bounds each list."""
    yield text(f"{report.source}: {wording.time_range(report)}", "dim")
    if report.partial:
        yield text("PARTIAL DATA: some of it could not be read. See the end.", "bold red")
    unit, rows = _unit(report), report.workloads
    yield text(_headline(report, unit), "bold")
    if report.prices and unit.name != "GPUs":
        prices = (
            f"{wording.price(x, report)} for {y or 'a GPU'}" for y, x in report.prices.items()
        )
        yield text(f"An hour costs {', '.join(prices)}.", "dim")
    columns = _columns(report, unit)
    if rows:
        yield from ("", _workloads(rows, columns, console, top), _legend(report, console))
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
    if len(report.namespaces) > 1 and report.gpu_hours:
        yield from ("", _namespaces(report, columns, top))
    gaps = [("-", f"{each.text} {each.fix or ''}") for each in report.data_gaps]
    yield from _section("What the data cannot show", gaps, None)
    if report.gpus and unit.name != "GPUs":
        yield from ("", text(f"{wording.RECLAIMABLE} {wording.sampling(report) or ''}", "dim"))


def _unit(report: FleetReport) -> _Unit:
    logs = report.logs
    if logs and all(each.snapshot for each in logs) and report.gpu_hours:
        return _Unit("GPUs", "GPUs", sum(each.gpus for each in logs) / report.gpu_hours)
    is_brief = (report.gpu_hours or 0) < 1
    return _Unit("GPU-seconds", "GPU-s", HOUR) if is_brief else _Unit("GPU-hours", "GPU-h", 1)


def _columns(report: FleetReport, unit: _Unit) -> tuple[_Column, ...]:
    """On a narrow terminal the last ones are left out."""
    money = partial(wording.money, report=report)
    time = _Column(unit.title, "gpu_hours", unit.amount, adds_up=True)
    if unit.name == "GPUs":
        return (time,)  # one reading holds no duration, so it has no cost and no energy
    energy, per_kwh = ("kWh", 1) if unit.per_hour == 1 else ("Wh", 1000)
    return (
        time,
        _Column(f"reclaim\n{unit.title}", "reclaimable_gpu_hours", unit.amount, adds_up=True),
        _Column(f"spare\n{unit.title}", "spare_gpu_hours", unit.amount, adds_up=True),
        _Column("saves\nup to", "saving_cost", money, adds_up=True),
        _Column("ms per\ntoken", "inter_token_seconds", milliseconds),
        _Column("decode\ndram%", "decode_dram_active_ratio", percent),
        _Column("cost per\nM tokens", "cost_per_million_tokens", money),
        _Column("kWh per\nM tokens", "energy_kwh_per_million_tokens"),
        _Column("tokens\n/GPU-h", "tokens_per_gpu_hour", wording.count),
        _Column(energy, "energy_kwh", lambda x: amount(x and x * per_kwh), adds_up=True),
    )


def _headline(report: FleetReport, unit: _Unit) -> str:
    if not report.gpus:
        return "There are no GPU series, so this tells only of the engines"
    if unit.name == "GPUs":
        gpus, idle = (sum(getattr(x, name) for x in report.logs) for name in ("gpus", "idle_gpus"))
        return f"{gpus:,} GPU{'s' * (gpus != 1)}, {idle:,} idle at that moment"

    def part(hours: float | None, cost: float | None, what: str) -> str:
        money = "" if cost is None else f", cost {wording.money(cost, report)}"
        return f"{unit.amount(hours)} {what} ({wording.share(hours, report)}{money})"

    parts = [part(report.reclaimable_gpu_hours, report.reclaimable_cost, "reclaimable")]
    if report.spare_gpu_hours is not None:
        parts.append(part(report.spare_gpu_hours, report.spare_cost, "spare"))
    cost = "" if report.cost is None else f" (cost {wording.money(report.cost, report)})"
    return (
        f"{unit.amount(report.gpu_hours)} {unit.name}{cost}: {', '.join(parts)} and "
        f"{part(report.unallocated_gpu_hours, report.unallocated_cost, 'unallocated')}"
    )


def _workloads(
    rows: Sequence[WorkloadRow], columns: Iterable[_Column], console: Console, top: int | None
) -> RenderableType:
    shown = rows if top is None or len(rows) <= top + 1 else rows[:top]
    lines: list[list[Cell]] = [
        [x.title, _bar([x], console), text(wording.label(x), REGIME_COLOURS[x.regime])]
        for x in shown
    ]
    if rest := rows[len(shown) :]:
        lines.append([f"{len(rest)} more (--top 0)", _bar(rest, console), ""])
    titles, (least, most) = ["workload", "time", "regime"], _NAME_CELLS
    names, _, labels = (
        max(text(x).cell_len for x in each) for each in zip(titles, *lines, strict=True)
    )
    room = console.width - _BAR_CELLS - labels - 2 * _GAP_CELLS - max(min(names, most), least)
    for column in columns:
        cells = column.cells(shown, rest)
        if set(cells[: len(shown)]) == {ABSENT}:
            continue
        room -= max(map(len, [*cells, *column.title.split("\n")])) + _GAP_CELLS
        if room < 0 and len(titles) > 4:
            break
        titles.append(column.title)
        lines = [[*each, cell] for each, cell in zip(lines, cells, strict=True)]
    drawn = table(titles, lines, "<<<".ljust(len(titles), ">"))
    drawn.columns[1].no_wrap = drawn.columns[2].no_wrap = True
    return drawn


def _namespaces(report: FleetReport, columns: Sequence[_Column], top: int | None) -> RenderableType:
    rows = report.namespaces
    shown, rest = rows[:top], rows[top or len(rows) :]
    if len(columns) > 1:
        cost = _Column("cost", "cost", partial(wording.money, report=report), adds_up=True)
        columns = [columns[0], cost, *columns[1:]]
    columns = [x for x in columns if any(getattr(row, x.field, None) is not None for row in rows)]
    names = ["/".join(filter(None, (row.cluster, row.namespace))) for row in shown]
    names += [f"{len(rest)} more (--top 0)"] * bool(rest)
    lines = zip(names, *(each.cells(shown, rest) for each in columns), strict=True)
    return table(["namespace", *(x.title for x in columns)], lines, "<" + ">" * len(columns))


def _capacity(row: WorkloadRow) -> str | None:
    if (capacity := row.capacity) is None:
        return row.no_capacity
    low, high = capacity.requests_per_second_range
    within = "" if amount(low) == amount(high) else f" ({amount(low)} to {amount(high)})"
    # What a slowed workload needs is the fix, and not more replicas.
    is_slow = any(each.slowdown for _, found in row.assessments for each in found.revisions)
    who = "At its present speed, a replica" if is_slow else "A replica"
    peak = "" if is_slow else f"The peak needs {capacity.replicas_needed_at_peak}. "
    return (
        f"{who} takes {amount(capacity.requests_per_second)} requests a second{within}, and "
        f"then {LIMITS[capacity.limit]}. {peak}"
        f"The target is {milliseconds(capacity.token_time_target_seconds)} ms a token"
        f"{', twice its median' * capacity.target_is_default}."
    )


def _log(log: LogRow) -> str:
    words = f"{wording.time_range(log)}{', with no dates' * (not log.dated)}: "
    words += f"{log.gpus:,} GPU{'s' * (log.gpus != 1)}, {log.idle_gpus:,} idle"
    idle = [f"{x.host} ({x.idle_gpus} of {x.gpus})" for x in log.hosts if x.host and x.idle_gpus]
    more = f" and {len(idle) - _HOSTS_NAMED} more hosts" * (len(idle) > _HOSTS_NAMED)
    return f"{words}, on {', '.join(idle[:_HOSTS_NAMED])}{more}" if idle else words


def _bar(rows: Sequence[WorkloadRow], console: Console) -> Text:
    bar, passed, total = Text(), 0.0, sum(row.gpu_hours or 0 for row in rows)
    for regime in Regime if total else ():
        passed += sum(row.hours[regime] or 0 for row in rows)
        cells = round(_BAR_CELLS * passed / total) - len(bar)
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


def _section(title: str, items: list[tuple[str, str]], top: int | None) -> Iterator[Cell | Padding]:
    if top and len(items) > top:
        items[top:] = [("", f"and {len(items) - top} more (--top 0)")]
    if items:
        yield from ("", text(title, "bold"), fields(items))
