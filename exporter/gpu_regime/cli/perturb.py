"""gpu-regime perturb"""

import asyncio
import shutil

import click

from gpu_regime.cli.options import config_option
from gpu_regime.clock_test.run_now import OneTest
from gpu_regime.core.errors import InputError
from gpu_regime.core.gpus import GpuSelector
from gpu_regime.core.settings import LogSettings
from gpu_regime.server.config.config_file import load
from gpu_regime.server.logs import command_logs
from gpu_regime.server.real_node import LiveNode
from gpu_regime.system.clock import Clock
from gpu_regime.terminal.printable import printable

_USAGE = "--gpu INDEX|UUID ... [--config FILE] [-- COMMAND...]"


class _Perturb(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Only what follows `--` is ever run, so that `--gpu 0 1` names two GPUs."""
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["timed"] = tuple(args[end + 1 :])
        return super().parse_args(ctx, args[:end])


@click.command(cls=_Perturb, options_metavar=_USAGE, context_settings={"allow_extra_args": True})
@click.option(
    "--gpu",
    "gpus",
    metavar="INDEX|UUID",
    multiple=True,
    required=True,
    help="A GPU to test. Several are tested together, as those of one engine must be.",
)
@config_option
@click.pass_context
def command(ctx: click.Context, gpus: tuple[str, ...], config_path: str | None) -> None:
    """Lower the SM clock now, and see whether the work slows.

    It measures the live workload or, after --, times three runs of COMMAND. It needs root, and
    ignores perturbation.enabled and the maintenance windows. Status 1 means that the test was
    skipped or aborted.
    """
    selectors = [_selector(word) for each in (*gpus, *ctx.args) for word in each.split(",")]
    timed = ctx.meta["timed"]
    if timed and not shutil.which(timed[0]):
        raise InputError(f"{timed[0]}: no such program")
    configuration, clock = load(config_path), Clock()

    async def test() -> list[str]:
        node = LiveNode(lambda: configuration, clock)
        try:
            one = OneTest(configuration.settings, clock, node.permit)
            return await one.run(node.observations(), selectors, timed)
        finally:
            await node.close()

    with command_logs(LogSettings(level="error")):
        failures = asyncio.run(test())
    if failures:
        raise click.ClickException("\n".join(map(printable, failures)))


def _selector(word: str) -> GpuSelector:
    if word.isascii() and word.isdigit() and len(word) < 10:
        return int(word)
    if word.startswith(("GPU-", "MIG-")):
        return word
    raise InputError(f'"{word}" is neither a GPU\'s index nor its UUID; a command goes after --')
