"""From a measured decode step, the likely step after a change, with a range.

A step is its floor plus overhead: launches, sampling, exchanges between GPUs, kernels that miss
the roof. A change moves the floor and leaves most of the overhead, so the overhead is carried over.
"""

import math

from msgspec import Struct

from gpu_regime.core.roofline.models import Deployment
from gpu_regime.core.roofline.step import decode_floor

# None of the measured steps is under 1.15 times its floor.
LEAST_OVERHEAD_RATIO = 0.15
# No measured step ran on more GPUs than this, which is one node's worth.
MOST_MEASURED_GPUS = 8


class Calibration(Struct, frozen=True):
    """Fitted to measured steps by `python -m benchmarks.what_if`, which prints these values."""

    # Overhead has a fixed part and a part for each request. At this batch the two are equal.
    even_batch: float
    # How far off the step may be after each kind of change, as the logarithm of a factor.
    # That of `batch` is for one doubling.
    spreads: dict[str, float]


CALIBRATION = Calibration(64, {"gpu": 0.31, "tp": 0.25, "dtype": 0.42, "batch": 0.12})


class Prediction(Struct, frozen=True):
    floor_seconds: float
    seconds: float
    low_seconds: float
    high_seconds: float


def predict(
    before: Deployment,
    step_seconds: float,
    after: Deployment,
    calibration: Calibration = CALIBRATION,
) -> Prediction:
    """`step_seconds` was measured on `before`, and is not under its floor."""
    old_floor, new_floor = decode_floor(before).seconds, decode_floor(after).seconds
    overhead = step_seconds - old_floor
    growth = (after.batch + calibration.even_batch) / (before.batch + calibration.even_batch)
    # Much longer kernels miss the roof by more than the old overhead could cover.
    least = new_floor * min(LEAST_OVERHEAD_RATIO, overhead / old_floor)
    overhead = max(overhead * growth, least)
    variance = sum(
        size * calibration.spreads[kind] ** 2 for kind, size in changes(before, after).items()
    )
    factor = math.exp(math.sqrt(variance))
    likely = new_floor + overhead
    return Prediction(new_floor, likely, max(likely / factor, new_floor), likely * factor)


def changes(before: Deployment, after: Deployment) -> dict[str, float]:
    """The kinds of change between the two, each with its size: doublings for the batch, else 1."""
    sizes = {
        "gpu": float(before.peaks != after.peaks),
        "tp": float(before.tp != after.tp),
        # No measured pair differs in its KV dtype or its context alone. Like the weights' dtype,
        # they change the bytes of a step on the same GPUs.
        "dtype": float(before.model != after.model or before.context != after.context),
        "batch": abs(math.log2(after.batch / before.batch)),
    }
    return {kind: size for kind, size in sizes.items() if size}
