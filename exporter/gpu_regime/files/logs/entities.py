"""Which GPU or MIG instance a row is about, and who holds it."""

import re
from collections.abc import Iterable, Iterator

from gpu_regime.collectors.dcgm.series import owner_of
from gpu_regime.files.logs.cells import is_absent
from gpu_regime.files.logs.columns import OWNER_LABELS, Column, ColumnRole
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
_LONGEST_NAME = 200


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
        entity = row[2]
        if entity.instance is None:
            above[entity.host] = entity
        elif not entity.is_named:
            guess = entity._replace(number=entity.instance // _INSTANCES_PER_GPU)
            entity = above.get(entity.host, guess)._replace(instance=entity.instance)
        yield row if entity is row[2] else (*row[:2], entity, *row[3:])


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
