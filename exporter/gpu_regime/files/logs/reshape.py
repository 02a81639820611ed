"""Turns long and wide forms into one row for each GPU and time.

A reader of such a form only says, of each piece of text that it finds, which GPU and time it
belongs to and what its title is. The pieces may come in any order.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from gpu_regime.files.logs.cells import CellError, size
from gpu_regime.files.logs.columns import column_of
from gpu_regime.files.logs.order import in_time_order
from gpu_regime.files.logs.row_figures import RowFigures
from gpu_regime.files.logs.rows import (
    LOOKAHEAD_ROWS,
    MOST_GPUS,
    TOO_MANY_GPUS,
    Entity,
    Figure,
    LogPass,
    Owners,
    Row,
    RowOf,
    TextRow,
)

MOST_TITLES = 200
# An export that queries one metric after another stamps them seconds apart.
LONGEST_ROUND_SECONDS = 60.0
_MOST_PIECES_AT_ONCE = 100 * MOST_GPUS

_Gathered = dict[Entity, tuple[int, float | None, Entity, dict[str, Figure], Owners]]


def rows_from(pieces: Iterator[TextRow], reading: LogPass) -> Iterator[Row]:
    return _parsed(gathered(in_time_order(pieces, reading), reading), reading)


def gathered(pieces: Iterator[RowOf[Figure]], reading: LogPass) -> Iterator[RowOf[Figure]]:
    """Joins pieces in time order. A GPU's figure that comes again starts the next round."""
    rows: _Gathered[Figure] = {}
    start = 0.0
    for moment in _moments(pieces, reading):
        arrived = _by_gpu(moment)
        time = moment[0][1] or 0.0
        if not 0 <= time - start <= LONGEST_ROUND_SECONDS or any(
            entity in rows and not rows[entity][3].keys().isdisjoint(row[3])
            for entity, row in arrived.items()
        ):
            yield from rows.values()
            rows, start = arrived, time
            continue
        for entity, row in arrived.items():
            if (earlier := rows.setdefault(entity, row)) is not row:
                earlier[3].update(row[3])
                rows[entity] = (*earlier[:4], earlier[4] or row[4])
        if len(rows) > MOST_GPUS:
            raise reading.error(moment[0][0], TOO_MANY_GPUS)
    yield from rows.values()


def _moments(pieces: Iterator[RowOf[Figure]], reading: LogPass) -> Iterator[list[RowOf[Figure]]]:
    """The pieces of one time, or in a log without times, up to the first that comes again."""
    moment: list[RowOf[Figure]] = []
    seen: set[object] = set()
    at: float | None = None
    for piece in pieces:
        series = (piece[2], piece[4], *piece[3])
        if moment and (piece[1] != at or series in seen):
            yield moment
            moment, seen = [], set()
        at = piece[1]
        moment.append(piece)
        seen.add(series)
        if len(moment) > _MOST_PIECES_AT_ONCE:
            raise reading.error(piece[0], TOO_MANY_GPUS)
    if moment:
        yield moment


def _by_gpu(moment: list[RowOf[Figure]]) -> _Gathered[Figure]:
    """A shared GPU has a series for each pod, and may have one with no pod, which is the GPU's.

    Without that one, the GPU was at least as busy as its busiest pod.
    """
    rows: _Gathered[Figure] = {}
    for line, time, entity, figures, owners in moment:
        row = rows.get(entity)
        if row is None:
            rows[entity] = (line, time, entity, dict(figures), owners)
        elif not owners:
            row[3].update(figures)
        else:
            for title, figure in figures.items():
                if title not in row[3] or _is_more(figure, row[3][title]):
                    row[3][title] = figure
            if owners != row[4]:
                rows[entity] = (*row[:4], tuple(dict.fromkeys(row[4] + owners)))
    for _, _, entity, figures, owners in moment:
        if not owners and rows[entity][4]:
            rows[entity][3].update(figures)
    return rows


def _is_more(figure: object, other: object) -> bool:
    value = size(str(figure))
    return value >= 0 and not value <= size(str(other))


def _parsed(rows: Iterator[TextRow], reading: LogPass) -> Iterator[Row]:
    first = list(islice(rows, LOOKAHEAD_ROWS))
    blank = dict.fromkeys((title for row in first for title in row[3]), "")
    figures = None
    for row in chain(first, rows):
        line, time, entity, texts, owners = row
        cells = {**blank, **texts}
        if len(cells) > MOST_TITLES:
            raise reading.error(line, f"over the limit of {MOST_TITLES} different metrics")
        try:
            if figures is None or len(cells) > len(blank):
                blank = dict.fromkeys(cells, "")
                figures = _figures(blank, [*first, row], reading)
            values = figures.of([*cells.values()])
        except CellError as error:
            raise reading.error(line, str(error)) from None
        yield line, time, entity, values, owners


def _figures(titles: Iterable[str], rows: list[TextRow], reading: LogPass) -> RowFigures:
    cells = [[row[3].get(title, "") for title in titles] for row in rows]
    return RowFigures([*map(column_of, titles)], cells, reading)
