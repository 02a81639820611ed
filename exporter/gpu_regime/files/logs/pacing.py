"""Finds how often the log was sampled, and gives every row a time and a GPU."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice, pairwise
from statistics import median_low

from gpu_regime.core.errors import InputError
from gpu_regime.files.logs.mixed_hosts import check_one_host
from gpu_regime.files.logs.rows import (
    LOOKAHEAD_ROWS,
    MOST_GPUS_A_NODE,
    Entity,
    LogPass,
    Row,
)

# What `nvidia-smi dmon` and `dcgmi dmon` do unless told otherwise.
DEFAULT_INTERVAL_SECONDS = 1.0
# One run of nvidia-smi stamps its GPUs a few milliseconds apart, and runs are far further apart.
_BURST_SHARE = 0.25
# A spreadsheet shows, and so saves, a date and time without its seconds.
_MINUTE_SECONDS = 60.0
_ROWS_BETWEEN_CHECKS = 4 * LOOKAHEAD_ROWS


def pace(
    rows: Iterator[Row], given_interval: float | None, reading: LogPass
) -> tuple[float, Iterator[Row]]:
    """The seconds between samples of one GPU, and the rows, each with a time."""
    first = list(islice(rows, LOOKAHEAD_ROWS))
    if not first:
        raise reading.error(
            None, "; ".join(["there is a header, but no samples", *reading.notes()])
        )
    timed = first[0][1] is not None
    if timed and (size := _burst_size(first)) > 1:
        if any(row[1] and row[1] % 1 for row in first):
            reading.note(
                "bursts", f"no column names the GPU; each {size} rows taken as {size} GPUs"
            )
            rows = numbered(chain(first, rows), size)
            first = list(islice(rows, LOOKAHEAD_ROWS))
        elif given_interval is None:
            raise reading.error(
                first[0][0],
                f"each {size} rows share a time and no column names the GPU: add an index column, "
                "or give --sample-interval if they are all of one GPU",
            )
        else:
            timed = False
    if timed and (steps := _steps(first)):
        interval = median_low(steps)
        if given_interval is not None and abs(given_interval - interval) > interval / 10:
            reading.note("interval", "--sample-interval was not used: the log has its own times")
        if interval == _MINUTE_SECONDS and len({row[1:3] for row in first}) < len(first):
            reading.note("minutes", "the times have no seconds: each minute's rows were averaged")
        else:
            check_one_host(first, interval, given_interval is not None, reading)
            rows = rows if given_interval else _checked_now_and_then(rows, reading)
        return interval, chain(first, rows)
    check_one_host(first, None, given_interval is not None, reading)
    interval = given_interval or DEFAULT_INTERVAL_SECONDS
    if given_interval is None and len({row[2] for row in first}) < len(first):
        reading.note("interval", "no timestamps: taken as 1 s a sample (see --sample-interval)")
    return interval, _counted(chain(first, rows), interval, (first[0][1] or 0.0) if timed else 0.0)


def _checked_now_and_then(rows: Iterator[Row], reading: LogPass) -> Iterator[Row]:
    """Another host may join later. That gets a note, since the rows before it are sound."""
    while some := list(islice(rows, LOOKAHEAD_ROWS)):
        yield from some
        try:
            check_one_host(some, median_low(_steps(some) or [0.0]), False, reading)
        except InputError as error:
            reading.note_once(str(error).removeprefix(f"{reading.name}: "))
            break
        yield from islice(rows, _ROWS_BETWEEN_CHECKS)
    yield from rows


def _steps(rows: list[Row]) -> list[float]:
    """Each advance of time from one of a GPU's rows to its next."""
    times: dict[Entity, list[float]] = defaultdict(list)
    for _, time, entity, _, _ in rows:
        if time is not None:
            times[entity].append(time)
    steps = (round(later - early, 6) for each in times.values() for early, later in pairwise(each))
    return [step for step in steps if step > 0]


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
    regular = (
        len(set(sizes)) == 1
        and len(sizes) > 1
        and (len(sizes) + 1) * sizes[0] >= len(steps) - sizes[0]
    )
    return sizes[0] if regular and sizes[0] <= MOST_GPUS_A_NODE else 1


def numbered(rows: Iterable[Row], size: int) -> Iterator[Row]:
    """Each host's rows as rounds of `size` GPUs."""
    counts: Counter[str | None] = Counter()
    for line, time, entity, figures, owners in rows:
        yield line, time, entity._replace(number=counts[entity.host] % size), figures, owners
        counts[entity.host] += 1


def _counted(rows: Iterator[Row], interval: float, start: float) -> Iterator[Row]:
    """A GPU that comes again starts the next round."""
    rounds = 0
    seen: set[Entity] = set()
    for line, _, entity, figures, owners in rows:
        if entity in seen:
            seen.clear()
            rounds += 1
        seen.add(entity)
        yield line, start + rounds * interval, entity, figures, owners
