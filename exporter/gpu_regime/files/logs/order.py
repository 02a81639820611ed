"""Sorts rows by time in bounded memory, for files sorted by GPU, by metric or backwards."""

import heapq
import math
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby, islice, pairwise
from operator import itemgetter
from statistics import median_low
from typing import IO, Any, TypeAlias

from gpu_regime.files.logs.rows import LOOKAHEAD_ROWS, NO_TIME, LogPass, Row, peeked

# A GPU's own time may go back this far, or two intervals, before the clock counts as set back.
LEAST_SET_BACK_SECONDS = 2.0
MOST_SERIES = 200_000

# The GPUs of one round are stamped within this time, in any order.
_ROUND_SECONDS = 0.4
_ROWS_IN_MEMORY = 20_000
_ROWS_A_BLOCK = 100

_gpu_of = itemgetter(2, 4)  # with its owners
_Key: TypeAlias = Callable[[Row], object]
_Series: TypeAlias = tuple[Any, ...]  # a GPU, its owners and its figures
# How often the clock had been set back, the time, the row's place and line, its series and numbers.
_Item: TypeAlias = tuple[int, float, int, int, int, list[Any]]


def is_out_of_order(rows: Iterator[Row]) -> bool:
    """Whether time goes back, or in a log without times, each GPU has all its rows together."""
    first, rows = peeked(rows)
    if first and first[0][1] is None:
        blocks = islice(groupby(row[2] for row in rows), LOOKAHEAD_ROWS)
        sizes = [(entity, sum(1 for _ in block)) for entity, block in blocks]
        return 1 < len(dict(sizes)) == len(sizes) and sizes[0][1] > 1
    latest = -math.inf
    times = (row[1] for row in rows if row[1] is not None)
    return any(time < (latest := max(latest, time)) - _ROUND_SECONDS for time in times)


def sorted_if_needed(
    rows: Iterator[Row], is_out_of_order_later: Callable[[], bool], reading: LogPass
) -> Iterator[Row]:
    """Most logs are in order, and pass straight through."""
    first, rows = peeked(rows)
    gpus = {entity for _, _, entity, _, _ in first if entity.is_named or entity.host}
    is_timed = first[0][1] is not None
    may_hold_more = len(first) == LOOKAHEAD_ROWS and (bool(gpus) if is_timed else len(gpus) == 1)
    if not is_out_of_order(iter(first)) and not (may_hold_more and is_out_of_order_later()):
        return rows
    if is_timed:
        return in_time_order(rows, _gpu_of, reading)
    by_place = in_time_order(_timed_by_place(rows), _gpu_of, reading)
    return ((row[0], None, *row[2:]) for row in by_place)


def _timed_by_place(rows: Iterator[Row]) -> Iterator[Row]:
    counts: Counter[object] = Counter()
    for line, _, entity, numbers, owners in rows:
        counts[entity] += 1
        yield line, counts[entity], entity, numbers, owners


def in_time_order(rows: Iterator[Row], series_key: _Key, reading: LogPass) -> Iterator[Row]:
    """Where a series' own time goes back, its clock was set back, and those rows stay behind."""
    first, rows = peeked(rows)
    if not first or first[0][1] is None:
        yield from rows
        return
    set_back = _set_back_seconds(first, series_key, reading)
    latest: dict[object, tuple[int, float]] = {}
    places: dict[_Series, int] = {}

    def items() -> Iterator[_Item]:
        resets, before = 0, 0.0
        for count, row in enumerate(rows):
            line, time, entity, numbers, owners = row
            if time is None:
                raise reading.error(line, NO_TIME)
            if own := latest.get(key := series_key(row)):
                resets = own[0] + (time < own[1] - set_back)
            elif time < before - set_back:
                resets = 0  # A new series that starts earlier begins the next block of the file.
            latest[key], before = (resets, time), time
            place = places.setdefault((entity, owners, tuple(numbers)), len(places))
            if place == MOST_SERIES:
                raise reading.error(line, f"over the limit of {place:,} series; split the log")
            yield resets, time, count, line, place, [*numbers.values()]

    series: list[_Series] = []
    for _, time, _, line, place, numbers in _sorted(items(), reading):
        series = series or list(places)
        entity, owners, figures = series[place]
        yield line, time, entity, dict(zip(figures, numbers, strict=True)), owners


def _set_back_seconds(first: list[Row], series_key: _Key, reading: LogPass) -> float:
    """Infinite for a file whose rows are shuffled or newest first."""
    times: dict[object, list[float]] = {}
    for row in first:
        times.setdefault(series_key(row), []).append(row[1] or 0.0)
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
