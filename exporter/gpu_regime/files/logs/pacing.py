"""Finds a log's rounds: how often it was sampled, and the time and the GPU of every row.

Hosts that append to one file without their names each have a GPU 0, and that must be noticed: the
mean of a busy GPU and an idle one reads as latency-bound, which neither is.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, pairwise
from statistics import fmean, median_low

from msgspec.structs import replace

from gpu_regime.files.logs.columns import SHARES
from gpu_regime.files.logs.rows import LOOKAHEAD_ROWS, MOST_GPUS_A_NODE, LogPass, Row, peeked

# What `nvidia-smi dmon` and `dcgmi dmon` do unless told otherwise.
DEFAULT_INTERVAL_SECONDS = 1.0
# One run of nvidia-smi stamps its GPUs a few milliseconds apart, and runs are far further apart.
_BURST_SHARE = 0.25
# A spreadsheet shows, and so saves, a date and time without its seconds.
_MINUTE_SECONDS = 60.0

_SHARE_NAMES = frozenset(each.name for each in SHARES)
_WAY_OUT = (
    "as when several hosts write to one file: add a hostname or uuid column, "
    "or give --sample-interval if the rows are all of one GPU"
)
# Loggers seldom run more often than once a second.
_LEAST_ROUND_SECONDS = 0.9
# A pattern shows several hosts once it has come this often.
_LEAST_ROUNDS = 4
_MOST_HOSTS = 16
# A series repeats if it changes this much less over a round than from one row to the next.
_REPEAT_SHARE = 0.25
# Two shares of time that differ by more than this can have different labels.
_MOST_SPREAD_RATIO = 0.2
# A row is out of turn if it comes after less than this share of the usual step.
_EARLY_SHARE = 0.6
# Even a GPU that works in bursts changes in only half of the steps that are out of turn.
_LEAST_OUT_OF_TURN_STEPS, _OUT_OF_TURN_SHARE = 16, 0.75
# One GPU cannot jump this far back and forth from each sample to the next.
_MOST_JUMPS = {"temperature_celsius": 8.0, "power_limit_watts": 1.0}


def dated_if_usable(first: list[Row], rows: Iterator[Row], reading: LogPass) -> Iterator[Row]:
    """Keeps the times of `date` lines only if each round has one, and not just a job's ends."""
    if times := list(dict.fromkeys(row.time for row in first if row.time is not None)):
        repeats = median_low(Counter((row.time, row.entity) for row in first).values())
        step = median_low([abs(later - early) for early, later in pairwise(times)] or [0.0])
        is_named = any(row.entity.is_named for row in first)
        # A loop that runs `date` last has a round above its first date.
        dated = (replace(row, time=times[0] - step) if row.time is None else row for row in rows)
        if repeats == 1 and (step or len({row.entity for row in first}) == len(first)):
            return dated
        if is_named and 0 < step <= 1:
            return dated  # several rounds a second
        if not is_named and len(times) > 2 and repeats <= MOST_GPUS_A_NODE:
            return numbered(dated, repeats, reading, apart_seconds=0)
    return (row if row.time is None else replace(row, time=None) for row in rows)


def pace(rows: Iterator[Row], given: float | None, reading: LogPass) -> tuple[float, Iterator[Row]]:
    """The seconds between samples of one GPU, and the rows, each with a time.

    `given` is --sample-interval, which also says that rows with one GPU number are of one GPU.
    """
    if given is not None and not 0.001 <= given <= 3600:
        raise reading.error(None, f"--sample-interval is {given:g} and must be from 0.001 to 3600")
    first, rows = peeked(rows)
    start = first[0].time
    if start is not None and (size := _burst_size(first)) > 1:
        if any(row.time and row.time % 1 for row in first):
            first, rows = peeked(numbered(rows, size, reading))
        elif given:
            start = None
        else:
            raise reading.error(
                first[0].line,
                f"each {size} rows share a time and no column names the GPU: add an index column, "
                "or give --sample-interval if they are all of one GPU",
            )
    interval = None if start is None else _interval(first)
    if interval and given and abs(given - interval) > interval / 10:
        reading.note("interval", "--sample-interval was not used: the log has its own times")
    if interval == _MINUTE_SECONDS and len({(row.time, row.entity) for row in first}) < len(first):
        reading.note("minutes", "the times have no seconds: each minute's rows were averaged")
        return interval, rows
    if not given and (sign := _sign_of_several_hosts(first, interval, reading)):
        raise reading.error(*sign)
    if interval:
        return interval, rows if given else _checked_later(rows, reading)
    if not given and len({row.entity for row in first}) < len(first):
        reading.note("interval", "no timestamps: taken as 1 s a sample (see --sample-interval)")
    interval = given or DEFAULT_INTERVAL_SECONDS
    return interval, _counted(rows, interval, start or 0.0)


def _checked_later(rows: Iterator[Row], reading: LogPass) -> Iterator[Row]:
    """Another host may join later. That gets a note, since the rows before it are sound."""
    while some := list(islice(rows, LOOKAHEAD_ROWS)):
        if sign := _sign_of_several_hosts(some, _interval(some), reading):
            reading.note("hosts", "line {}: {}".format(*sign))
        yield from some


def _interval(rows: list[Row]) -> float | None:
    """The usual advance of time from one of a GPU's rows to its next."""
    times = ([row.time for row in each if row.time is not None] for each in _by_gpu(rows))
    steps = [b - a for each in times for a, b in pairwise(each) if b - a > 5e-7]
    return round(median_low(steps), 6) if steps else None


