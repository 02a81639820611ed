"""gpu-regime check-config"""

import time
from collections.abc import Iterator

import click

from gpu_regime.core.clock_test_settings import ClockTestSettings
from gpu_regime.server.config.config_file import Configuration, load
from gpu_regime.system.textfiles import display_name
from gpu_regime.terminal.printable import printable

_WINDOWS_SHOWN = 5


@click.command()
@click.argument("file")
def command(file: str) -> None:
    """Check a config file, and show what it would do.

    It contacts nothing, and does not open certificates or tokens, so it can run in CI.
    """
    configuration = load(file)
    for line in (f"{display_name(file)}: OK", *_summary(configuration)):
        click.echo(printable(line))


def _summary(configuration: Configuration) -> Iterator[str]:
    settings = configuration.settings
    yield f"  listens on {settings.web.listen}{' with TLS' if settings.web.tls else ''}"
    yield f"  samples every {settings.interval:g}s and judges the last {settings.window:g}s"
    yield f"  decode dram% threshold: {settings.decode.threshold * 100:g}%"
    for engine in configuration.engines:
        gpus = ", ".join(map(str, engine.gpus))
        model = (
            f", {engine.model.parameters / 1e9:.3g}B {engine.model.dtype}" if engine.model else ""
        )
        yield f"  engine {engine.id}: {engine.urls[0]} on GPU {gpus}{model}"
    yield from _clock_test(settings.perturbation)


def _clock_test(settings: ClockTestSettings) -> Iterator[str]:
    state = "dry run" if settings.dry_run else "on"
    yield f"  clock test: {state if settings.enabled else 'off'}"
    if settings.maintenance_windows:
        from gpu_regime.clock_test.windows import upcoming

        yield "  next maintenance windows:"
        for start, end in upcoming(settings.maintenance_windows, time.time(), _WINDOWS_SHOWN):
            yield f"    {start:%a %Y-%m-%d %H:%M %Z} to {end:%a %Y-%m-%d %H:%M %Z}"
