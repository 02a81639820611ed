"""Whether a workload's requests queue for want of capacity, and what it is short of."""

from collections.abc import Sequence

import numpy as np

from gpu_regime.collectors.engines.tips import queue_advice
from gpu_regime.core.traffic import Shortage, is_queueing, why_queued
from gpu_regime.fleet.curve.capacity import Model, is_stalled
from gpu_regime.fleet.curve.load import Load, Replica, quantile
from gpu_regime.fleet.curve.records import Saturation, Slowdown
from gpu_regime.fleet.curve.steady import decoding_at, mix_of, sweep

# A limit is in the way when a batch this much larger would still meet the latency target.
_ROOM_RATIO = 1.25
# Replicas with no queue have room when they run less than this share of the others' batch.
_UNEVEN_RATIO = 0.6


def saturation_of(
    recent: Sequence[Replica], model: Model | None, slowdown: Slowdown | None
) -> Saturation | None:
    """`recent` has the last minutes of each replica."""
    shown = [each.load for each in recent if np.isfinite(each.load.waiting).any()]
    queued = [each for each in recent if _queues(each.load)]
    if not queued:
        return None
    waiting = sum(quantile(each.waiting) for each in shown)
    replica = max(queued, key=lambda each: quantile(each.load.waiting))
    load = replica.load
    if is_stalled(load[-2:]):
        reason = f"Requests queue on {replica.name}, which generates no tokens."
        advice = "Look in its log for a hang, and restart it."
        return Saturation(Shortage.SLOWER, reason, advice, waiting)
    running = quantile(load.running)
    with_room = sum(
        quantile(other.running) < _UNEVEN_RATIO * running and len(other) == len(load)
        for other in shown
        if not _queues(other)
    )
    if with_room >= len(queued):
        reason = (
            f"Requests are spread unevenly: they queue on {len(queued)} of {len(shown)} replicas, "
            f"such as {replica.name}, while {with_room} have room."
        )
        advice = "Route to the replica with the fewest requests, and check for sticky sessions."
        return Saturation(Shortage.UNEVEN, reason, advice, waiting)
    if slowdown:
        reason = f"Requests queue while the workload is slower. {slowdown.judgement.reason}"
        return Saturation(Shortage.SLOWER, reason, slowdown.first_step, waiting)
    found = why_queued(
        waiting=quantile(load.waiting),
        running=running,
        most_running=quantile(load.running, 1),
        requests_per_second=quantile(load.requests_per_second),
        kv_usage_ratio=quantile(load.kv_usage_ratio),
        preemptions_per_second=quantile(load.preemptions_per_second),
        has_room=_has_room(model, load),
    )
    shortage = found or Shortage.CAPACITY
    tips = queue_advice(shortage, replica.engine)
    return Saturation(shortage, f"{tips.title}.", f"{tips.helps[0]}.", waiting)


def _queues(load: Load) -> bool:
    """For most of the time, so that one burst is no shortage."""
    return len(load) > 1 and is_queueing(
        quantile(load.waiting, 0.25), quantile(load.requests_per_second)
    )


def _has_room(model: Model | None, load: Load) -> bool | None:
    if model is None or not np.nansum(load.tokens_per_second) > 0:
        return None
    seconds = sweep(model.curve, mix_of(load), model.slowdown_ratio).likely
    most = decoding_at(seconds, model.target_seconds)[0]
    return bool(most >= _ROOM_RATIO * quantile(load.running))
