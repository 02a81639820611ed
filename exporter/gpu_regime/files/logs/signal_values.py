"""Turns rows of numbers into the values of our signals.

Only many rows can show whether bare shares are percent, or whether a column means what its title
says. So while a figure is in doubt, rows are read in batches that may settle it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from gpu_regime.collectors.dcgm.units import ONLY_SINCE_4_9, busy_ratio_of
from gpu_regime.core.signals import Unit
from gpu_regime.files.logs.columns import PERCENT_UNITS
from gpu_regime.files.logs.memory_in_use import judge_memory_column
from gpu_regime.files.logs.row_figures import Bare, Figure, Scale, Share
from gpu_regime.files.logs.rows import COUNTERS, LOOKAHEAD_ROWS, Row, quoted

_MOST_RATIO = Unit.RATIO.value
# Under MIG, DCGM gives ratios such as 1.24. Only a larger value shows that a column holds percent.
_MOST_FAULTY_RATIO = 2.0
# In a counter that is known to hold ratios, a fault may be as large as a GPU has MIG slices.
_MOST_MIG_RATIO = 7.0
# A column of ratios may hold a few larger faults too.
_MOST_FAULTS_SHARE = 0.1


def with_signal_values(rows: Iterator[Row]) -> Iterator[Row]:
    settled: set[Figure] = set()
    for row in rows:
        if settled.issuperset(row[3]):
            yield _with_values(row)
            continue
        batch = [row, *islice(rows, LOOKAHEAD_ROWS - 1)]
        figures = dict.fromkeys(chain.from_iterable(each[3] for each in batch))
        settled.update(_settle([each for each in figures if each not in settled], batch))
        yield from map(_with_values, batch)


def _with_values(row: Row) -> Row:
    line, time, entity, numbers, owners = row
    values: dict[str, float | None] = {}
    for figure, number in numbers.items():
        value = _ratio(figure, number, row) if type(number) is Bare else number
        # Of two kinds of power draw, the first is read. Throttling has a column for each reason.
        if (name := figure.name) not in values or (earlier := values[name]) is None:
            values[name] = value
        elif value and name == "throttle_mask":
            values[name] = int(earlier) | int(value)
    values.pop("", None)
    return line, time, entity, values, owners


def _ratio(figure: Share, share: float, row: Row) -> float | None:
    line, _, _, numbers, _ = row
    if figure.has_two_units:
        others = {each: numbers[each] for each in numbers if not each.has_two_units}
        beside = _with_values((*row[:3], others, ()))[3]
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
            line,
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
        numbers = [number for row in batch if (number := row[3].get(figure))]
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
        is_judged = figure.name != "memory_busy_ratio" or judge_memory_column(figure, batch)
        if is_judged and (figure.scale.full or figure in with_units):
            figure.read.clear()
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
