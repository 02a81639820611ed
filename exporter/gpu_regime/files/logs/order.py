"""Brings rows into time order in bounded memory, and joins those that come in pieces.

A file may be sorted by GPU, by metric or backwards, and may give one metric or one pod at a time.
"""

import heapq
import math
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count, groupby, islice, pairwise
from operator import attrgetter
from statistics import median_low
from typing import IO, Any, TypeAlias

from msgspec.structs import replace

from gpu_regime.collectors.dcgm.series import DcgmOwner
from gpu_regime.files.logs.rows import LOOKAHEAD_ROWS, NO_TIME, Entity, LogPass, Row, peeked

# A GPU's own time may go back this far, or two intervals, before the clock counts as set back.
LEAST_SET_BACK_SECONDS = 2.0
# An export that queries one metric after another stamps them seconds apart.
LONGEST_ROUND_SECONDS = 60.0
MOST_SERIES = 200_000

# The GPUs of one round are stamped within this time, in any order.
_ROUND_SECONDS = 0.4
_ROWS_IN_MEMORY = 20_000
_ROWS_A_BLOCK = 100
_MOST_PIECES_A_GPU = 100

_gpu_of = attrgetter("entity", "owners")
_Key: TypeAlias = Callable[[Row], object]
_Series: TypeAlias = tuple[Any, ...]  # a GPU, its owners and its figures
# How often the clock had been set back, the time, the row's place and line, its series and numbers.
_Item: TypeAlias = tuple[int, float, int, int, int, list[Any]]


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
    places: dict[_Series, int] = {}

    def items() -> Iterator[_Item]:
        resets, before = 0, 0.0
        for number, row in enumerate(rows):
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
            yield resets, time, number, row.line, place, [*row.numbers.values()]

    series: list[_Series] = []
    for _, time, _, line, place, numbers in _sorted(items(), reading):
        series = series or list(places)
        entity, owners, figures = series[place]
        yield Row(line, time, entity, dict(zip(figures, numbers, strict=True)), owners)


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


def _sorted(items: Iterator[_Item], reading: LogPass) -> Iterator[_Item]:
    """A merge sort, through a temporary file unless the items are few."""
    run = sorted(islice(items, _ROWS_IN_MEMORY))
    if len(run) < _ROWS_IN_MEMORY:
        yield from run
        return
    try:
        with tempfile.TemporaryFile() as file:
            ends = [0]
            while run:
                for at in range(0, len(run), _ROWS_A_BLOCK):
                    pickle.dump(run[at : at + _ROWS_A_BLOCK], file)
                last = run[-1]
                run.clear()
                run = sorted(islice(items, _ROWS_IN_MEMORY))
                if not run or run[0] < last:
                    ends.append(file.tell())
            yield from heapq.merge(*(_read_run(file, *span) for span in pairwise(ends)))
    except OSError as error:
        raise reading.error(
            None,
            f"its rows must be sorted by time in a temporary file: {error.strerror or error}; "
            "set TMPDIR to a folder with room for them",
        ) from None


def _read_run(file: IO[bytes], start: int, end: int) -> Iterator[_Item]:
    while start < end:
        file.seek(start)
        block = pickle.load(file)
        start = file.tell()
        yield from block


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
