"""What the arithmetic predicts for a model on a GPU, and what a measured step time suggests."""

import bisect
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpu_regime.core.advice.by_regime import Advice, advice_for
from gpu_regime.core.errors import InputError
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.regime.rule import ROOF_RATIO, classify
from gpu_regime.core.roofline.dtypes import with_dtype, with_kv_dtype
from gpu_regime.core.roofline.gains import Gain, advice_with_gains, gains
from gpu_regime.core.roofline.memory_fit import Fit, fit
from gpu_regime.core.roofline.models import Deployment, GpuPeaks, Model
from gpu_regime.core.roofline.step import Step, decode_step, floor, prefill
from gpu_regime.core.roofline.what_if import Prediction, predict

SWEEP_BATCHES = (1, 8, 32, 64, 128, 256, 512, 1024)
# No server runs a batch or a prompt this large, so a crossing beyond it counts as none.
LARGEST_COUNT = 1 << 24
_TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16, 32, 64)


class RooflinePoint(Struct, frozen=True):
    """One pass on the roofline."""

    count: int  # requests in a decode step, or tokens in a prefill
    step: Step
    floor_seconds: float
    regime: Regime
    fits: bool | None


class MeasuredStep(Struct, frozen=True):
    seconds: float
    over_floor: float
    mbu_ratio: float
    mfu_ratio: float
    regime: Regime | None  # None for a step that beats the floor
    below_roof: bool


class WhatIfChange(Struct, frozen=True):
    """One --what-if. What is None stays as it is."""

    text: str
    peaks: GpuPeaks | None = None
    tp: int | None = None
    dtype: str | None = None
    kv_dtype: str | None = None
    batch: int | None = None


class WhatIf(Struct, frozen=True):
    change: str
    deployment: Deployment
    fit: Fit
    step: Prediction | None  # None if it does not fit


class Estimate(Struct, frozen=True):
    model: Model
    peaks: GpuPeaks
    flops_per_second: float
    tp: int
    context: int
    decode: RooflinePoint
    sweep: tuple[RooflinePoint, ...]
    ridge_batch: int | None  # the smallest that is compute-bound
    prefill: RooflinePoint
    ridge_prompt: int | None
    measured: MeasuredStep | None
    fit: Fit
    fitting_tp: int | None  # the fewest GPUs on which this load fits
    gains: tuple[Gain, ...]
    what_if: tuple[WhatIf, ...]

    @property
    def runs(self) -> bool:
        """A step that was measured shows that the model runs, whatever the sizes say."""
        return self.fit.fits is not False or self.measured is not None

    @property
    def ridge(self) -> float:
        return self.flops_per_second / self.peaks.bandwidth_bytes_per_second

    @property
    def kv_dominates(self) -> bool | None:
        return self.decode.step.kv_dominates if self.model.cache_known else None

    @property
    def advice(self) -> Advice | None:
        """For the step as it was measured, or else for one that reaches its floor."""
        measured = self.measured
        regime = measured.regime if measured else self.decode.regime
        if regime is None:
            return None
        general = advice_for(
            regime,
            below_roof=measured is not None and measured.below_roof,
            kv_dominates=self.kv_dominates,
        )
        return general and advice_with_gains(general, self.gains, self.decode.regime)


def estimate(
    model: Model,
    peaks: GpuPeaks,
    *,
    batch: int,
    context: int,
    tp: int = 1,
    step_seconds: float | None = None,
    changes: Sequence[WhatIfChange] = (),
) -> Estimate:
    deployment = Deployment(model, peaks, batch, context, tp)
    flops_per_second = _checked_flops_per_second(deployment)

    def point(count: int, step: Step, requests: int, tokens: int) -> RooflinePoint:
        least = floor(step, peaks, model.arithmetic)
        fits = fit(replace(deployment, batch=requests, context=tokens)).fits
        return RooflinePoint(count, step, least.seconds, least.regime or Regime.UNKNOWN, fits)

    def decode_at(size: int) -> RooflinePoint:
        return point(size, decode_step(model, size, context, tp), size, context)

    def prefill_at(tokens: int) -> RooflinePoint:
        return point(tokens, prefill(model, tokens, tp), 1, tokens)

    decode = decode_at(batch)
    return Estimate(
        model=model,
        peaks=peaks,
        flops_per_second=flops_per_second,
        tp=tp,
        context=context,
        decode=decode,
        sweep=tuple(map(decode_at, sorted({batch, *SWEEP_BATCHES}))),
        ridge_batch=_crossing(decode_at),
        prefill=prefill_at(context),
        ridge_prompt=_crossing(prefill_at),
        measured=_measured(decode, peaks, flops_per_second, step_seconds) if step_seconds else None,
        fit=fit(deployment),
        fitting_tp=_fitting_tp(deployment),
        gains=gains(deployment, step_seconds),
        what_if=tuple(_what_if(deployment, decode, step_seconds, each) for each in changes),
    )


