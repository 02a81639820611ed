"""The traffic that a workload is offered, and the schedulers that serve it, at each time."""

import numpy as np

from gpu_regime.fleet.curve.load import Column, Load, Table
from gpu_regime.fleet.curve.mean_step import sums_over

# A queue counts as the traffic that would clear it in this time, about one pod's start-up.
_DRAIN_SECONDS = 300.0
# Peaks are means over this time, as a single minute of random arrivals says little.
_SMOOTHING_SECONDS = 180.0


class Demand(Table, frozen=True):
    stands_for_seconds: Column  # more than the window itself, where history is sampled
    tokens_per_second: Column  # offered to the whole workload, smoothed
    schedulers: Column


def demand_of(load: Load) -> Demand:
    """`load` joins those of the replicas."""
    end, firsts, index = np.unique(load.end, return_index=True, return_inverse=True)
    seconds, since = load.seconds[firsts], end - _SMOOTHING_SECONDS
    tokens, finished, waiting = (
        np.bincount(index, np.nan_to_num(each)).astype(np.float64)
        for each in (load.tokens_per_second, load.requests_per_second, load.waiting)
    )
    gaps = np.diff(end, prepend=end[0] - seconds[0])
    counts = sums_over(end, np.ones(len(end)), since, end)
    tokens, finished, growth = (
        np.maximum(sums_over(end, each, since, end), 0) / counts
        for each in (tokens, finished, np.diff(waiting, prepend=waiting[0]) / gaps)
    )
    unserved = (growth + waiting / _DRAIN_SECONDS) / np.where(finished > 0, finished, np.inf)
    # A hole in the history is no time: a window stands for no more than the spacing around it.
    spacing = np.maximum(np.append(gaps[1:], 0), np.append(0, gaps[:-1]))
    stands_for = np.minimum(gaps, np.maximum(spacing, seconds))
    return Demand(end, stands_for, tokens * (1 + unserved), np.bincount(index).astype(np.float64))
