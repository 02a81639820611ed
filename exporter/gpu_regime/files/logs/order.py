"""Brings rows into time order in bounded memory, and joins those that come in pieces.

A file may be sorted by GPU, by metric or backwards, and may give one metric or one pod at a time.
"""

import math
import pickle
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import count, groupby, islice, pairwise
from operator import attrgetter
from statistics import median_low
from typing import TypeAlias

from msgspec.structs import replace

from gpu_regime.collectors.dcgm.series import DcgmOwner
from gpu_regime.files.logs.cells import Figure
from gpu_regime.files.logs.rows import LOOKAHEAD_ROWS, NO_TIME, Entity, LogPass, Owners, Row, peeked

# A GPU's own time may go back this far, or two intervals, before the clock counts as set back.
LEAST_SET_BACK_SECONDS = 2.0
# An export that queries one metric after another stamps them seconds apart.
LONGEST_ROUND_SECONDS = 60.0
MOST_SERIES = 200_000

# The GPUs of one round are stamped within this time, in any order.
_ROUND_SECONDS = 0.4
_IN_ORDER = "SELECT * FROM log ORDER BY resets, time, rowid"
_MOST_PIECES_A_GPU = 100

_gpu_of = attrgetter("entity", "owners")
_Key: TypeAlias = Callable[[Row], object]


def series_key(piece: Row) -> object:
    """What a piece has in common with the next sample of the same metric."""
    return piece.entity, piece.owners, next(iter(piece.numbers)).title


def is_out_of_order(rows: Iterator[Row]) -> bool:
    """Whether time goes back, or in a log without times, each GPU has all its rows together."""
    first, rows = peeked(rows)
    if first and first[0].time is None:
        blocks = islice(groupby(row.entity for row in rows), LOOKAHEAD_ROWS)
        sizes = [(entity, sum(1 for _ in block)) for entity, block in blocks]
        return 1 < len(dict(sizes)) == len(sizes) and sizes[0][1] > 1
    latest = -math.inf
    times = (row.time for row in rows if row.time is not None)
    return any(time < (latest := max(latest, time)) - _ROUND_SECONDS for time in times)


def sorted_if_needed(
    rows: Iterator[Row], is_out_of_order_later: Callable[[], bool], reading: LogPass
) -> Iterator[Row]:
    """Most logs are in order, and pass straight through."""
    first, rows = peeked(rows)
    gpus = {row.entity for row in first if row.entity.is_named or row.entity.host}
    is_timed = first[0].time is not None
    may_hold_more = len(first) == LOOKAHEAD_ROWS and (bool(gpus) if is_timed else len(gpus) == 1)
    if not is_out_of_order(iter(first)) and not (may_hold_more and is_out_of_order_later()):
        return rows
    if is_timed:
        return in_time_order(rows, _gpu_of, reading)
    places: dict[Entity, Iterator[int]] = defaultdict(count)  # among each GPU's own rows
    by_place = (replace(row, time=next(places[row.entity])) for row in rows)
    return (replace(row, time=None) for row in in_time_order(by_place, _gpu_of, reading))


