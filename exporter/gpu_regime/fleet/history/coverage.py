"""Keeps track of the time in which GPUs were not scraped, since no figure includes it."""

from collections.abc import Mapping

import numpy as np

from gpu_regime.fleet.history.holders import GpuId, Groups, once
from gpu_regime.fleet.history.time_steps import Steps
from gpu_regime.fleet.prometheus.matrix import Floats
from gpu_regime.fleet.prometheus.target import TimeRange


class Coverage:
    """Call `add` for each piece of the range, in order."""

    def __init__(self, scrape_seconds: float) -> None:
        self.gpu_seconds = 0.0
        # In which a GPU was missing between two of its samples, while other GPUs were scraped.
        self.lapsed_gpu_seconds = 0.0
        self.since_seen: dict[GpuId, float] = {}  # the same, since each GPU's last sample
        self._slack_seconds = 1.5 * scrape_seconds
        self._stretches: list[TimeRange] = []  # in which any GPU was seen

    def add(self, steps: Steps, watched: Mapping[GpuId, Floats]) -> None:
        edges, length = steps.edges, steps.seconds
        # One GPU may leave in the step in which another comes.
        every = np.array([*watched.values(), 0 * length])
        (most,) = once(Groups([None] * len(every)), every)
        # A sample more or less in a step is not a hole.
        covered = np.where((most > 0) & (most > length - self._slack_seconds), length, most)
        for step in np.flatnonzero(covered).tolist():
            start, end, seconds = edges[step], edges[step + 1], covered[step]
            if self._stretches and self._stretches[-1].end >= start - self._slack_seconds:
                self._stretches[-1] = self._stretches[-1]._replace(end=float(start + seconds))
            else:
                self._stretches.append(TimeRange(float(end - seconds), float(end)))
        for gpu in self.since_seen.keys() - watched.keys():
            self.since_seen[gpu] += covered.sum()
        for gpu, seconds in watched.items():
            if not len(seen := np.flatnonzero(seconds)):
                continue
            missing = covered - seconds
            is_new = gpu not in self.since_seen
            between = missing[seen[0] + 1 if is_new else 0 : seen[-1]].sum()
            self.lapsed_gpu_seconds += self.since_seen.get(gpu, 0.0) + between
            self.since_seen[gpu] = missing[max(seen[-1], seen[0] + is_new) :].sum()
            self.gpu_seconds += seconds.sum()

    @property
    def span(self) -> TimeRange | None:
        stretches = self._stretches
        return TimeRange(stretches[0].start, stretches[-1].end) if stretches else None

    @property
    def holes(self) -> list[TimeRange]:
        """In which no GPU was seen."""
        pairs = zip(self._stretches, self._stretches[1:], strict=False)
        return [TimeRange(before.end, after.start) for before, after in pairs]
