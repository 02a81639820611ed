"""Divides a range of time into steps."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpu_regime.fleet.arrays import Floats

# The time that a report takes follows the number of points, so a larger fleet gets fewer for each
# GPU. Even the fewest leave a regime's share within 7 points, for a GPU that changes all the time.
_POINTS_IN_ALL = 500_000
_POINTS_PER_GPU = (200, 3000)
_EVEN_OVER_POINTS = 50
_ROUND_PERIODS = (60, 120, 180, 240, 300, 480, 600, 900, 1200, 1800, 3600, 7200)


class Steps(NamedTuple):
    """The steps end at multiples of `step`, so the first and the last may be shorter.

    Each sample after `start`, and no later than `end`, belongs to exactly one of them.
    """

    start: int
    end: int
    step: int

    @property
    def edges(self) -> Floats:
        inner = range((self.start // self.step + 1) * self.step, self.end, self.step)
        return np.array([self.start, *inner, self.end], dtype=np.float64)

    @property
    def seconds(self) -> Floats:
        return np.diff(self.edges)

    def pieces(self, most_steps: int) -> Iterator["Steps"]:
        """Of about equal length."""
        edges = self.edges
        count = math.ceil((len(edges) - 1) / most_steps)
        cuts = edges[np.linspace(0, len(edges) - 1, count + 1).round().astype(int)]
        return (Steps(int(start), int(end), self.step) for start, end in pairwise(cuts))


def step_for(range_seconds: float, gpus: int) -> float:
    fewest, most = _POINTS_PER_GPU
    return range_seconds / min(max(_POINTS_IN_ALL / gpus, fewest), most)


def usable_step(seconds: float, scrape_seconds: float) -> int:
    """The scrape interval if that is about as long, and else a step that is not round.

    Jobs, checkpoints and probes keep to round times, and a round step would always or never meet
    them. So the step is taken whose points fall most evenly over each round period.
    """
    if seconds < 2 * scrape_seconds:
        return math.ceil(scrape_seconds)
    least = math.ceil(seconds)
    choices = np.arange(least, least + min(max(least // 12, 12), 3600) + 1)
    # How far the points are from cancelling each harmonic of each period.
    harmonics = np.arange(1, 31)
    turns = choices[:, None, None] / np.array(_ROUND_PERIODS)[:, None] * harmonics
    left = 1 / np.maximum(_EVEN_OVER_POINTS * np.abs(np.sin(np.pi * turns)), 1)
    return int(choices[np.argmin(((left / harmonics).sum(axis=2) ** 2).sum(axis=1))])
