"""Turns the cells of a table's line into rows, for each of the three shapes that a table has."""

from collections.abc import Sequence
from typing import TypeAlias

from gpu_regime.files.logs.cells import CellError, Memo, number
from gpu_regime.files.logs.columns import (
    Column,
    ColumnRole,
    column_of,
    is_from_dmon,
    plain_name,
)
from gpu_regime.files.logs.dates import DateLines
from gpu_regime.files.logs.entities import (
    IDENTITY,
    INSTANCES_PER_GPU,
    identify,
    is_index,
    may_count_rows,
)
from gpu_regime.files.logs.header import Header
from gpu_regime.files.logs.row_figures import RowFigures, picker
from gpu_regime.files.logs.rows import (
    MOST_GPUS_A_NODE,
    THROTTLE,
    Entity,
    LogPass,
    Owners,
    Row,
    TextRow,
    quoted,
)
from gpu_regime.files.logs.series_labels import (
    LogSeries,
    labels_in,
    on_host,
    series_of,
    wide_titles,
)
from gpu_regime.files.logs.timestamps import TimeParser, are_dated

_Cells: TypeAlias = Sequence[str]
_MOSTLY = 0.5
# What Grafana and pandas write where a series has no point at another series' time.
_PADDING = frozenset({"", "undefined", "null", "NaN", "nan"})


class _RowParser:
    """Reads when and who. `rows` raises CellError, and `host` is the line's prefix."""

    def __init__(self, header: Header, first_rows: list[list[str]], dates: DateLines) -> None:
        self._columns = columns = header.columns
        places = _time_places(header) or _dated_place(header, first_rows)
        self.has_times = bool(places)
        self._time_place = places[0] if len(places) == 1 else None
        self._dates = dates
        self._pick_time = picker(places)
        stamps = [" ".join(self._pick_time(cells)) for cells in first_rows]
        self._times = TimeParser(columns[places[-1]] if places else None, stamps, dates.reading)
        self._identity = [
            place
            for place, column in enumerate(columns)
            if column.meaning in IDENTITY
            and not (may_count_rows(column) and _counts_rows([row[place] for row in first_rows]))
        ]

    def _time(self, cells: _Cells) -> float | None:
        if self._time_place is not None:
            return self._times.parse(cells[self._time_place])
        if self.has_times:
            return self._times.parse(" ".join(self._pick_time(cells)))
        return self._dates.time

    def _titled(self, identity: _Cells) -> list[tuple[Column, str]]:
        return [
            (self._columns[at], cell) for at, cell in zip(self._identity, identity, strict=False)
        ]


