"""The gpu-regime command. Each subcommand is the `command` of the module named after it."""

import importlib
from typing import Any

import click

from gpu_regime import __version__
from gpu_regime.records.errors import InputError
from gpu_regime.system.terminal import printable

COMMANDS = (
    "serve",
    "status",
    "doctor",
    "check-config",
    "analyze",
    "record",
    "kernels",
    "roofline",
    "perturb",
    "restore-clocks",
)
BAD_INPUT_STATUS = 2


class _LazyGroup(click.Group):
    """Imports only the command that runs, so that the daemon carries none of the others."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"gpu_regime.cli.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            click.echo(f"gpu-regime: {printable(str(error))}", err=True)
            ctx.exit(BAD_INPUT_STATUS)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gpu-regime")
def main() -> None:
    """Tell whether each NVIDIA GPU is compute-, memory- or latency-bound."""
