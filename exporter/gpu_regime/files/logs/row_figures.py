"""Reads the figures in one GPU's cells, whatever form of log they came from."""

from collections.abc import Callable, Sequence
from operator import call, itemgetter

from gpu_regime.collectors.dcgm.units import ONLY_SINCE_4_9, TWO_UNITS, busy_ratio_of
from gpu_regime.core.readings import Values
from gpu_regime.core.signals import Signal
from gpu_regime.files.logs.cells import CellError, FigureParser, Memo, Scale, size
from gpu_regime.files.logs.columns import Column
from gpu_regime.files.logs.memory_in_use import (
    LateCapacityCheck,
    needs_late_check,
    note_capacity,
    why_not_traffic,
)
from gpu_regime.files.logs.rows import COUNTERS, GPU_BUSY, MEMORY_BUSY, THROTTLE, LogPass, quoted

# Of the first rows' cells. With more, remembering each cell's figure costs more than it saves.
_MOST_DISTINCT_CELLS = 1200


class RowFigures:
    """The first rows settle each column's unit, and whether it means what its title says."""

    def __init__(
        self, columns: list[Column], first_rows: Sequence[Sequence[str]], reading: LogPass
    ) -> None:
        signals = _signals(columns, first_rows, reading)
        titles = [column.title.upper() for column in columns]
        self._two_units = _TwoUnits(titles, first_rows) if TWO_UNITS in titles else None
        if self._two_units:
            del signals[titles.index(TWO_UNITS)]
        counters, utilisation = Scale(reading, "counters", 1), Scale(reading, "utilisation", 100)
        seen: dict[Scale, list[float]] = {counters: [], utilisation: []}
        self._parsers: list[Callable[[str], float | None]] = []
        for place, signal in signals.items():
            scale = counters if signal in COUNTERS else utilisation
            parser = FigureParser(columns[place], signal, scale, reading)
            cells = [row[place] for row in first_rows]
            seen[scale] += parser.unscaled(cells)
            repeats = len(set(cells)) <= _MOST_DISTINCT_CELLS
            self._parsers.append(Memo(parser.parser()).__getitem__ if repeats else parser.parser())
        for scale, values in seen.items():
            scale.learn(values)
        self._pick = picker(list(signals))
        self._names = [signal.name for signal in signals.values()]
        self._late_checks = [
            LateCapacityCheck(place, columns, reading)
            for place, signal in signals.items()
            if signal is MEMORY_BUSY and needs_late_check(place, columns, first_rows)
        ][:1]
        is_checked = self._late_checks or self._two_units
        self._is_simple = len(set(self._names)) == len(self._names) and not is_checked

    def of(self, cells: Sequence[str]) -> Values:
        """Raises CellError."""
        pairs = zip(self._names, map(call, self._parsers, self._pick(cells)))  # noqa: B905 (it is slower)
        if self._is_simple:
            return dict(pairs)
        # Throttling has a column for each reason. Of two kinds of power draw, the first is read.
        values: dict[str, float | None] = {}
        for name, value in pairs:
            earlier = values.get(name)
            if earlier is None:
                values[name] = value
            elif value and name == THROTTLE.name:
                values[name] = int(earlier) | int(value)
        for check in self._late_checks:
            values[MEMORY_BUSY.name] = check.checked(values[MEMORY_BUSY.name], cells)
        if self._two_units and values.get(GPU_BUSY.name) is None:
            values[GPU_BUSY.name] = self._two_units.busy_ratio(cells, values)
        return values


class _TwoUnits:
    """Reads DCGM_FI_DEV_GPU_UTIL_RATIO, which holds percent or a ratio depending on the release."""

    def __init__(self, titles: list[str], first_rows: Sequence[Sequence[str]]) -> None:
        self._place = titles.index(TWO_UNITS)
        self._signs = [place for place, title in enumerate(titles) if title in ONLY_SINCE_4_9]
        self._sizes = Memo(size)
        seen = {self._sizes[cells[self._place]] for cells in first_rows}
        has_percent = any(1 < each <= 100 for each in seen)
        self._one_is_full = not has_percent and any(0 < each < 1 for each in seen)

    def busy_ratio(self, cells: Sequence[str], beside: Values) -> float | None:
        cell = cells[self._place]
        figure = self._sizes[cell]
        if "%" in cell:
            return GPU_BUSY.valid(figure / 100)
        is_ratio = any(self._sizes[cells[place]] >= 0 for place in self._signs)
        return busy_ratio_of(figure, beside, is_ratio or (figure == 1 and self._one_is_full))


def picker(places: list[int]) -> Callable[[Sequence[str]], Sequence[str]]:
    if len(places) > 1:
        return itemgetter(*places)
    if places:
        place = places[0]
        return lambda cells: (cells[place],)
    return lambda cells: ()


def _signals(
    columns: list[Column], first_rows: Sequence[Sequence[str]], reading: LogPass
) -> dict[int, Signal]:
    signals = {}
    titles = set()
    for place, column in enumerate(columns):
        if not isinstance(column.meaning, Signal):
            continue
        title = quoted(column.title)
        if column.title in titles:
            raise CellError(
                f"{title} heads two columns; put each GPU's number in its titles, as in gpu0_util"
            )
        titles.add(column.title)
        if column.meaning is MEMORY_BUSY and (why := why_not_traffic(place, columns, first_rows)):
            note_capacity(column, why, reading)
        else:
            signals[place] = column.meaning
    return signals