def _by_gpu(rows: list[Row]) -> Iterable[list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[row.entity].append(row)
    return found.values()


def _steps(rows: list[Row]) -> list[float]:
    return [(later.time or 0.0) - (early.time or 0.0) for early, later in pairwise(rows)]


def _burst_size(rows: list[Row]) -> int:
    """How many rows come at once, in a log that does not name its GPUs."""
    steps = _steps([row for row in rows if row.entity.host == rows[0].entity.host])
    if not steps or any(row.entity.is_named for row in rows):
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
    for row in rows:
        time, (number, before) = row.time or 0.0, latest.get(row.entity.host, (-1, 0.0))
        number = 0 if abs(time - before) > apart_seconds else (number + 1) % size
        latest[row.entity.host] = number, time
        yield replace(row, entity=row.entity._replace(number=number))


def _counted(rows: Iterator[Row], interval: float, start: float) -> Iterator[Row]:
    """A GPU that comes again starts the next round."""
    rounds = 0
    seen: set[object] = set()
    for row in rows:
        if row.entity in seen:
            seen.clear()
            rounds += 1
        seen.add(row.entity)
        row.time = start + rounds * interval
        yield row


def _sign_of_several_hosts(
    some: list[Row], interval: float | None, reading: LogPass
) -> tuple[int, str] | None:
    """The line and the cause. Rows that could as well be of one GPU get only a note."""
    for rows in _by_gpu([row for row in some if not row.entity.uuid]):
        if len(rows) >= _LEAST_ROUNDS and (cause := _sign(rows, interval, reading)):
            return rows[0].line, f"{cause}, {_WAY_OUT}"
    return None


def _sign(rows: list[Row], interval: float | None, reading: LogPass) -> str | None:
    size = _rows_a_round(rows) if interval else 1
    is_mixed = size > 1 and _differ(rows, size, interval)
    if size == 1 and (size := _rows_taking_turns(rows)) > 1:
        # In a slower log the rows are not averaged, and in a faster one they may be kernels.
        is_mixed = interval is not None and interval < _LEAST_ROUND_SECONDS <= interval * size
    if is_mixed:
        return f"each round has {size} different rows of one GPU number"
    if any(_jumps(_series(rows, name), most) for name, most in _MOST_JUMPS.items()):
        return "one GPU's temperature or power limit jumps back and forth"
    if _jumps_out_of_turn(rows):
        return "rows of one GPU number come out of turn, and differ from their neighbours"
    if size > 1:
        reading.note_once(
            f"each round has {size} rows of one GPU number, which were taken as one GPU; "
            "if they come from several hosts, add a hostname column"
        )
    return None


def _rows_a_round(rows: list[Row]) -> int:
    times = [row.time or 0.0 for row in rows]
    if (repeats := median_low(Counter(times).values())) > 1 or not any(time % 1 for time in times):
        return repeats
    steps = _steps(rows)
    return _period(steps) if _change(steps, 1) >= _REPEAT_SHARE * median_low(steps) else 1


def _rows_taking_turns(rows: list[Row]) -> int:
    """For hosts whose rows are evenly spaced, or have no times."""
    return max(
        (_period(each) for each in _spread(rows) if _jumps(each, _MOST_SPREAD_RATIO)), default=1
    )


def _jumps_out_of_turn(rows: list[Row]) -> bool:
    """For hosts that log at different or uneven rates, whose rows form no rounds."""
    steps = _steps(rows)
    too_early = _EARLY_SHARE * median_low(steps)
    short = [rows[at : at + 2] for at, seconds in enumerate(steps) if 0 < seconds < too_early]
    jumps = sum(bool(_spread(each)) for each in short)
    return jumps >= max(_OUT_OF_TURN_SHARE * len(short), _LEAST_OUT_OF_TURN_STEPS)


def _differ(rows: list[Row], size: int, interval: float | None) -> bool:
    """Whether the rows of a round are more than copies, or than one GPU's within a second."""
    rounds = [rows[at : at + size] for at in range(0, len(rows) - size + 1, size)]
    if interval != 1 or any((row.time or 0) % 1 for row in rows):
        return any(row.numbers != each[0].numbers for each in rounds for row in each)
    return 2 * sum(bool(_spread(each)) for each in rounds) > len(rounds)


def _spread(rows: list[Row]) -> list[list[float]]:
    """The series of the shares that vary enough to have different labels."""
    names = _SHARE_NAMES.intersection(set().union(*(row.numbers for row in rows)))
    shares = filter(None, (_series(rows, name) for name in names))
    return [each for each in shares if max(each) - min(each) > _MOST_SPREAD_RATIO]


def _series(rows: list[Row], name: str) -> list[float]:
    return [figure for row in rows if (figure := row.numbers.get(name)) is not None]


def _jumps(series: list[float], most: float) -> bool:
    jumps = sum(abs(later - early) > most for early, later in pairwise(series))
    return jumps >= max(len(series) / 2, 2 * _LEAST_ROUNDS)


def _period(series: list[float]) -> int:
    sizes = range(2, min(_MOST_HOSTS, len(series) // _LEAST_ROUNDS) + 1)
    usual = _change(series, 1)
    return next((size for size in sizes if _change(series, size) < _REPEAT_SHARE * usual), 1)


def _change(series: list[float], distance: int) -> float:
    """The mean over this distance, without the largest, which are gaps."""
    changes = sorted(abs(a - b) for a, b in zip(series, series[distance:], strict=False))
    return fmean(changes[: len(changes) - len(changes) // 20])
