"""Reads the table that `nvidia-smi` prints by default, once or in a loop."""

import re
from collections.abc import Iterator

from gpu_regime.files.logs.dates import DateLines, with_usable_dates
from gpu_regime.files.logs.reshape import rows_from
from gpu_regime.files.logs.rows import (
    GOOD_COMMAND,
    MOST_GPUS,
    Entity,
    Line,
    LogPass,
    Row,
    TextRow,
    quoted,
)

_BANNER = re.compile(r"\s*\|\s*(?:NVIDIA-SMI \d|GPU\s+Name\s)")
# A GPU takes two lines. The first has its index, name, mode and PCI address.
_NAME_LINE = re.compile(
    r"\s*+\|\s*+(\d{1,4})\s++([^|]{1,80}?)\s++(?:On|Off|N/A|WDDM|TCC|MCDM)\s*+\|\s*+(?:\w++:|N/A)"
)
# The second has fan, temperature, state, power and its cap; memory in use; and utilisation.
_FIGURES_LINE = re.compile(
    r"\s*+\|\s*+[^\s|]++\s++([^\s|]++)\s++[^\s|]++\s++(\d++W|N/A|ERR!|Unknown Error)\s*+/\s*+"
    r"([^|]*+)\|[^|]*+\|\s*+(\d++\s?%|N/A|ERR!)"
)


def is_smi_table(line: str) -> bool:
    return _BANNER.match(line) is not None


def read_smi_tables(lines: Iterator[Line], dates: DateLines, reading: LogPass) -> Iterator[Row]:
    reading.note_once(
        "nvidia-smi's table does not show memory traffic, so it cannot tell compute-bound from "
        f"memory-bound; this does: {GOOD_COMMAND}"
    )
    return with_usable_dates(rows_from(_pieces(lines, dates, reading), reading), reading)


def _pieces(lines: Iterator[Line], dates: DateLines, reading: LogPass) -> Iterator[TextRow]:
    named: dict[str, tuple[int, str, Entity]] = {}  # by host, since their lines may interleave
    for line, text, host in lines:
        if "|" not in text:
            if not text.startswith("+-"):
                dates.read(text)
        elif found := _NAME_LINE.match(text):
            if host in named:
                _note_unfinished(named[host], reading)
            if len(named) < MOST_GPUS:
                named[host] = (line, text, Entity(int(found[1]), host=host or None, name=found[2]))
        elif host in named and (found := _FIGURES_LINE.match(text)):
            titles = ("temperature.gpu", "power.draw", "power.limit", "utilization.gpu")
            yield (
                line,
                dates.time,
                named.pop(host)[2],
                dict(zip(titles, found.groups(), strict=True)),
                (),
            )
    for each in named.values():
        _note_unfinished(each, reading)


def _note_unfinished(named: tuple[int, str, Entity], reading: LogPass) -> None:
    reading.note("damaged", f"no figures follow line {named[0]}: {quoted(named[1])}")
