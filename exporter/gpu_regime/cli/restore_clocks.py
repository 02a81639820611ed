"""gpu-regime restore-clocks"""

import asyncio

import click

from gpu_regime.cli.options import config_option
from gpu_regime.clock_test.recovery import restore_now
from gpu_regime.core.settings import LogSettings
from gpu_regime.server.config.config_file import lenient_settings
from gpu_regime.server.logs import command_logs
from gpu_regime.terminal.printable import printable


@click.command()
@config_option
def command(config_path: str | None) -> None:
    """Undo the clock locks that the journal names.

    It touches no other GPU, and is safe beside a running daemon, whose test it interrupts.
    Status 1 means that a GPU may still be slow, or that the cluster's record is not cleared.
    """
    settings, config_error = lenient_settings(config_path)
    with command_logs(LogSettings(level="error")):
        problems = asyncio.run(restore_now(settings))
    if config_error:
        problems.append(str(config_error))
        if len(problems) == 1:
            raise config_error
    if problems:
        raise click.ClickException("\n".join(map(printable, problems)))
