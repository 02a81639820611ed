"""How much one replica takes within the target, and how many replicas the traffic needs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpu_regime.core.quantities import HOUR, duration
from gpu_regime.core.traffic import FULL_KV_RATIO, is_queueing
from gpu_regime.fleet.arrays import quotient
from gpu_regime.fleet.curve.baseline import GONE_SECONDS
from gpu_regime.fleet.curve.judge import FEWEST_WINDOWS, Reference
from gpu_regime.fleet.curve.load import (
    Column,
    Load,
    Replica,
    mean_of,
    quantile,
    steps_of,
    sums_over,
)
from gpu_regime.fleet.curve.records import Capacity, HourlyNeed, Limit
from gpu_regime.fleet.curve.steady import Mix, decoding_at, mix_of, sweep, token_rate

BURST_MARGIN_RATIO = 0.25
DEFAULT_TARGET_MEDIANS = 2
# The curve says nothing about a step with more than this many times the work of any seen.
_FARTHEST_RATIO = 8
# The heavier tenth of the windows must have this much more load than the lighter tenth.
_LEAST_SPREAD_RATIO = 1.15
_FEWEST_QUEUED_WINDOWS = 3
_NOW_SECONDS = 600.0
# A queue counts as the traffic that would clear it in this time, about one pod's start-up.
_DRAIN_SECONDS = 300.0
# Peaks are means over this time, as a single minute of random arrivals says little.
_SMOOTHING_SECONDS = 180.0


class NoCapacityError(Exception):
    """Its text says why there is no figure, and what is needed for one."""


class Rates(NamedTuple):
    """Tokens a second for one scheduler, with a value for each mix."""

    low: Column
    likely: Column
    high: Column
    limits: dict[Limit, Column]  # the decoding requests at which each is met


class Model:
    """One scheduler as it is now, and the target that it is held to."""

    def __init__(
        self, known: Reference, since: float | None, own: Load, load: Load, target: float | None
    ) -> None:
        """`own` is one revision's part of `load`, and `since` is when its page began."""
        self.curve, self.target_is_default = known.curve, not target
        median = quantile(known.steps.inter_token_seconds)
        self.target_seconds = target or DEFAULT_TARGET_MEDIANS * median
        # A revision that is slower or faster than the curve has less or more capacity than it says.
        # Earlier hours ran as the curve says.
        hour_ago = own.end[own.tokens_per_second > 0].max(initial=0) - HOUR
        self.slowdown_since = since or hour_ago
        latest = steps_of([own.between(max(self.slowdown_since, hour_ago))])
        ratio = quantile(latest.step_seconds / known.curve.at(latest).likely)
        self.slowdown_ratio = ratio if len(latest) >= FEWEST_WINDOWS else 1.0
        # The next three are NaN where the engine does not show them.
        recent = own.between(own.end[-1] - HOUR)
        shares = quotient(recent.kv_usage_ratio, recent.running)
        self.kv_ratio_per_request = mean_of(shares, recent.running) or np.nan
        self.context_tokens = mean_of(recent.context_tokens, recent.running) or np.nan
        # A new revision has its predecessor's limit, until it shows another.
        self.batch_limit = float(np.fmin(_batch_limit(own), _batch_limit(load)))

    def rates(self, mix: Mix, until: Column) -> Rates:
        """`until` is the end of the time that each mix is from."""
        ratio = np.where(until > self.slowdown_since, self.slowdown_ratio, 1)
        seconds = sweep(self.curve, mix, ratio)
        longer = np.where(mix.context_tokens > 0, mix.context_tokens / self.context_tokens, 1)
        kv_ratio = self.kv_ratio_per_request * np.nan_to_num(longer, nan=1)
        limits = {
            Limit.KV_CACHE: _without_queueing(1 / kv_ratio),
            Limit.BATCH_LIMIT: _without_queueing(np.full(len(until), self.batch_limit)),
            Limit.KNOWLEDGE: decoding_at(seconds.beyond, _FARTHEST_RATIO),
        }
        most = np.min([*limits.values()], axis=0)
        at_target = [decoding_at(each, self.target_seconds) for each in seconds[:3]]
        high, likely, low = (
            token_rate(each, np.minimum(decoding, most))
            for each, decoding in zip(seconds, at_target, strict=False)
        )
        return Rates(low, likely, high, limits | {Limit.LATENCY: at_target[1]})


