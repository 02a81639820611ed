"""Latency against load, as the workload's page draws it."""

import numpy as np

from gpu_regime.fleet.curve.judge import Reference
from gpu_regime.fleet.curve.mean_step import Steps
from gpu_regime.fleet.curve.records import Plot, Point
from gpu_regime.fleet.curve.steady import BATCH, Mix, sweep

_MOST_POINTS = 120
_ROOM_RATIO = 1.25  # beyond the last thing that is drawn


def plot_of(
    known: Reference, mix: Mix, recent: Steps, revisions: list[str | None], capacity: float | None
) -> Plot:
    """`revisions` has each replica's, and `capacity` is the batch at which that ends."""
    curve, baseline = known.curve, known.steps
    usual = mix._replace(tokens_per_step=np.array(curve.tokens_per_step[1:]))
    low, likely, high, _ = (each[0] for each in sweep(curve, usual))

    def points(steps: Steps) -> tuple[Point, ...]:
        steps = steps[:: len(steps) // _MOST_POINTS + 1]
        terms = curve.terms_of(steps)
        present_mix = np.interp(steps.batch, BATCH, likely) * curve.tokens_per_step[1]
        latency = steps.inter_token_seconds * present_mix / (terms @ curve.rivals[0])
        names = [revisions[each] for each in steps.replica]
        return tuple(map(Point, steps.end.tolist(), steps.batch.tolist(), latency.tolist(), names))

    largest = max(baseline.batch.max(), recent.batch.max(initial=0), capacity or 0)
    line = np.array((BATCH, low, likely, high)).T
    shown = line[: BATCH.searchsorted(largest * _ROOM_RATIO) + 1]
    return Plot(tuple(map(tuple, shown.tolist())), points(baseline), points(recent), capacity)
