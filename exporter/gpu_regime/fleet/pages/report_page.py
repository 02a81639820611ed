"""The report as one HTML file, with no script and nothing to fetch, so that it survives email."""

from collections.abc import Iterator, Sequence
from importlib.resources import files

from gpu_regime import __version__
from gpu_regime.core.palette import REGIME_COLOURS
from gpu_regime.core.regime.records import Confidence, Regime
from gpu_regime.fleet.pages import plots
from gpu_regime.fleet.pages.markup import Child, Markup, tag
from gpu_regime.fleet.report import wording
from gpu_regime.fleet.report.records import FleetReport, WorkloadRow
from gpu_regime.fleet.report.wording import amount

# With these, a cluster that ran thousands of jobs still makes a file that can be mailed.
_MOST_ROWS = 200
_MOST_CARDS = 20
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_MEANINGS = {
    Regime.COMPUTE: "limited by arithmetic",
    Regime.MEMORY: "limited by bandwidth",
    Regime.BALANCED: "using both well",
    Regime.LATENCY: "working, but mostly waiting",
    Regime.IDLE: "held by a workload, doing nothing",
    Regime.UNKNOWN: "the data cannot tell",
    plots.UNALLOCATED: "held by nobody",
}


def as_html(report: FleetReport) -> str:
    colours = "".join(f".{regime}{{--tone:{each}}}" for regime, each in REGIME_COLOURS.items())
    style = files(__package__).joinpath("page.css").read_text("utf-8") + colours
    head = tag(
        "head",
        _HEAD,
        tag("title", f"GPU-hours, {wording.time_range(report)}"),
        tag("style", Markup(style)),
    )
    return "<!doctype html>\n" + tag("html", head, tag("body", _body(report)), lang="en") + "\n"


def _body(report: FleetReport) -> Iterator[Child]:
    yield tag(
        "header",
        tag("h1", "Where the GPU-hours went"),
        tag("p.quiet", f"{wording.time_range(report)}, from {report.source}"),
    )
    if report.simulated:
        yield tag("p.notice", "This is a demonstration. Every figure in it is simulated.")
    if report.partial:
        yield tag(
            "p.notice", "Partial data: some of it could not be read. The last section says why."
        )
    yield _totals(report)
    yield _fleet(report)
    if report.workloads:
        yield _ranking(report)
    if report.would_have_fired:
        yield _alerts(report)
    if report.workloads:
        yield tag(
            "section.cards",
            tag("h2", "Workload by workload"),
            (
                _card(number, row, report)
                for number, row in enumerate(report.workloads[:_MOST_CARDS])
            ),
        )
    yield _limits(report)
    yield tag("footer.quiet", f"Made by gpu-regime {__version__}. Times are in UTC.")


def _totals(report: FleetReport) -> Markup:
    def tile(name: str, title: str, hours: float, cost: float | None, words: str) -> Markup:
        money = None if cost is None else tag("p", f"cost {amount(cost)}")
        return tag(
            name, tag("h3", title), tag("p.figure", amount(hours)), money, tag("p.quiet", words)
        )

    energy = "" if report.energy_kwh is None else f", using {amount(report.energy_kwh)} kWh"
    count = len(report.workloads)
    reclaimable, unallocated = report.reclaimable_gpu_hours, report.unallocated_gpu_hours
    return tag(
        "div.totals",
        tile(
            "div",
            "GPU-hours in all",
            report.gpu_hours,
            report.cost,
            f"{count:,} workload{'s' * (count != 1)}{energy}",
        ),
        tile(
            "div.main",
            "Reclaimable",
            reclaimable,
            report.reclaimable_cost,
            f"{wording.share(reclaimable, report)}: held, but idle or waiting in gaps",
        ),
        tile(
            "div",
            "Unallocated",
            unallocated,
            report.unallocated_cost,
            f"{wording.share(unallocated, report)}: idle, and held by nobody",
        ),
    )


def _fleet(report: FleetReport) -> Markup:
    hours = {str(regime): each for regime, each in report.hours.items()}
    hours[plots.UNALLOCATED] = report.unallocated_gpu_hours
    legend = (
        tag(
            "li",
            tag(f"i.key.{name}"),
            tag("b", f"{name} {wording.share(value, report)} "),
            tag("span.quiet", _MEANINGS[name]),
        )
        for name, value in hours.items()
        if value > 0
    )
    plot = plots.gpus_over_time("GPUs in each regime", report.periods, report)
    return tag("section.fleet", tag("h2", "The fleet over time"), plot, tag("ul.legend", legend))


