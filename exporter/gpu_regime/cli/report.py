"""gpu-regime report: where a fleet's GPU-hours go, from its Prometheus or from files."""

import asyncio
from pathlib import Path

import click

from gpu_regime.cli.options import columns_option, config_option, sample_interval_option
from gpu_regime.cli.prometheus_options import duration_of, range_options, server_options, time_range
from gpu_regime.core.errors import InputError
from gpu_regime.core.settings import WorkloadSettings
from gpu_regime.demo.simulated_fleet import Fleet
from gpu_regime.fleet.history.from_demo import read_demo
from gpu_regime.fleet.history.from_files import read_files
from gpu_regime.fleet.history.from_server import read_server
from gpu_regime.fleet.pages.rendering import as_html
from gpu_regime.fleet.prometheus.target import Server
from gpu_regime.fleet.report.build import build_report
from gpu_regime.fleet.report.data import as_csv, json_pieces
from gpu_regime.fleet.report.prices import Prices
from gpu_regime.fleet.report.records import FleetReport
from gpu_regime.fleet.report.terminal import report_parts
from gpu_regime.server.config.config_file import read_config
from gpu_regime.system.whole_file import check_writable, write_whole
from gpu_regime.terminal import drawing
from gpu_regime.terminal.printable import printable
from gpu_regime.terminal.progress import progress_bar

# A page that this command wrote has one of these near its start. The second is the older.
_OWN_PAGE_MARKS = (b'name="generator" content="gpu-regime', b"<title>GPU-hours, ")
_HEAD_BYTES = 4096


@click.command()
@click.argument("paths", metavar="[FILE]...", nargs=-1)
@server_options
@click.option("--demo", is_flag=True, help="Report on a simulated fleet.")
@range_options
@click.option(
    "--step",
    metavar="DURATION",
    help="Time between the points read. Shorter is slower and more exact.  [default: by the range]",
)
@sample_interval_option
@columns_option
@click.option(
    "--price",
    "prices",
    metavar="NAME=PER_HOUR",
    multiple=True,
    help="What an hour of a GPU model costs, as in H100=2.50 or 'H100=2.50 EUR'. May be repeated.",
)
@click.option(
    "--token-time-target",
    metavar="DURATION",
    help="The limit on mean inter-token latency, as in 40ms, for workloads that have none in "
    "--config.  [default: twice each workload's median]",
)
@config_option
@click.option(
    "--top",
    type=click.IntRange(min=0),
    default=15,
    show_default=True,
    help="Workloads in the table, or 0 for all.",
)
@click.option("--json", "wants_json", is_flag=True, help="Print JSON, with ratios from 0 to 1.")
@click.option("--csv", "wants_csv", is_flag=True, help="Print CSV, with a row for each workload.")
@click.option(
    "--html", "html_path", metavar="FILE", help="Write one self-contained page, with plots."
)
def command(
    paths: tuple[str, ...],
    server: Server | None,
    demo: bool,
    since: str | None,
    until: str | None,
    step: str | None,
    sample_interval: float | None,
    columns: str | None,
    prices: tuple[str, ...],
    token_time_target: str | None,
    config_path: str | None,
    top: int,
    wants_json: bool,
    wants_csv: bool,
    html_path: str | None,
) -> None:
    """Tell where a fleet's GPU-hours go, and how many could be saved.

    It reads the dcgm-exporter, engine and gpu-regime series that a Prometheus already holds, or
    each FILE that `analyze` reads. It needs no GPU, and nothing on the nodes.
    """
    if bool(paths) + bool(server) + demo != 1:
        raise click.UsageError("give one of --prometheus URL, FILE... and --demo")
    if wants_json + wants_csv + (html_path is not None) > 1:
        raise click.UsageError("give only one of --json, --csv and --html")
    if paths and step:
        raise click.UsageError("--step is for a server: every sample of a file is read")
    if not paths and (sample_interval is not None or columns):
        raise click.UsageError("--sample-interval and --columns are for files")
    price_list, span = Prices(prices), time_range(since, until)
    step_seconds = duration_of("--step", step, least="1s")
    target = duration_of("--token-time-target", token_time_target, least="0.1ms")
    entries = [WorkloadSettings(workload="*", token_time_target=target)] if target else []
    if config_path:
        settings = read_config(config_path).settings
        entries.append(WorkloadSettings(workload="*", threshold=settings.decode.threshold))
        entries += settings.workloads
    if html_path not in (None, "-"):
        _check_page(html_path)

    with progress_bar() as progress:
        if server:
            history = asyncio.run(read_server(server, span, step_seconds, progress))
        elif demo:
            history = read_demo(Fleet(*span), step_seconds, progress)
        else:
            # A file is read whole, however old it is, unless a range is asked for.
            asked = span._replace(start=span.start if since else 0) if since or until else None
            history = read_files(paths, asked, progress, sample_interval, columns)
        report = build_report(history, price_list, entries)

    if not (wants_json or wants_csv or html_path is not None):
        console = drawing.console()
        drawing.show(report_parts(report, console, top or None), console)
    else:
        _write(report, html_path, wants_json=wants_json)


def _write(report: FleetReport, html_path: str | None, *, wants_json: bool) -> None:
    if wants_json:
        for piece in json_pieces(report):
            click.echo(piece, nl=False)
    elif html_path is None:
        click.echo(as_csv(report).encode(), nl=False)
    elif html_path == "-":
        click.echo(as_html(report).encode(errors="replace"), nl=False)
    else:
        write_whole(html_path, as_html(report))
        click.echo(f"wrote {printable(html_path)}", err=True)
    if report.partial:
        click.echo(f"gpu-regime: partial data. {printable(report.data_gaps[0].text)}", err=True)


def _check_page(path: str) -> None:
    """Before the reading, which may take a minute. Forgetting the page's name makes a log it."""
    check_writable(path)
    if not Path(path).is_file() or path.startswith("/dev/"):
        return
    try:
        with Path(path).open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise InputError(f"--html {path}: cannot tell what it holds: {error.strerror}") from None
    is_ours = head[:9].lower() == b"<!doctype" and any(mark in head for mark in _OWN_PAGE_MARKS)
    if head and not is_ours:
        raise InputError(f"--html {path}: that file exists and is no report: choose another name")
