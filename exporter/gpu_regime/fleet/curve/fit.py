"""The curve: step = fixed + a x batch + b x sqrt(batch) + c x cached tokens + d x prompt tokens.

A history seldom settles all five terms. So the curve keeps every choice of terms that fits about
as well as the best one, and its range is their spread. The range widens beyond the loads seen.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from gpu_regime.fleet.curve.load import Column, Mask, Steps, quantile

FIXED, BATCH, ROOT, CACHED, PROMPT = range(5)
_LOAD = [BATCH, CACHED, PROMPT]
_Filter = Callable[[Column, Column], Mask]
# Every choice of terms, as a row of ones and zeros.
_CHOICES = np.array(list(product((1.0, 0.0), repeat=5))[:-1])
_MOST_ROWS = 10_000  # more tell nothing new, and cost time
_HEAVY_SHARE = 0.9  # of the windows have less load than a heavy one
# A window is an outlier at four times the median error, which is 2.7 standard deviations.
_OUTLIER_ERRORS = 4
_LEAST_OUTLIER_RATIO = 0.05
# A rival may add this many times one window's squared error: about two standard deviations. A
# server's speed wanders for minutes, so more windows than this tell no more about a term.
_RIVAL_ERRORS = 4
_MOST_INDEPENDENT_ROWS = 100
_LEAST_ERROR_RATIO = 0.01
# Less than this in a step costs too little to count as another load: requests, cached tokens and
# prompt tokens.
_NEGLIGIBLE = np.array([1.0, 10_000.0, 16.0])
# The weights of those three by which the largest steps are picked.
_DIRECTIONS = np.array(list(product((0.0, 1.0, 4.0), repeat=3))[1:]).T
# Beyond the loads seen, the range grows as a power of how far beyond. With traffic that has been
# served before, only slower steps can have made the larger batch, so it hardly grows. More traffic
# may meet a cliff, such as the largest CUDA graph, or the corner of the roofline.
_SEEN_TRAFFIC_POWER = 0.1
_MORE_TRAFFIC_POWER = 0.35
_MORE_TRAFFIC_RATIO = 1.1
# A full server is past the roofline's corner, where the fit shares the time among its terms worst.
# So a new mix of lengths widens its range by this power of the usual factor.
_FULL_SERVER_POWER = 3
_CLIFF_RATIO = 1.15  # by which a larger batch may cost a healthy server throughput
# The range also widens downwards, as the curve of a mixture of experts flattens. This power is for
# the whole step, and the next for what the curve adds beyond the loads seen.
_LOWER_POWER = 0.15
ADDED_POWER = 0.4
# No step falls faster with the load than that of a mixture of experts at a small batch.
_STEEPEST_POWER = 0.75
# A prompt token costs about as much arithmetic as a decoded one, and reads nothing more.
_DEAREST_PROMPT_TOKEN_RATIO = 2
_USUAL_RIDGE = 300  # an H100 computes this many tokens in the time that it reads the weights
_LOWEST_RIDGE = 32  # and any GPU this many
_NO_CONTEXT_RATIO = 1.1  # what the range allows for where an engine shows no contexts
_HIGH_ERROR_SHARE = 0.95  # of the windows have less error than a high one
_FEW_REQUESTS = 8  # a larger batch may meet many more prompts than the history had
_OCTAVES = 2.0 ** np.arange(11)  # batches

# A cell's sides, as logarithms of the batch, the context, and a request's prompt tokens in a step.
_SIDES = np.array([0.3, 0.4, 0.4])
# Less than this is too little to tell two loads apart.
_NEGLIGIBLE_IN_CELLS = np.array([0, 50, 1])
# A window that is further off than this has more than a cliff in it.
_LARGEST_ERROR = 0.25
_FULL_WINDOWS = 10
# The range widens by this much for each cell's side between a load and the cells that are known,
# and again for each by which its lengths are outside all but the rarest ones.
_ERROR_PER_SIDE = 0.07
_NEAR_SIDES = 0.5
_KNOWN_WINDOWS = 3
_RARE_ONE_IN = 50


class Estimate(NamedTuple):
    """Step times in seconds, one for each load."""

    low: Column
    likely: Column
    high: Column
    hidden_ratio: Column  # the part of the range that is for what the engine does not show


class Curve:
    def __init__(self, steps: Steps) -> None:
        if len(steps) > _MOST_ROWS:
            steps = steps[np.linspace(0, len(steps) - 1, _MOST_ROWS).astype(np.intp)]
        # These two medians are NaN where the engine does not show them.
        self.context_tokens = quantile(steps.context_tokens)
        self.request_prompts = quantile(steps.prompt_tokens / steps.batch)  # tokens in a step
        self.tokens_per_step = quantile(steps.tokens_per_step, 0.1), quantile(steps.tokens_per_step)
        terms = self.terms_of(steps)
        self.rivals, inliers, self.error_ratio = fit_terms(terms, steps.step_seconds, _plausible)
        work, errors = _work(terms[inliers]), steps.step_seconds / (terms @ self.rivals[0])
        self.cells = Cells(terms[:, _LOAD], errors)
        # Measured over fitted in all but the slowest windows. Where prompts are hidden there is one
        # for the batches up to about each of `_OCTAVES`.
        reaches = 1.5 * np.maximum(_OCTAVES, steps.batch.min())
        self.high_error_ratios = [
            max(quantile(errors[steps.batch <= each], _HIGH_ERROR_SHARE), 1)
            for each in ([np.inf] if self.request_prompts > 0 else reaches)
        ]
        # Rows of batch, cached and prompt tokens: of the largest steps, and for each second at the
        # highest traffic. Then the least of each, and a high value which is no single burst.
        self.heaviest = _extremes(work)
        self.busiest = _extremes(work / steps.step_seconds[inliers, None])
        self.lightest, self.heavy = np.sort(work, axis=0)[[0, int(_HEAVY_SHARE * (len(work) - 1))]]

    def terms(self, batch: Column, context_tokens: Column, prompt_tokens: Column) -> Column:
        cached = batch * _or_usual(context_tokens, self.context_tokens)
        prompts = _or_usual(prompt_tokens, self.request_prompts * batch)
        return np.array((np.ones(len(batch)), batch, np.sqrt(batch), cached, prompts)).T

    def terms_of(self, steps: Steps, less: Column | float = 1) -> Column:
        """With `less`, as if the batch and the prompts were that many times smaller."""
        return self.terms(steps.batch / less, steps.context_tokens, steps.prompt_tokens / less)

    def beyond(self, terms: Column) -> Column:
        """How many times a load that was often seen each of these is, and 1 within those."""
        beyond: Column = np.maximum((_work(terms) / self.heavy).max(axis=1), 1)
        return beyond

    def at(self, steps: Steps) -> Estimate:
        """What these windows' steps should have taken."""
        terms = self.terms_of(steps)
        work, times = _work(terms), terms @ self.rivals.T
        beyond = np.maximum(_over(work, self.heaviest), 1)
        under = np.maximum((self.lightest / work).max(axis=1), 1)
        local, either_way = self.cells.at(terms[:, _LOAD])
        either_way **= np.where(steps.waiting >= 1, _FULL_SERVER_POWER, 1)
        # No step gets faster with more load. So the nearest loads seen bound it from both sides.
        batch, cached, prompt = (np.maximum(work, self.lightest) - _NEGLIGIBLE).T
        heavier = self.terms(batch, cached / batch, prompt) @ self.rivals.T
        seen, far = self.terms_of(steps, beyond) @ self.rivals.T, beyond[:, None]
        low = np.clip(times / far**_LOWER_POWER, seen, seen + (times - seen) / far**ADDED_POWER)
        low = np.minimum(low, heavier / under[:, None] ** _STEEPEST_POWER).min(axis=1)
        high = heavier.max(axis=1) + self._unseen_mix_seconds(terms)
        # Hidden prompts do not even out over a stretch. They delay only the other requests, so
        # they matter at some batches and not at others, and longer contexts come with more.
        longer = steps.context_tokens / self.context_tokens
        prompts = np.ones(len(steps))
        if not self.request_prompts > 0:
            more = np.fmax(longer, 1) ** 2 * np.sqrt(np.maximum(steps.batch / _FEW_REQUESTS, 1))
            prompts = np.interp(steps.batch, _OCTAVES, self.high_error_ratios) ** more.clip(max=100)
        hidden = np.where(np.isnan(longer), np.maximum(prompts, _NO_CONTEXT_RATIO), prompts)
        high = self._widened(high * local * either_way * hidden, steps, work, beyond)
        return Estimate(low * local / either_way / prompts, times[:, 0] * local, high, hidden)

    def _unseen_mix_seconds(self, terms: Column) -> Column:
        """While prompts keep in step with the batch, a fit can make either free. More are not."""
        best, batch = self.rivals[0], terms[:, BATCH]
        for_prompt = max(best[:CACHED].sum() / _USUAL_RIDGE - best[PROMPT], 0)
        more_prompts = terms[:, PROMPT] - self.request_prompts * batch
        # A request's tokens take as much arithmetic as prompt tokens, which shows in a large batch.
        fitted = terms[:, BATCH:PROMPT] @ best[BATCH:PROMPT] / batch
        for_request = np.fmax(best[PROMPT] * self.tokens_per_step[1] - fitted, 0)
        usual_batch = terms[:, PROMPT] / (self.request_prompts or np.nan)
        more_requests = batch - np.maximum(usual_batch, self.heavy[0])
        seconds: Column = for_prompt * np.fmax(more_prompts, 0)
        seconds += for_request * np.fmax(more_requests, 0)
        return seconds

    def _widened(self, high: Column, steps: Steps, work: Column, beyond: Column) -> Column:
        served = _over(work / steps.step_seconds[:, None], self.busiest)
        # A server with a queue is offered more than it serves, and only its growth says how much.
        queued = steps.waiting >= 1
        offered = served * np.where(queued, np.nan_to_num(steps.offered_ratio, nan=np.inf), 1)
        powers = (_SEEN_TRAFFIC_POWER, _MORE_TRAFFIC_POWER)
        high = high * beyond ** np.interp(offered, (1, _MORE_TRAFFIC_RATIO), powers)
        # A full server shows its speed in what it serves, beside the most that it ever has.
        full = np.where(
            served > 1, high * served, np.minimum(high, steps.step_seconds * served * _CLIFF_RATIO)
        )
        return np.where(queued, full, high)


