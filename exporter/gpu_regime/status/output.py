"""The document as text or JSON, once or again and again.

A first failure ends even a watch, since it is more likely a wrong address than an outage. A later
one takes the place of the figures, so that old ones are never left standing.
"""

import json
from collections.abc import Sequence

import click

from gpu_regime.core.errors import InputError
from gpu_regime.status.client import Daemon, ask
from gpu_regime.status.document import Gpu, Node
from gpu_regime.status.view import view
from gpu_regime.status.watch import paint, repeat, whole_screen
from gpu_regime.terminal import screen
from gpu_regime.terminal.printable import printable
from gpu_regime.terminal.screen import Line, Text


def show_text(daemon: Daemon, selectors: Sequence[str], *, watch: bool) -> None:
    def lines() -> list[Line]:
        node, _ = ask(daemon)
        chosen = _chosen(node, selectors) if selectors else None
        return view(node, chosen, screen.terminal_width())

    def lines_or_fault() -> list[Line]:
        try:
            return lines()
        except InputError as error:
            mark = Text("NOT LIVE ", "red", bold=True)
            return screen.wrapped(mark, Text(str(error)), screen.terminal_width())

    first = lines()
    if not watch:
        screen.echo(first)
    elif screen.is_terminal():
        with whole_screen():
            repeat(lambda: paint(first), lambda: paint(lines_or_fault()))
    else:
        repeat(lambda: screen.echo(first), lambda: screen.echo([[], *lines_or_fault()]))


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
        repeat(show, show_or_complain)
    else:
        show()


def _chosen(node: Node, selectors: Sequence[str]) -> list[Gpu]:
    def names(gpu: Gpu) -> set[str]:
        return {str(gpu.gpu), gpu.place, gpu.uuid}

    # With no GPU at all, the node's notices say why, and that is the better answer.
    for selector in selectors if node.gpus else ():
        if not any(selector in names(gpu) for gpu in node.gpus):
            known = ", ".join(gpu.place for gpu in node.gpus)
            raise InputError(f"--gpu {selector}: no such GPU; this node has {known}")
    return [gpu for gpu in node.gpus if names(gpu).intersection(selectors)]
