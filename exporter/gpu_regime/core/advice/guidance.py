"""The advice for a GPU as it stands now, for the metrics, the API and the page alike."""

from gpu_regime.core import device_tracker
from gpu_regime.core.advice.by_regime import ADVICE, Advice, advise
from gpu_regime.core.gpus import THROTTLE_REASONS
from gpu_regime.core.roofline.gains import Gain, gains
from gpu_regime.core.snapshot import GpuStatus
from gpu_regime.core.traffic import Shortage

_FEWER_BYTES = ("weights_8_bit", "weights_4_bit", "kv_8_bit", "context")


def throttle_reasons(gpu: GpuStatus) -> list[str]:
    mask = gpu.sample.throttle_mask if gpu.sample else None
    return [reason for reason, bits in THROTTLE_REASONS.items() if mask and mask & bits]


def is_decode_low(gpu: GpuStatus) -> bool | None:
    if gpu.decode is None or gpu.decode.dram_ratio is None or gpu.threshold_ratio is None:
        return None
    return gpu.decode.dram_ratio < gpu.threshold_ratio


def current_advice(gpu: GpuStatus, throttled: bool | None = None) -> Advice | None:
    """The row of the general table. `throttled` stands in for the latest sample's state."""
    throttled = is_held_back(gpu) if throttled is None else throttled
    if (shortage := _shortage(gpu)) and not throttled:
        return ADVICE[f"queue_{shortage}"]
    if gpu.verdict is None:
        return None
    kv_dominates = gpu.roofline.kv_dominates if gpu.roofline else None
    advice = advise(gpu.verdict, throttled=throttled, kv_dominates=kv_dominates)
    # Moving fewer bytes would lower dram% further, so it is no answer to a low one.
    if advice and advice.id.startswith("memory") and is_decode_low(gpu):
        return ADVICE["memory_below_roof"]
    return advice


def current_gains(gpu: GpuStatus) -> tuple[Gain, ...]:
    """Empty unless the GPU decodes a known model. While requests queue, tuning can wait."""
    roofline = gpu.roofline
    if not (roofline and roofline.deployment and roofline.regime) or _shortage(gpu):
        return ()
    return gains(roofline.deployment, roofline.step_seconds)


def gains_to_offer(computed: tuple[Gain, ...], *, dram_is_low: bool) -> list[Gain]:
    return [gain for gain in computed if not (dram_is_low and gain.id in _FEWER_BYTES)]


def is_held_back(gpu: GpuStatus) -> bool:
    return gpu.sample is not None and device_tracker.is_held_back(gpu.sample)


def _shortage(gpu: GpuStatus) -> Shortage | None:
    return next((engine.shortage for engine in gpu.engines if engine.shortage), None)
