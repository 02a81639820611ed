"""Which of a line's cells are the time, name the GPUs, and hold each GPU's figures."""

from functools import lru_cache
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

# A GPU of a line, who holds it, and its figures by the places of their cells.
_Gpu: TypeAlias = tuple[Entity, Owners, dict[int, Figure]]
# What Grafana and pandas write where a series has no point at another series' time.
_PADDING = frozenset({"", "undefined", "null", "NaN", "nan"})
_NAMES_THE_METRIC = (ColumnRole.METRIC, ColumnRole.UNIT, ColumnRole.LABELS)
_GPUS_KEPT = 1 << 14


class Layout:
    """The lines under one header. This and `rows` raise CellError."""

    def __init__(self, header: Header, first_rows: list[list[str]], reading: FilePass) -> None:
        self._columns = columns = header.columns
        self._shape, self._reading = header.shape, reading
        self._is_wide = header.shape is Shape.WIDE
        self._figure_of = new_figures(reading)
        self._series = _series_by_place(header)
        self.time_places = times = _time_places(header, first_rows)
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
        self._gpus = lru_cache(_GPUS_KEPT)(self._gpus_of)
        self._is_numbered = any(
            columns[at].meaning is ColumnRole.INDEX
            and 2 * sum(is_index(row[at]) for row in first_rows) > len(first_rows)
            for at in self._key
        )

    def rows(self, line: int, cells: list[str], host: str) -> list[Row]:
        if not (gpus := self._gpus(host, *[cells[at] for at in self._key])):
            return []
        time = self._times.parse(self._stamp(cells)) if self.time_places else self._reading.date()
        rows = []
        for entity, owners, figures in gpus:
            numbers = {}
            for at, figure in figures.items():
                if not (self._is_wide and cells[at].strip() in _PADDING):
                    numbers[figure] = figure.read(cells[at])
            if numbers:
                rows.append(Row(line, time, entity, numbers, owners))
        return rows

    def _stamp(self, cells: list[str]) -> str:
        return " ".join([cells[at] for at in self.time_places])

    def _gpus_of(self, host: str, *key: str) -> list[_Gpu]:
        """From the line's prefix, and its cells that name something."""
        self._times.clock.may_start_again = True
        cells = [*zip((self._columns[at] for at in self._key), key, strict=True)]
        gpus: dict[tuple[Entity, Owners], dict[int, Figure]] = {}
        for place, (entity, owners, column) in self._series_of(cells, host).items():
            gpus.setdefault((entity, owners), {})[place] = self._figure_of(column)
        return [(*gpu, figures) for gpu, figures in gpus.items()]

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