def _checked_flops_per_second(deployment: Deployment) -> float:
    """Raises InputError for a deployment that cannot be worked out, or cannot exist."""
    model, peaks = deployment.model, deployment.peaks
    flops_per_second = peaks.flops_per_second(model.arithmetic)
    if flops_per_second is None:
        key = "fp32_tflops" if model.arithmetic == "fp32" else "fp16_tflops"
        raise InputError(f'gpu_peaks: "{peaks.name}" has no {key}')
    if model.attention and model.attention.heads % deployment.tp:
        raise InputError(
            f"a tensor-parallel size of {deployment.tp} does not divide the model's "
            f"{model.attention.heads} attention heads"
        )
    return flops_per_second


def _fitting_tp(deployment: Deployment) -> int | None:
    attention = deployment.model.attention
    sizes = (tp for tp in _TENSOR_PARALLEL_SIZES if not attention or attention.heads % tp == 0)
    return next((tp for tp in sizes if fit(replace(deployment, tp=tp)).fits), None)


def _what_if(
    before: Deployment, decode: RooflinePoint, seconds: float | None, change: WhatIfChange
) -> WhatIf:
    if seconds is None:
        raise InputError("--what-if starts from a measured step: give its time with --step-ms")
    if seconds < decode.floor_seconds:
        raise InputError(
            f"--what-if cannot start from a step of {seconds * 1000:g} ms, which beats its floor "
            f"of {decode.floor_seconds * 1000:.3g} ms. Check the dtype, --tp, --batch and --context"
        )
    model = with_dtype(before.model, change.dtype) if change.dtype else before.model
    if change.kv_dtype and not model.cache_known:
        raise InputError("--what-if kv-dtype needs a config.json: a size gives no KV cache")
    after = replace(
        before,
        model=with_kv_dtype(model, change.kv_dtype) if change.kv_dtype else model,
        peaks=change.peaks or before.peaks,
        tp=change.tp or before.tp,
        batch=change.batch or before.batch,
    )
    try:
        _checked_flops_per_second(after)
    except InputError as error:
        raise InputError(f'--what-if "{change.text[:100]}": {error}') from None
    room = fit(after)
    step = None if room.fits is False else predict(before, seconds, after)
    return WhatIf(change.text, after, room, step)


def _crossing(point_at: Callable[[int], RooflinePoint]) -> int | None:
    """Intensity only grows with the batch and with the prompt, so bisection finds the ridge."""
    counts = range(1, LARGEST_COUNT + 1)
    index = bisect.bisect_left(counts, True, key=lambda n: point_at(n).regime is Regime.COMPUTE)
    return counts[index] if index < len(counts) else None


def _measured(
    decode: RooflinePoint, peaks: GpuPeaks, flops_per_second: float, seconds: float
) -> MeasuredStep:
    """The shares of the two peaks that this step time implies, under the rule for counters."""
    mbu = decode.step.bytes / seconds / peaks.bandwidth_bytes_per_second
    mfu = decode.step.flops / seconds / flops_per_second
    regime = classify(mfu, mbu) if seconds >= decode.floor_seconds else None
    below_roof = regime in (Regime.COMPUTE, Regime.MEMORY) and max(mfu, mbu) <= ROOF_RATIO
    return MeasuredStep(seconds, seconds / decode.floor_seconds, mbu, mfu, regime, below_roof)
