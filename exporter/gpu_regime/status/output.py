"""The document as text or JSON, once or again and again.

A first failure ends even a watch, since it is more likely a wrong address than an outage. A later
one takes the place of the figures, so that old ones are never left standing.
"""

import contextlib
import json
import signal
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TypeVar

import click
from rich.console import Console, Group, RenderableType
from rich.segment import SegmentLines

from gpu_regime import __version__
from gpu_regime.core.errors import InputError
from gpu_regime.status.client import Daemon, ask
from gpu_regime.status.view import Node, place, view
from gpu_regime.terminal import drawing
from gpu_regime.terminal.printable import printable

_PAUSE_SECONDS = 1.0
# What reading a document raises where a key is missing, or holds something else than it should.
_MISSHAPEN = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_Shown = TypeVar("_Shown")


def show_text(daemon: Daemon, selectors: Sequence[str], *, watch: bool) -> None:
    # This console has no fixed width, so the screen follows a window that is resized.
    console = Console()
    has_screen = watch and console.is_terminal and not console.is_dumb_terminal

    def draw(*parts: RenderableType) -> None:
        if screen:
            screen.update(_one_screen(parts))
        else:
            drawing.show([*parts, ""] if watch else parts)

    def show() -> None:
        width, chosen = drawing.console().width, bool(selectors)
        draw(*_read(daemon, selectors, lambda node: [*view(node, width, all_in_full=chosen)]))

    def complain(cause: str) -> None:
        draw(drawing.fields([(drawing.text("NOT LIVE", "bold red"), cause)], indent=0))

    with console.screen() if has_screen else contextlib.nullcontext() as screen:
        return _repeat(show, complain) if watch else show()


def show_json(daemon: Daemon, selectors: Sequence[str], *, watch: bool) -> None:
    encoder = json.JSONEncoder(default=vars, indent=None if watch else 2)

    def show() -> None:
        # All but printable ASCII is escaped, so a name cannot act on a terminal.
        click.echo(_read(daemon, selectors, encoder.encode))

    def complain(cause: str) -> None:
        click.echo(f"gpu-regime: {printable(cause)}", err=True)

    return _repeat(show, complain) if watch else show()


def _read(daemon: Daemon, selectors: Sequence[str], render: Callable[[Node], _Shown]) -> _Shown:
    """The document, with only the chosen GPUs, rendered whole before any of it is printed."""
    body, node = ask(daemon), None
    try:
        node = json.loads(body, object_hook=lambda keys: SimpleNamespace(**keys))
        if node.version != 1:
            raise ValueError("its version is not 1")
        # With no GPU at all, the node's notices say why, and that is the better answer.
        if node.gpus and selectors:
            names = [({str(gpu.gpu), place(gpu), gpu.uuid}, gpu) for gpu in node.gpus]
            if unknown := set(selectors).difference(*(own for own, _ in names)):
                known = ", ".join(map(place, node.gpus))
                raise InputError(f"--gpu {min(unknown)}: no such GPU; this node has {known}")
            node.gpus = [gpu for own, gpu in names if own.intersection(selectors)]
        return render(node)
    except (*_MISSHAPEN, OSError, RecursionError):
        release = getattr(node, "exporter_version", __version__)
        other = f"is from release {release!s:.20}, and this is {__version__}: use its own `status`"
        cause = "is not gpu-regime's" if release == __version__ else other
        raise InputError(f"the answer from {daemon.url} {cause}") from None


def _repeat(show: Callable[[], None], complain: Callable[[str], None]) -> None:
    # So that the terminal is put back however the command is asked to stop.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        show()
        while True:
            time.sleep(_PAUSE_SECONDS)
            try:
                show()
            except InputError as error:
                complain(str(error))


def _one_screen(parts: Sequence[RenderableType]) -> RenderableType:
    console = drawing.console()
    lines, room = console.render_lines(Group(*parts)), max(console.height, 2)
    if len(lines) > room:
        lines[room - 1 :] = console.render_lines(f"({len(lines) - room + 1} more lines)")
    return SegmentLines(lines, new_lines=True)
