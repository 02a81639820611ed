"""Reads a table of any dialect: `nvidia-smi` CSV and dmon, `dcgmi dmon`, an export, or JSON."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from gpu_regime.files.logs.cells import is_number
from gpu_regime.files.logs.columns import ColumnRole
from gpu_regime.files.logs.entities import under_their_gpus
from gpu_regime.files.logs.header import Header, Shape, is_unit_row, read_header, split, with_units
from gpu_regime.files.logs.layout import Layout
from gpu_regime.files.logs.lines import FilePass, Line, taken
from gpu_regime.files.logs.order import gathered
from gpu_regime.files.logs.pacing import numbered
from gpu_regime.files.logs.rows import LOOKAHEAD_ROWS, MOST_GPUS_A_NODE, CellError, Row, quoted

# Joined logs may have different columns, and each change costs a fresh look ahead.
MOST_HEADERS = 100

_FILLER = ' \t\r\n,;|"-=+:*_\x1a\ufeff\xa0'
_COMMENT = re.compile(r"\s*#")
_LOOKAHEAD_CHARACTERS = 4 << 20
_SHORTEST_FULL_TIME = len("1800000000")
_NAMES_A_GPU = (ColumnRole.INDEX, ColumnRole.UUID, ColumnRole.BUS, ColumnRole.ENTITY)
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
_SEPARATORS = str.maketrans('\t\n"', "   ")


def read_table(
    header: Header, number: int, lines: Iterator[Line], reading: FilePass
) -> Iterator[Row]:
    """The rows under the header, which is at line `number`, and under each different one after."""
    have_times = set()
    for _ in range(MOST_HEADERS):
        ahead = taken(islice(lines, LOOKAHEAD_ROWS), _LOOKAHEAD_CHARACTERS)
        lines = chain(iter(ahead), lines)
        try:
            section = _Section(header, ahead, reading)
        except CellError as error:
            raise reading.error(number, str(error)) from None
        if section.has_rows:
            have_times.add(bool(section.layout.time_places))
        if len(have_times) > 1:
            cause = "another log starts here, and only one of the two has times; give each a file"
            raise reading.error(number, cause)
        yield from section.rows(lines)
        if section.following is None:
            return
        number, header = section.following
    raise reading.error(number, f"the columns change over {MOST_HEADERS} times")


def read_objects(lines: Iterator[Line], reading: FilePass) -> Iterator[Row]:
    """A JSON object on each line, such as the system metrics of Weights & Biases."""
    table = _as_table(lines, reading)
    for number, text, _ in table:
        if header := read_header(text):
            yield from read_table(header, number, table, reading)


def header_of_object(text: str) -> Header | None:
    return read_header("\t".join(_cells_in(text) or ()))


def _as_table(lines: Iterator[Line], reading: FilePass) -> Iterator[Line]:
    """Tab-separated lines, with a new header whenever an object brings a new key."""
    blank: dict[str, str] = {}
    for number, text, host in lines:
        if (cells := _cells_in(text)) is None:
            if text.strip("[], \t\n"):
                reading.note("other", f"line {number} is not a sample: {quoted(text)}")
        elif not blank or blank.keys() & cells.keys():
            if not cells.keys() <= blank.keys():
                blank |= dict.fromkeys(cells, "")
                yield number, "\t".join(blank) + "\n", host
            yield number, "\t".join((blank | cells).values()) + "\n", host


def _cells_in(text: str) -> dict[str, str] | None:
    """The numbers and strings of the object that this line is."""
    text = text.strip().removesuffix(",")
    if not text.startswith("{"):
        return None
    try:
        found = json.loads(text, parse_float=str, parse_int=str, parse_constant=str)
    except (ValueError, RecursionError):
        return None
    return {
        key.translate(_SEPARATORS): (value or "").translate(_SEPARATORS)
        for key, value in found.items()
        if value is None or isinstance(value, str)
    }


class _Section:
    """The lines under one header. Raises CellError if that cannot be used."""

    def __init__(self, header: Header, ahead: list[Line], reading: FilePass) -> None:
        self._reading = reading
        filled = [line for line in ahead if line[1].strip(_FILLER)]
        self._unit_row = filled[0][1] if filled and is_unit_row(header, filled[0][1]) else None
        self._header = with_units(header, self._unit_row) if self._unit_row else header
        first_rows, self._round_size = self._look_ahead(filled)
        self.layout = Layout(self._header, first_rows, reading)
        samples = [number for number, text, _ in filled if not _MESSAGE.match(text)]
        # In a longer log, the allowance for damaged rows covers the last one.
        last_line = samples[-1] if samples and len(ahead) < LOOKAHEAD_ROWS else 0
        self._other_output = _OtherOutput(first_rows, len(header.columns), last_line, reading)
        self.has_rows = bool(first_rows)
        self.following: tuple[int, Header] | None = None

    def rows(self, lines: Iterator[Line]) -> Iterator[Row]:
        header, rows = self._header, self._read(lines)
        if header.shape is not Shape.PLAIN:
            return rows
        if header.has(ColumnRole.ENTITY):
            rows = under_their_gpus(rows)
        if header.has(ColumnRole.OWNER):
            rows = gathered(rows, self._reading)
        # Each run of nvidia-smi writes its header, and then a row for each GPU.
        is_from_smi = any(each.title.startswith("utilization.") for each in header.columns)
        is_unnamed = not header.has(*_NAMES_A_GPU) and not self.layout.time_places
        if is_from_smi and is_unnamed and self._round_size > 1:
            rows = numbered(rows, self._round_size, self._reading)
        return rows

    def _look_ahead(self, ahead: list[Line]) -> tuple[list[list[str]], int]:
        """The lines that look like rows, and how many come under each repeat of the header."""
        rows, rounds = [], set()
        counts: Counter[str] = Counter()  # by host
        for _, text, host in ahead:
            if text == self._unit_row or _MESSAGE.match(text):
                continue
            cells = split(text, self._header.delimiter)
            if "#" in text or not _has_number(cells):
                if self._different_header(text):
                    break
                if counts[host] and read_header(text):
                    rounds.add(counts.pop(host))
            elif len(cells := self._fitted(cells)) == len(self._header.columns):
                counts[host] += 1
                rows.append(cells)
        size = max(rounds, default=1)
        is_regular = len(rounds) == 1 and max(counts.values(), default=0) <= size
        return rows, size if is_regular and size <= MOST_GPUS_A_NODE else 1

    def _read(self, lines: Iterator[Line]) -> Iterator[Row]:
        """Stops at a different header."""
        delimiter, width = self._header.delimiter, len(self._header.columns)
        above, count, fault_line = [""], 0, -1
        for number, text, host in lines:
            if text == self._unit_row:
                continue
            cells = split(text, delimiter)
            try:
                if len(cells) != width and len(cells := self._fitted(cells)) != width:
                    raise CellError(f"{len(cells)} cells under a header of {width} columns")
                if text[-1:] != "\n" and _is_cut(cells[-1].strip(), above[-1].strip()):
                    raise CellError("the line ends early")
                if number == fault_line + 1 and _is_rest_of_time(cells[0], above[0]):
                    raise CellError("the line has lost its beginning")
                rows = self.layout.rows(number, cells, host)
                if not rows and not _has_number(cells) and self._different_header(text):
                    raise CellError("another header")
            except CellError as error:
                if header := self._different_header(text):
                    self.following = (number, header)
                    return
                if not self._is_part_of_the_log(text):
                    self._other_output.add(number, text, cells, str(error), count, above)
                    fault_line = number
                continue
            above = cells
            count += 1
            yield from rows

    def _fitted(self, cells: list[str]) -> list[str]:
        """Without empty cells at the end, and with a name such as "NVIDIA L4" in one cell."""
        header = self._header
        extra = len(cells) - len(header.columns)
        if extra > 0 and not "".join(cells[-extra:]).strip():
            return cells[:-extra]
        if extra > 0 and header.delimiter is None and header.has(ColumnRole.NAME):
            at = [each.meaning for each in header.columns].index(ColumnRole.NAME)
            return [*cells[:at], " ".join(cells[at : at + extra + 1]), *cells[at + extra + 1 :]]
        return cells

    def _different_header(self, text: str) -> Header | None:
        header = None if self._header.is_given else read_header(text)
        if header is None or self._is_repeat(header):
            return None
        # A line of the job's own output may read "utilization" too.
        is_sure = header.known > 1 or self._header.known < 2 or header.shape is Shape.WIDE
        return header if is_sure else None

    def _is_repeat(self, header: Header | None) -> bool:
        return header is not None and _titles(header) == _titles(self._header)

    def _is_part_of_the_log(self, text: str) -> bool:
        """Dates, rules, comments and repeated headers, which need no note."""
        if self._reading.read_date(text) or not text.strip(_FILLER) or _COMMENT.match(text):
            return True
        return is_unit_row(self._header, text) or self._is_repeat(read_header(text))


class _OtherOutput:
    """Decides what becomes of a line that cannot be read as a row.

    A job's own output is left out with a note. So is a rare damaged row, but where many are damaged
    the header probably does not fit them, and the rows that could be read may be wrong too.
    """

    def __init__(
        self, first_rows: list[list[str]], width: int, last_line: int, reading: FilePass
    ) -> None:
        self._reading, self._width, self._last_line = reading, width, last_line
        self._rows_ahead = len(first_rows)
        rows = [cells for cells in first_rows[:100] if _is_mostly_numbers(cells)]
        # A job's lines can have as many commas as a row, but are rarer.
        shapes = Counter(_shape(cells[0]) for cells in rows or first_rows[:1])
        self._first_cells = {each for each in shapes if 2 * shapes[each] > max(shapes.values())}
        self._rows_needed = 0
        self._line = -1

    def add(
        self, line: int, text: str, cells: list[str], cause: str, rows_read: int, above: list[str]
    ) -> None:
        follows_other, self._line = line == self._line + 1, line
        has_no_end = not text.endswith("\n")
        is_short = (len(cells), len(cells[-1]) if cells else 0) < (len(above), len(above[-1]))
        if _MESSAGE.match(text) or not (
            self._is_like_a_row(cells) or (has_no_end and len(cells) > 1)
        ):
            self._reading.note("other", f"line {line} is not a sample: {quoted(text)}")
        elif rows_read and (has_no_end or (line == self._last_line and is_short)):
            # A logger that is stopped leaves its last line unfinished, and an editor may end it.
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


def _titles(header: Header) -> list[str]:
    return [column.title.strip("\ufeff").casefold() for column in header.columns]


def _is_cut(cell: str, above: str) -> bool:
    """Whether the last cell of a file is only the beginning of the one above it."""
    return cell != above and above.startswith(cell)


def _is_rest_of_time(cell: str, above: str) -> bool:
    """Other output can land inside a row's time, whose second half would read as another time."""
    cell, above = cell.strip(), above.strip()
    return len(above) >= _SHORTEST_FULL_TIME and len(cell) < len(above) and cell[:4] != above[:4]


def _has_number(cells: list[str]) -> bool:
    return any(cell.lstrip()[:1].isdigit() for cell in cells)
