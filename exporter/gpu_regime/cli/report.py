"""gpu-regime report: where a fleet's GPU-hours go, from its Prometheus or from files."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from gpu_regime.cli.options import columns_option, sample_interval_option
from gpu_regime.cli.prometheus_options import range_options, server_options, time_range
from gpu_regime.core.errors import InputError
from gpu_regime.core.scalars import Duration
from gpu_regime.fleet.pages.report_page import as_html
from gpu_regime.fleet.prometheus.server import Server
from gpu_regime.fleet.prometheus.survey import unround_step
from gpu_regime.fleet.report import sources as report_sources
from gpu_regime.fleet.report.build import build_report
from gpu_regime.fleet.report.data import as_csv, as_json
from gpu_regime.fleet.report.prices import Prices
from gpu_regime.fleet.report.terminal import print_report
from gpu_regime.terminal.printable import printable

# Wider tables are hard to read. A pipe gets this width too.
_WIDEST = 120
# From here on, a round step could always or never meet a job that runs on the hour.
_LONG_STEP_SECONDS = 300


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
    help="What an hour of a GPU model costs, as in H100=2.50. May be repeated.",
)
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
    top: int,
    wants_json: bool,
    wants_csv: bool,
    html_path: str | None,
) -> None:
    """Tell where a fleet's GPU-hours go, and how many could be reclaimed.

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
    price_list, span, step_seconds = Prices(prices), time_range(since, until), _step_seconds(step)
    if html_path is not None:
        _check_writable(html_path, paths)

    with _progress_bar() as progress:
        if server:
            history = report_sources.from_server(server, span, step_seconds, progress)
        elif demo:
            history = report_sources.from_demo(span, step_seconds, progress)
        else:
            # A file is read whole, however old it is, unless a range is asked for.
            asked = span._replace(start=span.start if since else 0) if since or until else None
            history = report_sources.from_files(paths, asked, progress, sample_interval, columns)
        report = build_report(history, price_list)

    if wants_json:
        click.echo(as_json(report))
    elif wants_csv:
        click.echo(as_csv(report).encode(), nl=False)
    elif html_path is not None:
        _write(html_path, as_html(report))
    else:
        print_report(report, _console(), top)
        return
    if report.partial:
        click.echo(f"gpu-regime: partial data. {printable(report.data_gaps[0].text)}", err=True)


def _step_seconds(text: str | None) -> float | None:
    try:
        seconds = None if text is None else Duration.parse(text)
    except ValueError as error:
        raise InputError(f"--step: {error}") from None
    if seconds is not None and seconds < 1:
        raise InputError("--step must be at least 1s")
    return unround_step(seconds) if seconds and seconds >= _LONG_STEP_SECONDS else seconds


def _console() -> Console:
    console = Console(highlight=False)
    is_sized = console.is_terminal or "COLUMNS" in os.environ
    console.width = min(console.width, _WIDEST) if is_sized else _WIDEST
    return console


@contextmanager
def _progress_bar() -> Iterator[Callable[[float], None] | None]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    columns = (TextColumn("reading"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda share: bar.update(task, total=1, completed=share)


def _check_writable(path: str, inputs: tuple[str, ...]) -> None:
    """Before the reading, which may take a minute."""
    target = Path(path)
    if path == "-":
        return
    if target.is_dir() or not os.access(target if target.exists() else target.parent, os.W_OK):
        raise InputError(f"--html {path}: cannot write there: name a file in a folder of your own")
    # Forgetting the page's name turns the first log into it.
    if (
        target.is_file()
        and target.stat().st_size
        and (target.suffix.lower() not in (".html", ".htm") and inputs)
    ):
        raise InputError(f"--html {path}: that file exists and is not a page: choose another name")


def _write(path: str, page: str) -> None:
    if path == "-":
        click.echo(page.encode(), nl=False)
        return
    try:
        Path(path).write_text(page, "utf-8")
    except OSError as error:
        raise InputError(f"--html {path}: cannot write: {error.strerror}") from None
    click.echo(f"wrote {printable(path)}", err=True)