class PlainRows(_RowParser):
    """A row for each GPU and time."""

    def __init__(
        self, header: Header, first_rows: list[list[str]], dates: DateLines, reading: LogPass
    ) -> None:
        super().__init__(header, first_rows, dates)
        self._from_gpm = is_from_dmon(header.columns)
        self._figures = RowFigures(header.columns, first_rows, reading)
        self._pick_identity = picker(self._identity)
        self._entities = Memo(self._identify)
        self._parents: dict[str, Entity] = {}
        self._numbers = [
            at
            for at, place in enumerate(self._identity)
            if header.columns[place].meaning is ColumnRole.INDEX
            and sum(is_index(row[place]) for row in first_rows) > _MOSTLY * len(first_rows)
        ][:1]

    def rows(self, line: int, cells: _Cells, host: str) -> Sequence[Row]:
        found = self._entities[self._pick_identity(cells), host]
        if found is None:
            return ()
        entity, owners = found
        time = self._time(cells) if self.has_times else self._dates.time
        values = self._figures.of(cells)
        if entity.instance is None:
            self._parents[host] = entity
        elif not entity.is_named:  # dcgmi lists a MIG instance under its GPU
            guess = entity._replace(number=entity.instance // INSTANCES_PER_GPU)
            entity = self._parents.get(host, guess)._replace(instance=entity.instance)
        return ((line, time, entity, values, owners),)

    def _identify(self, key: tuple[_Cells, str]) -> tuple[Entity, Owners] | None:
        self._times.expect_new_series()
        found = identify(self._titled(key[0]), key[1])
        if found is None:
            return None
        # Other output that ran into a row's first cell must not pass for one more GPU.
        for at in self._numbers:
            if found[0].label == key[0][at].strip():
                raise CellError(f"{quoted(key[0][at])} is not a GPU's index")
        return found[0]._replace(from_gpm=self._from_gpm), found[1]


class WideRows(_RowParser):
    """A row for each time, with a set of columns for each GPU."""

    def __init__(self, header: Header, first_rows: list[list[str]], dates: DateLines) -> None:
        super().__init__(header, first_rows, dates)
        self._identity = [
            at for at in self._identity if self._columns[at].meaning is not ColumnRole.INDEX
        ]
        self._pick_identity = picker(self._identity)
        self._gpus: dict[tuple[Entity, Owners], dict[str, int]] = {}
        for place, (entity, owners, column) in wide_titles(header.columns).items():
            if self._gpus.setdefault((entity, owners), {}).setdefault(column.title, place) != place:
                raise CellError(
                    f"{quoted(header.columns[place].title)} is the second column of one GPU's "
                    f"{quoted(column.title)}; put the host or the UUID in the titles"
                )
        self._on_hosts = Memo(self._on_host)
        self._numbers = Memo(number)

    def rows(self, line: int, cells: _Cells, host: str) -> Sequence[TextRow]:
        found = []
        for entity, owners, places in self._on_hosts[self._pick_identity(cells), host]:
            texts = {
                title: cells[at]
                for title, at in places.items()
                if cells[at].strip() not in _PADDING
            }
            if texts:
                found.append((entity, texts, owners))
        if found:
            self._numbers[next(iter(found[0][1].values()))]  # raises for a line that is no row
        time = self._time(cells)
        return [(line, time, entity, texts, owners) for entity, texts, owners in found]

    def _on_host(self, key: tuple[_Cells, str]) -> list[tuple[Entity, Owners, dict[str, int]]]:
        row = identify(self._titled(key[0]), key[1])
        return [
            (on_host(entity, row), owners or (row[1] if row else ()), places)
            for (entity, owners), places in self._gpus.items()
        ]


class LongRows(_RowParser):
    """A row for each GPU, time and metric."""

    def __init__(self, header: Header, first_rows: list[list[str]], dates: DateLines) -> None:
        super().__init__(header, first_rows, dates)
        places: dict[object, int] = {}
        for place, column in enumerate(header.columns):
            places.setdefault(
                ColumnRole.METRIC if "__name__" in column.title else column.meaning, place
            )
        if ColumnRole.METRIC not in places and ColumnRole.NAME in places:
            places[ColumnRole.METRIC] = places[ColumnRole.NAME]
        self._identity = [at for at in self._identity if at != places.get(ColumnRole.METRIC)]
        self._value = places[ColumnRole.VALUE]
        self._roles = [
            role
            for role in (ColumnRole.METRIC, ColumnRole.UNIT, ColumnRole.LABELS)
            if role in places
        ]
        self._pick_series = picker([*(places[role] for role in self._roles), *self._identity])
        self.unread = ""  # the first metric that we do not read
        self._series = Memo(self._series_of, size=1 << 14)
        self._numbers = Memo(number)

    def rows(self, line: int, cells: _Cells, host: str) -> Sequence[TextRow]:
        series = self._series[self._pick_series(cells), host]
        if series is None:
            return ()
        if series.column.meaning is not THROTTLE:
            self._numbers[cells[self._value]]  # raises for a line that is no row
        texts = {series.column.title: cells[self._value]}
        return ((line, self._time(cells), series.entity, texts, series.owners),)

    def _series_of(self, key: tuple[_Cells, str]) -> LogSeries | None:
        self._times.expect_new_series()
        given = dict(zip(self._roles, key[0], strict=False))
        labels = labels_in(given.get(ColumnRole.LABELS, ""))
        name = given.get(ColumnRole.METRIC, "").strip() or labels.get("__name__", "")
        cells = self._titled(key[0][len(self._roles) :])
        cells += [(column_of(label), text) for label, text in labels.items() if label != "__name__"]
        series = series_of(name, cells, key[1])
        if series is None:
            self.unread = self.unread or name
        elif not series.column.unit and (unit := given.get(ColumnRole.UNIT, "").strip()):
            return series._replace(column=column_of(f"{series.column.title} [{unit}]"))
        return series


def _counts_rows(cells: list[str]) -> bool:
    """No node has this many GPUs, each logged once."""
    return len(cells) > MOST_GPUS_A_NODE and len(set(cells)) == len(cells)


def _time_places(header: Header) -> list[int]:
    if header.stamp_cells:
        return list(range(header.stamp_cells))
    first: dict[object, int] = {}
    for place, column in enumerate(header.columns):
        first.setdefault(column.meaning, place)
    if ColumnRole.TIME in first:
        dated = (
            ColumnRole.DATE in first
            and plain_name(header.columns[first[ColumnRole.TIME]]) == "time"
        )
        return (
            [first[ColumnRole.DATE], first[ColumnRole.TIME]] if dated else [first[ColumnRole.TIME]]
        )
    return [first[role] for role in (ColumnRole.ELAPSED, ColumnRole.DATE) if role in first][:1]


def _dated_place(header: Header, first_rows: list[list[str]]) -> list[int]:
    """The one column of dates and times, under a title such as created_at."""
    places = [
        place
        for place, column in enumerate(header.columns)
        if column.meaning is None and are_dated([cells[place] for cells in first_rows])
    ]
    return places if len(places) == 1 else []