def capacity_of(
    model: Model, replicas: Sequence[Replica], load: Load, now: float
) -> tuple[Capacity, float]:
    """With the batch at which it ends. `load` joins those of the replicas."""
    times, stands_for, offered, schedulers = _demand(load)
    served = load[load.tokens_per_second > 0]
    latest = served.end[-1]
    hour_ends = np.unique(np.ceil(times / HOUR)) * HOUR
    # The spans are the last hour with traffic, the last minutes, and then each hour of the clock.
    starts = np.append((latest - HOUR, now - _NOW_SECONDS), hour_ends - HOUR)
    ends = np.append((latest, now), hour_ends)
    rates = model.rates(mix_of(load, starts, ends), ends)
    today = load.between(starts[0], ends[0])
    _check(model, served, today, rates)

    serving = [each for each in replicas if each.load.end[-1] == times[-1]]
    per_pod = len(serving) / len({each.pod or each.name for each in serving})
    gpus = [each.gpus * per_pod for each in serving if each.gpus]
    # From the low end of the range, so that fewer replicas are advised only as far as it supports.
    # Where no rate meets the target at a span's own mix, the last hour's stands in.
    pod_rates = np.where(rates.low > 0, rates.low, rates.low[0]) * per_pod
    rows = map(slice, *(times.searchsorted(each, "right") for each in (starts, ends)))
    peaks = np.array([offered[each].max(initial=0) for each in rows])
    needed = np.maximum(np.ceil(peaks * (1 + BURST_MARGIN_RATIO) / pod_rates), 1).astype(int)
    covered, pod_seconds = (
        sums_over(times, each * stands_for, starts, ends) for each in (1, schedulers / per_pod)
    )
    spare = np.maximum(pod_seconds - needed * covered, 0) / HOUR * (peaks > 0) * np.mean(gpus or 0)
    pods = pod_seconds[2:] / covered[2:]
    shown_spare = spare[2:] if gpus else np.full(len(pods), None)
    columns = starts[2:], pods, needed[2:], shown_spare, peaks[2:] == 0
    last = load.between(now - GONE_SECONDS, now)
    is_serving = len(last) > 0 and not is_stalled(last)
    serving_rate = (rates.likely[1] or rates.likely[0]) * schedulers[-1]
    # What turns one scheduler's tokens a second into one pod's requests a second.
    scale = per_pod * np.nansum(today.requests_per_second) / np.nansum(today.tokens_per_second)
    low, likely, high = (float(each[0] * scale) for each in rates[:3])
    limit = min(rates.limits, key=lambda name: rates.limits[name][0])
    capacity = Capacity(
        token_time_target_seconds=model.target_seconds,
        target_is_default=model.target_is_default,
        requests_per_second=likely,
        requests_per_second_range=(low, high),
        limit=limit,
        burst_margin_ratio=BURST_MARGIN_RATIO,
        used_ratio=float(offered[-1] / serving_rate) if is_serving else None,
        replicas_needed=int(needed[1]) if is_serving else None,
        replicas_needed_at_peak=int(needed[1:].max()),
        spare_gpu_hours=float(spare[2:].sum()) if gpus else None,
        by_hour=tuple(map(HourlyNeed, *(each.tolist() for each in columns))),
    )
    return capacity, max(float(rates.limits[limit][0]), 1)


def _demand(load: Load) -> tuple[Column, Column, Column, Column]:
    """Each time, the seconds that it stands for, the token rate offered, and the schedulers."""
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
    return end, stands_for, tokens * (1 + unserved), np.bincount(index).astype(np.float64)


def is_stalled(load: Load) -> bool:
    """It has requests and makes no tokens, so its traffic says nothing of what it is offered."""
    requests = np.fmax(load.running, load.waiting)
    return bool((requests >= 1).any() and not (load.tokens_per_second > 0).any())


def _check(model: Model, served: Load, today: Load, rates: Rates) -> None:
    light, heavy = (quantile(served.decoding, each) for each in (0.1, 0.9))
    if heavy < _LEAST_SPREAD_RATIO * light and not _queued(served).any():
        raise NoCapacityError(
            "The load has hardly varied, so the curve has no slope. It needs some minutes with "
            "more or fewer requests."
        )
    target = duration(model.target_seconds)
    if not rates.high[0]:
        alone = sweep(model.curve, mix_of(today), model.slowdown_ratio).likely[0, 0]
        raise NoCapacityError(
            f"No number of replicas meets the target of {target}: a single request takes "
            f"{duration(alone)} a token."
        )
    if not rates.low[0]:
        raise NoCapacityError(
            f"A single request may itself take the target of {target} a token. It needs a higher "
            "target, or some minutes at a lighter load."
        )
    if not np.nansum(today.requests_per_second) > 0:
        raise NoCapacityError("The engine shows no finished requests, so their rate is unknown.")


def _without_queueing(places: Column) -> Column:
    """Random arrivals seldom fill every place while their mean is a standard deviation under."""
    most: Column = np.nan_to_num(np.maximum(places - np.sqrt(places), places / 2), nan=np.inf)
    return most


def _queued(load: Load) -> np.ndarray:
    queued = load.waiting >= 1
    rows = zip(load.waiting[queued], load.requests_per_second[queued], strict=True)
    queued[queued] = [is_queueing(*each) for each in rows]
    return queued


def _batch_limit(load: Load) -> float:
    """No engine exports it. It is the largest batch, if requests queue there with KV to spare."""
    most = float(np.fmax.reduce(load.running))
    at_most = load[(load.running >= 0.9 * most) & ~(load.kv_usage_ratio >= FULL_KV_RATIO)]
    queued = at_most.end[_queued(at_most)]
    # Older history may be a sample, in which one window stands for several.
    met = len(queued) >= _FEWEST_QUEUED_WINDOWS or (queued < load.end[-1] - 2 * HOUR).any()
    return most if met else math.nan
