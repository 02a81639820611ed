"""gpu-regime kernels: a verdict on each kernel of an Nsight Compute export."""

import json

import click
import msgspec

from gpu_regime.files.logs.rows import LogPass
from gpu_regime.kernels.ncu import read_export
from gpu_regime.kernels.ranking import summarise
from gpu_regime.kernels.text_output import text_parts
from gpu_regime.system.textfiles import display_name, read_lines
from gpu_regime.terminal.drawing import show
from gpu_regime.terminal.printable import printable
from gpu_regime.terminal.progress import reading_progress


@click.command("kernels")
@click.argument("path", metavar="NCU_EXPORT")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every kernel in full.")
def command(path: str, as_json: bool) -> None:
    """Classify each kernel of an Nsight Compute export (CSV or text; - for standard input)."""
    reading = LogPass(display_name(path))
    try:
        with reading_progress() as progress:
            profile = summarise(read_export(read_lines(path, progress), reading))
    finally:
        for note in reading.notes():
            click.echo(printable(f"gpu-regime: {reading.name}: {note}"), err=True)
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(profile), indent=2))
    else:
        show(text_parts(profile))
