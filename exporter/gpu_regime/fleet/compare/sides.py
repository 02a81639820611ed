"""One side's means over all of its loads, which are shown beside the verdict."""

import numpy as np

from gpu_regime.core.decode.records import BATCH_BUCKETS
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
from gpu_regime.core.sums import total
from gpu_regime.core.traffic_totals import ratio
from gpu_regime.fleet.compare.records import Side, SideFigures
from gpu_regime.fleet.curve.load import Column, Load
from gpu_regime.fleet.serving.replicas import Workloads


def load_of(workloads: Workloads) -> Load:
    return Load.joined(each.load for replicas in workloads.values() for each in replicas)


def decode_seconds(load: Load) -> float:
    """In wall time, as replicas decode in the same seconds."""
    seconds = np.nan_to_num(load.seconds * np.minimum(load.decoding, 1))
    firsts = np.unique(load.end, return_index=True)[1]
    return float(np.maximum.reduceat(seconds, firsts).sum())


def figures_of(side: Side) -> SideFigures:
    periods = grouped(side.profile, lambda part: part.period).values()
    whole, load = total(periods, Sums()), load_of(side.workloads)
    # Idle time before and after a benchmark says nothing about the cost of a token.
    serving = total((each for each in periods if each.generated_tokens), Sums())
    decode = token_totals(whole)
    tokens, waited = load.tokens_per_second * load.seconds, load.decoding * load.seconds
    by_batch = {label: token_seconds(totals) for label, totals in whole.tokens.items()}
    owners = [
        ProfileKey(
            key.namespace, key.workload, each.revision, key.model, key.gpu_model, each.engine
        )
        for key, replicas in side.workloads.items()
        for each in replicas
    ]
    return SideFigures(
        name=side.name,
        owners=tuple(dict.fromkeys(owners or (part.key for part in side.profile.parts))),
        regime=main_regime(whole) if whole.labels else Regime.UNKNOWN,
        seconds=regime_seconds(whole),
        decode_seconds=decode_seconds(load),
        inter_token_seconds=_mean(waited / np.where(tokens > 0, tokens, np.nan), tokens),
        token_seconds=token_seconds(decode),
        step_seconds=step_seconds(decode),
        tokens_per_step=_mean(load.tokens_per_step, tokens),
        batch=ratio(decode.request_seconds, decode.seconds)
        or _mean(np.maximum(load.decoding, 1), np.minimum(waited, load.seconds)),
        context_tokens=_mean(load.context_tokens, waited),
        dram_ratio=decode_dram_ratio(whole),
        joules_per_token=ratio(serving.device.joules, serving.generated_tokens),
        tokens_per_gpu_second=ratio(
            serving.generated_tokens, sum(regime_seconds(serving).values())
        ),
        throttled_ratio=_mean(load.throttled_ratio, np.minimum(waited, load.seconds)),
        token_seconds_by_batch={x: time for x in BATCH_BUCKETS if (time := by_batch.get(x))},
    )


def _mean(values: Column, weights: Column) -> float | None:
    known = np.isfinite(values) & (weights > 0)
    return float(np.average(values[known], weights=weights[known])) if known.any() else None
