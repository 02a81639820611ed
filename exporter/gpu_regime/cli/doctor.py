"""gpu-regime doctor"""

import sys

import click

from gpu_regime.cli.options import config_option
from gpu_regime.server.config.config_file import load
from gpu_regime.server.doctor import examine


@click.command()
@config_option
def command(config_path: str | None) -> None:
    """Check this node: driver, sources, engines and clock test.

    It changes nothing, and needs no running exporter. The exit status is 1 if the driver cannot
    be read, or some GPU is missing or cannot be given a regime.
    """
    sys.exit(0 if examine(load(config_path)) else 1)
