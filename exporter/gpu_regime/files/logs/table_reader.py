"""Reads a table of any dialect: `nvidia-smi` CSV and dmon, `dcgmi dmon`, or an export."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from statistics import median_low

from gpu_regime.files.logs.cells import CellError, ScaleError
from gpu_regime.files.logs.columns import ColumnRole
from gpu_regime.files.logs.dates import DateLines, with_usable_dates
from gpu_regime.files.logs.header import (
    Header,
    is_long,
    is_unit_row,
    is_wide,
    known,
    read_header,
    with_units,
)
from gpu_regime.files.logs.other_output import OtherOutput, is_message
from gpu_regime.files.logs.pacing import numbered
from gpu_regime.files.logs.reshape import gathered, rows_from
from gpu_regime.files.logs.row_parser import LongRows, PlainRows, WideRows
from gpu_regime.files.logs.rows import (
    LOOKAHEAD_ROWS,
    MOST_GPUS_A_NODE,
    Figure,
    Line,
    LogPass,
    Row,
    RowOf,
    TextRow,
    quoted,
)

# Joined logs may have different columns, and each change costs a fresh look ahead.
MOST_HEADERS = 100

_FILLER = ' \t\r\n,;|"-=+:*_\x1a\ufeff\xa0'
_COMMENT = re.compile(r"\s*#")
_LOOKAHEAD_CHARACTERS = 4 << 20
_OTHER_LINES_KEPT = 64
_SHORTEST_FULL_TIME = len("1800000000")


def read_table(
    header: Header, number: int, lines: Iterator[Line], dates: DateLines, reading: LogPass
) -> Iterator[Row]:
    """The rows under the header, which is at line `number`, and under each different one after."""
    return chain.from_iterable(_sections(header, number, lines, dates, reading))


def _sections(
    header: Header, number: int, lines: Iterator[Line], dates: DateLines, reading: LogPass
) -> Iterator[Iterator[Row]]:
    ahead: Iterator[Line] = iter(())
    for _ in range(MOST_HEADERS):
        # What the section before read ahead comes first, without nesting iterators ever deeper.
        buffered = list(ahead)
        buffered += _take(lines, LOOKAHEAD_ROWS - len(buffered))
        ahead = iter(buffered)
        section = _Section(header, buffered, dates, reading)
        try:
            rows = section.rows(chain(ahead, lines))
        except CellError as error:
            raise reading.error(number, str(error)) from None
        yield rows
        if section.following is None:
            return
        number, header = section.following
    raise reading.error(number, f"the columns change over {MOST_HEADERS} times")


def _take(lines: Iterator[Line], count: int) -> Iterator[Line]:
    room = _LOOKAHEAD_CHARACTERS
    for line in islice(lines, count):
        yield line
        room -= len(line[1])
        if room < 0:
            return


class _Section:
    """The lines under one header."""

    def __init__(
        self, header: Header, ahead: list[Line], dates: DateLines, reading: LogPass
    ) -> None:
        self._reading = reading
        self._dates = dates
        self._titles = _titles(header)
        self._not_rows: set[str] = set()
        below = next((text for _, text, _ in ahead if text.strip(_FILLER)), "")
        if is_unit_row(header, below):
            header = with_units(header, below)
            self._not_rows.add(below)
        self._header = header
        self._rounds: list[int] = []  # how many rows came before each repeat of the header
        self._first_rows = list(self._likely_rows(ahead))
        self._other_output = OtherOutput(self._first_rows, len(header.columns), reading)
        self.following: tuple[int, Header] | None = None

    def rows(self, lines: Iterator[Line]) -> Iterator[Row]:
        """Raises CellError for a header that cannot be used."""
        header, first, reading = self._header, self._first_rows, self._reading
        parser: PlainRows | WideRows | LongRows
        if is_wide(header):
            parser = WideRows(header, first, self._dates)
            rows = rows_from(self._read(lines, parser.rows), reading)
        elif is_long(header):
            parser = LongRows(header, first, self._dates)
            rows = rows_from(self._read_long(lines, parser), reading)
        else:
            parser = PlainRows(header, first, self._dates, reading)
            rows = self._read(lines, parser.rows)
            if any(column.meaning is ColumnRole.OWNER for column in header.columns):
                rows = gathered(rows, reading)
            if not parser.has_times and (size := self._unnamed_gpus()) > 1:
                reading.note("bursts", f"no column names the GPU; each {size} rows taken as GPUs")
                rows = numbered(rows, size)
        return rows if parser.has_times else with_usable_dates(rows, reading)

    def _unnamed_gpus(self) -> int:
        """Each run of nvidia-smi writes its header, and then a row for each GPU."""
        columns = self._header.columns
        if any(
            each.meaning in (ColumnRole.INDEX, ColumnRole.UUID, ColumnRole.BUS, ColumnRole.ENTITY)
            for each in columns
        ):
            return 1
        if not self._rounds or not any(each.title.startswith("utilization.") for each in columns):
            return 1
        size = median_low(self._rounds)
        is_regular = (
            set(self._rounds) == {size} and len(self._first_rows) - sum(self._rounds) <= size
        )
        return size if is_regular and size <= MOST_GPUS_A_NODE else 1

    def _likely_rows(self, ahead: list[Line]) -> Iterator[list[str]]:
        counts: Counter[str] = Counter()
        for _, text, host in ahead:
            if text in self._not_rows or is_message(text):
                continue
            cells = self._header.split(text)
            if "#" in text or not _has_number(cells):
                if self._different_header(text):
                    return
                if counts[host] and read_header(text):
                    self._rounds.append(counts.pop(host))
            elif len(cells := self._fitted(cells)) == len(self._header.columns):
                counts[host] += 1
                yield cells

    def _read(
        self, lines: Iterator[Line], parse: Callable[[int, list[str], str], Sequence[RowOf[Figure]]]
    ) -> Iterator[RowOf[Figure]]:
        """Stops at a different header."""
        split, width, not_rows = self._header.split, len(self._header.columns), self._not_rows
        before, count, torn_at = "", 0, -1
        for number, text, host in lines:
            if text in not_rows:
                continue
            cells = split(text)
            try:
                if len(cells) != width and len(cells := self._fitted(cells)) != width:
                    raise CellError(f"{len(cells)} cells under a header of {width} columns")
                if text[-1:] != "\n" and _is_cut(cells[-1], split(before)):
                    raise CellError("the line ends early")
                if number == torn_at + 1 and _is_rest_of_time(cells[0], split(before)):
                    raise CellError("the line has lost its beginning")
                rows = parse(number, cells, host)
                if not rows and not _has_number(cells) and self._different_header(text):
                    raise CellError("another header")
            except ScaleError as error:
                raise self._reading.error(number, str(error)) from None
            except CellError as error:
                if header := self._different_header(text):
                    self.following = (number, header)
                    break
                if not self._is_part_of_the_log(text):
                    self._other_output.add(number, text, cells, str(error), count)
                    if text[:1] == before[:1] or number == torn_at + 1:
                        torn_at = number
                continue
            before = text
            count += 1
            yield from rows
        self._other_output.finish(count)

    def _read_long(self, lines: Iterator[Line], parser: LongRows) -> Iterator[TextRow]:
        pieces = self._read(lines, parser.rows)
        if first := next(pieces, None):
            yield from chain([first], pieces)
        elif parser.unread:
            self._reading.note_once(
                f"{quoted(parser.unread)} does not say how busy a GPU was, as "
                "DCGM_FI_DEV_GPU_UTIL does, and neither do the metrics below it"
            )

    def _fitted(self, cells: list[str]) -> list[str]:
        """Without empty cells at the end, and with a name such as "NVIDIA L4" in one cell."""
        columns = self._header.columns
        extra = len(cells) - len(columns)
        if extra > 0 and not "".join(cells[-extra:]).strip():
            return cells[:-extra]
        if extra > 0 and self._header.split is str.split:
            for at, column in enumerate(columns):
                if column.meaning is ColumnRole.NAME:
                    return [
                        *cells[:at],
                        " ".join(cells[at : at + extra + 1]),
                        *cells[at + extra + 1 :],
                    ]
        return cells

    def _different_header(self, text: str) -> Header | None:
        header = None if self._header.is_given else read_header(text)
        if header is None or _titles(header) == self._titles:
            return None
        # A line of the job's own output may read "utilization" too.
        return header if known(header) > 1 or known(self._header) < 2 or is_wide(header) else None

    def _is_part_of_the_log(self, text: str) -> bool:
        """Dates, rules, comments and repeated headers, which need no note."""
        if self._dates.read(text):
            return True
        if text.strip(_FILLER) and not _COMMENT.match(text) and not is_unit_row(self._header, text):
            header = read_header(text)
            if header is None or _titles(header) != self._titles:
                return False
        if len(self._not_rows) < _OTHER_LINES_KEPT:
            self._not_rows.add(text)
        return True


def _titles(header: Header) -> list[str]:
    return [column.title.strip("\ufeff").casefold() for column in header.columns]


def _is_cut(cell: str, cells_before: list[str]) -> bool:
    """Whether the last cell of a file is only the beginning of the one above it."""
    cell, above = cell.strip(), cells_before[-1].strip() if cells_before else ""
    return cell != above and above.startswith(cell)


def _is_rest_of_time(cell: str, cells_before: list[str]) -> bool:
    """Other output can land inside a row's time, whose second half would read as another time."""
    cell, above = cell.strip(), cells_before[0].strip() if cells_before else ""
    return len(above) >= _SHORTEST_FULL_TIME and len(cell) < len(above) and cell[:4] != above[:4]


def _has_number(cells: list[str]) -> bool:
    return any(cell.lstrip()[:1].isdigit() for cell in cells)
