"""gpu-regime serve"""

import asyncio
import functools
import signal
import sys
from collections.abc import Callable

import click
from click.core import ParameterSource

from gpu_regime.cli.options import config_option
from gpu_regime.records.errors import InputError
from gpu_regime.records.scalars import ListenAddress


@click.command()
@config_option
@click.option(
    "--listen",
    metavar="HOST:PORT",
    type=ListenAddress.parse,
    envvar="GPU_REGIME_LISTEN",
    show_envvar=True,
    help="Overrides web.listen, whose default is :10940.",
)
@click.option(
    "--demo",
    is_flag=True,
    envvar="GPU_REGIME_DEMO",
    show_envvar=True,
    help="Simulate a node instead of reading GPUs.",
)
@click.option(
    "--replay",
    metavar="LOG",
    envvar="GPU_REGIME_REPLAY",
    show_envvar=True,
    help="Play a GPU log or a recording, over and over, instead of reading GPUs.",
)
@click.pass_context
def command(
    context: click.Context,
    config_path: str | None,
    listen: ListenAddress | None,
    demo: bool,
    replay: str | None,
) -> None:
    """Run the exporter."""
    if demo and replay:
        demo_source, replay_source = map(context.get_parameter_source, ("demo", "replay"))
        if demo_source is replay_source:
            raise click.UsageError("--demo and --replay cannot be used together")
        demo = demo_source is ParameterSource.COMMANDLINE
    # A reload asked for during start-up must not end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        asyncio.run(_serve(config_path, listen, demo, replay))
    except InputError:
        if not (demo or replay):
            from gpu_regime.daemon.recovery import recover_after_failed_start

            recover_after_failed_start(config_path)
        raise


async def _serve(
    config_path: str | None, listen: ListenAddress | None, demo: bool, replay: str | None
) -> None:
    # Imported here so that `gpu-regime --help` does not load the HTTP stack.
    from gpu_regime.daemon.app import App
    from gpu_regime.daemon.feeds import DemoFeed, Feed, LiveFeed
    from gpu_regime.daemon.logs import LogWriter
    from gpu_regime.daemon.reload import Reloader
    from gpu_regime.system.clock import Clock

    make_feed: Callable[[Reloader, Clock], Feed] = DemoFeed if demo else LiveFeed
    if replay and not demo:
        from gpu_regime.daemon.replay import ReplayFeed

        make_feed = functools.partial(ReplayFeed, replay)
    writer = LogWriter(sys.stderr.fileno())
    try:
        app = App(Reloader(config_path), make_feed, Clock(), writer)
        app.handle_signals()
        await app.run(listen)
    finally:
        writer.close()
