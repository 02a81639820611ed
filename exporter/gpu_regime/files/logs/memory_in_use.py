"""Scripts also call the share of memory *in use* "mem_util", which says nothing of its traffic."""

from collections.abc import Sequence
from statistics import median

from gpu_regime.files.logs.cells import Memo, size
from gpu_regime.files.logs.columns import Column, ColumnRole, plain_name
from gpu_regime.files.logs.rows import GPU_BUSY, LogPass, quoted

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


class LateCapacityCheck:
    """For a log that starts before its job does, when memory in use and its traffic are both 0."""

    def __init__(self, place: int, columns: list[Column], reading: LogPass) -> None:
        self._place, self._columns, self._reading = place, columns, reading
        self._rows: list[Sequence[str]] = []
        self._why: str | None = None

    def checked(self, ratio: float | None, cells: Sequence[str]) -> float | None:
        if ratio and ratio > _LEAST_TELLING_RATIO and len(self._rows) < _ROWS_TO_DECIDE:
            self._rows.append(cells)
            self._why = why_not_traffic(self._place, self._columns, self._rows)
            if self._why and len(self._rows) >= _LEAST_ROWS:
                note_capacity(self._columns[self._place], self._why, self._reading)
        return None if self._why else ratio


def needs_late_check(place: int, columns: list[Column], rows: Sequence[Sequence[str]]) -> bool:
    memory, _ = _ratios([size(cell) for cell in {cells[place] for cells in rows}], [100.0])
    is_silent = not any(each > _LEAST_TELLING_RATIO for each in memory)
    return is_silent and len(rows) > _ROWS_TO_DECIDE and not _is_a_tools(columns[place])


def _is_a_tools(column: Column) -> bool:
    return plain_name(column) in _TOOLS_TITLES or "dcgm_fi_" in column.title.casefold()


def note_capacity(column: Column, why: str, reading: LogPass) -> None:
    reading.note_once(f"{quoted(column.title)} {why}, so it is memory in use and was left out")


def why_not_traffic(place: int, columns: list[Column], rows: Sequence[Sequence[str]]) -> str | None:
    """Why the column at `place`, titled as memory utilisation, holds memory in use, if it does."""
    sizes = Memo(size)

    def figures(meaning: object) -> list[float]:
        at = next((at for at, column in enumerate(columns) if column.meaning is meaning), None)
        return [] if at is None else [sizes[cells[at]] for cells in rows]

    memory, busy = _ratios([sizes[cells[place]] for cells in rows], figures(GPU_BUSY))
    pairs = [(own, gpu) for own, gpu in zip(memory, busy, strict=False) if own >= 0 and gpu >= 0]
    at_rest = [own for own, gpu in pairs if gpu == 0]
    if len(at_rest) >= _LEAST_ROWS and median(at_rest) > _MOST_RESTING_RATIO:
        return "stays high at rest"
    if _is_a_tools(columns[place]):
        return None
    used = figures(ColumnRole.MEMORY_USED)
    totals = figures(ColumnRole.MEMORY_TOTAL) or [
        each + free for each, free in zip(used, figures(ColumnRole.MEMORY_FREE), strict=False)
    ]
    if any(_equals_share(memory, used, [each * by for each in totals]) for by in _UNIT_FACTORS):
        return "equals used / total"
    if not totals and _follows(memory, used):
        return "rises and falls with the memory used"
    above = sum(own > _MOST_RESTING_RATIO and own - gpu > _MOST_EXCESS_RATIO for own, gpu in pairs)
    if above >= max(_LEAST_ROWS, len(pairs) / 2):
        return "stays far above the GPU's own utilisation"
    if _stands_still(pairs):
        return "stands still while the GPU's own utilisation moves"
    return None


def _stands_still(pairs: list[tuple[float, float]]) -> bool:
    if len(pairs) < _LEAST_STILL_ROWS or len({own for own, _ in pairs}) > 1:
        return False
    busy = [gpu for _, gpu in pairs]
    return pairs[0][0] > _MOST_RESTING_RATIO and max(busy) - min(busy) >= _LEAST_MOVE_RATIO


def _ratios(memory: list[float], busy: list[float]) -> tuple[list[float], list[float]]:
    full = 100 if any(value > 1 for value in memory + busy) else 1
    return [value / full for value in memory], [value / full for value in busy]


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
