"""CSV exports: the details page has a row for each metric, the raw page one for each launch."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from gpu_regime.files.logs.rows import LogPass
from gpu_regime.kernels.ncu.launches import RawLaunch, field_of, stall_in

# The rows of a launch come together, unless a spreadsheet has sorted them.
MOST_OPEN_LAUNCHES = 4096
# Of the metrics that we use, the full set has under 100. Each costs time in every row.
MOST_METRIC_COLUMNS = 500

_NAME = "kernel name"
_NAME_HEADING = re.compile(r"(?:kernel|function)[ _]name[\" ]{0,20}([,;\t|]|$)")
# The GUI's heading for the name, and a summary's for the value.
_SYNONYMS = {"function name": _NAME, "average": "metric value"}
_UNIT_IN_HEADING = re.compile(r"(.{1,200}?) ?[\[(]([^\[\]()]{0,30})[\])]")
_LAUNCH_COLUMNS = ("id", "process id", "block size", "grid size", "device")


class _Header:
    def __init__(self, line: str) -> None:
        self.delimiter = max(",;\t|", key=line.count)
        cells = _split(line, self.delimiter)
        titles = [cell.lower().replace("_", " ") for cell in cells]
        self.titles = [t if _SYNONYMS.get(t) in titles else _SYNONYMS.get(t, t) for t in titles]
        self.is_details = "metric name" in titles
        self.fields: dict[str, str] = {}  # of the metrics that have a column, by its title
        self.units: dict[str, str] = {}
        for title, cell in zip(self.titles, cells, strict=True):
            with_unit = _UNIT_IN_HEADING.fullmatch(cell)
            name, unit = with_unit.groups() if with_unit else (cell, "")
            if field := "count" if title == "invocations" else field_of(name, unit):
                self.fields[title], self.units[title] = field, unit

    def row(self, line: str, number: int, reading: LogPass) -> dict[str, str] | None:
        """The cells of a row of the table by their titles, or None for any other line."""
        try:
            cells = _split(line, self.delimiter)
        except csv.Error as error:
            raise reading.error(number, f"not CSV ({error})") from None
        row = dict(zip(self.titles, cells, strict=False))
        if _NAME not in row or not (row.get("id") or "0")[0].isdigit():
            return None
        if any(cells[len(self.titles) :]):
            count = f"{len(cells)} cells under {len(self.titles)} headings"
            raise reading.error(number, f"{count}: a cell with a comma in it has lost its quotes")
        # A row of the details page ends at its value, unless it is a rule's.
        is_whole = "metric value" in row if self.is_details else len(cells) >= len(self.titles)
        if not line.endswith("\n") and (not is_whole or line.count('"') % 2):
            reading.note("cut", f"line {number} is cut short and was left out")
            return None
        if not line.endswith(("\n", '"')) and [*row][-1] in ("metric value", *self.fields):
            reading.note("cut", f"line {number} has no line ending: its last value may be cut")
        may_be_short = not self.is_details and (row.get("id") or not row[_NAME])
        return row if is_whole or may_be_short else None

    def launch(self, row: dict[str, str], number: int) -> RawLaunch:
        launch = RawLaunch(row[_NAME])
        for title, field in self.fields.items():
            launch.add(field, row.get(title, ""), self.units[title], number)
        return launch


def header_in(line: str) -> _Header | None:
    with suppress(csv.Error):
        if _NAME_HEADING.search(line.lower()) and _NAME in (header := _Header(line)).titles:
            return header if header.is_details or header.fields or "id" in header.titles else None
    return None


def read(lines: Iterable[tuple[int, str]], reading: LogPass) -> Iterator[RawLaunch]:
    """The first line is a header. Rows are split singly, so a stray quote spoils only its own."""
    details = _Details()
    header = None
    for number, line in lines:
        if found := header_in(line):
            if sum(title in found.fields for title in found.titles) > MOST_METRIC_COLUMNS:
                limit = f"{MOST_METRIC_COLUMNS} columns of the metrics that are read"
                raise reading.error(number, f"over the limit of {limit}")
            # A header that is repeated need not repeat its row of units.
            header = header if header and found.titles == header.titles else found
        elif header is None or not (row := header.row(line, number, reading)):
            continue
        elif row[_NAME] and header.is_details:
            yield from details.add(header, row, number)
        elif row[_NAME]:
            yield header.launch(row, number)
        elif row.get("id"):
            raise reading.error(number, "the row has an ID and no kernel name")
        else:  # It holds the units, unless it is a spreadsheet's row of totals.
            header.units |= {t: cell for t, cell in row.items() if re.fullmatch(r"\D+", cell)}
    yield from (launch for launch, _ in details.open.values())


class _Details:
    """Gathers the rows of each launch."""

    def __init__(self) -> None:
        # Each with the sections and names of the metrics that it has had.
        self.open: dict[object, tuple[RawLaunch, set[tuple[str, str]]]] = {}

    def add(self, header: _Header, row: dict[str, str], number: int) -> Iterator[RawLaunch]:
        identity = ("".join(row[_NAME].split()), *map(row.get, _LAUNCH_COLUMNS))
        metric, unit = row.get("metric name", ""), row.get("metric unit", "")
        place = (row.get("section name", "")[:100], metric.lower())
        # Exports joined end to end use the same IDs again.
        if identity in self.open and place in self.open[identity][1]:
            yield self.open.pop(identity)[0]
        if identity not in self.open:
            if len(self.open) == MOST_OPEN_LAUNCHES:
                yield self.open.pop(next(iter(self.open)))[0]
            self.open[identity] = (header.launch(row, number), set())
        launch, seen = self.open[identity]
        if field := field_of(metric, unit):
            seen.add(place)
            launch.add(field, row["metric value"], unit, number)
        elif stall := stall_in(row.get("rule description", "")):
            launch.add(*stall, "", number)


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])
    return [" ".join(cell.split()) if "\n" in cell else cell.strip() for cell in cells]
