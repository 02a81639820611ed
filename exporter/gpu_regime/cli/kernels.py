"""gpu-regime kernels: a verdict on each kernel of an Nsight Compute export."""

import json

import click

from gpu_regime.core.errors import InputError
from gpu_regime.kernels.json_output import document
from gpu_regime.kernels.ncu import read_export
from gpu_regime.kernels.ranking import NCU_COMMAND, summarise
from gpu_regime.kernels.text_output import text_parts
from gpu_regime.system.textfiles import display_name
from gpu_regime.terminal.drawing import show
from gpu_regime.terminal.printable import printable
from gpu_regime.terminal.progress import reading_progress


@click.command("kernels")
@click.argument("path", metavar="NCU_EXPORT")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every kernel in full.")
def command(path: str, as_json: bool) -> None:
    """Classify each kernel of an Nsight Compute export (CSV or text; - for standard input)."""
    name = display_name(path)
    warnings: list[str] = []
    with reading_progress() as progress:
        profile = summarise(read_export(path, warnings.append, progress))
    for warning in warnings:
        click.echo(f"gpu-regime: {printable(name)}: {warning}", err=True)
    if why := profile.why_no_verdict:
        raise InputError(f"{name}: no verdict, as {why}. Profile again with: {NCU_COMMAND}")
    if as_json:
        click.echo(json.dumps(document(profile), indent=2))
    else:
        show(text_parts(profile))
