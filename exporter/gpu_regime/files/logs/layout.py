"""Which of a line's cells are the time, name the GPUs, and hold each GPU's figures."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import TypeAlias

from gpu_regime.core.signals import Signal
from gpu_regime.files.logs import entities
from gpu_regime.files.logs.cells import Figure, new_figures
from gpu_regime.files.logs.columns import IDENTITY, Column, ColumnRole, column_of, is_from_dmon
from gpu_regime.files.logs.entities import LogSeries, is_index, numbers_rows
from gpu_regime.files.logs.header import Header, Shape
from gpu_regime.files.logs.lines import FilePass
from gpu_regime.files.logs.rows import CellError, Entity, Owners, Row, quoted
from gpu_regime.files.logs.timestamps import TimeParser, are_dated

# A figure, the place of its cell, and how to read that.
_Cell: TypeAlias = tuple[Figure, int, Callable[[str], float | None]]
# A GPU of a line, who holds it, and its cells.
_Gpu: TypeAlias = tuple[Entity, Owners, list[_Cell]]
# What Grafana and pandas write where a series has no point at another series' time.
_PADDING = frozenset({"", "undefined", "null", "NaN", "nan"})
_NAMES_THE_METRIC = (ColumnRole.METRIC, ColumnRole.UNIT, ColumnRole.LABELS)
# Of the first rows. With more different cells, remembering their numbers costs more than it saves.
_MOST_CELLS_REMEMBERED = 1200
_GPUS_KEPT = 1 << 14


class Layout:
    """The lines under one header. This and `rows` raise CellError."""

    def __init__(self, header: Header, first_rows: list[list[str]], reading: FilePass) -> None:
        self._columns = columns = header.columns
        self._shape, self._reading = header.shape, reading
        self._is_wide = header.shape is Shape.WIDE
        self._figure_of = new_figures(reading)
        self._series = _series_by_place(header)
        by_place = enumerate(zip(*first_rows, strict=True))
        self._varied = {at for at, cells in by_place if len(set(cells)) > _MOST_CELLS_REMEMBERED}

        times = _time_places(header, first_rows)
        self.has_times = bool(times)
        pick = _picker(times)
        self._stamp = itemgetter(*times) if len(times) == 1 else lambda cells: " ".join(pick(cells))
        stamps = [*map(self._stamp, first_rows)]
        self._times = TimeParser(columns[times[-1]] if times else None, stamps, reading)

        roles = IDENTITY.union(_NAMES_THE_METRIC if header.shape is Shape.LONG else ())
        self._key = [
            place
            for place, column in enumerate(columns)
            if column.meaning in roles
            and not (self._is_wide and column.meaning is ColumnRole.INDEX)
            and not numbers_rows(column, [row[place] for row in first_rows])
        ]
        self._pick_key = _picker(self._key)
        self._gpus = lru_cache(_GPUS_KEPT)(self._gpus_of)
        self._is_numbered = any(
            columns[at].meaning is ColumnRole.INDEX
            and 2 * sum(is_index(row[at]) for row in first_rows) > len(first_rows)
            for at in self._key
        )

    def rows(self, line: int, cells: list[str], host: str) -> list[Row]:
        if not (gpus := self._gpus(self._pick_key(cells), host)):
            return []
        time = self._times.parse(self._stamp(cells)) if self.has_times else self._reading.date()
        rows, is_wide = [], self._is_wide
        for entity, owners, places in gpus:
            numbers = {}
            for figure, at, read in places:
                if not (is_wide and cells[at].strip() in _PADDING):
                    numbers[figure] = read(cells[at])
            if numbers:
                rows.append(Row(line, time, entity, numbers, owners))
        return rows

    def _gpus_of(self, key: Sequence[str], host: str) -> list[_Gpu]:
        """From the cells that name something, and the line's prefix."""
        self._times.clock.may_start_again = True
        cells = [*zip((self._columns[at] for at in self._key), key, strict=True)]
        gpus: dict[tuple[Entity, Owners], list[_Cell]] = {}
        for place, (entity, owners, column) in self._series_of(cells, host).items():
            figure = self._figure_of(column)
            read = figure.parse if place in self._varied else figure.read
            gpus.setdefault((entity, owners), []).append((figure, place, read))
        return [(*gpu, places) for gpu, places in gpus.items()]

    def _series_of(self, cells: list[tuple[Column, str]], host: str) -> dict[int, LogSeries]:
        if self._shape is Shape.LONG:
            return self._named_in(cells, host)
        found = entities.identify(cells, host)
        if self._is_wide:
            return {at: entities.on_host(each, found) for at, each in self._series.items()}
        if found is None:
            return {}
        entity, owners = found
        # Other output that ran into a row's first cell must not pass for one more GPU.
        if self._is_numbered and entity.label:
            raise CellError(f"{quoted(entity.label)} is not a GPU's index")
        entity = entity._replace(from_gpm=is_from_dmon(self._columns))
        return {at: LogSeries(entity, owners, each.column) for at, each in self._series.items()}

    def _named_in(self, cells: list[tuple[Column, str]], host: str) -> dict[int, LogSeries]:
        """The one series of a row that names its metric."""
        given = {column.meaning: cell.strip() for column, cell in reversed(cells)}
        labels = entities.labels_in(given.get(ColumnRole.LABELS, ""))
        name = given.get(ColumnRole.METRIC) or labels.get("__name__", "")
        if (series := entities.series_of(name, labels, host, cells)) is None:
            self._reading.unread = self._reading.unread or name
            return {}
        if not series.column.unit and (unit := given.get(ColumnRole.UNIT)):
            series = series._replace(column=column_of(f"{series.column.title} [{unit}]"))
        return {[each.meaning for each in self._columns].index(ColumnRole.VALUE): series}


def _series_by_place(header: Header) -> dict[int, LogSeries]:
    columns = header.columns
    if header.shape is Shape.WIDE:
        series = entities.wide_titles(columns)
    else:
        series = {at: LogSeries(Entity(), (), c) for at, c in enumerate(columns) if c.is_figure}
    firsts: dict[LogSeries, int] = {}
    for place, each in series.items():
        if firsts.setdefault(each, place) != place and isinstance(each.column.meaning, Signal):
            cause = "heads two columns; put each GPU's number in its titles, as in gpu0_util"
            if header.shape is Shape.WIDE:
                cause = "is the second column of one GPU's metric; put the host in the titles"
            raise CellError(f"{quoted(columns[place].title)} {cause}")
    return series


def _picker(places: list[int]) -> Callable[[list[str]], Sequence[str]]:
    if len(places) > 1:
        return itemgetter(*places)
    return (lambda cells: (cells[places[0]],)) if places else lambda _: ()


def _time_places(header: Header, first_rows: list[list[str]]) -> list[int]:
    if header.stamp_cells:
        return list(range(header.stamp_cells))
    columns = header.columns
    first = {column.meaning: at for at, column in reversed([*enumerate(columns)])}
    time, date = first.get(ColumnRole.TIME), first.get(ColumnRole.DATE)
    if time is not None and date is not None and columns[time].name == "time":
        return [date, time]
    titled = [at for at in (time, first.get(ColumnRole.ELAPSED), date) if at is not None]
    if titled:
        return titled[:1]
    # The one column of dates with times will do, under a title such as created_at.
    unknown = (at for at, column in enumerate(columns) if column.meaning is None)
    dated = [at for at in unknown if are_dated([cells[at] for cells in first_rows])]
    return dated if len(dated) == 1 else []
