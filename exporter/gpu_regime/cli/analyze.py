"""gpu-regime analyze: what limited each GPU in a log or a recording."""

import click

from gpu_regime.cli.options import columns_option, sample_interval_option
from gpu_regime.files.analyze.json_output import as_json
from gpu_regime.files.analyze.text_output import text_parts
from gpu_regime.files.summary import analyze
from gpu_regime.system.textfiles import display_name
from gpu_regime.terminal.drawing import show
from gpu_regime.terminal.progress import reading_progress


@click.command()
@click.argument("paths", metavar="LOG...", nargs=-1, required=True)
@sample_interval_option
@columns_option
@click.option("--json", "wants_json", is_flag=True, help="Print JSON, with ratios from 0 to 1.")
def command(
    paths: tuple[str, ...], sample_interval: float | None, columns: str | None, wants_json: bool
) -> None:
    """Tell what limited each GPU in a log.

    LOG is the output of `nvidia-smi` (its table, -q, --query-gpu or dmon), `dcgmi dmon` or
    `gpu-regime record`, saved dcgm-exporter pages, a Prometheus query's JSON, or a CSV export. It
    may be gzipped, or - for standard input. Several files must each hold other metrics of the same
    GPUs.
    """
    with reading_progress() as progress:
        summary, notes = analyze(paths, sample_interval, progress, columns)
    if wants_json:
        click.echo(as_json(summary, notes))
    else:
        show(text_parts(", ".join(map(display_name, paths)), summary, notes))
