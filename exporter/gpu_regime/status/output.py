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
    # This console has no fixed width, so the screen follows a window that is resized.
    console = Console()
    has_screen = watch and console.is_terminal and not console.is_dumb_terminal

    def draw(*parts: RenderableType) -> None:
        if screen:
            screen.update(_one_screen(parts))
        else:
            drawing.show([*parts, ""] if watch else parts)

    def show() -> None:
        node, _ = ask(daemon)
        draw(*view(node, _chosen(node, selectors) if selectors else None, drawing.console().width))

    def complain(cause: str) -> None:
        draw(drawing.fields([(drawing.text("NOT LIVE", "bold red"), cause)], indent=0))

    with console.screen() if has_screen else contextlib.nullcontext() as screen:
        return _repeat(show, complain) if watch else show()


def show_json(daemon: Daemon, selectors: Sequence[str], *, watch: bool) -> None:
    def show() -> None:
        node, whole = ask(daemon)
        if selectors:
            chosen, pairs = _chosen(node, selectors), zip(node.gpus, whole["gpus"], strict=True)
            whole["gpus"] = [entry for gpu, entry in pairs if gpu in chosen]
        # All but printable ASCII is escaped, so a name cannot act on a terminal.
        click.echo(json.dumps(whole, indent=None if watch else 2))

    def complain(cause: str) -> None:
        click.echo(f"gpu-regime: {printable(cause)}", err=True)

    return _repeat(show, complain) if watch else show()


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


def _chosen(node: Node, selectors: Sequence[str]) -> list[Gpu]:
    def names(gpu: Gpu) -> set[str]:
        return {str(gpu.gpu), gpu.place, gpu.uuid}

    # With no GPU at all, the node's notices say why, and that is the better answer.
    for selector in selectors if node.gpus else ():
        if not any(selector in names(gpu) for gpu in node.gpus):
            known = ", ".join(gpu.place for gpu in node.gpus)
            raise InputError(f"--gpu {selector}: no such GPU; this node has {known}")
    return [gpu for gpu in node.gpus if names(gpu).intersection(selectors)]
