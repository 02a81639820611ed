"""Tells the GPU and the metric from a series' labels, or from a title such as gpu0_util."""

import re
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import NamedTuple

from gpu_regime.files.logs.columns import IDENTITY, Column, ColumnRole, column_of
from gpu_regime.files.logs.entities import identify
from gpu_regime.files.logs.row_figures import Figure, new_figures
from gpu_regime.files.logs.rows import COUNTERS, CellError, Entity, LogPass, Owners, quoted

_LONGEST_TITLE = 4096
_LABEL = re.compile(
    r"""\b(\w++)["']?\s*+[=:]\s*+"""
    r"""(?:"((?:[^"\\]|\\.)*+)"|'([^']*+)'|([^,;}\s]*+))"""
)
_ESCAPED = re.compile(r"\\(.)")
_WITH_LABELS = re.compile(r"([^{}]*+)\{(.*)\}\s*+", re.DOTALL)
# As in "run-7 - system/gpu.0.powerWatts". A label at the end names one node of several.
_WANDB = re.compile(r"(?:(.+) - )?(?:system[./])?gpu\.(\d{1,3})\.(\w+)(?:/l:(.+))?", re.IGNORECASE)
_WANDB_TITLES = {
    "gpu": "utilization.gpu [%]",
    "memory": "utilization.memory [%]",
    "encoderutilization": "utilization.encoder [%]",
    "powerwatts": "power.draw [W]",
    "enforcedpowerlimitwatts": "enforced.power.limit [W]",
    "temp": "temperature.gpu",
    "smclock": "clocks.sm [MHz]",
    "memoryclock": "clocks.mem [MHz]",
}
_WANDB_COUNTER = re.compile(r"sm|dram|pipe(?:tensor|fp16|fp32|fp64)")
_GPU_NUMBER = re.compile(
    r"(?:gpu|cuda|nvidia|device|card)(?:[ _]?id)?[ _.:#=\[-]{0,2}(\d{1,3})(?!\d)\]?", re.IGNORECASE
)
_NUMBER_LAST = re.compile(
    r"(.*[a-z%)\]])[ _.#\[-]{0,3}(\d{1,2})\]?( ?[(\[][^()\[\]]*[)\]])?", re.IGNORECASE
)
_MARKS = " _.:/-|,"


class LogSeries(NamedTuple):
    entity: Entity
    owners: Owners
    column: Column  # its title names the metric alone


class Exporter:
    """Reads series as an exporter serves them, whose counters are always ratios."""

    def __init__(self, reading: LogPass) -> None:
        self._reading = reading
        self._figures = new_figures(reading)
        self._labels: dict[LogSeries, Mapping[str, str]] = {}

    def series(
        self, name: str, labels: Mapping[str, str], host: str = ""
    ) -> tuple[Entity, Owners, Figure] | None:
        name = labels.get("__name__", name)
        if (series := series_of(name, labels, host)) is None:
            self._reading.unread = self._reading.unread or name
            return None
        entity, owners, column = series
        if not entity.uuid and self._labels.setdefault(series, labels) != labels:
            written = ",".join(f"{label}={value}" for label, value in labels.items())
            self._reading.note(
                "same GPU",
                f"series {quoted(written)} was taken for the same GPU as another; "
                "keep the labels UUID, or Hostname and gpu, to tell them apart",
            )
        if column.meaning in COUNTERS and not column.unit:
            column = column._replace(unit="ratio")
        return entity, owners, self._figures[column]


def labels_in(text: str) -> dict[str, str]:
    """Of name="value" pairs, or of a dictionary as Python or JSON writes it."""
    return {
        name: _ESCAPED.sub(r"\1", escaped) or single or bare
        for name, escaped, single, bare in _LABEL.findall(text)
    }


def series_of(
    name: str, labels: Mapping[str, str], host: str = "", cells: Iterable[tuple[Column, str]] = ()
) -> LogSeries | None:
    """None for a metric that we do not read. `name` may itself name the GPU. Raises CellError."""
    cells = [*cells, *((column_of(key), labels[key]) for key in labels if key != "__name__")]
    known = [each for each in cells if each[0].meaning in IDENTITY]
    if not (column := column_of(name)).is_figure:
        inner = _in_title(name.strip())
        return inner and on_host(inner, identify(known, host))
    found = identify(known, host)
    return found and LogSeries(*found, column)


