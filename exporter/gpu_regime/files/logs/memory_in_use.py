"""Scripts also call the share of memory *in use* "mem_util", which says nothing of its traffic."""

import math
from itertools import chain
from operator import add
from statistics import median

from gpu_regime.files.logs.columns import ColumnRole
from gpu_regime.files.logs.row_figures import Bare, Figure
from gpu_regime.files.logs.rows import GPU_BUSY, Row, quoted

# The titles of nvidia-smi, DCGM and Weights & Biases, whose meaning is known.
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


def judge_memory_column(memory: Figure, batch: list[Row]) -> bool:
    """Leaves the column out from now on if it holds memory in use.

    False if the rows cannot tell, as before a job starts, when both kinds of figure are 0.
    """
    rows = [row[3] for row in batch if memory in row[3]]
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
