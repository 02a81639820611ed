"""Reads the report of `nvidia-smi -q`, whole or cut down with -d, once or in a loop."""

import re
from collections.abc import Iterator

from gpu_regime.files.logs.cells import CellError, is_absent, number
from gpu_regime.files.logs.dates import DateLines, with_usable_dates
from gpu_regime.files.logs.reshape import rows_from
from gpu_regime.files.logs.rows import (
    MOST_GPUS,
    TOO_MANY_GPUS,
    Entity,
    Line,
    LogPass,
    Row,
    TextRow,
    quoted,
)

_START = re.compile(r"\s*(?:=+NVSMI LOG=+|Attached GPUs\s+:)")
_GPU = re.compile(r"GPU ([0-9A-Fa-f]{1,8}:[0-9A-Fa-f]{1,2}:[0-9A-Fa-f]{1,2}\.[0-9A-Fa-f])")
# "Memory" and "Power Draw" each come under several headings, so a figure is known by both.
_SECTIONS = {
    "utilization": "utilization",
    "temperature": "temperature",
    "clocks": "clocks",
    "power readings": "power",
    "gpu power readings": "power",
    "clocks throttle reasons": "reasons",
    "clocks event reasons": "reasons",
}
_TITLES = {
    ("utilization", "gpu"): "utilization.gpu",
    ("utilization", "memory"): "utilization.memory",
    ("utilization", "encoder"): "utilization.encoder",
    ("utilization", "decoder"): "utilization.decoder",
    ("temperature", "gpu current temp"): "temperature.gpu",
    ("clocks", "sm"): "clocks.sm",
    ("clocks", "memory"): "clocks.mem",
    ("power", "power draw"): "power.draw",
    ("power", "average power draw"): "power.draw.average",
    ("power", "instantaneous power draw"): "power.draw.instant",
    ("power", "power limit"): "power.limit",
    ("power", "enforced power limit"): "power.limit",
    ("power", "current power limit"): "power.limit",
    ("power", "default power limit"): "power.default_limit",
    ("reasons", "sw power cap"): "sw_power_cap",
    ("reasons", "hw slowdown"): "hw_slowdown",
    ("reasons", "hw thermal slowdown"): "hw_thermal_slowdown",
    ("reasons", "hw power brake slowdown"): "hw_power_brake_slowdown",
    ("reasons", "sw thermal slowdown"): "sw_thermal_slowdown",
}


def is_smi_query(line: str) -> bool:
    return _START.match(line) is not None


def read_smi_queries(lines: Iterator[Line], dates: DateLines, reading: LogPass) -> Iterator[Row]:
    return with_usable_dates(rows_from(_pieces(lines, dates, reading), reading), reading)


def _pieces(lines: Iterator[Line], dates: DateLines, reading: LogPass) -> Iterator[TextRow]:
    reports: dict[str, _GpuReport] = {}  # by host, since their lines may interleave
    for line, text, host in lines:
        stripped = text.strip()
        if found := _GPU.fullmatch(stripped):
            if host in reports:
                yield from reports[host].rows()
            elif len(reports) >= MOST_GPUS:
                raise reading.error(line, TOO_MANY_GPUS)
            reports[host] = _GpuReport(line, dates.time, Entity(host=host or None, label=found[1]))
        elif stripped.startswith("Timestamp") or not text[:1].isspace():
            dates.read(stripped)
        elif stripped and host in reports:
            try:
                reports[host].add(text)
            except CellError:
                reading.note(
                    "damaged", f"line {line} was left out: {quoted(' '.join(text.split()))}"
                )
    for report in reports.values():
        yield from report.rows()


class _GpuReport:
    def __init__(self, line: int, time: float | None, entity: Entity) -> None:
        self._line, self._time, self._entity = line, time, entity
        self._texts: dict[str, str] = {}
        self._section = ""
        self._section_indent = 0

    def add(self, text: str) -> None:
        name, _, value = text.partition(":")
        indent = len(name) - len(name.lstrip())
        name, value = name.strip().casefold(), value.strip()
        if not self._section or indent <= self._section_indent:
            self._section, self._section_indent = _SECTIONS.get(name, ""), indent
            if name == "product name":
                self._entity = self._entity._replace(name=value[:200])
            elif name == "gpu uuid" and value.startswith("GPU-") and value.strip("GPU-0"):
                self._entity = self._entity._replace(uuid=value[:200])
        elif title := _TITLES.get((self._section, name)):
            # Each figure has a unit, unless the file ends inside it.
            if (
                self._section != "reasons"
                and not is_absent(value)
                and not (number(value) or "  ")[1]
            ):
                raise CellError(value)
            self._texts[title] = value

    def rows(self) -> Iterator[TextRow]:
        if self._texts:
            yield self._line, self._time, self._entity, self._texts, ()
