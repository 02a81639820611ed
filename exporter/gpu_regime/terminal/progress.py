"""A progress bar on standard error, for commands that read for long."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import Progress

from gpu_regime.system import textfiles
from gpu_regime.terminal.drawing import console


@contextmanager
def progress_bar() -> Iterator[Callable[[float], None]]:
    """Call what it gives with the share that is done. It is drawn only on a terminal."""
    with Progress(
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task("reading", total=None)
        yield lambda share: bar.update(task, total=1, completed=share)


@contextmanager
def reading_progress() -> Iterator[textfiles.Progress]:
    with progress_bar() as draw:
        yield lambda position, size: draw(position / size) if size else None
