"""A progress line for commands that read long files."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click

from gpu_regime.system.textfiles import Progress

# A file that is read faster than this shows no progress at all.
_REDRAW_SECONDS = 0.5


@contextmanager
def reading_progress() -> Iterator[Progress | None]:
    """A callback for `read_lines` that draws on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    drawn_at = time.monotonic()

    def draw(position: int, size: int | None) -> None:
        nonlocal drawn_at
        if time.monotonic() - drawn_at >= _REDRAW_SECONDS:
            drawn_at = time.monotonic()
            share = f" ({position / size:.0%})" if size else ""
            click.echo(f"\rread {position / 1e6:.1f} MB{share}", nl=False, err=True)

    try:
        yield draw
    finally:
        click.echo("\r\x1b[K", nl=False, err=True)
