"""From a measured decode step, the likely step after a change, and what the usual changes gain.

A step is its floor plus overhead: launches, sampling, exchanges between GPUs, kernels that miss
the roof. A change moves the floor and leaves most of the overhead, so the overhead is carried over.
"""

import math
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpu_regime.core.advice.by_regime import COMPUTED_LINES, Advice
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.roofline.models import PRECISIONS, Deployment
from gpu_regime.core.roofline.step import decode_floor, fit

# Tuned servers take 1.15 to 1.4 times the floor, and no measured step less. The far end is the one
# to promise.
LEAST_OVERHEAD_RATIO = 0.15
TUNED_OVER_FLOOR = 1.4
# A change that gains no more than this is not worth a rollout.
SMALL_SPEEDUP = 1.1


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
    before: Deployment, step_seconds: float, after: Deployment, fitted: Calibration = CALIBRATION
) -> Prediction:
    """`step_seconds` was measured on `before`, and is not under its floor."""
    old_floor, new_floor = decode_floor(before).seconds, decode_floor(after).seconds
    overhead = step_seconds - old_floor
    growth = (after.batch + fitted.even_batch) / (before.batch + fitted.even_batch)
    # Much longer kernels miss the roof by more than the old overhead could cover.
    least = new_floor * min(LEAST_OVERHEAD_RATIO, overhead / old_floor)
    overhead = max(overhead * growth, least)
    variance = sum(size * fitted.spreads[x] ** 2 for x, size in changes(before, after).items())
    factor = math.exp(math.sqrt(variance))
    likely = new_floor + overhead
    return Prediction(new_floor, likely, max(likely / factor, new_floor), likely * factor)


def changes(before: Deployment, after: Deployment) -> dict[str, float]:
    """The size of each kind of change between the two: doublings for the batch, else 0 or 1."""
    return {
        "gpu": float(before.peaks != after.peaks),
        "tp": float(before.tp != after.tp),
        # No measured pair differs in its KV dtype or its context alone. Like the weights' dtype,
        # they change the bytes of a step on the same GPUs.
        "dtype": float(before.model != after.model or before.context != after.context),
        "batch": abs(math.log2(after.batch / before.batch)),
    }


class Gain(Struct, frozen=True):
    """A speedup is tokens a second after the change, over those before it."""

    id: str
    change: str  # for people to read
    floor_speedup: float
    speedup: float  # the likely one. Without a measured step it is the floor's
    speedup_range: tuple[float, float] | None = None

    @property
    def line(self) -> str:
        times = "the same speed" if f"{self.speedup:.2f}" == "1.00" else f"{self.speedup:.2f}x"
        return f"{self.change}: {times}"

    @property
    def is_hidden_by_overhead(self) -> bool:
        """It would lower the floor by much, and the measured step by little."""
        return self.speedup <= SMALL_SPEEDUP < self.floor_speedup


def gains(deployment: Deployment, step_seconds: float | None = None) -> tuple[Gain, ...]:
    """The largest first. Empty for a step that beats its floor, since some input is then wrong."""
    floor = decode_floor(deployment).seconds
    if step_seconds is not None and step_seconds < floor:
        return ()
    found = []
    for name, change, after in _usual_changes(deployment, floor):
        tokens = after.batch / deployment.batch
        at_floor = tokens * floor / decode_floor(after).seconds
        if step_seconds is None:
            found.append(Gain(name, change, at_floor, at_floor))
            continue
        step, work = predict(deployment, step_seconds, after), tokens * step_seconds
        spread = (work / step.high_seconds, work / step.low_seconds)
        found.append(Gain(name, change, at_floor, work / step.seconds, spread))
    # With the cache left out, the gap above the floor may be nothing but the cache.
    if step_seconds is not None and deployment.cache_known:
        speedup = step_seconds / (floor * TUNED_OVER_FLOOR)
        if speedup > SMALL_SPEEDUP:
            found.append(Gain("overhead", "Cut the overhead to a tuned server's", 1, speedup))
    return tuple(sorted(found, key=lambda gain: -gain.speedup))


def advice_with_gains(advice: Advice, computed: Sequence[Gain], predicted: Regime | None) -> Advice:
    """Puts computed gains in place of general advice. `predicted` is the floor's regime.

    A gain that is hidden by overhead is in neither list: it helps once the overhead is cut.
    """
    if not computed or advice.id == "throttled":
        return advice
    will_not_help = [line for line in advice.will_not_help if line not in COMPUTED_LINES]
    if not advice.id.startswith(("latency", f"{predicted}")):
        # The GPU is held by other work than decode, such as prefill, which the gains do not cover.
        return replace(advice, will_not_help=tuple(will_not_help))
    general = [line for line in advice.helps if line not in COMPUTED_LINES]
    helps: list[str] = []
    # Off the roof, the general advice lists the ways to cut the overhead.
    is_about_overhead = advice.id.startswith("latency") or advice.id.endswith("below_roof")
    for gain in computed:
        if gain.speedup > SMALL_SPEEDUP:
            helps.append(gain.line)
        elif not gain.is_hidden_by_overhead:
            will_not_help.append(gain.line)
        if gain.id == "overhead" and is_about_overhead:
            helps, general = helps + general, []
    helps = general + helps if advice.id.startswith("latency") else helps + general
    # That title says which change to try first, and the computed order may differ.
    title = advice.title.partition(":")[0] if advice.id == "memory_kv" else advice.title
    return replace(advice, title=title, helps=tuple(helps), will_not_help=tuple(will_not_help))


def _usual_changes(now: Deployment, floor: float) -> Iterator[tuple[str, str, Deployment]]:
    model, peaks = now.model, now.peaks
    eight = next((each for each in ("fp8", "int8") if each in peaks.flops), "w8a16")
    four = "nvfp4" if "fp4" in peaks.flops else "int4"
    for name, dtype in (("weights_8_bit", eight), ("weights_4_bit", four)):
        after = replace(now, model=model.with_dtype(dtype))
        is_faster = decode_floor(after).seconds * SMALL_SPEEDUP < floor
        # Two formats of the same width differ a little in their scales.
        old_bytes, new_bytes = (x.dense.bytes + x.routed.bytes for x in (model, after.model))
        if new_bytes * SMALL_SPEEDUP < old_bytes:
            yield name, f"Quantise the weights to {dtype}", after
        elif is_faster and fit(after).fits is not False:
            yield name, f"Weights and arithmetic in {dtype}", after
    if model.attention and now.context:
        if PRECISIONS[model.attention.kv_dtype].bits > PRECISIONS["fp8"].bits:
            after = replace(now, model=model.with_kv_dtype("fp8"))
            yield "kv_8_bit", "Quantise the KV cache to fp8", after
        yield "context", "Half the context", replace(now, context=now.context / 2)
    if now.cache_known:
        largest = fit(now).largest_batch
        if largest is None or largest >= 2 * now.batch:
            yield "batch", "Twice the batch", replace(now, batch=2 * now.batch)
        elif largest >= now.batch + 1:
            yield "batch", f"Batch {largest:,}, the most that fits", replace(now, batch=largest)
    wider = replace(peaks, bandwidth_bytes_per_second=2 * peaks.bandwidth_bytes_per_second)
    yield "bandwidth", "A GPU with twice the memory bandwidth", replace(now, peaks=wider)
    if peaks.flops:
        faster = replace(peaks, flops={dtype: 2 * rate for dtype, rate in peaks.flops.items()})
        yield "arithmetic", "A GPU with twice the arithmetic rate", replace(now, peaks=faster)