def _ranking(report: FleetReport) -> Markup:
    rows = report.workloads[:_MOST_ROWS]
    largest = max(row.gpu_hours for row in rows)
    priced = any(row.reclaimable_cost is not None for row in rows)
    titles = ["Workload", "Hours by regime", "Mostly", "GPU-hours", "Reclaimable"]
    titles += ["Its cost"] * priced

    def cells(number: int, row: WorkloadRow) -> list[Child]:
        name = tag("a", row.title, href=f"#w{number}") if number < _MOST_CARDS else row.title
        figures = [row.gpu_hours, row.reclaimable_gpu_hours, *[row.reclaimable_cost] * priced]
        bar = plots.bar({str(regime): each for regime, each in row.hours.items()}, largest)
        return [name, bar, wording.label(row), *map(amount, figures)]

    left_out = len(report.workloads) - len(rows)
    doubtful = any(row.confidence is Confidence.LOW for row in rows)
    return tag(
        "section",
        tag("h2", "Workloads, by reclaimable hours"),
        _table("table.ranking", titles, [cells(*each) for each in enumerate(rows)]),
        tag(
            "p.quiet",
            f"{left_out:,} more are in --csv and --json. " if left_out else None,
            wording.RECLAIMABLE,
            " A question mark means low confidence." if doubtful else None,
        ),
    )


def _alerts(report: FleetReport) -> Markup:
    items = (
        tag("li", tag("b", each.title), " ", tag("code", each.alert), tag("p", each.text))
        for each in report.would_have_fired
    )
    values = report.quiet_values and (
        tag("p.quiet", "These values, in the config or the chart, would keep the first day quiet:"),
        tag("pre", report.quiet_values),
    )
    return tag("section", tag("h2", "Alerts that would have fired"), tag("ul.items", items), values)


def _card(number: int, row: WorkloadRow, report: FleetReport) -> Markup:
    error = row.sampling_error_ratio
    causes = (f"{wording.cause_name(c)} {amount(hours)}" for c, hours in row.latency_hours.items())
    facts = {
        "GPU-hours": amount(row.gpu_hours),
        "Held and idle": amount(row.hours[Regime.IDLE]),
        "Waiting in gaps": amount(row.gap_gpu_hours),
        "Latency-bound hours": ", ".join(causes) or wording.ABSENT,
        "Cost": amount(row.cost),
        "Tokens per GPU-hour": wording.count(row.tokens_per_gpu_hour),
        "Energy, kWh": amount(row.energy_kwh),
        "Sampling error, hours": f"\N{PLUS-MINUS SIGN}{amount(error * row.gpu_hours)}"
        if error
        else wording.ABSENT,
    }
    changes = [each.first_seen for each in row.revisions[1:]]
    return tag(
        "article",
        tag("h3", row.title, " ", tag(f"span.label.{row.regime}", wording.label(row))),
        tag("p.quiet", ", ".join((*row.models, *row.gpu_models))),
        row.first_step and tag("p.step", tag("b", "Try first: "), row.first_step),
        _gains(row),
        tag(
            "dl",
            (
                tag("div", tag("dt", name), tag("dd", value))
                for name, value in facts.items()
                if value != wording.ABSENT
            ),
        ),
        tag(
            "div.plots",
            plots.gpus_over_time("GPUs", row.periods, report),
            plots.line_over_time(
                "Time per token, ms",
                row.periods,
                lambda period: period.token_seconds and 1000 * period.token_seconds,
                report,
                changes=changes,
            ),
            plots.line_over_time(
                "Decode dram%",
                row.periods,
                lambda each: each.decode_dram_active_ratio and 100 * each.decode_dram_active_ratio,
                report,
                as_percent=True,
                changes=changes,
            ),
        ),
        _revisions(row),
        id=f"w{number}",
    )


def _revisions(row: WorkloadRow) -> Markup | None:
    if row.token_seconds is None and row.decode_dram_active_ratio is None:
        return None
    cells: list[list[Child]] = [
        [
            each.revision or wording.ABSENT,
            wording.moment(each.first_seen, "%b %d %H:%M"),
            amount(each.batch_size),
            wording.milliseconds(each.token_seconds),
            wording.percent(each.decode_dram_active_ratio),
        ]
        for each in row.revisions
    ]
    return _table("table.revisions", ["Revision", "From", "Batch", "ms/token", "dram%"], cells)


def _limits(report: FleetReport) -> Markup | None:
    items = [
        tag("li", each.text, each.fix and tag("p.quiet", each.fix)) for each in report.data_gaps
    ]
    if sampling := wording.sampling(report):
        items.append(tag("li", sampling, tag("p.quiet", "A shorter --step narrows that.")))
    if not items:
        return None
    return tag("section", tag("h2", "What the data cannot show"), tag("ul.items", items))


def _table(name: str, titles: Sequence[str], rows: Sequence[Sequence[Child]]) -> Markup:
    """Each cell carries its column's title, for screens too narrow for columns."""
    body = (
        tag(
            "tr",
            (tag("td", cell, data_title=title) for title, cell in zip(titles, row, strict=True)),
        )
        for row in rows
    )
    head = tag("tr", (tag("th", title, scope="col") for title in titles))
    return tag(name, tag("thead", head), tag("tbody", body))


def _gains(row: WorkloadRow) -> Markup | None:
    lines = "; ".join(gain.line for gain in row.gains)
    return tag("p.quiet", f"Likely speedups at its mean load. {lines}.") if lines else None
