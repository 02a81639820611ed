"""Reads one side's profile: its decode period by period, and its means."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gpu_regime.core.decode.records import BATCH_BUCKETS, BatchTotals
from gpu_regime.core.gpus import GpuKey
from gpu_regime.core.profile.records import ProfileKey, Sums
from gpu_regime.core.profile.totals import (
    decode_dram_ratio,
    grouped,
    main_regime,
    regime_seconds,
    step_seconds,
    token_seconds,
    token_totals,
)
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.slowdown import LEAST_COMPUTE_BOUND_BATCH, Bucket
from gpu_regime.core.sums import total
from gpu_regime.fleet.compare.records import Side, SideFigures


class DecodePoint(NamedTuple):
    """The decode of one period, in one batch bucket."""

    period: float
    owner: ProfileKey
    gpu: GpuKey | None  # None for a sum over GPUs
    label: str  # of the bucket
    batch: float
    cached_tokens: float | None  # of the whole batch
    sums: Bucket


def points_of(side: Side) -> list[DecodePoint]:
    points = []
    for part, sums in side.profile.parts.items():
        for label, totals in sums.tokens.items():
            if not (totals.seconds and totals.tokens and totals.request_seconds):
                continue
            batch = totals.request_seconds / totals.seconds
            cached = _quotient(totals.cached_token_seconds, totals.seconds)
            judged = sums.decode.get(label, BatchTotals())
            # As in the alert rules: dram% is rightly low when the arithmetic is the limit.
            if batch >= LEAST_COMPUTE_BOUND_BATCH and _is_compute_bound(sums):
                judged = BatchTotals()
            bucket = Bucket(totals, judged.seconds, judged.dram_seconds)
            period = part.period or 0.0
            points.append(DecodePoint(period, part.key, part.gpu, label, batch, cached, bucket))
    return points


def decode_seconds(points: Iterable[DecodePoint], period_seconds: float) -> float:
    """In wall time: the GPUs of a rank, and replicas, decode in the same seconds.

    One GPU's period may hold more than its length, since decode can be counted late.
    """
    by_period: dict[float, dict[GpuKey | None, float]] = defaultdict(lambda: defaultdict(float))
    for point in points:
        by_period[point.period][point.gpu] += point.sums.totals.seconds
    return sum(
        max(seconds if gpu else min(seconds, period_seconds) for gpu, seconds in by_gpu.items())
        for by_gpu in by_period.values()
    )


def figures_of(side: Side, points: Iterable[DecodePoint]) -> SideFigures:
    periods = grouped(side.profile, lambda part: part.period).values()
    whole = total(periods, Sums())
    # Idle time before and after a benchmark says nothing about the cost of a token.
    serving = total((each for each in periods if each.generated_tokens), Sums())
    tokens, seconds = token_totals(whole), regime_seconds(whole)
    work_seconds = sum(seconds.values()) - seconds[Regime.IDLE]
    by_batch = {label: token_seconds(totals) for label, totals in whole.tokens.items()}
    return SideFigures(
        side.name,
        tuple(dict.fromkeys(part.key for part in side.profile.parts)),
        main_regime(whole),
        seconds,
        decode_seconds(points, side.period_seconds),
        token_seconds(tokens),
        step_seconds(tokens),
        _quotient(tokens.tokens, tokens.request_steps),
        _quotient(tokens.request_seconds, tokens.seconds),
        _quotient(tokens.cached_token_seconds, tokens.request_seconds),
        decode_dram_ratio(whole),
        _quotient(serving.device.joules, serving.generated_tokens),
        _quotient(serving.generated_tokens, sum(regime_seconds(serving).values())),
        min(_quotient(whole.device.held_back_seconds, work_seconds) or 0.0, 1.0),
        {label: time for label in BATCH_BUCKETS if (time := by_batch.get(label))},
    )


def _is_compute_bound(sums: Sums) -> bool:
    seconds = regime_seconds(sums)
    return seconds[Regime.COMPUTE] + seconds[Regime.BALANCED] > sum(seconds.values()) / 2


def _quotient(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None
