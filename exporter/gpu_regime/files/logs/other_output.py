"""Decides what becomes of a table's line that cannot be read as a row.

A job's own output is left out with a note. So is a rare damaged row, but where many are damaged
the header probably does not fit them, and the rows that could be read may be wrong too.
"""

import re
from collections import Counter

from gpu_regime.files.logs.cells import is_number
from gpu_regime.files.logs.rows import LogPass, quoted

# At most one row is left out for this many good ones: one that other output or a crash has torn,
# and one that is whole but has a word in place of a number.
ROWS_FOR_EACH_TORN = 10
ROWS_FOR_EACH_UNREADABLE = 200

# What the tools themselves, the shell or a spreadsheet write between rows.
_MESSAGE = re.compile(
    r"\s*\"?(?:unable to |failed to |no devices |nvidia-smi has failed|error\b|warning\b|"
    r"dmon was stopped|nohup:|terminated|killed|\^C|script done|(?:total|average|mean|sum)\b)",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"\d+")
# Several words, or a word that runs into a number.
_PROSE = re.compile(r"[A-Za-z]{3}\W{1,3}\w{1,20}\W{1,3}\w|[\d%][A-Za-z\[]{4}")
_LONGEST_CELL = 80


def is_message(text: str) -> bool:
    return _MESSAGE.match(text) is not None


class OtherOutput:
    def __init__(
        self, first_rows: list[list[str]], width: int, last_line: int, reading: LogPass
    ) -> None:
        self._reading, self._width, self._last_line = reading, width, last_line
        self._rows_ahead = len(first_rows)
        rows = [cells for cells in first_rows[:100] if _is_mostly_numbers(cells)]
        # A job's lines can have as many commas as a row, but are rarer.
        shapes = Counter(_shape(cells[0]) for cells in rows or first_rows[:1])
        self._first_cells = {each for each in shapes if 2 * shapes[each] > max(shapes.values())}
        self._rows_needed = 0
        self._line = -1

    def add(self, line: int, text: str, cells: list[str], cause: str, rows_read: int) -> None:
        follows_other, self._line = line == self._line + 1, line
        has_no_end = not text.endswith("\n")
        if is_message(text) or not (self._is_like_a_row(cells) or (has_no_end and len(cells) > 1)):
            self._reading.note("other", f"line {line} is not a sample: {quoted(text)}")
        elif rows_read and (has_no_end or (line == self._last_line and len(cells) < self._width)):
            # A logger that is stopped or still running leaves its last line unfinished.
            self._reading.note("cut", f"line {line}, the last, is incomplete and was left out")
        else:
            is_torn = len(cells) != self._width or follows_other or _PROSE.search(cells[-1])
            self._rows_needed += ROWS_FOR_EACH_TORN if is_torn else ROWS_FOR_EACH_UNREADABLE
            if self._rows_needed > max(rows_read, self._rows_ahead):
                raise self._reading.error(line, cause)
            self._reading.note("damaged", f"line {line} was left out: {cause}")

    def _is_like_a_row(self, cells: list[str]) -> bool:
        first = cells[0].strip() if cells else ""
        if _shape(first) in self._first_cells:
            return len(cells) > 1 and (len(cells) == self._width or _is_mostly_numbers(cells))
        # Output with no line break at its end, such as a progress bar, runs into the next row.
        if self._first_cells and first[-1:].isdigit() and not is_number(first):
            return False
        return (len(cells) == self._width or not self._first_cells) and _is_mostly_numbers(cells)


def _shape(cell: str) -> str:
    return _DIGITS.sub("0", cell.strip()[:_LONGEST_CELL])


def _is_mostly_numbers(cells: list[str]) -> bool:
    return 2 * sum(cell.strip()[:1].isdigit() or is_number(cell) for cell in cells) > len(cells)
