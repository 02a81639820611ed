"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

from gpu_regime.core.scalars import ListenAddress


def listen_option(text: str) -> Callable[[Any], Any]:
    return click.option(
        "--listen",
        metavar="HOST:PORT",
        type=ListenAddress.parse,
        envvar="GPU_REGIME_LISTEN",
        show_envvar=True,
        help=text,
    )


config_option = click.option(
    "--config",
    "config_path",
    metavar="FILE",
    envvar="GPU_REGIME_CONFIG",
    show_envvar=True,
    help="YAML settings. Without it, every setting has its default.",
)
sample_interval_option = click.option(
    "--sample-interval",
    type=float,
    metavar="SECONDS",
    help="Time between samples in a log without timestamps.  [default: 1]",
)
columns_option = click.option(
    "--columns",
    metavar="NAMES",
    help="The columns of a table without a header, as they were given to --query-gpu.",
)
