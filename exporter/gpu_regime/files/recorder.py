"""`gpu-regime record`: saves each tick of the live node."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import AsyncGenerator

from msgspec.structs import replace

from gpu_regime.clock_test.journal import OthersLocks
from gpu_regime.core.snapshot import Observation
from gpu_regime.files.recording.format import TickEncoder, header_line
from gpu_regime.server.config.config_file import Configuration, load
from gpu_regime.server.logs import command_logs
from gpu_regime.server.real_node import LiveNode
from gpu_regime.system.clock import Clock
from gpu_regime.system.faults import FaultLog
from gpu_regime.system.output_file import OutputFile


async def live_observations(configuration: Configuration) -> AsyncGenerator[Observation, None]:
    """The node as a daemon would see it. Close this to stop reading the driver."""
    node = LiveNode(lambda: configuration, Clock())
    locks = OthersLocks(configuration.settings.state_dir)
    try:
        async for observation, _ in node.observations():
            yield replace(observation, under_test=locks.under_test())
    finally:
        await node.close()


async def record(file: str, config_path: str | None, seconds: float) -> tuple[int, bool]:
    """How many ticks were saved, and whether a GPU answered in any."""
    configuration, encoder, faults = load(config_path), TickEncoder(), FaultLog("source")
    count, heard, ends_at = 0, False, Clock().monotonic() + seconds
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    observations = live_observations(configuration)
    with command_logs(configuration.settings.log), contextlib.suppress(asyncio.CancelledError):
        async with OutputFile(file) as output, contextlib.aclosing(observations):
            await output.write(header_line(configuration.settings))
            sys.stderr.write("recording; stop with Ctrl-C\n")
            async for observation in observations:
                faults.report_all(observation.source_faults)
                count, heard = count + 1, heard or bool(observation.nvml.samples)
                await output.write(encoder.line(observation))
                if observation.at >= ends_at:
                    break
    return count, heard
