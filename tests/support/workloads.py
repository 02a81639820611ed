"""Simulated workloads over hours and days, for the curve's `assess`."""

import functools
from dataclasses import replace

import numpy as np
from msgspec import structs

from gpu_regime.fleet.curve.assess import assess
from gpu_regime.fleet.curve.load import Expectations, Replica
from tests.support.serving_simulator import MODELS, START, Simulated

DENSE = MODELS["dense"]
SLOW = replace(DENSE, gaps=0.007)
FAST = replace(DENSE, weights=0.005)


@functools.cache
def _played(phases, seed, start):
    server = Simulated(seed=seed, start=START + 60 * start)
    for minutes, costs, rate in phases:
        server.costs = costs
        # Traffic swings by a third, the same for every replica, about once an hour.
        swing = 1 + np.sin((server.now / 60 + np.arange(minutes)) / 9) / 3
        server.run(minutes, rate * swing)
    return server.load()


def replica(*phases, name="a", start=0, **fields):
    """Each phase is its minutes, its costs and perhaps its request rate. `start` is a minute."""
    whole = tuple((*each, 2)[:3] for each in phases)
    return Replica(name, _played(whole, sum(name.encode()), start), **fields)


def at(minute):
    return START + 60 * minute


def assessed(*replicas, minute=None, **expectations):
    now = max(each.load.end[-1] for each in replicas) if minute is None else at(minute)
    return assess(replicas, now, Expectations(**expectations))


def sampled(each, minute):
    """As the fleet service holds it: every window of two hours, and then fewer."""
    end = each.load.end
    age = at(minute) - end
    kept = (age < 7200) | ((age < 36 * 3600) & (end % 300 == 0)) | (end % 3600 == 0)
    return structs.replace(each, load=each.load[kept])
