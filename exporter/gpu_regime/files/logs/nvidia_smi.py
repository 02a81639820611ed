"""Reads what `nvidia-smi` prints for people: its default table, and the report of -q.

Either may come once or in a loop, and the lines of several hosts may interleave.
"""

import re
from collections.abc import Callable, Iterator

from gpu_regime.files.logs.cells import Figure, is_absent, new_figures
from gpu_regime.files.logs.columns import Column, column_of
from gpu_regime.files.logs.lines import FilePass, Line
from gpu_regime.files.logs.rows import GOOD_COMMAND, CellError, Entity, Row, quoted

TABLE_MARK = re.compile(r"\s*\|\s*(?:NVIDIA-SMI \d|GPU\s+Name\s)")
# A GPU takes two lines. The first has its index, name, mode and PCI address.
_NAME_LINE = re.compile(
    r"\s*+\|\s*+(\d{1,4})\s++([^|]{1,80}?)\s++(?:On|Off|N/A|WDDM|TCC|MCDM)\s*+\|\s*+(?:\w++:|N/A)"
)
# The second has fan, temperature, state, power and its cap; memory in use; and utilisation.
_FIGURES_LINE = re.compile(
    r"\s*+\|\s*+[^\s|]++\s++([^\s|]++)\s++[^\s|]++\s++(\d++W|N/A|ERR!|Unknown Error)\s*+/\s*+"
    r"([^|]*+)\|[^|]*+\|\s*+(\d++\s?%|N/A|ERR!)"
)
_TABLE_TITLES = ("temperature.gpu", "power.draw", "power.limit", "utilization.gpu")

REPORT_MARK = re.compile(r"\s*(?:=+NVSMI LOG=+|Attached GPUs\s+:)")
_GPU = re.compile(r"GPU ([0-9A-Fa-f]{1,8}:[0-9A-Fa-f]{1,2}:[0-9A-Fa-f]{1,2}\.[0-9A-Fa-f])")
_POWER = {
    "power draw": "power.draw",
    "average power draw": "power.draw.average",
    "instantaneous power draw": "power.draw.instant",
    "default power limit": "power.default_limit",
    **dict.fromkeys(("power limit", "enforced power limit", "current power limit"), "power.limit"),
}
_UNITS = ("gpu", "memory", "encoder", "decoder")
_SLOWDOWNS = ("hw", "hw thermal", "hw power brake", "sw thermal")
_REASONS = {each: each for each in ("sw power cap", *(f"{kind} slowdown" for kind in _SLOWDOWNS))}
# "Memory" and "Power Draw" each come under several headings, so a title is known by both.
_SECTIONS = {
    "utilization": {each: f"utilization.{each}" for each in _UNITS},
    "temperature": {"gpu current temp": "temperature.gpu"},
    "clocks": {"sm": "clocks.sm", "memory": "clocks.mem"},
    **dict.fromkeys(("power readings", "gpu power readings"), _POWER),
    **dict.fromkeys(("clocks throttle reasons", "clocks event reasons"), _REASONS),
}


def read_tables(lines: Iterator[Line], reading: FilePass) -> Iterator[Row]:
    reading.note_once(
        "nvidia-smi's table does not show memory traffic, so it cannot tell compute-bound from "
        f"memory-bound; this does: {GOOD_COMMAND}"
    )
    figures = [*map(new_figures(reading), map(column_of, _TABLE_TITLES))]
    named: dict[str, tuple[str, Entity]] = {}  # by host, with a note in case no figures come
    for line, text, host in lines:
        if "|" not in text:
            if not text.startswith("+-"):
                reading.read_date(text)
        elif found := _NAME_LINE.match(text):
            reading.limit_gpus(len(named), line)
            if host in named:
                reading.note("damaged", named[host][0])
            entity = Entity(int(found[1]), host=host or None, name=found[2])
            named[host] = f"no figures follow line {line}: {quoted(text)}", entity
        elif host in named and (found := _FIGURES_LINE.match(text)):
            try:
                numbers = {each: each.read(found[at]) for at, each in enumerate(figures, 1)}
            except CellError as error:
                raise reading.error(line, str(error)) from None
            yield Row(line, reading.date(), named.pop(host)[1], numbers)
    for note, _ in named.values():
        reading.note("damaged", note)


def read_reports(lines: Iterator[Line], reading: FilePass) -> Iterator[Row]:
    figure_of = new_figures(reading)
    reports: dict[str, _Report] = {}  # by host
    for line, text, host in lines:
        stripped = text.strip()
        if found := _GPU.fullmatch(stripped):
            if host in reports and reports[host].row.numbers:
                yield reports[host].row
            reading.limit_gpus(len(reports), line)
            entity = Entity(host=host or None, label=found[1])
            reports[host] = _Report(Row(line, reading.date(), entity, {}))
        elif stripped.startswith("Timestamp") or not text[:1].isspace():
            reading.read_date(stripped)
        elif stripped and host in reports:
            try:
                reports[host].add(text, figure_of)
            except CellError:
                words = " ".join(text.split())
                reading.note("damaged", f"line {line} was left out: {quoted(words)}")
    yield from (each.row for each in reports.values() if each.row.numbers)


class _Report:
    """Fills a row from the lines of one GPU."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self._titles: dict[str, str] = {}  # of the section that the lines are in
        self._indent = 0  # of its heading

    def add(self, text: str, figure_of: Callable[[Column], Figure]) -> None:
        name, _, value = text.partition(":")
        indent = len(name) - len(name.lstrip())
        name, value = name.strip().casefold(), value.strip()
        if not self._titles or indent <= self._indent:
            self._titles, self._indent = _SECTIONS.get(name, {}), indent
            if name == "product name":
                self.row.entity = self.row.entity._replace(name=value[:200])
            elif name == "gpu uuid" and value.startswith("GPU-") and value.strip("GPU-0"):
                self.row.entity = self.row.entity._replace(uuid=value[:200])
        elif name in self._titles:
            # Each figure has a unit, unless the file ends inside it.
            if value[-1:] in "0123456789." and not is_absent(value):
                raise CellError(value)
            figure = figure_of(column_of(self._titles[name]))
            self.row.numbers[figure] = figure.read(value)
