"""Which revision serves now, and which one it is to be compared with."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gpu_regime.fleet.curve.baseline import GONE_SECONDS, departures
from gpu_regime.fleet.curve.load import Column


class Stint(NamedTuple):
    """A revision's latest time in service."""

    revision: str
    first: float  # the first and the last time at which it was seen
    last: float


def stints_of(seen: Mapping[str, Column]) -> list[Stint]:
    """From the times at which each was seen, in order. The one that began last comes last."""
    all_times = np.unique(np.concatenate([*seen.values()]))
    stints = []
    for revision, times in seen.items():
        returns = times[1:][departures(times, all_times)[:-1]]
        stints.append(Stint(revision, returns.max(initial=times[0]), times[-1]))
    return sorted(stints, key=lambda each: (each.first, each.last, each.revision))


def pair_of(stints: list[Stint]) -> tuple[Stint | None, Stint]:
    """The newest that serves now, after the one that serves beside it or else served before it."""
    now = max(each.last for each in stints)
    *beside, after = (each for each in stints if now - each.last < GONE_SECONDS)
    if beside:
        return beside[0], after
    # A canary that came and went meanwhile was never replaced by it.
    earlier = (each for each in stints if each is not after and each.first <= after.first)
    return max(earlier, key=lambda each: (each.last, -each.first), default=None), after