class Cells:
    """The curve's own error, as real steps have cliffs and corners that five terms cannot follow.

    The loads that were seen are put on a grid, and each cell keeps the mean error of its windows.
    """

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
    return np.asarray(np.log(loads + _NEGLIGIBLE_IN_CELLS) / _SIDES)


def fit_terms(
    terms: Column, measured: Column, allowed: _Filter | None = None
) -> tuple[Column, Mask, float]:
    """Fits on relative error, and again without outliers: the rivals, inliers and median error.

    The rivals are a row of five coefficients for each fit that is good enough, the best first.
    """
    relative = terms / measured[:, None]
    inliers, error = np.ones(len(measured), dtype=np.bool_), 0.0
    rivals = _rivals(relative, allowed)
    for _ in range(2):
        errors = np.abs(np.log(relative @ rivals[0]))
        error, before = quantile(errors), inliers
        inliers = errors <= max(_OUTLIER_ERRORS * error, _LEAST_OUTLIER_RATIO)
        if np.array_equal(inliers, before):
            break
        rivals = _rivals(relative[inliers], allowed)
    return rivals, inliers, error


def _rivals(relative: Column, allowed: _Filter | None) -> Column:
    """Non-negative least squares against 1. With five terms, every choice of them can be tried."""
    count = len(relative)
    squares = relative.T @ relative / count
    scale = np.sqrt(squares.diagonal())
    shown = scale > 0
    scale = np.where(shown, scale, 1)
    choices = _CHOICES[(shown >= _CHOICES).all(axis=1)]
    squares, sums = squares / np.outer(scale, scale), relative.mean(axis=0) / scale
    # The small diagonal keeps a system solvable where a term is left out, or two always agree.
    systems = squares * choices[:, :, None] * choices[:, None, :] + 1e-10 * np.eye(5)
    solved = np.linalg.solve(systems, (sums * choices)[:, :, None])[:, :, 0]
    solved = solved[(solved >= 0).all(axis=1)]
    if allowed:
        solved = solved[allowed(solved / scale, sums * scale)]
    losses = 1 - 2 * solved @ sums + ((solved @ squares) * solved).sum(axis=1)
    order = np.argsort(losses)
    freedom = max(min(count - 5, _MOST_INDEPENDENT_ROWS), 1)
    slack = max(losses[order[0]], _LEAST_ERROR_RATIO**2) * _RIVAL_ERRORS / freedom
    rivals: Column = solved[order[losses[order] <= losses[order[0]] + slack]] / scale
    return rivals


def _plausible(coefficients: Column, mean_terms: Column) -> Mask:
    tokens = max(mean_terms[BATCH], _LOWEST_RIDGE * mean_terms[FIXED])
    decode = coefficients[:, :PROMPT] @ mean_terms[:PROMPT] / tokens
    plausible: Mask = coefficients[:, PROMPT] <= _DEAREST_PROMPT_TOKEN_RATIO * decode
    return plausible


def _or_usual(values: Column, usual: Column | float) -> Column:
    """A figure that the reference never had is left out, and one that a window lacks is usual."""
    return np.where(usual == usual, np.where(values == values, values, usual), 0)


def _work(terms: Column) -> Column:
    work: Column = terms[:, _LOAD] + _NEGLIGIBLE
    return work


def _extremes(points: Column) -> Column:
    return points.take(np.unique((np.log(points) @ _DIRECTIONS).argmax(axis=0)), axis=0)


def _over(points: Column, seen: Column) -> Column:
    """The factor by which one of `seen` must grow to have as much as the point of everything."""
    factors: Column = (points.T[:, None, :] / seen.T[:, :, None]).max(axis=0).min(axis=0)
    return factors
