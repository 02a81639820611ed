"""`gpu-regime record`: saves each tick of the live node."""

import asyncio
import contextlib
import signal
import sys

from gpu_regime.clock_test.journal import OthersLocks
from gpu_regime.core.loop import Tick, watch
from gpu_regime.files.recording.format import TickEncoder, header_line
from gpu_regime.server.config.config_file import load
from gpu_regime.server.logs import command_logs
from gpu_regime.server.real_node import LiveNode
from gpu_regime.system.clock import Clock
from gpu_regime.system.faults import FaultLog
from gpu_regime.system.output_file import OutputFile


async def record(file: str, config_path: str | None, seconds: float) -> tuple[int, bool]:
    """How many ticks were saved, and whether a GPU answered in any."""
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
                sys.stderr.write("recording; stop with Ctrl-C\n")
                await watch(
                    node.observations(),
                    save,
                    locked=locks.under_test,
                    until=lambda tick: tick.observation.at >= ends_at,
                )
        finally:
            await node.close()
    return count, heard
