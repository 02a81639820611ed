"""The document as text or JSON, once or again and again.

A first failure ends even a watch, since it is more likely a wrong address than an outage. A later
one takes the place of the figures, so that old ones are never left standing.
"""

import contextlib
import json
import signal
import time
from collections.abc import Callable, Sequence

import click
from rich.console import Console, Group, RenderableType
from rich.segment import SegmentLines

from gpu_regime.core.errors import InputError
from gpu_regime.status.client import Daemon, ask
from gpu_regime.status.document import Gpu, Node
from gpu_regime.status.view import view
from gpu_regime.terminal import drawing
from gpu_regime.terminal.printable import printable

_PAUSE_SECONDS = 1.0


def show_text(daemon: Daemon, selectors: Sequence[str], *, watch: bool) -> None:
    def parts() -> list[RenderableType]:
        node, _ = ask(daemon)
        chosen = _chosen(node, selectors) if selectors else None
        return [*view(node, chosen, drawing.console().width)]

    def parts_or_fault() -> list[RenderableType]:
        try:
            return parts()
        except InputError as error:
            return [drawing.fields([(drawing.text("NOT LIVE", "bold red"), str(error))], indent=0)]

    first, console = parts(), drawing.console()
    if not watch:
        drawing.show(first)
    elif console.is_terminal and not console.is_dumb_terminal:
        # This console has no fixed width, so the screen follows a window that is resized.
        with Console().screen() as screen:
            _repeat(
                lambda: screen.update(_one_screen(first)),
                lambda: screen.update(_one_screen(parts_or_fault())),
            )
    else:
        _repeat(lambda: drawing.show(first), lambda: drawing.show(["", *parts_or_fault()]))


def show_json(daemon: Daemon, selectors: Sequence[str], *, watch: bool) -> None:
    def show() -> None:
        node, whole = ask(daemon)
        if selectors:
            chosen = _chosen(node, selectors)
            pairs = zip(node.gpus, whole["gpus"], strict=True)
            whole["gpus"] = [entry for gpu, entry in pairs if gpu in chosen]
        # All but printable ASCII is escaped, so a name cannot act on a terminal.
        click.echo(json.dumps(whole, indent=None if watch else 2))

    def show_or_complain() -> None:
        try:
            show()
        except InputError as error:
            click.echo(f"gpu-regime: {printable(str(error))}", err=True)

    if watch:
        _repeat(show, show_or_complain)
    else:
        show()


def _repeat(first: Callable[[], None], again: Callable[[], None]) -> None:
    # So that the terminal is put back however the command is asked to stop.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        first()
        while True:
            time.sleep(_PAUSE_SECONDS)
            again()


def _one_screen(parts: list[RenderableType]) -> RenderableType:
    console = drawing.console()
    lines, room = console.render_lines(Group(*parts)), max(console.height, 2)
    if len(lines) > room:
        lines[room - 1 :] = console.render_lines(f"({len(lines) - room + 1} more lines)")
    return SegmentLines(lines, new_lines=True)


def _chosen(node: Node, selectors: Sequence[str]) -> list[Gpu]:
    def names(gpu: Gpu) -> set[str]:
        return {str(gpu.gpu), gpu.place, gpu.uuid}

    # With no GPU at all, the node's notices say why, and that is the better answer.
    for selector in selectors if node.gpus else ():
        if not any(selector in names(gpu) for gpu in node.gpus):
            known = ", ".join(gpu.place for gpu in node.gpus)
            raise InputError(f"--gpu {selector}: no such GPU; this node has {known}")
    return [gpu for gpu in node.gpus if names(gpu).intersection(selectors)]
