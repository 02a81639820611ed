"""A replica's steady state under random arrivals: batch = token rate x time per token.

The curve gives the time per token for each batch, so each batch has its token rate. Everything here
is worked out for several mixes of lengths at once, with a row for each.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpu_regime.fleet.curve.fit import ADDED_POWER, Curve
from gpu_regime.fleet.curve.judge import Reference
from gpu_regime.fleet.curve.load import Column, Load, Steps, sums_over
from gpu_regime.fleet.curve.records import Plot, Point

# The mean numbers of decoding requests that are tried, each a fifth more than the one before.
DECODING = np.geomspace(0.05, 4096, 64)
_POSITIONS = np.arange(len(DECODING))
BATCH = DECODING / -np.expm1(-DECODING)  # while there is any
# Beyond the loads seen, latency may be over the curve by this power of how far beyond. On real
# servers the median error is 12% at four times the batch.
_HIGH_POWER = 0.2
_MOST_POINTS = 120  # of each kind in a plot
_ROOM_RATIO = 1.25  # beyond the last thing that is drawn


class Mix(NamedTuple):
    """What the requests are like. NaN stands for the usual."""

    context_tokens: Column
    prompt_tokens_per_token: Column
    tokens_per_step: Column


class Sweep(NamedTuple):
    """A figure for each mix and each of DECODING. The first three are seconds for each token."""

    low: Column
    likely: Column
    high: Column
    beyond: Column  # how many times the loads seen


@np.errstate(all="ignore")
def mix_of(load: Load, starts: ArrayLike = (-np.inf,), ends: ArrayLike = (np.inf,)) -> Mix:
    """A row for each span of time."""

    def for_each_token(values: Column) -> Column:
        known = np.isfinite(values * load.tokens_per_second)
        total, tokens = (
            sums_over(load.end, np.where(known, each, 0), starts, ends)
            for each in (values, load.tokens_per_second)
        )
        return np.where(tokens > 0, total / tokens, np.nan)

    return Mix(
        for_each_token(load.context_tokens * load.tokens_per_second),
        for_each_token(load.prompt_tokens_per_second),
        np.fmax(for_each_token(load.tokens_per_step * load.tokens_per_second), 1),
    )


def sweep(curve: Curve, mix: Mix, slowdown_ratio: ArrayLike = 1.0) -> Sweep:
    prompt_tokens = np.outer(mix.tokens_per_step * mix.prompt_tokens_per_token, DECODING)
    shape = prompt_tokens.shape
    terms = curve.terms(
        np.tile(BATCH, shape[0]), mix.context_tokens.repeat(shape[1]), prompt_tokens.ravel()
    )
    scale = (np.asarray(slowdown_ratio) / mix.tokens_per_step)[:, None]
    times = (curve.rivals @ terms.T).reshape(-1, *shape) * scale
    beyond, error = curve.beyond(terms).reshape(shape), 1 + 2 * curve.error_ratio
    least = times.min(axis=0)
    seen = np.where(beyond <= beyond[:, :1], least, 0).max(axis=1, keepdims=True)
    return Sweep(
        low=np.minimum(least, seen + (least - seen) / beyond**ADDED_POWER) / error,
        # Fits as good as the best may be steeper, and too much capacity is the worse error.
        likely=np.maximum(times[0], times.mean(axis=0)),
        high=times.max(axis=0) * beyond**_HIGH_POWER * error,
        beyond=beyond,
    )


def decoding_at(values: Column, limit: float) -> Column:
    """The most decoding requests at which a figure that grows with them stays within a limit."""
    over = values > limit
    rows, first = np.arange(len(values)), over.argmax(axis=1)
    under, above = values[rows, first - 1], values[rows, first]
    share = np.divide(limit - under, above - under, out=np.zeros(len(rows)), where=first > 0)
    between = np.interp(first - 1 + share, _POSITIONS, DECODING, left=0)
    most: Column = np.where(over.any(axis=1), between, DECODING[-1])
    return most


def token_rate(seconds: Column, decoding: Column) -> Column:
    position = np.interp(decoding, DECODING, _POSITIONS)
    rows, under = np.arange(len(seconds)), np.minimum(position, len(DECODING) - 2).astype(np.intp)
    low, high = seconds[rows, under], seconds[rows, under + 1]
    rates: Column = decoding / (low + (high - low) * (position - under))
    return rates


def plot_of(
    known: Reference, mix: Mix, recent: Steps, revisions: list[str | None], capacity: float | None
) -> Plot:
    """`revisions` has each replica's, and `capacity` is the batch at which that ends."""
    curve, baseline = known.curve, known.steps
    usual = mix._replace(tokens_per_step=np.array(curve.tokens_per_step[1:]))
    low, likely, high, _ = (each[0] for each in sweep(curve, usual))

    def points(steps: Steps) -> tuple[Point, ...]:
        steps = steps[:: len(steps) // _MOST_POINTS + 1]
        terms = curve.terms_of(steps)
        present_mix = np.interp(steps.batch, BATCH, likely) * curve.tokens_per_step[1]
        latency = steps.inter_token_seconds * present_mix / (terms @ curve.rivals[0])
        names = [revisions[each] for each in steps.replica]
        return tuple(map(Point, steps.end.tolist(), steps.batch.tolist(), latency.tolist(), names))

    largest = max(baseline.batch.max(), recent.batch.max(initial=0), capacity or 0)
    line = np.array((BATCH, low, likely, high)).T
    shown = line[: BATCH.searchsorted(largest * _ROOM_RATIO) + 1]
    return Plot(tuple(map(tuple, shown.tolist())), points(baseline), points(recent), capacity)
