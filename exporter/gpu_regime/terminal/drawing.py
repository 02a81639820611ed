"""Tables and paragraphs, drawn by rich. `serve` must not import this.

Every string is shown as it is: it is never read as markup, and cannot act on the terminal.
"""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gpu_regime.core.advice.by_regime import Advice
from gpu_regime.terminal.printable import printable

Cell: TypeAlias = str | Text

# Longer lines are hard to read. A pipe gets this width too, unless COLUMNS is set.
WIDEST = 120
_NARROWEST_FOLD = 8
_GAP = 2


def text(words: Cell, style: str = "") -> Text:
    """Join several with `Text.assemble`. A Text is taken to have been made here."""
    if isinstance(words, Text):
        return words
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return Text(printable(words).encode(encoding, "backslashreplace").decode(encoding), style)


def line(*pieces: Cell) -> Text:
    """Never wrapped, as it may be a command to copy or something that a script looks for."""
    return Text.assemble(*map(text, pieces), no_wrap=True, overflow="ignore")


def stacked(lines: Iterable[Cell]) -> Text:
    """One cell of several lines."""
    return Text("\n").join(map(text, lines))


def indented(words: Cell) -> Padding:
    return Padding.indent(text(words), 2)


def table(titles: Sequence[str], rows: Iterable[Sequence[Cell]], alignments: str) -> Table:
    """`alignments` has a < or a > for each column. A title may have several lines.

    On a narrow screen the long cells that are aligned left fold. Figures stay whole and no column
    is lost, even if the table is then wider than the screen.
    """
    cells = [[*map(text, row)] for row in rows]
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for title, side, *column in zip(titles, alignments, *cells, strict=True):
        widest = max(text(each).cell_len for each in [*title.split("\n"), *column])
        grid.add_column(
            stacked(title.split("\n")),
            justify="right" if side == ">" else "left",
            no_wrap=side == ">",
            overflow="fold",
            min_width=widest if side == ">" else min(widest, _NARROWEST_FOLD),
        )
    for row in cells:
        grid.add_row(*row)
    return grid


def fields(rows: Iterable[Sequence[Cell]], indent: int = 2, label_width: int = 0) -> Padding:
    """Paragraphs that hang from their labels: each row is a label, then its text."""
    grid = Table.grid(padding=(0, 1))
    grid.add_column(min_width=label_width, max_width=WIDEST // 3, overflow="fold")
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*map(text, row))
    return Padding.indent(grid, indent)


def advice_text(advice: Advice, applies_to: str = "") -> Group:
    title = f"{advice.title} ({applies_to})" if applies_to else advice.title
    rows = [
        (f"{'' if place else label:10}-", point)
        for label, points in (("helps", advice.helps), ("will not", advice.will_not_help))
        for place, point in enumerate(points)
    ]
    return Group(text(title, "bold"), fields(rows))


def console(*, stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    made.width = min(made.width, WIDEST) if made.is_terminal or "COLUMNS" in os.environ else WIDEST
    return made


def drawn(parts: Iterable[RenderableType], on: Console) -> str:
    """Each part on lines of its own. An empty string is a blank line."""
    with on.capture() as captured:
        for part in parts:
            if isinstance(part, Table):  # rich would drop a column for which there is no room.
                least = sum((column.min_width or 0) + _GAP for column in part.columns) - _GAP
                part.width = least if least > on.width else part.width
            is_line = isinstance(part, Text) and part.no_wrap
            on.print(text(part) if isinstance(part, str) else part, crop=False, soft_wrap=is_line)
    # Tables pad their lines, which would wrap when pasted somewhere narrower.
    return "".join(f"{each.rstrip()}\n" for each in captured.get().splitlines())


def show(parts: Iterable[RenderableType], on: Console | None = None) -> None:
    on = on or console()
    on.file.write(drawn(parts, on))
    on.file.flush()
