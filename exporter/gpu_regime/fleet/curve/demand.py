"""The traffic that a workload is offered, and the pods that serve it, at each time."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from gpu_regime.fleet.curve.load import Column, Load, Replica

# A queue counts as the traffic that would clear it in this time, about one pod's start-up.
_DRAIN_SECONDS = 300.0
# Peaks are means over this time, as a single minute of random arrivals says little.
_SMOOTHING_SECONDS = 180.0


class Demand(Struct, frozen=True, eq=False):
    end: Column
    stands_for_seconds: Column  # more than the window itself, where history is sampled
    tokens_per_second: Column  # offered to the whole workload, smoothed
    pods: Column
    schedulers_per_pod: float
    gpus_per_pod: float  # NaN where it is unknown

    def peaks(self, starts: Column, ends: Column) -> Column:
        spans = zip(*self._rows(starts, ends), strict=True)
        return np.array([self.tokens_per_second[slice(*each)].max(initial=0) for each in spans])

    def pods_and_hours(self, starts: Column, ends: Column) -> tuple[Column, Column]:
        """The mean number of pods in each span, and how much of it the history covers."""
        firsts, lasts = self._rows(starts, ends)
        seconds = np.append(0, self.stands_for_seconds.cumsum())
        pod_seconds = np.append(0, (self.stands_for_seconds * self.pods).cumsum())
        covered = seconds[lasts] - seconds[firsts]
        return (pod_seconds[lasts] - pod_seconds[firsts]) / covered, covered / 3600

    def _rows(self, starts: Column, ends: Column) -> tuple[np.ndarray, np.ndarray]:
        return self.end.searchsorted(starts, "right"), self.end.searchsorted(ends, "right")


def demand_of(replicas: Sequence[Replica], load: Load) -> Demand:
    """`load` joins those of the replicas."""
    end, firsts, index = np.unique(load.end, return_index=True, return_inverse=True)
    seconds = load.seconds[firsts]

    def total(column: Column) -> Column:
        return np.bincount(index, np.nan_to_num(column)).astype(np.float64)

    starts = end.searchsorted(end - _SMOOTHING_SECONDS, side="right")

    def smoothed(column: Column) -> Column:
        sums = np.append(0, np.cumsum(column))
        means: Column = (sums[1:] - sums[starts]) / (np.arange(1, len(end) + 1) - starts)
        return np.maximum(means, 0)

    tokens, finished = (
        smoothed(total(load.tokens_per_second)),
        smoothed(total(load.requests_per_second)),
    )
    waiting, gaps = total(load.waiting), np.diff(end, prepend=end[0] - seconds[0])
    unserved = smoothed(np.diff(waiting, prepend=waiting[0]) / gaps) + waiting / _DRAIN_SECONDS
    offered = tokens * (
        1 + np.divide(unserved, finished, out=np.zeros(len(end)), where=finished > 0)
    )

    latest = [each for each in replicas if each.load.end[-1] == end[-1]]
    pods = len({each.pod or each.name for each in latest})
    gpus = [each.gpus for each in latest if each.gpus]
    per_pod = len(latest) / pods
    # A hole in the history is no time: a window stands for no more than the spacing around it.
    spacing = np.maximum(np.append(gaps[1:], 0), np.append(0, gaps[:-1]))
    return Demand(
        end=end,
        stands_for_seconds=np.minimum(gaps, np.maximum(spacing, seconds)),
        tokens_per_second=offered,
        pods=np.bincount(index) / per_pod,
        schedulers_per_pod=per_pod,
        gpus_per_pod=float(np.mean(gpus)) * per_pod if gpus else np.nan,
    )
