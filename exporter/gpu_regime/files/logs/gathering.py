"""Joins the pieces of a row, from forms that give one metric or one pod at a time."""

from collections import defaultdict
from collections.abc import Iterator

from gpu_regime.files.logs.rows import Entity, LogPass, Row

# An export that queries one metric after another stamps them seconds apart.
LONGEST_ROUND_SECONDS = 60.0
_MOST_PIECES_A_GPU = 100


def series_key(piece: Row) -> object:
    """What a piece has in common with the next sample of the same metric."""
    return piece[2], piece[4], next(iter(piece[3])).title


def gathered(pieces: Iterator[Row], reading: LogPass) -> Iterator[Row]:
    """The pieces come in time order. A GPU's figure that comes again starts the next round."""
    by_gpu: dict[Entity, list[Row]] = defaultdict(list)
    seen: set[tuple[Entity, str]] = set()
    start = 0.0
    for moment in _moments(pieces, reading):
        time = moment[0][1] or 0.0
        arrived = {(piece[2], figure.title) for piece in moment for figure in piece[3]}
        if arrived & seen or not 0 <= time - start <= LONGEST_ROUND_SECONDS:
            yield from map(_joined, by_gpu.values())
            by_gpu, seen, start = defaultdict(list), set(), time
        seen |= arrived
        for piece in moment:
            by_gpu[piece[2]].append(piece)
        reading.limit_gpus(len(by_gpu), moment[0][0])
    yield from map(_joined, by_gpu.values())


def _moments(pieces: Iterator[Row], reading: LogPass) -> Iterator[list[Row]]:
    """The pieces of one time, up to the first whose series comes again."""
    moment: dict[object, Row] = {}
    at: float | None = None
    for piece in pieces:
        series = series_key(piece)
        if moment and (piece[1] != at or series in moment):
            yield list(moment.values())
            moment = {}
        at, moment[series] = piece[1], piece
        reading.limit_gpus(len(moment) / _MOST_PIECES_A_GPU, piece[0])
    if moment:
        yield list(moment.values())


def _joined(pieces: list[Row]) -> Row:
    """A shared GPU has a series for each pod, and may have one with no pod, which is the GPU's.

    Without that one, the GPU was at least as busy as its busiest pod.
    """
    numbers: dict[object, float | None] = {}
    own: dict[object, float | None] = {}
    for _, _, _, each, owners in pieces:
        if not owners:
            own |= each
            continue
        for figure, number in each.items():
            if (most := numbers.get(figure)) is None or (number or 0.0) > most:
                numbers[figure] = number
    owners = tuple(dict.fromkeys(owner for piece in pieces for owner in piece[4]))
    return *pieces[0][:3], numbers | own, owners
