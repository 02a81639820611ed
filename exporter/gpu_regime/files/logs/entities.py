"""Which GPU a figure is of, and who holds it: by a row's cells, a series' labels or a title."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from gpu_regime.collectors.dcgm.series import owner_of
from gpu_regime.core.quantities import title_of
from gpu_regime.files.logs.cells import is_absent
from gpu_regime.files.logs.columns import IDENTITY, OWNER_LABELS, Column, ColumnRole, column_of
from gpu_regime.files.logs.rows import MOST_GPUS_A_NODE, CellError, Entity, Owners, Row, quoted

# DCGM numbers a GPU's instances from its id times the most that it can have.
_INSTANCES_PER_GPU = 7
_INDEX = re.compile(r"(?:gpu|nvidia|cuda)?[ :_#-]?([0-9]{1,6})(?:[.,]0+)?")
_DCGMI_ENTITY = re.compile(r"([a-z_-]+) *([0-9]{1,6})")
_OTHER_ENTITIES = frozenset({"gpu-ci", "switch", "vgpu", "link", "cpu", "cpu-core", "core", "cx"})
# Spreadsheets and data frames also give these titles to a row's number.
_MAY_NUMBER_ROWS = ("id", "idx", "index")
# dcgm-exporter's `device` is the minor number, which need not be the index. `server` and `machine`
# name a host only where nothing else does.
_UNSURE = ("device", "minornumber", "name", "nodeid", "hostip", "nodeip", "server", "machine")
_LATER_CHOICES = dict.fromkeys(_UNSURE, 1) | dict.fromkeys(_MAY_NUMBER_ROWS, 2)
_PORT = re.compile(r":[0-9]{1,5}$")
_LONGEST_NAME, _LONGEST_TITLE = 200, 4096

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


def identify(cells: Iterable[tuple[Column, str]], host: str = "") -> tuple[Entity, Owners] | None:
    """From a row's cells or a series' labels. `host` stands in where they name no host or UUID.

    None for what gets no verdict: compute instances, switches and CPUs.
    """
    given: dict[object, str] = {}
    owner_labels = {}
    has_index = False
    for column, cell in sorted(cells, key=lambda each: _LATER_CHOICES.get(each[0].name, 0)):
        has_index |= column.meaning is ColumnRole.INDEX
        if not is_absent(cell):
            given.setdefault(column.meaning, text := " ".join(cell.split())[:_LONGEST_NAME])
            if column.meaning is ColumnRole.OWNER:
                owner_labels[OWNER_LABELS[column.name]] = text
    if not (target := given.get(ColumnRole.TARGET, "0")).isdecimal():
        given.setdefault(ColumnRole.HOST, _PORT.sub("", target))
    if host and ColumnRole.UUID not in given:
        given.setdefault(ColumnRole.HOST, host)
    entity, owner = _entity(given, has_index), owner_of(owner_labels)
    if entity and not entity.is_named and owner and owner.pod:  # as from `avg by (pod)`
        entity = entity._replace(label=owner.pod)
    return None if entity is None else (entity, (owner,) if owner else ())


def under_their_gpus(rows: Iterator[Row]) -> Iterator[Row]:
    """dcgmi lists a MIG instance under its GPU, unless it was asked for instances alone."""
    above: dict[str | None, Entity] = {}  # by host
    for row in rows:
        if (entity := row.entity).instance is None:
            above[entity.host] = entity
        elif not entity.is_named:
            guess = entity._replace(number=entity.instance // _INSTANCES_PER_GPU)
            row.entity = above.get(entity.host, guess)._replace(instance=entity.instance)
        yield row


def numbers_rows(column: Column, cells: list[str]) -> bool:
    """No node has this many GPUs, each logged once."""
    return column.name in _MAY_NUMBER_ROWS and MOST_GPUS_A_NODE < len(cells) == len(set(cells))


def is_index(cell: str) -> bool:
    return _INDEX.fullmatch(cell.strip().casefold()) is not None


def _entity(given: dict[object, str], has_index: bool) -> Entity | None:
    uuid, host, name = map(given.get, (ColumnRole.UUID, ColumnRole.HOST, ColumnRole.NAME))
    entity = Entity(uuid=uuid, host=host, name=name)
    index = given.get(ColumnRole.INDEX)
    if ColumnRole.ENTITY in given and not _INDEX.fullmatch(given[ColumnRole.ENTITY].casefold()):
        return _dcgmi_entity(entity, f"{given[ColumnRole.ENTITY]} {index or ''}")
    index = given.get(ColumnRole.ENTITY, index)
    if index is None:
        if has_index and entity.uuid is None and ColumnRole.BUS not in given:
            raise CellError("the row does not say which GPU it is about")
        entity = entity._replace(label=given.get(ColumnRole.BUS))
    elif match := _INDEX.fullmatch(index.casefold()):
        entity = entity._replace(number=int(match[1]))
    elif index.upper().startswith(("GPU-", "MIG-")):
        entity = entity._replace(uuid=entity.uuid or index)
    else:
        entity = entity._replace(label=index)
    if ColumnRole.INSTANCE in given:
        match = _INDEX.fullmatch(given[ColumnRole.INSTANCE])
        if match is None:
            raise CellError(f"{quoted(given[ColumnRole.INSTANCE])} is not a GPU instance id")
        entity = entity._replace(instance=int(match[1]), profile=given.get(ColumnRole.MIG_PROFILE))
    return entity


def _dcgmi_entity(entity: Entity, text: str) -> Entity | None:
    match = _DCGMI_ENTITY.fullmatch(text.strip().casefold())
    if match and match[1] == "gpu":
        return entity._replace(number=int(match[2]))
    if match and match[1] == "gpu-i":
        return Entity(host=entity.host, instance=int(match[2]))
    if match and match[1] in _OTHER_ENTITIES:
        return None
    raise CellError(f"{quoted(text)} is not an entity such as GPU 0 or GPU-I 0")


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
    host = title_of(run, node) or None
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
