"""gpu-regime fleet"""

import asyncio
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
    # Imported only now, since a signal may come while NumPy and the HTTP stack load.
    from gpu_regime.fleet.service.app import serve

    asyncio.run(serve(server, config_path, listen or _LISTEN))
