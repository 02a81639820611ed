"""Reads a JSON object on each line, such as the system metrics of Weights & Biases, as a table."""

import json
from collections.abc import Iterator

from gpu_regime.files.logs.dates import DateLines
from gpu_regime.files.logs.header import Header, read_header
from gpu_regime.files.logs.rows import Line, LogPass, Row, quoted
from gpu_regime.files.logs.table_reader import read_table

_SEPARATORS = str.maketrans('\t\n"', "   ")


def header_in(text: str) -> Header | None:
    return read_header("\t".join(_cells_in(text) or ()))


def read_objects(lines: Iterator[Line], dates: DateLines, reading: LogPass) -> Iterator[Row]:
    table = _as_table(lines, reading)
    for number, text, _ in table:
        if header := read_header(text):
            yield from read_table(header, number, table, dates, reading)


def _as_table(lines: Iterator[Line], reading: LogPass) -> Iterator[Line]:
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
