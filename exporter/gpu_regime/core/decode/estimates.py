"""Noisy estimates of a figure that holds steady for long, and may change at any moment."""

import math
from typing import NamedTuple

# This many estimates are about two minutes of a busy server's.
_MOST_KEPT = 120
# The smallest change that so many of the newest estimates can show. A few hold much noise.
_SMALLEST_CHANGES = {5: 0.35, 10: 0.25, 20: 0.15, 40: 0.1}
# The newest estimates show a change when their median is this many standard errors from that of
# the others. It is high because the test is made again at each estimate.
_STANDARD_ERRORS = 3.0


class Quartiles(NamedTuple):
    low: float
    median: float
    high: float
    error: float  # about the standard error of the median


def quartiles(values: list[float]) -> Quartiles:
    ordered, count = sorted(values), len(values)
    low, median, high = (ordered[count * quarters // 4] for quarters in (1, 2, 3))
    return Quartiles(low, median, high, (high - low) / math.sqrt(count))


def add_estimate(estimates: list[float], newest: float) -> bool:
    """Returns whether the figure has changed.

    If so, the estimates from before are dropped, as they would outvote the new ones for minutes.
    """
    estimates.append(newest)
    del estimates[:-_MOST_KEPT]
    for length in _SMALLEST_CHANGES:
        if len(estimates) >= length + min(_SMALLEST_CHANGES) and _has_changed(estimates, length):
            del estimates[:-length]
            return True
    return False


def _has_changed(estimates: list[float], length: int) -> bool:
    old, new = quartiles(estimates[:-length]), quartiles(estimates[-length:])
    # A few estimates can agree by chance, so they are taken to scatter at least as the old ones do.
    scatter = (old.high - old.low) * min(1.0, new.median / old.median) if old.median > 0 else 0.0
    error = math.hypot(old.error, max(new.error, scatter / math.sqrt(length)))
    least = max(_STANDARD_ERRORS * error, _SMALLEST_CHANGES[length] * old.median)
    return new.median > 0 and abs(new.median - old.median) > least
