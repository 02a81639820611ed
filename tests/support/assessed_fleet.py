"""Simulated serving workloads, each in one state, as the curve assesses them."""

import functools
from dataclasses import replace

import numpy as np

from gpu_regime.fleet.curve.assess import assess
from gpu_regime.fleet.curve.load import Expectations, Replica, WorkloadKey
from gpu_regime.fleet.pages.live_views import LiveFleet
from tests.support.serving_simulator import FAULTS, MODELS, START, Simulated

_HOURS = 4
NOW = START + _HOURS * 3600
_USUAL_MINUTES = 60 * _HOURS - 40
_RATES = 3 + 1.5 * np.sin(np.arange(_USUAL_MINUTES) / 25)


def _replica(name, simulated, revision="v1"):
    return Replica(name, simulated.load(), revision, name, "node-1", "vllm", gpus=1)


def _usual(seed=0, scale=1.0):
    return Simulated(seed=seed).run(_USUAL_MINUTES, scale * _RATES)


def _rolled_out():
    old = _usual()
    new = Simulated(FAULTS["more_bytes"](MODELS["dense"], 0.8), start=old.now).run(40, 3)
    return [_replica("old", old), _replica("new", new, "v2")]


def _queueing():
    limited = Simulated(replace(MODELS["dense"], batch_limit=24)).run(_USUAL_MINUTES + 30, 3)
    return [_replica("a", limited.run(10, 9))]


@functools.cache
def live_fleet():
    histories = {
        "support-bot": _rolled_out(),
        "summarizer": _queueing(),
        "chat": [_replica(f"chat-{n}", _usual(n, 0.5).run(40, 1.5)) for n in range(6)],
        "new": [_replica("a", Simulated(start=NOW - 600).run(10, 2))],
    }
    assessments = {
        WorkloadKey(None, "inference", name, "llama-3.1-8b", "NVIDIA A100"): assess(
            replicas, NOW, Expectations()
        )
        for name, replicas in histories.items()
    }
    return LiveFleet(source="a simulated fleet", assessments=assessments, read_at=NOW)
