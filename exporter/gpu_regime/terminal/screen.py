"""Lines that fit a terminal. All text passes through `printable` on its way out."""

import os
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import click

from gpu_regime.terminal.printable import printable

# Prose is hard to read in longer lines. A pipe, as under `kubectl exec`, gets this width too.
_WIDEST = 110
_NARROWEST = 30


class Text(NamedTuple):
    text: str
    colour: str | None = None
    bold: bool = False


Line: TypeAlias = list[Text]


def terminal_width() -> int:
    return max(min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST), _NARROWEST)


def wants_colour() -> bool:
    return is_terminal() and not os.environ.get("NO_COLOR")


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def render(line: Line, *, colour: bool) -> str:
    encoding = sys.stdout.encoding or "ascii"
    parts = []
    for each in line:
        text = printable(each.text).encode(encoding, "backslashreplace").decode(encoding)
        # Padding stays outside the escapes, so that it can be cut from the end of a line.
        if colour and (each.colour or each.bold) and (ink := text.rstrip()):
            text = click.style(ink, fg=each.colour, bold=each.bold or None) + text[len(ink) :]
        parts.append(text)
    return "".join(parts).rstrip()


def echo(lines: Sequence[Line]) -> None:
    colour = wants_colour()
    click.echo("\n".join(render(line, colour=colour) for line in lines))


def cells(text: str) -> int:
    """How many columns it takes, once made printable."""
    return sum(
        0 if unicodedata.combining(each) else 2 if unicodedata.east_asian_width(each) in "WF" else 1
        for each in printable(text)
    )


def fitted(text: str, width: int) -> str:
    """Exactly this wide: padded, or with a tilde for its middle, as names differ at their ends."""
    text = printable(text)
    if cells(text) > width:
        head, tail = text[: (width - 1) // 3], text[-width:]
        while cells(head) > (width - 1) // 3:
            head = head[:-1]
        while cells(head + tail) >= width:
            tail = tail[1:]
        text = f"{head}~{tail}"
    return text + " " * (width - cells(text))


def wrapped(label: Text, body: Text, width: int) -> list[Line]:
    """A paragraph that hangs from its label."""
    indent = cells(label.text)
    pieces = textwrap.wrap(printable(body.text), width - indent, break_on_hyphens=False) or [""]
    return [
        [Text(" " * indent) if number else label, body._replace(text=piece)]
        for number, piece in enumerate(pieces)
    ]
