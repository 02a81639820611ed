"""A replica's steady state under random arrivals: batch = token rate x time per token.

The curve gives the time per token for each batch, so each batch has its token rate.
"""

from typing import NamedTuple

import numpy as np

from gpu_regime.fleet.curve.fit import Curve
from gpu_regime.fleet.curve.load import Column, Load

# The mean numbers of decoding requests that are tried, each 8% more than the one before.
DECODING = np.geomspace(0.05, 4096, 148)
# Beyond the loads seen, latency may be over or under the curve by these powers of how far beyond.
# On real servers the median error is 12% at four times the batch.
_HIGH_POWER, _LOW_POWER = 0.2, 0.15


class Mix(NamedTuple):
    """What the requests are like. NaN stands for the usual."""

    context_tokens: float
    prompt_tokens_per_token: float
    tokens_per_step: float


class Sweep(NamedTuple):
    """A figure for each of DECODING. The first three are seconds for each token."""

    low: Column
    likely: Column
    high: Column
    batch: Column
    beyond: Column  # how many times the loads seen


def mean_of(values: Column, weights: Column) -> float:
    known = np.isfinite(values * weights)
    total = weights[known].sum(dtype=np.float64)
    return float(values[known] @ weights[known] / total) if total > 0 else np.nan


def mix_of(load: Load) -> Mix:
    tokens = load.tokens_per_second
    with np.errstate(all="ignore"):
        prompts = np.nansum(load.prompt_tokens_per_second) / np.nansum(tokens)
    return Mix(
        context_tokens=mean_of(load.context_tokens, tokens),
        prompt_tokens_per_token=float(prompts),
        tokens_per_step=float(np.fmax(mean_of(load.tokens_per_step, tokens), 1)),
    )


def sweep(curve: Curve, mix: Mix, slowdown_ratio: float = 1.0) -> Sweep:
    batch = DECODING / -np.expm1(-DECODING)
    prompt_tokens = DECODING * mix.tokens_per_step * mix.prompt_tokens_per_token
    terms = curve.terms(batch, np.full(len(batch), mix.context_tokens), prompt_tokens)
    times = terms @ curve.rivals.T * slowdown_ratio / mix.tokens_per_step
    beyond, error = curve.beyond(terms), 1 + 2 * curve.error_ratio
    return Sweep(
        low=times.min(axis=1) / beyond**_LOW_POWER / error,
        likely=times[:, 0],
        high=times.max(axis=1) * beyond**_HIGH_POWER * error,
        batch=batch,
        beyond=beyond,
    )


def decoding_at(values: Column, limit: float) -> float:
    """The most decoding requests at which a figure that grows with them stays within a limit."""
    return float(np.interp(limit, np.maximum.accumulate(values), DECODING, left=0))


def token_rate(seconds: Column, decoding: float) -> float:
    return decoding / float(np.interp(decoding, DECODING, seconds))


def latency_at(seconds: Column, tokens_per_second: float) -> float:
    """Infinite where the replica cannot keep up with that rate."""
    rates = np.maximum.accumulate(DECODING / seconds)
    return float(np.interp(tokens_per_second, rates, seconds, right=np.inf))
