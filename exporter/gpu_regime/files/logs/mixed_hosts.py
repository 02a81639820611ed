"""Notices hosts that append to one file without their names, so that each has a GPU 0.

The mean of a busy GPU and an idle one reads as latency-bound, which neither is.
"""

from collections import Counter, defaultdict
from itertools import pairwise
from statistics import fmean, median_low

from gpu_regime.files.logs.rows import SHARES, Entity, LogPass, Row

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


def sign_of_several_hosts(
    some: list[Row], interval: float | None, reading: LogPass
) -> tuple[int, str] | None:
    """The line and the cause. Rows that could as well be of one GPU get only a note."""
    by_gpu: dict[Entity, list[Row]] = defaultdict(list)
    for row in some:
        if not row[2].uuid:
            by_gpu[row[2]].append(row)
    for rows in by_gpu.values():
        if len(rows) >= _LEAST_ROUNDS and (cause := _sign(rows, interval, reading)):
            return rows[0][0], f"{cause}, {_WAY_OUT}"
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
    times = [row[1] or 0.0 for row in rows]
    if (repeats := median_low(Counter(times).values())) > 1 or not any(time % 1 for time in times):
        return repeats
    steps = [later - early for early, later in pairwise(times)]
    return _period(steps) if _change(steps, 1) >= _REPEAT_SHARE * median_low(steps) else 1


def _rows_taking_turns(rows: list[Row]) -> int:
    """For hosts whose rows are evenly spaced, or have no times."""
    return max(
        (_period(each) for each in _spread(rows) if _jumps(each, _MOST_SPREAD_RATIO)), default=1
    )


def _jumps_out_of_turn(rows: list[Row]) -> bool:
    """For hosts that log at different or uneven rates, whose rows form no rounds."""
    steps = [(later[1] or 0.0) - (early[1] or 0.0) for early, later in pairwise(rows)]
    too_early = _EARLY_SHARE * median_low(steps)
    short = [rows[at : at + 2] for at, seconds in enumerate(steps) if 0 < seconds < too_early]
    jumps = sum(bool(_spread(each)) for each in short)
    return jumps >= max(_OUT_OF_TURN_SHARE * len(short), _LEAST_OUT_OF_TURN_STEPS)


def _differ(rows: list[Row], size: int, interval: float | None) -> bool:
    """Whether the rows of a round are more than copies, or than one GPU's within a second."""
    rounds = [rows[at : at + size] for at in range(0, len(rows) - size + 1, size)]
    if interval != 1 or any((row[1] or 0) % 1 for row in rows):
        return any(row[3] != each[0][3] for each in rounds for row in each)
    return 2 * sum(bool(_spread(each)) for each in rounds) > len(rounds)


def _spread(rows: list[Row]) -> list[list[float]]:
    """The series of the shares that vary enough to have different labels."""
    names = _SHARE_NAMES.intersection(set().union(*(row[3] for row in rows)))
    shares = filter(None, (_series(rows, name) for name in names))
    return [each for each in shares if max(each) - min(each) > _MOST_SPREAD_RATIO]


def _series(rows: list[Row], name: str) -> list[float]:
    return [figure for row in rows if (figure := row[3].get(name)) is not None]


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
