"""How far the capacity figures can be trusted: on real A40 sweeps, and as an autoscaler's input.

python -m benchmarks.capacity [sweeps] [autoscaling]
"""

import math
import re
import sys
from collections import defaultdict
from itertools import groupby

import numpy as np

from gpu_regime.fleet.curve.assess import assess
from gpu_regime.fleet.curve.fit import Curve
from gpu_regime.fleet.curve.load import Expectations, Load, Replica, steps_of
from gpu_regime.fleet.curve.steady import DECODING, mix_of, sweep
from tests.support import serving_recordings, traces
from tests.support.serving_simulator import MODELS, START, Simulated
from tests.support.workloads import sampled

WINDOW_SECONDS = 15
START_UP_MINUTES = 5
# As in deploy/keda: it scales down only to the most that was asked for in this time.
STABILISATION_MINUTES = 15
MOST_REPLICAS = 20
TARGET_SECONDS = 0.03
QUEUE_FOR_EACH_REPLICA = 5
FIRST_REPLICAS = 10
FIXED_WITHIN_RATIO = 0.99


def _sweeps():
    """By name, the runs at a fixed request rate, from the lowest rate up."""
    found = defaultdict(list)
    for run in serving_recordings.rows("a40-runs.csv"):
        if re.fullmatch(r"[SG]\d_r\d+_rep\d", run["run_id"]) and run["status"] == "ok":
            found[run["run_id"][:2]].append(run)
    return {name: sorted(runs, key=_rate) for name, runs in found.items()}


def _rate(run):
    return float(run["request_rate"])


def _mean(runs, name):
    return serving_recordings.column(runs, name).mean()


def _load(name, runs):
    """The engine's own windows where it kept a step log, and else one window for each run."""
    if name in ("G1", "G2"):
        load = serving_recordings.a40(name[1]).load(WINDOW_SECONDS)
        return Load.joined(load.between(float(r["start_ts"]), float(r["end_ts"])) for r in runs)
    rates, prompt, output, milliseconds = (
        serving_recordings.column(runs, each)
        for each in ("request_rate", "input_tokens", "output_tokens", "mean_tpot_ms")
    )
    return Load.of(
        np.arange(len(runs)),
        seconds=60,
        decoding=rates * output * milliseconds / 1000,
        tokens_per_second=rates * output,
        context_tokens=prompt + output / 2,
        prompt_tokens_per_second=rates * prompt,
    )


def _latency_at(seconds, tokens_per_second):
    rates = np.maximum.accumulate(DECODING / seconds)
    return 1000 * np.interp(tokens_per_second, rates, seconds, right=np.inf)


def sweeps():
    """Each is fitted on the lighter half of its rates, and held to what its clients measured."""
    print("| sweep | fitted up to | at twice that | predicted (range) | error | rates in range |")
    print("|---|---|---|---|---|---|")
    inside = []
    for name, runs in _sweeps().items():
        by_rate = {rate: list(group) for rate, group in groupby(runs, _rate)}
        fitted = [*by_rate][math.ceil(len(by_rate) / 2) - 1]
        load = _load(name, [run for run in runs if _rate(run) <= fitted])
        seconds = sweep(Curve(steps_of([load])), mix_of(load))
        results = {}
        for rate, group in by_rate.items():
            tokens = rate * _mean(group, "output_tokens")
            predicted = [_latency_at(each[0], tokens) for each in seconds[:3]]
            results[rate] = (_mean(group, "mean_tpot_ms"), *predicted)
        within = [low <= measured <= high for measured, low, _, high in results.values()]
        inside += within
        measured, low, likely, high = results[2 * fitted]
        title = f"{runs[0]['model']}, {runs[0]['tp']} x A40, {runs[0]['dataset']}"
        print(
            f"| {title} | {fitted:g}/s | {measured:.1f} ms | "
            f"{likely:.1f} ({low:.1f} to {high:.1f}) | {likely / measured - 1:+.0%} | "
            f"{sum(within)} of {len(within)} |"
        )
    print(f"{sum(inside)} of {len(inside)} rates are inside the range")


