"""The curve's own error, load by load.

Real steps have cliffs and corners that five terms cannot follow. So the loads that were seen are
put on a grid, and each cell keeps the mean error of its windows.
"""

import numpy as np

from gpu_regime.fleet.curve.load import Column

# Logarithms: of the batch, the context, and the prompt tokens for each request in a step.
_SIDES = np.array([0.3, 0.4, 0.4])
# Less than this is too little to tell two loads apart.
_NEGLIGIBLE = np.array([0, 50, 1])
# A window that is further off than this has more than a cliff in it.
_LARGEST_ERROR = 0.25
_FULL_WINDOWS = 10
# The range widens by this much for each cell's side between a load and the cells that are known,
# and again for each by which its lengths are outside all but the rarest ones.
_ERROR_PER_SIDE = 0.07
_NEAR_SIDES = 0.5
_KNOWN_WINDOWS = 3
_RARE_ONE_IN = 50


class Cells:
    def __init__(self, loads: Column, error_ratios: Column) -> None:
        """`loads` has a row of batch, cached tokens and prompt tokens for each window."""
        places = _places(loads)
        keys = places.round() @ (1e6, 1e3, 1)
        _, cell, windows = np.unique(keys, return_inverse=True, return_counts=True)
        errors = np.log(error_ratios).clip(-_LARGEST_ERROR, _LARGEST_ERROR)
        means = np.array([np.bincount(cell, each) for each in (*places.T, errors)]) / windows
        self.places, self.errors = means[:3].T, means[3]
        self.windows = np.minimum(windows, _FULL_WINDOWS)
        # A low and a high place of the context and the prompts.
        rare = len(places) // _RARE_ONE_IN
        self.usual_lengths = np.sort(places[:, 1:], axis=0)[[rare, -1 - rare]]

    def at(self, loads: Column) -> tuple[Column, Column]:
        """The factor that corrects the curve at these loads, and that which widens its range."""
        places = _places(loads)
        # How far a batch is beyond those seen is weighed elsewhere, as slower steps cause that.
        places[:, 0] = places[:, 0].clip(self.places[:, 0].min(), self.places[:, 0].max())
        squares = (places**2).sum(axis=1)[:, None] + (self.places**2).sum(axis=1)
        weights = np.exp(2 * places @ self.places.T - squares) * self.windows
        support = weights.sum(axis=1)
        sides = np.sqrt(-np.log((support / _KNOWN_WINDOWS).clip(1e-30, 1)))
        low, high = self.usual_lengths
        new_mix = np.maximum(low - places[:, 1:], places[:, 1:] - high).max(axis=1, initial=0)
        return (
            np.exp(weights @ self.errors / (support + 1)),
            np.exp(_ERROR_PER_SIDE * (np.maximum(sides - _NEAR_SIDES, 0) + new_mix)),
        )


def _places(loads: Column) -> Column:
    batch, cached, prompt = loads.T
    loads = np.array((batch, cached / batch, prompt / batch)).T
    return np.asarray(np.log(loads + _NEGLIGIBLE) / _SIDES)
