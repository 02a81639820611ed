"""Finds the replicas that are slower than the others of their revision."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpu_regime.fleet.curve.judge import FEWEST_WINDOWS, Reference
from gpu_regime.fleet.curve.load import Replica
from gpu_regime.fleet.curve.mean_step import Steps, quantile
from gpu_regime.fleet.curve.records import Judgement, Outcome, SlowReplica
from gpu_regime.fleet.curve.wording import first_step

# Only a replica whose users wait this much longer than the median one's is looked into.
_SUSPECT_RATIO = 1.1
_FEWEST_WINDOWS = 8


def slow_replicas(replicas: Sequence[Replica], recent: Steps) -> Iterator[SlowReplica]:
    for position, found in slower_than_siblings(recent):
        replica = replicas[position]
        advice = f"Replace this replica, on another node if you can. {first_step(found.cause)}"
        yield SlowReplica(replica.name, replica.revision, replica.node, found, advice)


def slower_than_siblings(recent: Steps) -> Iterator[tuple[int, Judgement]]:
    """`recent` has the same minutes of each replica, so a change to all of it is no difference."""
    latency = recent.inter_token_seconds
    usual = {each: quantile(latency[recent.replica == each]) for each in np.unique(recent.replica)}
    if len(usual) < 2:
        return
    limit = _SUSPECT_RATIO * sorted(usual.values())[(len(usual) - 1) // 2]
    suspects = [each for each, seconds in usual.items() if seconds > limit]
    siblings = recent[~np.isin(recent.replica, suspects)]
    if not suspects or len(siblings) < FEWEST_WINDOWS:
        return
    reference = Reference(siblings)
    for position in suspects:
        own = recent[recent.replica == position]
        found = reference.judge(own)
        if len(own) >= _FEWEST_WINDOWS and found.outcome is Outcome.SLOWER:
            yield int(position), found
