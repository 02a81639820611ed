"""The curve's own error, load by load.

Real steps have cliffs and corners that five terms cannot follow. So the loads that were seen are
put on a grid, and each cell keeps the mean error of its windows.
"""

from typing import NamedTuple

import numpy as np

from gpu_regime.fleet.curve.load import Column

# Logarithms: of the batch, the context, and the prompt tokens for each request in a step.
_SIDES = np.array([0.3, 0.4, 0.4])
# Less than this is too little to tell two loads apart.
_NEGLIGIBLE = np.array([0, 50, 1])
# A window that is further off than this has more than a cliff in it.
_LARGEST_ERROR = 0.25
_FULL_WINDOWS = 10
# The range widens by this much for each cell's side between a load and the cells that are known.
_ERROR_PER_SIDE = 0.07
_NEAR_SIDES = 0.7


class Cells(NamedTuple):
    places: Column  # in sides
    windows: Column
    errors: Column  # the logarithm of measured over fitted

    def at(self, batch: Column, cached: Column, prompt: Column) -> tuple[Column, Column]:
        """The factor that corrects the curve at these loads, and that which widens its range."""
        places = _places(batch, cached, prompt)
        # How far a batch is beyond those seen is weighed elsewhere, as slower steps cause that.
        places[:, 0] = places[:, 0].clip(self.places[:, 0].min(), self.places[:, 0].max())
        squares = (places**2).sum(axis=1)[:, None] + (self.places**2).sum(axis=1)
        weights = np.exp(2 * places @ self.places.T - squares) * self.windows
        support = weights.sum(axis=1)
        sides = np.sqrt(-np.log((support / _FULL_WINDOWS).clip(1e-30, 1)))
        return (
            np.exp(weights @ self.errors / (support + 1)),
            np.exp(_ERROR_PER_SIDE * np.maximum(sides - _NEAR_SIDES, 0)),
        )


def cells_of(batch: Column, cached: Column, prompt: Column, error_ratios: Column) -> Cells:
    places = _places(batch, cached, prompt)
    keys = places.round() @ (1e6, 1e3, 1)
    _, cell, windows = np.unique(keys, return_inverse=True, return_counts=True)
    errors = np.log(error_ratios).clip(-_LARGEST_ERROR, _LARGEST_ERROR)
    means = np.array([np.bincount(cell, each) for each in (*places.T, errors)]) / windows
    return Cells(means[:3].T, np.minimum(windows, _FULL_WINDOWS), means[3])


def _places(batch: Column, cached: Column, prompt: Column) -> Column:
    places: Column = np.log(np.array((batch, cached / batch, prompt / batch)).T + _NEGLIGIBLE)
    return places / _SIDES
