"""Advice for someone who runs an inference engine: its own settings, and no tips for kernels."""

from msgspec.structs import replace

from gpu_regime.collectors.engines.readers import READERS
from gpu_regime.core.advice import guidance
from gpu_regime.core.advice.by_regime import ADVICE, KV_ROOM, RAISE_BATCH_LIMIT, STARVED, Advice
from gpu_regime.core.ownership import owner_of
from gpu_regime.core.roofline.gains import Gain, advice_with_gains
from gpu_regime.core.snapshot import GpuStatus
from gpu_regime.core.traffic import Shortage

_GRAPHS = "Make sure that CUDA graphs are on"
_BATCH = "Larger batches"
_WEIGHTS = "Quantise the weights"
_KV = "Quantise the KV cache"
_SPECULATION = "Speculative decoding"
_PARALLELISM = "Fewer GPUs for each replica, and more replicas, if the model fits"
_OFFLOAD = "Keep the whole model and its cache on the GPU"
_PREFIXES = "Prefix caching, so that shared prompts are computed once"
_CHUNKS = "More prompt tokens in each step"
_PRECISION = "Lower-precision arithmetic (FP8 or INT8 for activations as well as weights)"
_CPU = "A CPU profile of the server, and a look at its CPU limit"
_ROLLOUT = "Compare the engine's version and flags with the last revision that was fast"

# By the id of the general advice that they replace.
_HELPS = {
    "memory": (_WEIGHTS, _BATCH, _SPECULATION, "A GPU with faster memory"),
    "memory_below_roof": (_GRAPHS, _BATCH, _PARALLELISM, _CPU, _ROLLOUT),
    "compute": (_PRECISION, _PREFIXES, "A GPU with faster arithmetic"),
    "compute_below_roof": (_PREFIXES, _CHUNKS, _PRECISION, _GRAPHS),
    "latency": (_GRAPHS, _CPU, _BATCH, _ROLLOUT),
    "latency_gaps": (_GRAPHS, _CPU, _ROLLOUT),
    "latency_few_sms": (_GRAPHS, _BATCH, _PARALLELISM, _ROLLOUT),
    "latency_stalls": (_ROLLOUT, _BATCH, "A weight format that has native kernels on this GPU"),
    "latency_communication": (
        _PARALLELISM,
        "Keep a replica's GPUs on one NVLink domain, and check that peer-to-peer access is on",
        "Look for one slow GPU among those of the replica",
    ),
    "latency_transfers": (_OFFLOAD, "Check what loads KV cache from the host or the network"),
}
# The keys of a reader's `flags`, and how the tips about each begin, with those that are computed.
SETTINGS = {
    "cuda_graphs": (_GRAPHS,),
    "batch": (RAISE_BATCH_LIMIT, _BATCH, "Twice the batch", "Batch "),
    "weight_dtype": (_WEIGHTS, "Weights and arithmetic", _PRECISION),
    "kv_dtype": (_KV,),
    "kv_room": (KV_ROOM,),
    "speculation": (_SPECULATION,),
    "parallelism": (_PARALLELISM,),
    "offload": (_OFFLOAD,),
    "prefix_cache": (_PREFIXES,),
    "chunks": (_CHUNKS,),
}
_FLAGS = {reader.kind: reader.flags for reader in READERS}


def advice_and_gains(
    gpu: GpuStatus, throttled: bool | None = None
) -> tuple[Advice | None, tuple[Gain, ...]]:
    """As current_advice, for this GPU's engine, and in the order of the gains where known."""
    advice, computed = guidance.current_advice(gpu, throttled), guidance.current_gains(gpu)
    if advice is None:
        return None, computed
    low = guidance.is_decode_low(gpu)
    if gpu.engines or low:
        advice = for_serving(advice)
    if gpu.roofline:
        offered = guidance.gains_to_offer(computed, dram_is_low=bool(low))
        advice = advice_with_gains(advice, offered, gpu.roofline.regime)
    return with_flags(advice, owner_of(gpu).engine), computed


def queue_advice(shortage: Shortage, engine_kind: str | None) -> Advice:
    """For the shortages that one scheduler can show. Its title is the reason."""
    return with_flags(ADVICE[f"queue_{shortage}"], engine_kind)


def for_serving(advice: Advice) -> Advice:
    if advice is STARVED:
        return advice
    return replace(advice, helps=_HELPS.get(advice.id, advice.helps))


def with_flags(advice: Advice, engine_kind: str | None) -> Advice:
    """Each tip with the engine's own flag for it, where one is known."""

    def flagged(tip: str) -> str:
        for setting, flag in _FLAGS.get(engine_kind or "", {}).items():
            if tip.startswith(SETTINGS[setting]):
                return f"{tip} ({flag})"
        return tip

    return replace(advice, helps=tuple(map(flagged, advice.helps)))