class Fleet:
    """Replicas behind a router that picks at random. One that is told to stop does so at once."""

    def __init__(self, count, lengths):
        self._lengths, self.now = lengths, START
        self.stopped, self.serving, self.starting = [], [], []
        self.gpu_minutes, self.within, self.waiting = 0, [], 0
        for _ in range(count):
            self._add()

    def _add(self):
        seed = len(self.stopped) + len(self.serving)
        self.serving.append(Simulated(MODELS["dense"], seed, self.now, self._lengths))

    def minute(self, rate, scale):
        for _ in range(self.starting.count(self.now)):
            self._add()
        self.starting = [each for each in self.starting if each > self.now]
        latest = [
            each.run(1, rate / len(self.serving), scale=scale).latest() for each in self.serving
        ]
        total = {name: sum(each[name] for each in latest) for name in latest[0]}
        self.waiting = total["waiting"] / 4
        self.within.append(
            total["request_seconds"] <= TARGET_SECONDS * total["tokens"]
            and self.waiting < len(self.serving) * QUEUE_FOR_EACH_REPLICA
        )
        self.gpu_minutes += len(self.serving) + len(self.starting)
        self.now += 60

    def scale(self, count):
        more = count - len(self.serving) - len(self.starting)
        self.starting += [self.now + 60 * START_UP_MINUTES] * more
        self.stopped += [each.load() for each in self.serving[count:]]
        del self.starting[max(count - len(self.serving), 0) :], self.serving[count:]


def by_curve(fleet):
    loads = [*fleet.stopped, *(each.load() for each in fleet.serving)]
    minute = (fleet.now - START) / 60
    replicas = [sampled(Replica(str(number), each), minute) for number, each in enumerate(loads)]
    capacity = assess(replicas, fleet.now, Expectations(TARGET_SECONDS)).capacity
    return capacity and capacity.replicas_needed


def by_queue(fleet):
    return max(math.ceil(fleet.waiting / QUEUE_FOR_EACH_REPLICA), 1)


def _day(policy, count, rates, means, lengths):
    fleet, asked = Fleet(count, lengths), []
    for rate, mean in zip(rates.repeat(10), means.repeat(10, axis=0), strict=True):
        fleet.minute(rate, mean)
        asked.append(policy(fleet) or len(fleet.serving) + len(fleet.starting))
        fleet.scale(min(max(asked[-STABILISATION_MINUTES:]), MOST_REPLICAS))
    return np.mean(fleet.within), fleet.gpu_minutes / 60


def autoscaling(model="m-large", day=0):
    """A day of ServeGen's rates and lengths, at a size that needs about ten replicas at most."""
    rates, means = (each[144 * day : 144 * (day + 1)] for each in traces.servegen(model))
    lengths = traces.azure()[1] / traces.azure()[1].mean(axis=0)
    rates = rates * 70_000 / (rates * means.sum(axis=1)).max()
    print("| scaled by | minutes within the target | GPU-hours |\n|---|---|---|")
    for name, policy in (("replicas_needed", by_curve), ("the queue's length", by_queue)):
        within, hours = _day(policy, FIRST_REPLICAS, rates, means, lengths)
        print(f"| {name} | {within:.1%} | {hours:.0f} |", flush=True)
    for count in range(FIRST_REPLICAS - 2, MOST_REPLICAS):
        within, hours = _day(lambda _: None, count, rates, means, lengths)
        if within >= FIXED_WITHIN_RATIO:
            print(f"| nothing: {count} replicas for the peak | {within:.1%} | {hours:.0f} |")
            break


if __name__ == "__main__":
    parts = {each.__name__: each for each in (sweeps, autoscaling)}
    for name in sys.argv[1:] or parts:
        parts[name]()
