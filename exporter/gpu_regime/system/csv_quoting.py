"""Joins the lines of a CSV row whose quoted cell has a line break in it.

Logs are mixed with other output, where one stray quote would make Python's csv module swallow the
rest of the file. So lines are joined only if the quote opens a cell and a later one closes it.
"""

import re
from collections.abc import Iterator
from typing import TypeVar, cast

MOST_LINES_IN_A_ROW = 16

_Line = TypeVar("_Line", bound=tuple[int, str] | tuple[int, str, str])

_DELIMITER = r"[,;\t|]"
_INSIDE = r'(?:[^"]|"")*+'
_CELL = rf'(?: *+"{_INSIDE}" *+|[^",;\t|\n]*+)'
_WHOLE_ROW = re.compile(rf"{_CELL}(?:{_DELIMITER}{_CELL})*+\n?")
_OPEN_ROW = re.compile(rf'(?:{_CELL}{_DELIMITER})*+ *+"{_INSIDE}')


def join_quoted_lines(lines: Iterator[_Line]) -> Iterator[_Line]:
    """Numbered lines, where those of one row have become one, under the first's number."""
    held: list[_Line] = []
    for line in lines:
        if not held and ('"' not in line[1] or line[1].count('"') % 2 == 0):
            yield line
            continue
        held.append(line)
        while held:
            text, is_opened = "".join(each[1] for each in held), held[0][1].count('"') % 2
            if is_opened and len(held) < MOST_LINES_IN_A_ROW and _OPEN_ROW.fullmatch(text):
                break
            if is_opened and _WHOLE_ROW.fullmatch(text):
                held = [cast("_Line", (held[0][0], text, *held[0][2:]))]
            yield held.pop(0)
    yield from held
