"""CSV exports: the details page has a row for each metric, the raw page one for each launch."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator

from gpu_regime.core.errors import InputError
from gpu_regime.kernels.ncu.launches import Cell, RawLaunch
from gpu_regime.kernels.ncu.metric_names import field_of, stall_in

# The rows of a launch come together, unless a spreadsheet has sorted them.
MOST_OPEN_LAUNCHES = 4096
# Of the metrics that we use, the full set has under 100. Each costs time in every row.
MOST_METRIC_COLUMNS = 500

_NAME_COLUMNS = ("kernel name", "function name")  # the second is the GUI's
_NAME_HEADING = re.compile(r"(?:kernel|function)[ _]name[\" ]{0,20}([,;\t|]|$)")
_DELIMITERS = ",;\t|"
_UNIT_IN_HEADING = re.compile(r"(.{1,200}?) ?[\[(]([^\[\]()]{0,30})[\])]")
_LAUNCH_COLUMNS = ("id", "process id", "block size", "grid size", "device")


class _Header:
    """Where each thing is in the rows that follow."""

    def __init__(self, cells: list[str], delimiter: str) -> None:
        self.cells = cells
        self.delimiter = delimiter
        self.index = {cell.lower().replace("_", " "): at for at, cell in enumerate(cells)}
        self.name = next(self.index[each] for each in _NAME_COLUMNS if each in self.index)
        self.is_details = "metric name" in self.index
        self.value = self.index.get("metric value", self.index.get("average"))
        self.metrics: dict[int, str] = {}  # by column
        self.units: dict[int, str] = {}
        for at, cell in enumerate(cells):
            with_unit = _UNIT_IN_HEADING.fullmatch(cell)
            name, unit = with_unit.groups() if with_unit else (cell, "")
            if key := "count" if name.lower() == "invocations" else field_of(name, unit):
                self.metrics[at], self.units[at] = key, unit

    def get(self, row: list[str], column: str) -> str:
        return _cell(row, self.index.get(column))


def starts(line: str) -> bool:
    return _header(line) is not None


def read(lines: Iterable[tuple[int, str]], warn: Callable[[str], None]) -> Iterator[RawLaunch]:
    """The first line is a header. Rows are split singly, so a stray quote spoils only its own."""
    details = _Details()
    header = None
    for number, line in lines:
        if found := _header(line):
            if len(found.metrics) > MOST_METRIC_COLUMNS:
                raise InputError(
                    f"line {number} is over the limit of {MOST_METRIC_COLUMNS} columns "
                    "of the metrics that are read"
                )
            if header is None or found.cells != header.cells:
                header = found
            continue
        if header is None or not (row := _row(line, number, header, warn)):
            continue
        if header.get(row, "id") and not _cell(row, header.name):
            raise InputError(f"line {number} has an ID and no kernel name")
        if header.is_details:
            yield from details.add(header, row, number)
        elif _cell(row, header.name):
            yield _launch(header, row, number)
        else:
            header.units |= {at: unit for at in header.metrics if (unit := _unit(row, at))}
    yield from details.finish()


class _Details:
    """Gathers the rows of each launch."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, ...], tuple[RawLaunch, set[tuple[str, str]]]] = {}

    def add(self, header: _Header, row: list[str], number: int) -> Iterator[RawLaunch]:
        name, metric = _cell(row, header.name), header.get(row, "metric name")
        unit = header.get(row, "metric unit")
        if not name:
            return
        identity = ("".join(name.split()), *(header.get(row, column) for column in _LAUNCH_COLUMNS))
        key = field_of(metric, unit)
        place = (header.get(row, "section name")[:100], metric.lower())
        # Exports joined end to end use the same IDs again.
        if key and identity in self._open and place in self._open[identity][1]:
            yield self._open.pop(identity)[0]
        if identity not in self._open:
            if len(self._open) == MOST_OPEN_LAUNCHES:
                yield self._open.pop(next(iter(self._open)))[0]
            self._open[identity] = (_launch(header, row, number), set())
        launch, seen = self._open[identity]
        if key:
            seen.add(place)
            launch.add(key, Cell(_cell(row, header.value), unit, number))
        elif stall := stall_in(header.get(row, "rule description")):
            launch.add(stall[0], Cell(stall[1], "", number))

    def finish(self) -> Iterator[RawLaunch]:
        return (launch for launch, _ in self._open.values())


def _launch(header: _Header, row: list[str], number: int) -> RawLaunch:
    launch = RawLaunch(row[header.name])
    for at, key in header.metrics.items():
        launch.add(key, Cell(_cell(row, at), header.units[at], number))
    return launch


def _header(line: str) -> _Header | None:
    if not _NAME_HEADING.search(line.lower()):
        return None
    delimiter = max(_DELIMITERS, key=line.count)
    try:
        cells = _split(line, delimiter)
    except csv.Error:
        return None
    if not any(cell.lower().replace("_", " ") in _NAME_COLUMNS for cell in cells):
        return None
    header = _Header(cells, delimiter)
    return header if header.is_details or header.metrics or "id" in header.index else None


def _row(line: str, number: int, header: _Header, warn: Callable[[str], None]) -> list[str] | None:
    """The cells of a row of the table, or None for any other line."""
    try:
        row = _split(line, header.delimiter)
    except csv.Error as error:
        raise InputError(f"line {number}: not CSV ({error})") from None
    identifier = header.get(row, "id")
    if len(row) <= header.name or (identifier and not identifier[0].isdigit()):
        return None
    if any(row[len(header.cells) :]):
        raise InputError(
            f"line {number} has {len(row)} cells under {len(header.cells)} headings: "
            "a name or a number with a comma in it has lost its quotes"
        )
    # A row of the details page ends at its value, unless it is a rule's.
    least = (header.value or 0) + 1 if header.is_details else len(header.cells)
    if not line.endswith("\n"):
        last_is_used = len(row) - 1 == header.value or len(row) - 1 in header.metrics
        if len(row) < least or line.count('"') % 2:
            warn(f"line {number} is cut short and was left out")
            return None
        if last_is_used and not line.endswith('"'):
            warn(f"line {number} has no line ending: if the file was cut, its last value is wrong")
    if header.is_details:
        return row if len(row) >= least else None
    return row if identifier or len(row) >= least or not row[header.name] else None


def _split(line: str, delimiter: str) -> list[str]:
    rows = csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True)
    cells = next(rows, [])
    if "\n" in line[:-1]:
        return [" ".join(cell.split()) for cell in cells]
    return [cell.strip() for cell in cells]


def _cell(row: list[str], at: int | None) -> str:
    return row[at] if at is not None and at < len(row) else ""


def _unit(row: list[str], at: int) -> str:
    """From the row under the header. A spreadsheet's row of totals has no name either."""
    cell = _cell(row, at)
    return "" if any(map(str.isdigit, cell)) else cell
