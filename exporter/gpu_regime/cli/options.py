"""Options that several commands share."""

import click

config_option = click.option(
    "--config",
    "config_path",
    metavar="FILE",
    envvar="GPU_REGIME_CONFIG",
    show_envvar=True,
    help="YAML settings. Without it, every setting has its default.",
)
