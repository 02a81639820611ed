"""gpu-regime record"""

import asyncio
import math

import click

from gpu_regime.cli.options import config_option
from gpu_regime.core.scalars import Duration
from gpu_regime.files.recorder import record
from gpu_regime.terminal.printable import printable


@click.command()
@click.argument("file")
@config_option
@click.option(
    "--duration",
    metavar="TIME",
    type=Duration.parse,
    help="Stop after this long, as in 90s or 10m. Without it, stop with Ctrl-C.",
)
def command(file: str, config_path: str | None, duration: Duration | None) -> None:
    """Save GPU and engine samples for `analyze` and `serve --replay`.

    FILE must be new. A name that ends in .gz is compressed, and - is standard output.
    """
    seconds = math.inf if duration is None else duration
    ticks, heard = asyncio.run(record(file, config_path, seconds))
    click.echo(printable(f"recorded {ticks} samples to {file}"), err=True)
    if not heard:
        raise click.ClickException("no GPU answered during the recording")
