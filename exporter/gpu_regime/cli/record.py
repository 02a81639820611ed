"""gpu-regime record"""

import asyncio
import contextlib
import math
import signal

import click

from gpu_regime.cli.options import config_option
from gpu_regime.core.scalars import Duration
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
    ticks, heard = asyncio.run(_record(file, config_path, seconds))
    click.echo(printable(f"recorded {ticks} samples to {file}"), err=True)
    if not heard:
        raise click.ClickException("no GPU answered during the recording")


async def _record(file: str, config_path: str | None, seconds: float) -> tuple[int, bool]:
    """How many ticks were saved, and whether a GPU answered in any."""
    from gpu_regime.clock_test.others_locks import OthersLocks
    from gpu_regime.core.loop import Tick, watch
    from gpu_regime.files.recording.format import TickEncoder, header_line
    from gpu_regime.server.config.checked import load
    from gpu_regime.server.live import LiveNode
    from gpu_regime.server.logs import command_logs
    from gpu_regime.system.clock import Clock
    from gpu_regime.system.faults import FaultLog
    from gpu_regime.system.output_file import OutputFile

    configuration, clock, encoder = load(config_path), Clock(), TickEncoder()
    settings, faults = configuration.settings, FaultLog("source")
    count, heard, ends_at = 0, False, clock.monotonic() + seconds

    async def save(tick: Tick) -> None:
        nonlocal count, heard
        faults.report_all(tick.observation.source_faults)
        count, heard = count + 1, heard or bool(tick.observation.nvml.samples)
        await output.write(encoder.line(tick.observation))

    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with command_logs(settings.log), contextlib.suppress(asyncio.CancelledError):
        node, locks = LiveNode(lambda: configuration, clock), OthersLocks(settings.state_dir)
        try:
            async with OutputFile(file) as output:
                await output.write(header_line(settings))
                click.echo("recording; stop with Ctrl-C", err=True)
                await watch(
                    node.observations(),
                    save,
                    locked=locks.under_test,
                    until=lambda tick: tick.observation.at >= ends_at,
                )
        finally:
            await node.close()
    return count, heard
