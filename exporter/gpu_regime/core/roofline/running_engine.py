"""The roofline of a running engine, at its current batch and context."""

from gpu_regime.core.engines import EngineStatus
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.roofline.models import Deployment, GpuPeaks, LiveRoofline, Model
from gpu_regime.core.roofline.step import Floor, decode_step

_BY_COUNTERS_NOTE = (
    "No model is given, so MBU comes from the engine's own estimate of the bytes that it reads. "
    "That includes prefill, and reads high for a mixture of experts."
)
_OVER_PEAK_NOTE = "No MBU: the engine's estimate of the bytes that it reads is over the GPU's peak."


def live_roofline(
    model: Model | None, peaks: GpuPeaks | None, engine: EngineStatus, gpus_per_rank: int
) -> LiveRoofline | None:
    """Without a KV size the bytes are the weights alone, so floor and MBU are lower bounds."""
    if model is None:
        return _from_byte_counters(peaks, engine)
    ridge = peaks.ridge(model.arithmetic) if peaks else None
    if not engine.up or not engine.batch_size:
        state = "shows no recent decode" if engine.up else "does not answer"
        return LiveRoofline(ridge=ridge, note=f"The engine {state}.")
    batch, tp, ranks = max(engine.batch_size, 1), max(gpus_per_rank, 1), max(engine.ranks, 1)
    context, tokens = engine.context_tokens, max(engine.tokens_per_request_step or 1, 1)
    step = decode_step(model, batch, context or 0, tp, tokens, ranks)
    kv_known = model.cache_known and context is not None
    kv_dominates = step.kv_dominates if kv_known else None
    if peaks is None:
        note = "No peaks are known: this is a MIG instance, or a GPU to add under gpu_peaks."
        return LiveRoofline(step.intensity, kv_dominates=kv_dominates, note=note)
    deployment = Deployment(model, peaks, batch, context, tp, tokens, ranks)
    least, rate = Floor(step, deployment), engine.steps_per_second or None
    step_over_floor = engine.step_seconds / least.seconds if engine.step_seconds else None
    # With more steps than the peaks allow, MBU or MFU would be over 1.
    if over_peak := (rate or 0.0) * least.seconds > 1:
        rate = step_over_floor = None
    return LiveRoofline(
        intensity=step.intensity,
        ridge=ridge,
        # The cache that was left out may well pull a large batch back under the ridge.
        regime=least.regime if kv_known or least.regime is Regime.MEMORY else None,
        floor_step_seconds=least.seconds,
        step_over_floor=step_over_floor,
        mbu_ratio=rate and rate * least.memory_seconds,
        mfu_ratio=rate and least.compute_seconds and rate * least.compute_seconds,
        kv_dominates=kv_dominates,
        note=_note(deployment, beats_floor=over_peak or (step_over_floor or 1.0) < 1),
        deployment=deployment,
        step_seconds=engine.step_seconds,
    )


def _from_byte_counters(peaks: GpuPeaks | None, engine: EngineStatus) -> LiveRoofline | None:
    if peaks is None or not engine.up or engine.read_bytes_per_second is None:
        return None
    mbu = engine.read_bytes_per_second / peaks.bandwidth_bytes_per_second
    if mbu > 1:
        return LiveRoofline(note=_OVER_PEAK_NOTE)
    return LiveRoofline(mbu_ratio=mbu, note=_BY_COUNTERS_NOTE)


def _note(deployment: Deployment, *, beats_floor: bool) -> str | None:
    model = deployment.model
    if beats_floor:
        cause = "routing is uneven, or " if model.experts else ""
        return f"Steps beat the floor, so {cause}the model, its dtype or its GPUs are not as given."
    if not model.cache_known:
        return "The KV cache is left out, as the model is given by size: floor and MBU read low."
    if deployment.context is None:
        return "The KV cache is left out, as the engine shows no context: floor and MBU read low."
    if deployment.peaks.ridge(model.arithmetic) is None:
        return "This GPU's arithmetic peak is unknown: add it under gpu_peaks."
    return None
