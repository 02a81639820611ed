"""Shows one frame after another, until interrupted."""

import contextlib
import shutil
import signal
import time
from collections.abc import Callable, Iterator

import click

from gpu_regime.terminal.screen import Line, Text, render, wants_colour

_PAUSE_SECONDS = 1.0
# The alternate screen, a hidden cursor and no wrapping, then all undone.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


def repeat(first: Callable[[], None], show: Callable[[], None]) -> None:
    # So that the terminal is put back however we are asked to stop.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        first()
        while True:
            time.sleep(_PAUSE_SECONDS)
            show()


@contextlib.contextmanager
def whole_screen() -> Iterator[None]:
    click.echo(_ENTER, nl=False)
    try:
        yield
    finally:
        click.echo(_LEAVE, nl=False)


def paint(lines: list[Line]) -> None:
    """Over the frame before, without the flicker of clearing it first."""
    height, colour = max(shutil.get_terminal_size().lines, 2), wants_colour()
    if len(lines) > height:
        lines = [*lines[: height - 1], [Text(f"({len(lines) - height + 1} more lines)")]]
    frame = "\n".join(_CLEAR_LINE + render(line, colour=colour) for line in lines)
    # A line that ends in the last column would lose its last character to a clear from there.
    below = f"\n{_CLEAR_BELOW}" if len(lines) < height else ""
    click.echo(_HOME + frame + below, nl=False)
