"""How much one replica takes within the target, and how many replicas the traffic needs."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from gpu_regime.core.quantities import duration
from gpu_regime.core.queueing import is_queueing
from gpu_regime.fleet.curve.baseline import GONE_SECONDS, HOUR
from gpu_regime.fleet.curve.demand import Demand, demand_of
from gpu_regime.fleet.curve.fit import Curve
from gpu_regime.fleet.curve.load import Load, Replica
from gpu_regime.fleet.curve.records import Capacity, HourlyNeed, Limit
from gpu_regime.fleet.curve.steady import Mix, decoding_at, mean_of, mix_of, sweep, token_rate
from gpu_regime.fleet.curve.steps import quantile

BURST_MARGIN_RATIO = 0.25
DEFAULT_TARGET_MEDIANS = 2
# The curve says nothing about a step with more than this many times the work of any seen.
_FARTHEST_RATIO = 8
# The heavier tenth of the windows must have this much more load than the lighter tenth.
_LEAST_SPREAD_RATIO = 1.15
_FULL_KV_RATIO = 0.9
_FEWEST_QUEUED_WINDOWS = 3
_NOW_SECONDS = 600.0


class NoCapacityError(Exception):
    """Its text says why there is no figure, and what is needed for one."""


class Rates(NamedTuple):
    """Tokens a second for one scheduler."""

    low: float
    likely: float
    high: float
    limit: Limit
    decoding: float


class Model(Struct, frozen=True):
    """One scheduler as it is now, and the target that it is held to."""

    curve: Curve
    slowdown_ratio: float
    target_seconds: float
    target_is_default: bool
    kv_ratio_per_request: float  # NaN where the engine does not show it
    context_tokens: float  # of those requests
    batch_limit: float  # infinite until it has been met

    def rates(self, mix: Mix) -> Rates:
        seconds = sweep(self.curve, mix, self.slowdown_ratio)
        longer = np.nan_to_num(mix.context_tokens / self.context_tokens, nan=1)
        limits = {
            Limit.KV_CACHE: _without_queueing(1 / (self.kv_ratio_per_request * longer)),
            Limit.BATCH_LIMIT: _without_queueing(self.batch_limit),
            Limit.KNOWLEDGE: decoding_at(seconds.beyond, _FARTHEST_RATIO),
        }
        most = min(limits.values())
        limits[Limit.LATENCY] = decoding_at(seconds.likely, self.target_seconds)
        low, likely, high = (
            token_rate(each, min(decoding_at(each, self.target_seconds), most))
            for each in (seconds.high, seconds.likely, seconds.low)
        )
        limit = min(limits, key=limits.__getitem__)
        return Rates(low, likely, high, limit, limits[limit])

    def has_room(self, mix: Mix, decoding: float) -> bool:
        """Whether this many requests at once would stay within the target."""
        seconds = sweep(self.curve, mix, self.slowdown_ratio).likely
        return decoding_at(seconds, self.target_seconds) >= decoding


def model_of(
    curve: Curve, slowdown_ratio: float, load: Load, median_seconds: float, target: float | None
) -> Model:
    """`load` is that of the revision whose limits count."""
    recent = load.between(load.end[-1] - HOUR, math.inf)
    with np.errstate(all="ignore"):
        kv_ratio = mean_of(recent.kv_usage_ratio / recent.running, recent.running)
    return Model(
        curve=curve,
        slowdown_ratio=slowdown_ratio,
        target_seconds=target or DEFAULT_TARGET_MEDIANS * median_seconds,
        target_is_default=not target,
        kv_ratio_per_request=kv_ratio if kv_ratio > 0 else np.nan,
        context_tokens=mean_of(recent.context_tokens, recent.running),
        batch_limit=_batch_limit(load),
    )


def capacity_of(model: Model, replicas: Sequence[Replica], load: Load, now: float) -> Capacity:
    """`load` joins those of the replicas."""
    served = load[load.tokens_per_second > 0]
    today = load.between(served.end[-1] - HOUR, served.end[-1])
    mix = mix_of(today)
    rates = model.rates(mix)
    _check(model, served, mix, rates)
    finished = np.nansum(today.requests_per_second)
    if not finished > 0:
        raise NoCapacityError(
            "The engine shows no finished requests, so their lengths are unknown."
        )
    demand = demand_of(replicas, load)
    # What turns one scheduler's tokens a second into one pod's requests a second.
    scale = float(finished / np.nansum(today.tokens_per_second)) * demand.schedulers_per_pod
    hours = tuple(_hours(model, demand, load, rates, now))
    used = needed = None
    if demand.end[-1] > now - GONE_SECONDS:
        present = _rates_or(model, load.between(now - _NOW_SECONDS, now), rates)
        needed = _replicas(demand.peak(now - _NOW_SECONDS, now), present, demand)
        used = demand.latest / (demand.pods[-1] * demand.schedulers_per_pod * present.likely)
    spare = [each.spare_gpu_hours for each in hours if each.spare_gpu_hours is not None]
    return Capacity(
        token_time_target_seconds=model.target_seconds,
        target_is_default=model.target_is_default,
        requests_per_second=rates.likely * scale,
        requests_per_second_range=(rates.low * scale, rates.high * scale),
        limit=rates.limit,
        burst_margin_ratio=BURST_MARGIN_RATIO,
        used_ratio=None if used is None else float(used),
        replicas_needed=needed,
        replicas_needed_at_peak=max(needed or 1, *(each.replicas_needed for each in hours)),
        spare_gpu_hours=sum(spare) if spare else None,
        by_hour=hours,
    )


def _check(model: Model, served: Load, mix: Mix, rates: Rates) -> None:
    spread = quantile(served.decoding, 0.9) / quantile(served.decoding, 0.1)
    if spread < _LEAST_SPREAD_RATIO and not _queued(served).any():
        raise NoCapacityError(
            "The load has hardly varied, so the curve has no slope. It needs some minutes with "
            "more or fewer requests."
        )
    alone = duration(sweep(model.curve, mix, model.slowdown_ratio).likely[0])
    target = duration(model.target_seconds)
    if not rates.high:
        raise NoCapacityError(
            f"No number of replicas meets the target of {target}: a single request takes {alone} "
            "a token."
        )
    if not rates.low:
        raise NoCapacityError(
            f"A single request may itself take the target of {target} a token. It needs a higher "
            "target, or some minutes at a lighter load."
        )


def _hours(
    model: Model, demand: Demand, load: Load, usual: Rates, now: float
) -> Iterator[HourlyNeed]:
    for start in np.unique(np.ceil(demand.end / HOUR) - 1) * HOUR:
        end = start + HOUR
        peak = demand.peak(start, end)
        needed = _replicas(peak, _rates_or(model, load.between(start, end), usual), demand)
        pods, hours = demand.mean_pods(start, end), demand.hours_seen(start, end)
        spare = max(pods - needed, 0) * hours * demand.gpus_per_pod * (peak > 0)
        yield HourlyNeed(float(start), pods, needed, None if math.isnan(spare) else spare, not peak)


def _rates_or(model: Model, load: Load, usual: Rates) -> Rates:
    """At this load's own mix of lengths, unless it has none or no rate meets the target."""
    if not np.nansum(load.tokens_per_second) > 0:
        return usual
    rates = model.rates(mix_of(load))
    return rates if rates.low else usual


def _replicas(tokens_per_second: float, rates: Rates, demand: Demand) -> int:
    """From the low end of the range, so that fewer are advised only as far as it supports."""
    schedulers = tokens_per_second * (1 + BURST_MARGIN_RATIO) / rates.low
    return max(math.ceil(schedulers / demand.schedulers_per_pod), 1)


def _without_queueing(places: float) -> float:
    """Random arrivals seldom fill every place while their mean is a standard deviation under."""
    return max(places - math.sqrt(places), places / 2) if math.isfinite(places) else math.inf


def _queued(load: Load) -> np.ndarray:
    queued = load.waiting >= 1
    rows = zip(load.waiting[queued], load.requests_per_second[queued], strict=True)
    queued[queued] = [is_queueing(*each) for each in rows]
    return queued


def _batch_limit(load: Load) -> float:
    """No engine exports it. It is the largest batch, if requests queue there with KV to spare."""
    most = float(np.fmax.reduce(load.running))
    at_most = load[(load.running >= 0.9 * most) & ~(load.kv_usage_ratio >= _FULL_KV_RATIO)]
    return most if _queued(at_most).sum() >= _FEWEST_QUEUED_WINDOWS else math.inf
