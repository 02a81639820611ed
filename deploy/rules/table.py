"""gpu_regime.core.slowdown's table in PromQL, for any pair of things to compare.

`ratios` holds an expression for each figure over what it is compared with. All must have the same
labels, and each must be a name or be in brackets. Any but the time and the batch may be absent.
"""

from collections.abc import Callable
from typing import TypeVar

from gpu_regime.core.slowdown import (
    ALIKE_RATIO,
    DRAM_DOWN_RATIO,
    NO_MORE_TOKENS_RATIO,
    QUEUED_BATCH_RATIO,
    QUOTIENTS,
    SLOWER_RATIO,
    SLOWER_ROWS,
    STEEPEST_LOAD_EXPONENT,
    Figures,
    Row,
)

_T = TypeVar("_T")

FIGURES = QUOTIENTS.__struct_fields__
ROW_NUMBERS = {row: number for number, row in enumerate(SLOWER_ROWS, 1)}


def each_figure(make: Callable[[str], _T]) -> Figures[_T]:
    return Figures(*map(make, FIGURES))


def without_drift(ratios: Figures[_T]) -> str:
    """Time per token, or the step's where the rest is a modest fall in speculation's acceptance."""
    time = ratios.token_time
    return f"({ratios.step_time} < {time}) >= {time} / {SLOWER_RATIO} or {time}"


def load(ratios: Figures[_T]) -> str:
    """The greater of the growth in the batch and in its cached tokens."""
    return f"({ratios.cached_tokens} > {ratios.batch} or {ratios.batch})"


def _dram_down(ratios: Figures[_T]) -> str:
    return f"{ratios.dram} < {DRAM_DOWN_RATIO}"


def explained(ratios: Figures[_T], load: object) -> str:
    """How much of the rise in time per token the load may explain."""
    step = f"clamp_min({ratios.step_time} or {ratios.token_time}, 1)"
    known = f"{ratios.cached_tokens} or {_dram_down(ratios)}"
    return f"(clamp_min({load} / {ALIKE_RATIO}, 1) and ({known})) < {step} or {step}"


def queued(ratios: Figures[_T], load: object) -> str:
    """Time per token, where slower steps made the batch."""
    time = ratios.token_time
    return f"""(({time} > {load} / {ALIKE_RATIO} or {time} > {load} ^ {STEEPEST_LOAD_EXPONENT})
            and {_dram_down(ratios)})
        or ({time} > {load} / {NO_MORE_TOKENS_RATIO} and {ratios.batch} > {QUEUED_BATCH_RATIO}
            and {ratios.cached_tokens} and {ratios.dram})"""


def combined(ratios: Figures[_T], queued: object, explained: object) -> str:
    return f"{queued} or {ratios.token_time} / {explained}"


def slowdown(ratios: Figures[_T], load: object) -> str:
    """`Finding.ratio` in one expression: time per token, less what `load` may explain."""
    return combined(ratios, queued(ratios, load), f"({explained(ratios, load)})")


def row(ratios: Figures[_T]) -> str:
    """The number in ROW_NUMBERS of a slowdown's cause."""
    dram_down = _dram_down(ratios)
    tests = {
        Row.FEWER_TOKENS: f"{ratios.token_time} > {ratios.step_time} ^ 2",
        Row.QUEUED_GAPS: f"{ratios.batch} > {ALIKE_RATIO} and {dram_down}",
        Row.GAPS: dram_down,
        Row.MORE_BYTES: ratios.dram,
        Row.SLOWER_STEPS: ratios.token_time,
    }
    return " or ".join(f"{number} + 0 * ({tests[each]})" for each, number in ROW_NUMBERS.items())
