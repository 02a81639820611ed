"""Joins the lines of a CSV row whose quoted cell has a line break in it.

Logs are mixed with other output, where one stray quote would make Python's csv module swallow the
rest of the file. So lines are joined only if the quote opens a cell and a later one closes it.
"""

import re
from collections import deque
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
    for line in lines:
        if '"' not in line[1] or line[1].count('"') % 2 == 0:
            yield line
            continue
        waiting = deque([line])
        while waiting:
            first = waiting.popleft()
            text = _completed(first[1], waiting, lines) if first[1].count('"') % 2 else first[1]
            yield cast("_Line", (first[0], text, *first[2:]))


def _completed(first: str, waiting: deque[_Line], rest: Iterator[_Line]) -> str:
    """The whole row, taken out of `waiting`, or else `first`, with what was read left there."""
    text = first
    for taken in range(MOST_LINES_IN_A_ROW - 1):
        if not _OPEN_ROW.fullmatch(text):
            break
        if taken == len(waiting):
            if (following := next(rest, None)) is None:
                break
            waiting.append(following)
        text += waiting[taken][1]
        if _WHOLE_ROW.fullmatch(text):
            for _ in range(taken + 1):
                waiting.popleft()
            return text
    return first
