"""What the arithmetic predicts for a model on a GPU, and what a measured step time suggests."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from gpu_regime.core.advice.by_regime import Advice, advice_for
from gpu_regime.core.errors import InputError
from gpu_regime.core.quantities import percent
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.regime.rule import ROOF_RATIO, classify
from gpu_regime.core.roofline.gains import Prediction, advice_with_gains, gains, predict
from gpu_regime.core.roofline.models import Deployment
from gpu_regime.core.roofline.step import Fit, Floor, decode_floor, fit, prefill

SWEEP_BATCHES = (1, 8, 32, 64, 128, 256, 512, 1024)
# No server runs a batch or a prompt this large, so a crossing beyond it counts as none.
LARGEST_COUNT = 1 << 24
_TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16, 32, 64)
# No measured step ran on more GPUs than this, which is one node's worth.
MOST_MEASURED_GPUS = 8


class MeasuredStep(Struct, frozen=True):
    """The JSON has these keys."""

    step_seconds: float
    step_over_floor: float
    mbu_ratio: float
    mfu_ratio: float
    regime: Regime | None  # None for a step that beats the floor
    below_roof: bool


class WhatIf(Struct, frozen=True):
    change: str
    deployment: Deployment
    fit: Fit
    step: Prediction | None  # None if it does not fit


class Estimate:
    """Each of `changes` is the text of a --what-if, and the deployment that it describes."""

    def __init__(
        self,
        deployment: Deployment,
        step_seconds: float | None = None,
        changes: Iterable[tuple[str, Deployment]] = (),
    ) -> None:
        self._deployment = deployment
        self.model, self.peaks, self.tp = deployment.model, deployment.peaks, deployment.tp
        self.batch, self.context = round(deployment.batch), round(deployment.context or 0)
        self.flops_per_second = checked_flops_per_second(deployment)
        self.ridge = self.flops_per_second / self.peaks.bandwidth_bytes_per_second
        self.decode = decode_floor(deployment)
        self.kv_dominates = self.decode.step.kv_dominates if self.model.cache_known else None
        self.sweep = [self._decode_at(each) for each in sorted({self.batch, *SWEEP_BATCHES})]
        self.ridge_batch = _crossing(self._decode_at)
        self.prefill = self._prefill_at(self.context)
        self.ridge_prompt = _crossing(self._prefill_at)
        self.measured = self._measured(step_seconds) if step_seconds else None
        self.fit = fit(deployment)
        # A step that was measured shows that the model runs, whatever the sizes say.
        self.runs = self.fit.fits is not False or self.measured is not None
        self.gains = gains(deployment, step_seconds)
        self.what_if = [self._what_if(*each) for each in changes]
        self.notes = list(dict.fromkeys([*self.model.notes, *self._assumptions()]))

    @property
    def fitting_tp(self) -> int | None:
        """The fewest GPUs on which this load fits."""
        attention = self.model.attention
        sizes = (tp for tp in _TENSOR_PARALLEL_SIZES if not attention or attention.heads % tp == 0)
        return next((tp for tp in sizes if fit(replace(self._deployment, tp=tp)).fits), None)

    @property
    def advice(self) -> Advice | None:
        """For the step as it was measured, or else for one that reaches its floor."""
        regime = (self.measured or self.decode).regime
        if regime is None:
            return None
        below_roof = self.measured is not None and self.measured.below_roof
        general = advice_for(regime, below_roof=below_roof, kv_dominates=self.kv_dominates)
        return general and advice_with_gains(general, self.gains, self.decode.regime)

    def _decode_at(self, batch: int) -> Floor:
        return decode_floor(replace(self._deployment, batch=batch))

    def _prefill_at(self, tokens: int) -> Floor:
        load = replace(self._deployment, batch=1, context=tokens)
        return Floor(prefill(self.model, tokens, self.tp), load)

    def _measured(self, seconds: float) -> MeasuredStep:
        """The shares of the two peaks that this step time implies, under the rule for counters."""
        least = self.decode
        mbu, mfu = least.memory_seconds / seconds, (least.compute_seconds or 0.0) / seconds
        regime = classify(mfu, mbu) if seconds >= least.seconds else None
        below_roof = regime in (Regime.COMPUTE, Regime.MEMORY) and max(mfu, mbu) <= ROOF_RATIO
        return MeasuredStep(seconds, seconds / least.seconds, mbu, mfu, regime, below_roof)

    def _what_if(self, change: str, after: Deployment) -> WhatIf:
        if self.measured is None:
            raise InputError("--what-if starts from a measured step: give its time with --step-ms")
        seconds, least = self.measured.step_seconds, self.decode.seconds
        if seconds < least:
            raise InputError(
                f"--what-if cannot start from a step of {seconds * 1000:g} ms, which beats its "
                f"floor of {least * 1000:.3g} ms. Check the dtype, --tp, --batch and --context"
            )
        room = fit(after)
        step = None if room.fits is False else predict(self._deployment, seconds, after)
        return WhatIf(change, after, room, step)

    def _assumptions(self) -> Iterator[str]:
        changed = [each.deployment for each in self.what_if if each.step]
        for each in (self._deployment, *changed):
            arithmetic = each.model.arithmetic
            if each.peaks.arithmetic(arithmetic) != arithmetic:
                gpu = "This GPU" if each.peaks == self.peaks else each.peaks.name
                yield f"{gpu} has no {arithmetic} peak, so its arithmetic counts as 16-bit."
        if any(x.tp != self.tp and max(x.tp, self.tp) > MOST_MEASURED_GPUS for x in changed):
            yield (
                f"The ranges come from steps on at most {MOST_MEASURED_GPUS} GPUs of one node. "
                "A step that spans nodes may be far slower than predicted."
            )
        if not self.model.cache_known and any(each.batch > self.batch for each in changed):
            yield (
                "The what-if leaves out the KV cache of a larger batch, which may not fit and "
                "will be slower than predicted. Give the model's config.json."
            )
        if self.tp > 1:
            yield "Floors leave out the time that the GPUs spend exchanging results."
        if self.gains and self.runs:
            basis = "as likely from the measured step" if self.measured else "at the floor"
            limit = "" if self.measured else " Real steps gain less: give one with --step-ms."
            yield f"Speedups are in tokens a second, {basis}.{limit}"
        if self.fit.usable_bytes and self.peaks.memory_bytes:
            share = percent(self.fit.usable_bytes / self.peaks.memory_bytes)
            yield f"{share} of memory counts as usable. An engine's defaults leave a bit less."


def checked_flops_per_second(deployment: Deployment) -> float:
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


def _crossing(floor_at: Callable[[int], Floor]) -> int | None:
    """Intensity only grows with the batch and with the prompt, so bisection finds the ridge."""
    counts = range(LARGEST_COUNT + 1)
    first = bisect_left(counts, True, 1, key=lambda n: floor_at(n).regime is Regime.COMPUTE)
    return first if first in counts else None