def in_time_order(rows: Iterator[Row], series_key: _Key, reading: LogPass) -> Iterator[Row]:
    """Where a series' own time goes back, its clock was set back, and those rows stay behind."""
    first, rows = peeked(rows)
    if not first or first[0].time is None:
        yield from rows
        return
    set_back = _set_back_seconds(first, series_key, reading)
    del first
    latest: dict[object, tuple[int, float]] = {}
    places: dict[tuple[Entity, Owners, tuple[Figure, ...]], int] = {}  # of each series

    def items() -> Iterator[tuple[int, float, int, int, bytes]]:
        resets, before = 0, 0.0
        for row in rows:
            if (time := row.time) is None:
                raise reading.error(row.line, NO_TIME)
            if own := latest.get(key := series_key(row)):
                resets = own[0] + (time < own[1] - set_back)
            elif time < before - set_back:
                resets = 0  # A new series that starts earlier begins the next block of the file.
            latest[key], before = (resets, time), time
            place = places.setdefault((row.entity, row.owners, (*row.numbers,)), len(places))
            if place == MOST_SERIES:
                raise reading.error(row.line, f"over the limit of {place:,} series; split the log")
            yield resets, time, row.line, place, pickle.dumps([*row.numbers.values()])

    try:
        # A database with no name stays in memory while it is small, and then in a temporary file.
        with closing(sqlite3.connect("", check_same_thread=False)) as store:
            store.execute("CREATE TABLE log (resets, time, line, series, numbers)")
            store.executemany("INSERT INTO log VALUES (?, ?, ?, ?, ?)", items())
            series = list(places)
            for _, time, line, place, numbers in store.execute(_IN_ORDER):
                entity, owners, figures = series[place]
                values = dict(zip(figures, pickle.loads(numbers), strict=True))
                yield Row(line, time, entity, values, owners)
    except sqlite3.OperationalError as error:
        cause = f"its rows must be sorted by time in a temporary file: {error}"
        raise reading.error(None, f"{cause}; set TMPDIR to a folder with room for them") from None


def _set_back_seconds(first: list[Row], series_key: _Key, reading: LogPass) -> float:
    """Infinite for a file whose rows are shuffled or newest first."""
    times: dict[object, list[float]] = {}
    for row in first:
        times.setdefault(series_key(row), []).append(row.time or 0.0)
    steps = [b - a for each in times.values() for a, b in pairwise(each) if a != b]
    back = sum(step < 0 for step in steps)
    if back and (back == len(steps) or back >= max(len(steps) / 3, 2)):
        if back < len(steps):
            reading.note_once("the rows were in no order, and were sorted by their time")
        return math.inf
    return max(LEAST_SET_BACK_SECONDS, 2 * median_low(map(abs, steps or [0.0])))


def gathered(pieces: Iterator[Row], reading: LogPass) -> Iterator[Row]:
    """The pieces come in time order. A GPU's figure that comes again starts the next round."""
    by_gpu: dict[Entity, list[Row]] = defaultdict(list)
    seen: set[tuple[Entity, str]] = set()
    start = 0.0
    for moment in _moments(pieces, reading):
        time = moment[0].time or 0.0
        arrived = {(piece.entity, figure.title) for piece in moment for figure in piece.numbers}
        if arrived & seen or not 0 <= time - start <= LONGEST_ROUND_SECONDS:
            yield from map(_joined, by_gpu.values())
            by_gpu, seen, start = defaultdict(list), set(), time
        seen |= arrived
        for piece in moment:
            by_gpu[piece.entity].append(piece)
        reading.limit_gpus(len(by_gpu), moment[0].line)
    yield from map(_joined, by_gpu.values())


def _moments(pieces: Iterator[Row], reading: LogPass) -> Iterator[list[Row]]:
    """The pieces of one time, up to the first whose series comes again."""
    for _, at_one_time in groupby(pieces, attrgetter("time")):
        moment: dict[object, Row] = {}
        for piece in at_one_time:
            if moment.setdefault(series := series_key(piece), piece) is not piece:
                yield list(moment.values())
                moment = {series: piece}
            reading.limit_gpus(len(moment) / _MOST_PIECES_A_GPU, piece.line)
        yield list(moment.values())


def _joined(pieces: list[Row]) -> Row:
    """A shared GPU has a series for each pod, and may have one with no pod, which is the GPU's.

    Without that one, the GPU was at least as busy as its busiest pod.
    """
    numbers: dict[object, float | None] = {}
    own: dict[object, float | None] = {}
    owners: list[DcgmOwner] = []
    for piece in pieces:
        if not piece.owners:
            own |= piece.numbers
            continue
        owners += piece.owners
        for figure, number in piece.numbers.items():
            if (most := numbers.get(figure)) is None or (number or 0.0) > most:
                numbers[figure] = number
    return replace(pieces[0], numbers=numbers | own, owners=tuple(dict.fromkeys(owners)))
