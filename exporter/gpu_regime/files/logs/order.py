"""Sorts rows by time in bounded memory, for files sorted by GPU, by metric or backwards."""

import heapq
import marshal
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, islice
from statistics import median_low
from typing import IO, Any, TypeAlias

from gpu_regime.files.logs.rows import (
    LOOKAHEAD_ROWS,
    MOST_GPUS,
    NO_TIME,
    Entity,
    Figure,
    LogPass,
    Owners,
    Row,
    RowOf,
)

# A GPU's own time may go back this far, or two intervals, before the clock counts as set back.
LEAST_SET_BACK_SECONDS = 2.0
MOST_SERIES = 200_000

# The GPUs of one round are stamped within this time, in any order.
_ROUND_SECONDS = 0.4
_ROWS_IN_MEMORY = 20_000
_ROWS_A_BLOCK = 100
_SIZE_BYTES = 4

_Series: TypeAlias = tuple[Entity, Owners, tuple[str, ...]]
# How often the clock had been set back, the time, the row's place and line, its series and figures.
_Item: TypeAlias = tuple[int, float, int, int, int, list[Any]]


def is_out_of_order(rows: Iterable[Row]) -> bool:
    """Whether time goes back, or in a log without times, each GPU has all its rows together."""
    rows = iter(rows)
    first = next(rows, None)
    if first is None:
        return False
    if first[1] is None:
        blocks = groupby(chain([first], rows), key=lambda row: row[2])
        sizes = [(entity, sum(1 for _ in block)) for entity, block in islice(blocks, MOST_GPUS + 1)]
        return 1 < len(dict(sizes)) == len(sizes) and sizes[0][1] > 1
    latest = first[1]
    for _, time, _, _, _ in rows:
        if time is not None and time < (latest := max(latest, time)) - _ROUND_SECONDS:
            return True
    return False


def sorted_if_needed(
    rows: Iterator[Row], is_out_of_order_later: Callable[[], bool], reading: LogPass
) -> Iterator[Row]:
    """Most logs are in order, and pass straight through."""
    first = list(islice(rows, LOOKAHEAD_ROWS))
    gpus = {entity for _, _, entity, _, _ in first if entity.is_named or entity.host}
    is_timed = bool(first) and first[0][1] is not None
    may_hold_more = len(first) == LOOKAHEAD_ROWS and (bool(gpus) if is_timed else len(gpus) == 1)
    rows = chain(first, rows)
    if not is_out_of_order(first) and not (may_hold_more and is_out_of_order_later()):
        return rows
    if is_timed:
        return in_time_order(rows, reading)
    return ((row[0], None, *row[2:]) for row in in_time_order(_timed_by_place(rows), reading))


def _timed_by_place(rows: Iterator[Row]) -> Iterator[Row]:
    counts: Counter[Entity] = Counter()
    for line, _, entity, figures, owners in rows:
        counts[entity] += 1
        yield line, float(counts[entity]), entity, figures, owners


def in_time_order(rows: Iterator[RowOf[Figure]], reading: LogPass) -> Iterator[RowOf[Figure]]:
    """Rows from after a clock was set back stay behind those from before."""
    first = list(islice(rows, _ROWS_IN_MEMORY // 4))
    if not first or first[0][1] is None:
        yield from chain(first, rows)
        return
    numbers: dict[_Series, int] = {}
    items = _items(chain(first, rows), numbers, _set_back_seconds(first, reading), reading)
    del first
    series: list[_Series] = []
    for _, time, _, line, number, figures in _sorted(items, reading):
        series = series or list(numbers)
        entity, owners, names = series[number]
        yield line, time, entity, dict(zip(names, figures, strict=False)), owners


def _set_back_seconds(first: list[RowOf[Figure]], reading: LogPass) -> float:
    """Infinite for a file whose rows are shuffled or newest first."""
    latest: dict[_Series, float] = {}
    steps = []
    for _, time, entity, figures, owners in first:
        if time is not None:
            series = (entity, owners, tuple(figures))
            if step := time - latest.get(series, time):
                steps.append(step)
            latest[series] = time
    back = sum(step < 0 for step in steps)
    if back and (back == len(steps) or back >= max(len(steps) / 3, 2)):
        if back < len(steps):
            reading.note_once("the rows were in no order, and were sorted by their time")
        return float("inf")
    return max(LEAST_SET_BACK_SECONDS, 2 * median_low(map(abs, steps or [0.0])))


def _items(
    rows: Iterator[RowOf[Figure]], numbers: dict[_Series, int], set_back: float, reading: LogPass
) -> Iterator[_Item]:
    latest: list[tuple[int, float]] = []
    resets, before = 0, 0.0
    for place, (line, time, entity, figures, owners) in enumerate(rows):
        if time is None:
            raise reading.error(line, NO_TIME)
        number = numbers.setdefault((entity, owners, tuple(figures)), len(latest))
        if number < len(latest):
            resets, own_before = latest[number]
            resets += time < own_before - set_back
            latest[number] = (resets, time)
        elif number < MOST_SERIES:
            # A new series that starts earlier than the row above begins the next block of the file.
            resets = 0 if time < before - set_back else resets
            latest.append((resets, time))
        else:
            raise reading.error(line, f"over the limit of {MOST_SERIES:,} series; split the log")
        before = time
        yield resets, time, place, line, number, [*figures.values()]


def _sorted(items: Iterator[_Item], reading: LogPass) -> Iterator[_Item]:
    """A merge sort, through a temporary file unless the items are few."""
    chunk = sorted(islice(items, _ROWS_IN_MEMORY))
    if len(chunk) < _ROWS_IN_MEMORY:
        yield from chunk
        return
    import tempfile

    try:
        with tempfile.TemporaryFile() as file:
            starts = [0]
            while chunk:
                for at in range(0, len(chunk), _ROWS_A_BLOCK):
                    block = marshal.dumps(chunk[at : at + _ROWS_A_BLOCK])
                    file.write(len(block).to_bytes(_SIZE_BYTES) + block)
                last = chunk[-1]
                chunk.clear()
                chunk = sorted(islice(items, _ROWS_IN_MEMORY))
                if not chunk or chunk[0] < last:
                    starts.append(file.tell())
            yield from heapq.merge(*map(_read_run, [file] * len(starts), starts, starts[1:]))
    except OSError as error:
        raise reading.error(
            None,
            f"its rows must be sorted by time in a temporary file: {error.strerror or error}; "
            "set TMPDIR to a folder with room for them",
        ) from None


def _read_run(file: IO[bytes], start: int, end: int) -> Iterator[_Item]:
    while start < end:
        file.seek(start)
        block = file.read(int.from_bytes(file.read(_SIZE_BYTES)))
        start += _SIZE_BYTES + len(block)
        yield from marshal.loads(block)
