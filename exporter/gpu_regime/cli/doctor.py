"""gpu-regime doctor"""

import asyncio

import click

from gpu_regime.cli.options import config_option
from gpu_regime.clock_test.obstacles import obstacles
from gpu_regime.server.checkup import Level, checkup
from gpu_regime.server.config.config_file import load
from gpu_regime.server.doctor import text_parts, watch_briefly
from gpu_regime.terminal.drawing import show

_FAILED_STATUS = 1


@click.command()
@config_option
@click.pass_context
def command(context: click.Context, config_path: str | None) -> None:
    """Check this node: driver, sources, engines and clock test.

    It changes nothing, and needs no running exporter. The exit status is 1 if the driver cannot
    be read, or some GPU is missing or cannot be given a regime.
    """
    configuration = load(config_path)
    found = checkup(asyncio.run(watch_briefly(configuration)), obstacles(configuration.settings))
    show(text_parts(found))
    if any(check.level is Level.FAIL for checks in found.values() for check in checks):
        context.exit(_FAILED_STATUS)
