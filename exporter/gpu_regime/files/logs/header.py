"""Recognises a table's header, and with it how the lines below are cut into cells."""

import csv
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from gpu_regime.files.logs.cells import is_number
from gpu_regime.files.logs.columns import Column, ColumnRole, columns_of
from gpu_regime.files.logs.rows import COUNTERS, SHARES
from gpu_regime.files.logs.series_labels import wide_titles

MOST_COLUMNS = 10_000

DELIMITERS = (",", ";", "\t", "|")
_UNIT_ROW_MARKS = frozenset({"id", "idx", "%", "w", "mhz", "gpm:%"})
_DIGIT = re.compile(r"[0-9]")
_WORD = re.compile(r"[A-Za-z]{2}")


class Header(NamedTuple):
    columns: list[Column]
    split: Callable[[str], list[str]]
    stamp_cells: int = 0  # that `ts` or awk put before each line of a tool's own table
    is_given: bool = False  # by --columns, so that no line of the file replaces it


@lru_cache(8)
def read_header(line: str) -> Header | None:
    """The header that this line is, if the rows below can say how busy a GPU was."""
    if not _WORD.search(line) or "--query-gpu" in line:  # a shell may echo the command
        return None
    found = [
        each for each in _candidates(line) if has_shares(each) or is_wide(each) or is_long(each)
    ]
    return max(found, key=_likelihood, default=None)


def likeliest_columns(line: str) -> list[Column]:
    """Of a line that is not a header we can use, the columns that it would have."""
    best = max(_candidates(line), key=_likelihood, default=None)
    return best.columns if best else []


def header_for(titles: list[str], row: str) -> Header | None:
    """The header with these titles, if this line could be one of its rows."""
    splits: list[Callable[[str], list[str]]]
    splits = [partial(split_delimited, each) for each in DELIMITERS if each in row] or [str.split]
    columns = columns_of(titles)
    figures = [at for at, each in enumerate(columns) if each.meaning in (*SHARES, ColumnRole.VALUE)]
    figures = figures or list(wide_titles(columns))
    for split in splits:
        cells = split(row)
        if len(cells) < len(titles) or "".join(cells[len(titles) :]).strip():
            continue
        words = sum(cell.strip()[:1].isalpha() and not is_number(cell) for cell in cells)
        if all(is_number(cells[at]) for at in figures) and words <= len(cells) * 2 / 3:
            return Header(columns, split, is_given=True) if _DIGIT.search(row) else None
    return None


def is_wide(header: Header) -> bool:
    """Whether each GPU has columns of its own. A mean over them all may stand beside those."""
    if len(header.columns) < 2 and header.columns[0].title.count(" ") > 1:
        return False
    series = wide_titles(header.columns).values()
    gpus = {each.entity for each in series if each.column.meaning in SHARES}
    return len(gpus) > has_shares(header)


def is_long(header: Header) -> bool:
    """Whether each row holds one metric."""
    meanings = {column.meaning for column in header.columns}
    names_metric = not meanings.isdisjoint((ColumnRole.METRIC, ColumnRole.NAME, ColumnRole.LABELS))
    return ColumnRole.VALUE in meanings and names_metric and not has_shares(header)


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
    return [cell.strip().strip("[]()").casefold() for cell in header.split(line.replace("#", ""))]


def known(header: Header) -> int:
    return sum(column.meaning is not None for column in header.columns)


def _likelihood(header: Header) -> tuple[int, bool, int]:
    return known(header), header.split is not str.split, len(header.columns)


def has_shares(header: Header) -> bool:
    # A row of data can hold 203 or 1001 too, so field ids count only under dcgmi's own first title.
    ids_count = any(column.meaning is ColumnRole.ENTITY for column in header.columns)
    return any(
        column.meaning in SHARES and (ids_count or not column.title[:1].isdigit())
        for column in header.columns
    )


def _candidates(line: str) -> list[Header]:
    splits = [partial(split_delimited, each) for each in DELIMITERS if each in line]
    headers = [
        Header(columns_of(titles), split)
        for split in splits or [partial(split_delimited, ",")]
        if len(titles := split(line)) <= MOST_COLUMNS
    ]
    spaced = _spaced(line)
    return [*headers, spaced] if spaced else headers


def _spaced(line: str) -> Header | None:
    stamp, mark, rest = line.partition("#")
    titles = (rest if mark else line).split()
    if not 1 < len(titles) <= MOST_COLUMNS or any(each in rest for each in ",;"):
        return None
    columns = columns_of(titles)
    # Prose has spaces too, and a title such as "GPU utilization log" is not a header.
    if columns[0].meaning not in (
        ColumnRole.ENTITY,
        ColumnRole.INDEX,
        ColumnRole.DATE,
        ColumnRole.TIME,
    ):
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
    return Header(stamps + spread, str.split, len(stamps))


def split_delimited(delimiter: str, line: str) -> list[str]:
    if '"' in line:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            return [*map(_first_line, cells)] if "\n" in line[:-1] else cells
        except csv.Error:
            pass  # cut as it stands, which the count of cells or the cells themselves will show
    return line.split(delimiter)


def _first_line(cell: str) -> str:
    """A script that expects one GPU puts each further GPU's number on a line of the same cell."""
    lines = cell.split()
    return (
        lines[0] if lines and all(each.replace(".", "", 1).isdecimal() for each in lines) else cell
    )
