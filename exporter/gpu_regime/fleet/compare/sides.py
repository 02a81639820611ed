"""One side of a comparison, and its means over all loads, which are shown beside the verdict."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from gpu_regime.core.decode.records import BATCH_BUCKETS
from gpu_regime.core.ownership import Owner
from gpu_regime.core.profile import totals
from gpu_regime.core.profile.records import Sums
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.sums import ratio, total
from gpu_regime.fleet.arrays import quotient
from gpu_regime.fleet.curve.load import Load, Workloads, mean_of


class Side(NamedTuple):
    """A recording or a revision."""

    name: str
    workloads: Workloads
    periods: Collection[Sums]  # of all its GPUs; there are none where our daemon did not watch
    owners: Collection[Owner] = ()  # of its GPUs, which are named where it has no engine


class Figures(Struct, frozen=True):
    """A side as `--json` gives it. What was not measured is None."""

    name: str
    workloads: list[dict[str, str | None]]
    regime: Regime
    seconds: dict[Regime, float]  # GPU-seconds
    decode_seconds: float  # of wall time
    inter_token_seconds: float | None  # with the prefill that interrupts it
    token_seconds: float | None  # this and the step are of decode alone
    step_seconds: float | None
    tokens_per_step: float | None  # for each request
    batch: float | None
    context_tokens: float | None
    decode_dram_active_ratio: float | None
    joules_per_token: float | None
    tokens_per_gpu_second: float | None
    throttled_ratio: float | None  # of the working time, for a reason that is a fault
    token_seconds_by_batch: dict[str, float]


def load_of(workloads: Workloads) -> Load:
    return Load.joined(each.load for replicas in workloads.values() for each in replicas)


def decode_seconds(load: Load) -> float:
    """In wall time, as replicas decode in the same seconds."""
    seconds = np.nan_to_num(load.seconds * np.minimum(load.decoding, 1))
    firsts = np.unique(load.end, return_index=True)[1]
    return float(np.maximum.reduceat(seconds, firsts).sum())


def figures_of(side: Side) -> Figures:
    whole, load = total(side.periods, Sums()), load_of(side.workloads)
    # Idle time before and after a benchmark says nothing about the cost of a token.
    serving = total((each for each in side.periods if each.generated_tokens), Sums())
    decode = totals.token_totals(whole)
    tokens, waited = load.tokens_per_second * load.seconds, load.decoding * load.seconds
    by_batch = {label: totals.token_seconds(each) for label, each in whole.tokens.items()}
    gpu_seconds = sum(totals.regime_seconds(serving).values())
    owners = [
        Owner(key.namespace, key.workload, x.revision, key.model, key.gpu_model, x.engine)
        for key, replicas in side.workloads.items()
        for x in replicas
    ]
    return Figures(
        name=side.name,
        workloads=[each._asdict() for each in dict.fromkeys(owners or side.owners)],
        regime=totals.main_regime(whole) if whole.labels else Regime.UNKNOWN,
        seconds=totals.regime_seconds(whole),
        decode_seconds=decode_seconds(load),
        inter_token_seconds=mean_of(quotient(waited, tokens), tokens),
        token_seconds=totals.token_seconds(decode),
        step_seconds=totals.step_seconds(decode),
        tokens_per_step=mean_of(load.tokens_per_step, tokens),
        batch=ratio(decode.request_seconds, decode.seconds)
        or mean_of(np.maximum(load.decoding, 1), np.minimum(waited, load.seconds)),
        context_tokens=mean_of(load.context_tokens, waited),
        decode_dram_active_ratio=totals.decode_dram_ratio(whole),
        joules_per_token=ratio(serving.device.joules, serving.generated_tokens),
        tokens_per_gpu_second=ratio(serving.generated_tokens, gpu_seconds),
        throttled_ratio=mean_of(load.throttled_ratio, np.minimum(waited, load.seconds)),
        token_seconds_by_batch={x: time for x in BATCH_BUCKETS if (time := by_batch.get(x))},
    )
