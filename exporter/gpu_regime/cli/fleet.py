"""gpu-regime fleet"""

import asyncio
import contextlib
import signal

import click

from gpu_regime.cli.options import config_option, listen_option
from gpu_regime.cli.prometheus_options import server_options
from gpu_regime.core.scalars import ListenAddress
from gpu_regime.fleet.prometheus.target import Server

_LISTEN = ListenAddress.parse(":10941")


@click.command()
@server_options
@click.option("--demo", is_flag=True, help="Judge a simulated fleet, with no server.")
@config_option
@listen_option(f"Where to serve the metrics and the page.  [default: {_LISTEN}]")
def command(
    server: Server | None, demo: bool, config_path: str | None, listen: ListenAddress | None
) -> None:
    """Judge a fleet's serving each minute, and export the verdicts.

    It tells whether each workload is slower or saturated, and how many replicas it needs. It reads
    the inference engines' series or gpu-regime's from Prometheus, and stores nothing.
    """
    if demo == (server is not None):
        raise click.UsageError("give either --prometheus URL or --demo")
    # A reload asked for during start-up must not end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    asyncio.run(_run(server, config_path, listen or _LISTEN))


async def _run(server: Server | None, config_path: str | None, listen: ListenAddress) -> None:
    # Imported here so that `gpu-regime --help` does not load NumPy and the HTTP stack.
    from gpu_regime.fleet.pages.live_views import LiveFleet
    from gpu_regime.fleet.prometheus.client import Client
    from gpu_regime.fleet.service.app import Service
    from gpu_regime.fleet.service.demo import read_demo
    from gpu_regime.fleet.service.history import History
    from gpu_regime.server.config.config_file import read_config
    from gpu_regime.server.config.reload import Reloader
    from gpu_regime.server.logs import command_logs
    from gpu_regime.system.clock import Clock

    reloader, clock = Reloader(config_path, read_config), Clock()
    source = server.url if server else "a simulated fleet"
    fleet = LiveFleet(source=source, assessments={}, read_at=None, simulated=not server)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(command_logs(reloader.configuration.settings.log))
        client = await stack.enter_async_context(Client(server)) if server else None
        read = History(client).read if client else read_demo
        await Service(read, fleet, reloader, clock).run(listen)
