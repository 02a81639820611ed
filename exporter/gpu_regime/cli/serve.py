"""gpu-regime serve"""

import asyncio
import functools
import importlib
import os
import signal
import sys

import click
from click.core import ParameterSource

from gpu_regime.cli.options import config_option, listen_option
from gpu_regime.core.scalars import HttpUrl, ListenAddress


class _Serve(click.Command):
    """A start that fails, for whatever reason, first restores the clocks that were left locked."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, list(args))
        except click.UsageError:
            lenient = click.Context(self, resilient_parsing=True, ignore_unknown_options=True)
            super().parse_args(lenient, args)
            _restore_clocks(lenient)
            raise

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except Exception:
            _restore_clocks(ctx)
            raise


def _restore_clocks(context: click.Context) -> None:
    if not (context.params.get("demo") or context.params.get("replay")):
        from gpu_regime.clock_test.recovery import restore
        from gpu_regime.core.settings import LogSettings
        from gpu_regime.server.config.config_file import lenient_settings
        from gpu_regime.server.logs import command_logs

        settings, _ = lenient_settings(context.params.get("config_path"))
        with command_logs(LogSettings()):
            asyncio.run(restore(settings.state_dir, interrupt=False))


@click.command(cls=_Serve)
@config_option
@listen_option("Overrides web.listen, whose default is :10940.")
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
@click.option(
    "--engine",
    metavar="URL",
    type=lambda text: HttpUrl.parse(text if "://" in text else f"http://{text}"),
    help="Read this inference engine's metrics, and take it to run on all the GPUs.",
)
def command(
    config_path: str | None,
    listen: ListenAddress | None,
    demo: bool,
    replay: str | None,
    engine: str | None,
) -> None:
    """Run the exporter."""
    if engine and (demo or replay):
        raise click.UsageError("--engine cannot be used with --demo or --replay")
    if demo and replay:
        context = click.get_current_context()
        demo_source, replay_source = map(context.get_parameter_source, ("demo", "replay"))
        if demo_source is replay_source:
            raise click.UsageError("--demo and --replay cannot be used together")
        demo = demo_source is ParameterSource.COMMANDLINE
    # A reload asked for during start-up must not end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    _import_libraries_lightly()
    asyncio.run(_serve(config_path, engine, listen, demo, None if demo else replay))


def _import_libraries_lightly() -> None:
    """Without 6 MiB that the daemon never uses."""
    # structlog loads rich and pygments wherever they are installed.
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        importlib.import_module("structlog")
        del sys.modules["rich"]
    # aiohttp loads the system's CAs twice, and our clients bring their own TLS context.
    given = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    importlib.import_module("aiohttp")
    del os.environ["SSL_CERT_FILE"]
    os.environ.update({} if given is None else {"SSL_CERT_FILE": given})


async def _serve(
    path: str | None, url: str | None, listen: ListenAddress | None, demo: bool, replay: str | None
) -> None:
    # Imported here so that `gpu-regime --help` does not load the HTTP stack.
    from gpu_regime.server.app import App, Feed, demo_feed, live_feed
    from gpu_regime.server.config.config_file import load
    from gpu_regime.server.config.reload import Reloader
    from gpu_regime.server.logs import command_logs
    from gpu_regime.server.node_report import Mode
    from gpu_regime.system.clock import Clock

    reloader, clock = Reloader(path, functools.partial(load, engine_url=url)), Clock()
    context = {"mode": "demo", "simulated": True} if demo else {"mode": "replay"} if replay else {}
    with command_logs(reloader.configuration.settings.log, **context):
        if replay:
            from gpu_regime.files.replay import Replay

            # A name may hold bytes that are not UTF-8, which JSON cannot carry.
            name = click.format_filename(replay, shorten=True)
            feed = Feed(Mode.REPLAY, Replay(replay, reloader, clock), replay_file=name)
        else:
            feed = demo_feed(reloader, clock) if demo else live_feed(reloader, clock)
        await App(reloader, feed, clock).run(listen)