def named_in(cells: list[tuple[Column, str]], host: str, reading: LogPass) -> LogSeries | None:
    """The one series of a row that names its metric."""
    given = {column.meaning: cell.strip() for column, cell in reversed(cells)}
    labels = labels_in(given.get(ColumnRole.LABELS, ""))
    name = given.get(ColumnRole.METRIC) or labels.get("__name__", "")
    if (series := series_of(name, labels, host, cells)) is None:
        reading.unread = reading.unread or name
    elif not series.column.unit and (unit := given.get(ColumnRole.UNIT)):
        return series._replace(column=column_of(f"{series.column.title} [{unit}]"))
    return series


def on_host(series: LogSeries, row: tuple[Entity, Owners] | None) -> LogSeries:
    """A title names the GPU, and the row's other cells may add its host and its owner."""
    if row is None:
        return series
    entity = series.entity._replace(host=series.entity.host or row[0].host)
    return LogSeries(entity, series.owners or row[1], series.column)


def wide_titles(columns: list[Column]) -> dict[int, LogSeries]:
    """By its place, each column whose title names a GPU as well as a metric."""
    unknown = {at: column.title for at, column in enumerate(columns) if column.meaning is None}
    found = {at: series for at, title in unknown.items() if (series := _in_title(title))}
    if found:
        return found
    found = {at: series for at, title in unknown.items() if (series := _with_number_last(title))}
    # pandas tells equal titles apart as util, util.1 and util.2.
    stems = {each.column.title for each in found.values()}
    if all(each.entity.number for each in found.values()):
        firsts = ((at, column) for at, column in enumerate(columns) if column.title in stems)
        found = {at: LogSeries(Entity(0), (), column) for at, column in firsts} | found
    # GPUs are numbered in a row, and util_50 and util_95 are percentiles.
    numbers = sorted({each.entity.number or 0 for each in found.values()})
    is_a_row = bool(numbers) and numbers[-1] - numbers[0] == len(numbers) - 1
    return found if is_a_row and (len(numbers) > 1 or numbers[0] <= 1) else {}


def _in_title(title: str) -> LogSeries | None:
    if len(title) > _LONGEST_TITLE:
        return None
    if found := _WITH_LABELS.fullmatch(title):
        labels = labels_in(found[2])
        name = labels.get("__name__", found[1].strip())
        try:
            return None if "{" in name else series_of(name, labels)
        except CellError:
            return None
    if found := _WANDB.fullmatch(title):
        series = _from_wandb(*found.groups())
        if series or "system" in title.casefold():
            return series
    # The first may be a host's name, as in "gpu01 GPU 0 util".
    for found in islice(_GPU_NUMBER.finditer(title), 2):
        before, after = title[: found.start()], title[found.end() :]
        if series := _numbered(before.strip(_MARKS), int(found[1]), after.strip(_MARKS)):
            return series
    return None


def _from_wandb(run: str | None, number: str, metric: str, node: str | None) -> LogSeries | None:
    title = _WANDB_TITLES.get(metric := metric.casefold())
    if metric.endswith("active") and _WANDB_COUNTER.fullmatch(metric.removesuffix("active")):
        # It reads a node of its own through GPM, and others from dcgm-exporter.
        title = f"{metric} [{'ratio' if node else '%'}]"
    host = "/".join(filter(None, (run, node))) or None
    entity = Entity(int(number), host=host, from_gpm=not node)
    return LogSeries(entity, (), column_of(title)) if title else None


def _numbered(before: str, number: int, after: str) -> LogSeries | None:
    """What stands before the GPU is part of the metric's name if it can be, and else the host."""
    for title in (f"{before} {after}", f"{before} gpu {after}", f"gpu {before} {after}"):
        if (column := column_of(title.strip())).is_figure and not title.strip()[:1].isdigit():
            return LogSeries(Entity(number), (), column)
    if before.casefold() in ("max", "min", "peak", "std", "cpu"):
        return None
    if before and after and (series := _numbered("", number, after)):
        host = None if before.casefold() in ("system", "sys", "avg", "mean") else before
        return series._replace(entity=Entity(number, host=host))
    return None


def _with_number_last(title: str) -> LogSeries | None:
    found = _NUMBER_LAST.fullmatch(title) if len(title) < 100 else None
    if found and (column := column_of(found[1] + (found[3] or ""))).is_figure:
        return LogSeries(Entity(int(found[2])), (), column)
    return None
