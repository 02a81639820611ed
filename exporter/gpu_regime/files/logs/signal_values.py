"""Turns rows of numbers into the values of our signals.

Only many rows can show whether bare shares are percent, or whether a column means what its title
says. So rows are read in batches, each of which may settle the figures that are still in doubt.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from operator import add
from statistics import median

from msgspec.structs import replace

from gpu_regime.collectors.dcgm.series import ONLY_SINCE_4_9, busy_ratio_of
from gpu_regime.core.signals import SIGNAL_NAMED, Unit
from gpu_regime.files.logs.cells import Bare, Figure, Scale, Share
from gpu_regime.files.logs.columns import COUNTERS, GPU_BUSY, PERCENT_UNITS, ColumnRole
from gpu_regime.files.logs.rows import LOOKAHEAD_ROWS, Row, quoted

_POWER = SIGNAL_NAMED["power_watts"]
_MOST_RATIO = Unit.RATIO.value
# Under MIG, DCGM gives ratios such as 1.24. Only a larger value shows that a column holds percent.
_MOST_FAULTY_RATIO = 2.0
# In a counter that is known to hold ratios, a fault may be as large as a GPU has MIG slices.
_MOST_MIG_RATIO = 7.0
# A column of ratios may hold a few larger faults too.
_MOST_FAULTS_SHARE = 0.1

# The titles under which nvidia-smi, DCGM and Weights & Biases are known to log memory traffic.
_TOOLS_TITLES = frozenset({"utilizationmemory", "memcopyutil", "mcutl", "204", "mem"})
# An idle card at its lowest memory clock has read 23% busy; a loaded model fills 50% or more.
_MOST_RESTING_RATIO = 0.5
# For the same reason, memory can be busier than the GPU, but not by this much for long.
_MOST_EXCESS_RATIO = 0.3
_LEAST_ROWS = 3
# Both figures are rounded, often down to a whole percent.
_ROUNDING_RATIO = 0.0101
# Below this, traffic and memory in use are both about 0, and agree by chance.
_LEAST_TELLING_RATIO = 0.03
_MOST_ROWS = 0.9
_ROWS_TO_DECIDE = 50
# The total may be in a larger unit than the memory used, as in 73728 MiB of 80 GiB.
_UNIT_FACTORS = (1, 1000, 1024)
# Traffic comes from kernels, so it cannot keep one value while their share of time moves this far.
_LEAST_MOVE_RATIO = 0.25
_LEAST_STILL_ROWS = 10


def with_signal_values(rows: Iterator[Row]) -> Iterator[Row]:
    settled: set[Figure] = set()
    while batch := list(islice(rows, LOOKAHEAD_ROWS)):
        figures = dict.fromkeys(chain.from_iterable(each.numbers for each in batch))
        settled.update(_settle([each for each in figures if each not in settled], batch))
        yield from map(_with_values, batch)


def _with_values(row: Row) -> Row:
    values: dict[str, float | None] = {}
    for figure, number in row.numbers.items():
        value = _ratio(figure, number, row) if type(number) is Bare else number
        # Of two kinds of power draw, the first is read. Throttling has a column for each reason.
        if (name := figure.name) not in values or (earlier := values[name]) is None:
            values[name] = value
        elif value and name == "throttle_mask":
            values[name] = int(earlier) | int(value)
    values.pop("", None)
    row.numbers = values
    return row


def _ratio(figure: Share, share: float, row: Row) -> float | None:
    if figure.has_two_units:
        others = {each: number for each, number in row.numbers.items() if not each.has_two_units}
        beside = _with_values(replace(row, numbers=others)).numbers
        titles = {each.title.upper() for each in others if others[each] is not None}
        is_ratio = bool(titles & ONLY_SINCE_4_9) or share == figure.scale.full == 1
        busy = beside.get("gpu_busy_ratio")
        return busy_ratio_of(float(share), beside, is_ratio) if busy is None else busy
    full = figure.scale.full or figure.scale.usual
    if 0 <= share <= full:
        return share / full
    most = _MOST_MIG_RATIO if figure.column.meaning in COUNTERS else _MOST_FAULTY_RATIO
    if most < share <= 100:
        raise figure.reading.error(
            row.line,
            f'{figure.title}: "{share:g}" is over 1 in a column read as ratios so far; '
            'if it holds percent, end its title with "[%]"',
        )
    return figure.beyond(share, full, f"{share:g}")


def _settle(figures: list[Figure], batch: list[Row]) -> Iterator[Figure]:
    """Gives those of the figures that are no longer in doubt."""
    shares = [each for each in figures if isinstance(each, Share)]
    yield from set(figures).difference(shares)
    telling: dict[Scale, list[float]] = defaultdict(list)
    with_units = set()
    for figure in shares:
        numbers = [number for row in batch if (number := row.numbers.get(figure))]
        bare = [each for each in numbers if type(each) is Bare]
        telling[figure.scale] += _without_faults(figure, [each for each in bare if 0 < each <= 100])
        if figure.stated_full or (numbers and not bare):
            with_units.add(figure)
        if figure.column.unit in PERCENT_UNITS and max(numbers, default=1) < 0.01:
            title = quoted(figure.title)
            figure.reading.note_once(f"{title} read as percent, though its first rows are under 1")
    for figure in shares:
        if figure.scale.full is None and telling[figure.scale]:
            _learn(figure, telling[figure.scale])
        is_judged = figure.name != "memory_busy_ratio" or _judge_memory_column(figure, batch)
        if is_judged and (figure.scale.full or figure in with_units):
            yield figure


def _without_faults(figure: Figure, shares: Sequence[float]) -> Sequence[float]:
    """Stray values must not turn a column of ratios into percent."""
    ratios = [each for each in shares if each <= _MOST_RATIO]
    if "_prof_" in figure.title.casefold() and max(shares, default=0) <= _MOST_MIG_RATIO:
        return ratios
    fractions = sum(each < 1 for each in shares)
    most_strays = max(1, fractions * _MOST_FAULTS_SHARE * (figure.column.meaning in COUNTERS))
    return ratios if fractions > 1 and len(shares) - len(ratios) <= most_strays else shares


def _learn(figure: Figure, shares: list[float]) -> None:
    scale = figure.scale
    is_unclear = _MOST_RATIO < max(shares) <= _MOST_FAULTY_RATIO and min(shares) < 1
    if max(shares) > _MOST_RATIO:
        scale.full = scale.usual if is_unclear else 100
    elif min(shares) < 1:
        scale.full = 1
    if scale.what and (is_unclear or scale.full not in (None, scale.usual)):
        unit = "percent" if scale.full == 100 else "ratios from 0 to 1"
        figure.reading.note_once(f"{scale.what} read as {unit}, going by the values")


def _judge_memory_column(memory: Figure, batch: list[Row]) -> bool:
    """Scripts also call the share of memory *in use* "mem_util". Such a column is left out.

    False if the rows cannot tell, as before a job starts, when both kinds of figure are 0.
    """
    rows = [row.numbers for row in batch if memory in row.numbers]
    figures = dict.fromkeys(chain.from_iterable(rows))

    def beside(meaning: object) -> list[float]:
        figure = next((each for each in figures if each.column.meaning is meaning), None)
        return [_value(figure, row) for row in rows] if figure else []

    shares, used = [_value(memory, row) for row in rows], beside(ColumnRole.MEMORY_USED)
    totals = beside(ColumnRole.MEMORY_TOTAL) or [*map(add, used, beside(ColumnRole.MEMORY_FREE))]
    is_a_tools = memory.column.name in _TOOLS_TITLES or "dcgm_fi_" in memory.title.casefold()
    pairs = [
        (own, gpu) for own, gpu in zip(shares, beside(GPU_BUSY), strict=False) if own + gpu >= 0
    ]
    at_rest = [own for own, gpu in pairs if gpu == 0]
    if len(at_rest) >= _LEAST_ROWS and median(at_rest) > _MOST_RESTING_RATIO:
        why = "stays high at rest"
    elif is_a_tools:
        return True
    elif any(_equals_share(shares, used, [each * by for each in totals]) for by in _UNIT_FACTORS):
        why = "equals used / total"
    elif not totals and _follows(shares, used):
        why = "rises and falls with the memory used"
    elif _is_far_above(pairs):
        why = "stays far above the GPU's own utilisation"
    elif _stands_still(pairs):
        why = "stands still while the GPU's own utilisation moves"
    else:
        return sum(each > _LEAST_TELLING_RATIO for each in shares) >= _ROWS_TO_DECIDE
    memory.name = ""
    title = quoted(memory.title)
    memory.reading.note_once(f"{title} {why}, so it is memory in use and was left out")
    return True


def _value(figure: Figure, row: dict[Figure, float | None]) -> float:
    number = row.get(figure)
    if type(number) is Bare:
        return number / (figure.scale.full or figure.scale.usual)
    return math.nan if number is None else number


def _is_far_above(pairs: list[tuple[float, float]]) -> bool:
    above = sum(own > _MOST_RESTING_RATIO and own - gpu > _MOST_EXCESS_RATIO for own, gpu in pairs)
    return above >= max(_LEAST_ROWS, len(pairs) / 2)


def _stands_still(pairs: list[tuple[float, float]]) -> bool:
    if len(pairs) < _LEAST_STILL_ROWS or len({own for own, _ in pairs}) > 1:
        return False
    busy = [gpu for _, gpu in pairs]
    return pairs[0][0] > _MOST_RESTING_RATIO and max(busy) - min(busy) >= _LEAST_MOVE_RATIO


def _equals_share(memory: list[float], used: list[float], totals: list[float]) -> bool:
    agreements = [
        abs(own - each / total) <= _ROUNDING_RATIO
        for own, each, total in zip(memory, used, totals, strict=False)
        if total > 0 and each >= 0 and own >= 0 and max(own, each / total) > _LEAST_TELLING_RATIO
    ]
    return bool(agreements) and sum(agreements) >= _MOST_ROWS * len(agreements)


def _follows(memory: list[float], used: list[float]) -> bool:
    """Whether one total would explain every row, at three levels or more."""
    pairs = [(each, own) for each, own in zip(used, memory, strict=False) if each > 0 and own > 0]
    if len({round(own, 1) for _, own in pairs}) < _LEAST_ROWS:
        return False
    most, share = max(pairs)
    return _equals_share(memory, used, [most / share] * len(used))


def with_metered_power(rows: Iterator[Row]) -> Iterator[Row]:
    """Takes a GPU's power from its energy meter, where a log has only the meter.

    DCGM repeats a reading until its next refresh, so this goes from one change to the next.
    """
    changes: dict[object, list[tuple[float, float]]] = {}  # each GPU's latest times and readings
    for row in rows:
        time, values, joules = row.time, row.numbers, row.numbers.get("energy_joules")
        if joules and time is not None and _POWER.name not in values:
            own = changes.setdefault(row.entity, [(time, joules)])
            if joules != own[-1][1]:
                own[:] = *own[-2:], (time, joules)
            if len(own) == 3:  # The first reading may be of any age.
                (start, before), (end, after) = own[1:]
                # A meter that has stood still for longer than before may be stuck.
                if after > before and 0 <= time - end < 2 * (end - start):
                    values[_POWER.name] = _POWER.valid((after - before) / (end - start))
        yield row
