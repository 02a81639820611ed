"""Finds how often the log was sampled, and gives every row a time and a GPU."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice, pairwise
from statistics import median_low

from gpu_regime.files.logs.mixed_hosts import sign_of_several_hosts
from gpu_regime.files.logs.rows import LOOKAHEAD_ROWS, MOST_GPUS_A_NODE, LogPass, Row, peeked

# What `nvidia-smi dmon` and `dcgmi dmon` do unless told otherwise.
DEFAULT_INTERVAL_SECONDS = 1.0
# One run of nvidia-smi stamps its GPUs a few milliseconds apart, and runs are far further apart.
_BURST_SHARE = 0.25
# A spreadsheet shows, and so saves, a date and time without its seconds.
_MINUTE_SECONDS = 60.0
_ROWS_BETWEEN_CHECKS = 4 * LOOKAHEAD_ROWS


def pace(rows: Iterator[Row], given: float | None, reading: LogPass) -> tuple[float, Iterator[Row]]:
    """The seconds between samples of one GPU, and the rows, each with a time.

    `given` is --sample-interval, which also says that rows with one GPU number are of one GPU.
    """
    if given is not None and not 0.001 <= given <= 3600:
        raise reading.error(None, f"--sample-interval is {given:g} and must be from 0.001 to 3600")
    first, rows = peeked(rows)
    start = first[0][1]
    if start is not None and (size := _burst_size(first)) > 1:
        if any(row[1] and row[1] % 1 for row in first):
            first, rows = peeked(numbered(rows, size, reading))
        elif given:
            start = None
        else:
            raise reading.error(
                first[0][0],
                f"each {size} rows share a time and no column names the GPU: add an index column, "
                "or give --sample-interval if they are all of one GPU",
            )
    interval = None if start is None else _interval(first)
    if interval and given and abs(given - interval) > interval / 10:
        reading.note("interval", "--sample-interval was not used: the log has its own times")
    if interval == _MINUTE_SECONDS and len({row[1:3] for row in first}) < len(first):
        reading.note("minutes", "the times have no seconds: each minute's rows were averaged")
        return interval, rows
    if not given and (sign := sign_of_several_hosts(first, interval, reading)):
        raise reading.error(*sign)
    if interval:
        return interval, rows if given else chain.from_iterable(_checked_in_parts(rows, reading))
    if not given and len({row[2] for row in first}) < len(first):
        reading.note("interval", "no timestamps: taken as 1 s a sample (see --sample-interval)")
    interval = given or DEFAULT_INTERVAL_SECONDS
    return interval, _counted(rows, interval, start or 0.0)


def _checked_in_parts(rows: Iterator[Row], reading: LogPass) -> Iterator[Iterable[Row]]:
    """Another host may join later. That gets a note, since the rows before it are sound."""
    yield islice(rows, LOOKAHEAD_ROWS)
    while some := list(islice(rows, LOOKAHEAD_ROWS)):
        yield some
        if sign := sign_of_several_hosts(some, _interval(some), reading):
            reading.note_once("line {}: {}".format(*sign))
            break
        yield islice(rows, _ROWS_BETWEEN_CHECKS)
    yield rows


def _interval(rows: list[Row]) -> float | None:
    """The usual advance of time from one of a GPU's rows to its next."""
    times = defaultdict(list)
    for _, time, entity, _, _ in rows:
        if time is not None:
            times[entity].append(time)
    steps = [b - a for each in times.values() for a, b in pairwise(each) if b - a > 5e-7]
    return round(median_low(steps), 6) if steps else None


def _burst_size(rows: list[Row]) -> int:
    """How many rows come at once, in a log that does not name its GPUs."""
    if any(row[2].is_named for row in rows):
        return 1
    rows = [row for row in rows if row[2].host == rows[0][2].host]
    steps = [(later[1] or 0.0) - (early[1] or 0.0) for early, later in pairwise(rows)]
    if not steps:
        return 1
    # Even among 16 GPUs, one step in 16 is from one round to the next.
    long_step = sorted(steps)[-1 - len(steps) // (2 * MOST_GPUS_A_NODE)]
    runs = groupby(steps, key=lambda step: abs(step) < long_step * _BURST_SHARE)
    sizes = [len(list(run)) + 1 for close, run in runs if close][:-1]
    is_regular = len(set(sizes)) == 1 < len(sizes) and (len(sizes) + 2) * sizes[0] >= len(steps)
    return sizes[0] if is_regular and sizes[0] <= MOST_GPUS_A_NODE else 1


def numbered(
    rows: Iterator[Row], size: int, reading: LogPass, apart_seconds: float = math.inf
) -> Iterator[Row]:
    """Each host's rows as rounds of `size` GPUs. Rows that are further apart are of two rounds."""
    reading.note("bursts", f"no column names the GPU; each {size} rows taken as {size} GPUs")
    latest: dict[str | None, tuple[int, float]] = {}  # by host: the GPU's number, and its time
    for line, time, entity, numbers, owners in rows:
        number, before = latest.get(entity.host, (-1, 0.0))
        number = 0 if abs((time or 0.0) - before) > apart_seconds else (number + 1) % size
        latest[entity.host] = number, time or 0.0
        yield line, time, entity._replace(number=number), numbers, owners


def _counted(rows: Iterator[Row], interval: float, start: float) -> Iterator[Row]:
    """A GPU that comes again starts the next round."""
    rounds = 0
    seen: set[object] = set()
    for line, _, entity, figures, owners in rows:
        if entity in seen:
            seen.clear()
            rounds += 1
        seen.add(entity)
        yield line, start + rounds * interval, entity, figures, owners
