"""Recognises a table's header, and with it how the lines below are cut into cells."""

import csv
import re
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from gpu_regime.files.logs.cells import is_number
from gpu_regime.files.logs.columns import COUNTERS, SHARES, Column, ColumnRole, columns_of
from gpu_regime.files.logs.entities import wide_titles

MOST_COLUMNS = 10_000

DELIMITERS = (",", ";", "\t", "|")
_UNIT_ROW_MARKS = frozenset({"id", "idx", "%", "w", "mhz", "gpm:%"})
_FIRST_IN_A_SPACED_TABLE = (ColumnRole.ENTITY, ColumnRole.INDEX, ColumnRole.DATE, ColumnRole.TIME)
_DIGIT = re.compile(r"[0-9]")
_WORD = re.compile(r"[A-Za-z]{2}")


class Shape(Enum):
    PLAIN = auto()  # a row for each GPU and time
    WIDE = auto()  # a row for each time, with a set of columns for each GPU
    LONG = auto()  # a row for each GPU, time and metric


class Header(NamedTuple):
    columns: list[Column]
    delimiter: str | None  # None for a table that is aligned with spaces
    shape: Shape | None  # None if the rows below cannot say how busy a GPU was
    stamp_cells: int = 0  # that `ts` or awk put before each line of a tool's own table
    is_given: bool = False  # by --columns, so that no line of the file replaces it

    @property
    def known(self) -> int:
        return sum(column.meaning is not None for column in self.columns)

    def has(self, *meanings: ColumnRole) -> bool:
        return any(column.meaning in meanings for column in self.columns)


@lru_cache(8)
def read_header(line: str) -> Header | None:
    """The header that this line is, if the rows below can say how busy a GPU was."""
    if not _WORD.search(line) or "--query-gpu" in line:  # a shell may echo the command
        return None
    headers = [
        header_of(columns_of(titles), delimiter)
        for delimiter in delimiters_in(line) or [","]
        if len(titles := split(line, delimiter)) <= MOST_COLUMNS
    ]
    usable = [each for each in (*headers, _spaced(line)) if each and each.shape]
    return max(usable, key=lambda x: (x.known, bool(x.delimiter), len(x.columns)), default=None)


def header_of(columns: list[Column], delimiter: str | None = None) -> Header:
    header = Header(columns, delimiter, None)
    # A row of data can hold 203 or 1001 too, so field ids count only under dcgmi's own first title.
    shares = [column.title for column in columns if column.meaning in SHARES]
    has_shares = any(header.has(ColumnRole.ENTITY) or not each[:1].isdigit() for each in shares)
    is_prose = len(columns) == 1 and columns[0].title.count(" ") > 1
    gpus = {each.entity for each in wide_titles(columns).values() if each.column.meaning in SHARES}
    # A mean over all GPUs may stand beside the columns of each.
    if len(gpus) > has_shares and not is_prose:
        return Header(columns, delimiter, Shape.WIDE)
    if has_shares:
        return Header(columns, delimiter, Shape.PLAIN)
    names_metric = header.has(ColumnRole.METRIC, ColumnRole.NAME, ColumnRole.LABELS)
    if not (names_metric and header.has(ColumnRole.VALUE)):
        return header
    # A name is the metric's, and not the GPU's, under Prometheus's title or if nothing else is.
    metrics = [c for c in columns if c.meaning is ColumnRole.METRIC or "__name__" in c.title]
    metrics = metrics or [c for c in columns if c.meaning is ColumnRole.NAME][:1]
    columns = [c._replace(meaning=ColumnRole.METRIC) if c in metrics else c for c in columns]
    return Header(columns, delimiter, Shape.LONG)


def header_for(given: Header, row: str) -> Header | None:
    """The header of --columns, if this line could be one of its rows."""
    columns = given.columns
    figures = [at for at, each in enumerate(columns) if each.meaning in (*SHARES, ColumnRole.VALUE)]
    for delimiter in delimiters_in(row) or (None, ","):
        cells = split(row, delimiter)
        if len(cells) < len(columns) or "".join(cells[len(columns) :]).strip():
            continue
        words = sum(cell.strip()[:1].isalpha() and not is_number(cell) for cell in cells)
        has_figures = all(is_number(cells[at]) for at in figures or wide_titles(columns))
        if has_figures and words <= len(cells) * 2 / 3 and _DIGIT.search(row):
            return given._replace(delimiter=delimiter, is_given=True)
    return None


def is_unit_row(header: Header, line: str) -> bool:
    """Whether this is the second line of a header, as both dmon tools write one."""
    cells = _unit_cells(header, line)[header.stamp_cells :]
    return not _UNIT_ROW_MARKS.isdisjoint(cells) and not any(cell[:1].isdigit() for cell in cells)


def with_units(header: Header, line: str) -> Header:
    units = _unit_cells(header, line)
    if len(units) != len(header.columns):  # dcgmi leaves most units blank
        return header
    columns = [
        column._replace(unit=unit if "%" in unit else column.unit or unit.strip("-"))
        for column, unit in zip(header.columns, units, strict=True)
    ]
    return header._replace(columns=columns)


def _unit_cells(header: Header, line: str) -> list[str]:
    cells = split(line.replace("#", ""), header.delimiter)
    return [cell.strip().strip("[]()").casefold() for cell in cells]


def _spaced(line: str) -> Header | None:
    stamp, mark, rest = line.partition("#")
    titles = (rest if mark else line).split()
    if not 1 < len(titles) <= MOST_COLUMNS or any(each in rest for each in ",;"):
        return None
    columns = columns_of(titles)
    # Prose has spaces too, and a title such as "GPU utilization log" is not a header.
    if columns[0].meaning not in _FIRST_IN_A_SPACED_TABLE:
        return None
    count = sum(column.meaning is not None for column in columns)
    if count < len(columns) and count < 3 and not (mark and titles[0] in ("gpu", "Entity")):
        return None
    stamps = [Column("time", ColumnRole.TIME)] * len(stamp.split()) if mark else []
    spread = []
    for column in columns:
        # dcgmi writes its titles in capitals or as field ids, and its counters as ratios.
        is_ratio = mark and column.meaning in COUNTERS and column.title == column.title.upper()
        spread.append(column._replace(unit="ratio") if is_ratio and not column.unit else column)
        if column.meaning is ColumnRole.ENTITY:  # "GPU 0" is two cells under one title
            spread.append(Column("ID", ColumnRole.INDEX))
    return header_of(stamps + spread)._replace(stamp_cells=len(stamps))


def delimiters_in(line: str) -> list[str]:
    return [each for each in DELIMITERS if each in line]


def split(line: str, delimiter: str | None) -> list[str]:
    if delimiter and '"' in line:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            return [*map(_first_line, cells)] if "\n" in line[:-1] else cells
        except csv.Error:
            pass  # cut as it stands, which the count of cells or the cells themselves will show
    return line.split(delimiter)


def _first_line(cell: str) -> str:
    """A script that expects one GPU puts each further GPU's number on a line of the same cell."""
    lines = cell.split()
    are_numbers = all(each.replace(".", "", 1).isdecimal() for each in lines)
    return lines[0] if lines and are_numbers else cell
