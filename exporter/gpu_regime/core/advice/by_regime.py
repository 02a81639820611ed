"""What helps in each regime and what will not: the one table that every view shows."""

from msgspec import Struct
from msgspec.structs import replace

from gpu_regime.core.regime.records import Evidence, LatencyCause, Regime, Verdict
from gpu_regime.core.regime.rule import gap_ratio, is_inferred, is_mostly_video, is_rest_in_doubt


class Advice(Struct, frozen=True):
    id: str
    title: str
    helps: tuple[str, ...]  # the likeliest first
    will_not_help: tuple[str, ...]


COMPUTED_LINES: set[str] = set()


def _computed(tip: str) -> str:
    """Marks a tip whose gain the roofline computes. Where the model is known, the computed gains
    take the place of these, so that the advice never contradicts the arithmetic."""
    COMPUTED_LINES.add(tip)
    return tip


def _of_regime(name: str, title: str, *helps: str) -> Advice:
    """What will not help is the same for all the advice whose id begins with one regime."""
    return Advice(name, title, helps, _NOT_FOR[name.partition("_")[0]])


_NOT_FOR = {
    "memory": (_computed("Faster arithmetic"), _computed("More SMs or a higher SM clock")),
    "compute": (
        _computed("Weight-only quantisation"),
        _computed("More memory bandwidth"),
        "Fusing element-wise kernels",
    ),
    "latency": (_computed("Quantisation"), _computed("A GPU with more FLOPs or more bandwidth")),
    "unknown": ("Choosing a GPU or a precision from these figures",),
}
RAISE_BATCH_LIMIT = "Raise the batch limit"
KV_ROOM = "Give the KV cache more memory"
_ADD_REPLICAS = "Add replicas, or send less traffic"
_PROFILE = "A timeline (Nsight Systems), or a profile read with gpu-regime kernels"

_TABLE = (
    _of_regime(
        "memory",
        "Memory-bound, at the roof: move fewer bytes",
        _computed("Quantise the weights"),
        _computed("Batch more requests, so that each weight read serves more tokens"),
        "Speculative decoding",
        "Fuse kernels, so that intermediate results stay on the chip",
        "A model that reads less for each token (GQA, MoE)",
        _computed("A GPU with faster memory"),
    ),
    _of_regime(
        "memory_kv",
        "Memory-bound on the KV cache: shrink that first",
        _computed("Quantise the KV cache"),
        _computed("Shorter contexts"),
        "A model with a smaller cache (GQA, MLA, sliding windows)",
        "Speculative decoding",
        _computed("A GPU with faster memory"),
    ),
    _of_regime(
        "memory_below_roof",
        "Memory-bound, below the roof: use the bandwidth better",
        "Coalesced accesses, and a layout that allows them",
        "Wider (vectorised) loads",
        "More memory requests in flight",
        "Remove shared-memory bank conflicts",
        _computed("Then move fewer bytes: quantisation, fusion, batching"),
    ),
    _of_regime(
        "compute",
        "Compute-bound, at the roof: do cheaper arithmetic, or less",
        _computed("Lower-precision arithmetic (FP8 or INT8 for activations as well as weights)"),
        "Fewer FLOPs: prefix caching, shorter prompts, a smaller or sparser model",
        _computed("A GPU with faster arithmetic"),
    ),
    _of_regime(
        "compute_below_roof",
        "Compute-bound, below the roof: keep the pipes fed",
        "Make sure that tensor cores are used (BF16, FP16 or TF32, not plain FP32)",
        "Shapes that are multiples of the tile size",
        "Less branch divergence",
        "More independent work in each thread",
    ),
    _of_regime(
        "latency",
        "Latency-bound: find what the GPU waits for",
        "A timeline (Nsight Systems) to tell gaps between kernels from slow kernels",
        "CUDA graphs, and no host synchronisation in each step",
        "Fewer and larger kernels",
        "With several GPUs, check the interconnect",
    ),
    _of_regime(
        "latency_gaps",
        "Latency-bound, gaps between kernels: the GPU waits for the host",
        "CUDA graphs (check that eager mode is not forced)",
        "No host synchronisation in each step (.item(), .cpu(), prints)",
        "Fewer and larger kernels",
        "A CPU profile of the server, and a look at its CPU limit",
    ),
    _of_regime(
        "latency_few_sms",
        "Latency-bound, too few SMs busy: give the GPU more at once",
        _computed("Larger batches"),
        "Fewer and larger kernels, with enough blocks for every SM",
        "With several GPUs, check the interconnect and look for a slow rank",
        "Less tensor parallelism, if the model fits",
    ),
    _of_regime(
        "latency_stalls",
        "Latency-bound, warps stalled: hide the waits",
        "Higher occupancy: fewer registers and less shared memory for each block",
        "Prefetching and asynchronous copies",
        "Shorter dependency chains and fewer barriers",
        "Warp-stall reasons from Nsight Compute, read with gpu-regime kernels",
    ),
    _of_regime(
        "latency_communication",
        "Latency-bound, links busy: the GPU waits for other GPUs",
        "Less tensor parallelism, and more data or pipeline parallelism",
        "Keep the GPUs that talk most on NVLink, and check that peer-to-peer access is on",
        "Overlap communication with arithmetic, and accumulate gradients over more steps",
        "Look for one slow GPU that the others wait for",
    ),
    _of_regime(
        "latency_transfers",
        "Latency-bound, copies to or from the host: move less, or sooner",
        "Offload less to the CPU: keep weights, optimiser state and caches on the GPU",
        "Pinned memory, and copies that overlap with arithmetic",
        "Smaller inputs, decoded on the GPU",
        "Check the PCIe link's generation and width, and the process's NUMA node",
    ),
    _of_regime(
        "unknown",
        "Cannot tell from NVML alone: measure the SMs",
        "Run dcgm-exporter with DCGM_FI_PROF_SM_ACTIVE (_SM_UTIL_RATIO from 4.9) and the pipes",
        _PROFILE,
    ),
    Advice(
        "balanced",
        "Balanced: well tuned",
        ("Doing less work", "A GPU with both faster arithmetic and faster memory"),
        ("More kernel tuning", _computed("Relieving only one of arithmetic and memory")),
    ),
    Advice(
        "throttled",
        "Throttled: fix power or cooling first",
        (
            "Check airflow, inlet temperature and the power supply",
            "Check the power limit against the GPU's default",
        ),
        ("Tuning from figures taken while the clocks are held down",),
    ),
    # While an engine's requests queue, these three take the place of the regime's advice.
    Advice(
        "queue_capacity",
        "Out of capacity: requests arrive faster than they can be served",
        (_ADD_REPLICAS, "Check that the balancer spreads requests evenly over the replicas"),
        ("A higher batch limit", "A longer queue, or longer timeouts"),
    ),
    Advice(
        "queue_batch_limit",
        "At the batch limit, with room to spare: requests wait for a slot",
        (RAISE_BATCH_LIMIT, _ADD_REPLICAS),
        ("More memory for the KV cache",),
    ),
    Advice(
        "queue_kv_cache",
        "Out of KV cache: requests wait for memory, or are preempted",
        (KV_ROOM, _ADD_REPLICAS, "More GPUs for each replica, or shorter contexts"),
        ("A higher batch limit",),
    ),
    # Only a profile of single kernels can show these two.
    Advice(
        "short",
        "Short kernels: over before they can reach a roof",
        ("Fuse them", "CUDA graphs", _computed("Larger batches")),
        ("Tuning each kernel", *_NOT_FOR["latency"]),
    ),
    Advice(
        "cache",
        "Cache-bound: on-chip memory is busy while DRAM is not",
        (
            "Coalesced and wider accesses",
            "Reuse data in registers",
            "Remove shared-memory bank conflicts",
            "Fuse the kernel with its neighbours",
        ),
        ("Faster DRAM", "Faster arithmetic"),
    ),
)
ADVICE: dict[str, Advice] = {advice.id: advice for advice in _TABLE}
# For gaps that last seconds, which no change to kernels or launches would close.
STARVED = _of_regime(
    "latency_gaps",
    "Latency-bound, long waits between bursts: the GPU waits for its input",
    "More data-loader workers and prefetching, and a look at the CPU limit",
    "Faster storage, or a local cache of the data",
    "Offload less to the CPU, and write checkpoints and logs in the background",
    "If it serves requests, more traffic for each GPU",
)
_NO_DRAM = _of_regime(
    "unknown",
    "Cannot tell without DRAM activity: measure it",
    "Collect DCGM_FI_PROF_DRAM_ACTIVE (_DRAM_UTIL_RATIO from 4.9), or utilization.memory",
    _PROFILE,
)
_CAPPED = _of_regime(
    "unknown",
    "Cannot tell from DCGM among MIG instances of mixed sizes",
    "Give the GPU's instances one size, or use GPM (Hopper and later)",
    _PROFILE,
)
_NO_WORK_SHOWN = _of_regime(
    "unknown",
    "Cannot tell: the GPU seems to work, but no kernels show",
    "Collect utilisation and DCGM's profiling fields, and check that they move",
    _PROFILE,
)
# No pipe was seen at work, so nothing says how near the roof is.
_LIKELY_COMPUTE = replace(
    ADVICE["compute"], title="Likely compute-bound: do cheaper arithmetic, or less"
)
_CLOSE_GAPS = "Shorten the time with no kernel running: waits for input data or for the host"


def advise(
    verdict: Verdict, *, throttled: bool = False, kv_dominates: bool | None = None
) -> Advice | None:
    """The advice for a verdict. An idle GPU gets none, nor does one with no figures."""
    if throttled and verdict.regime is not Regime.IDLE:
        return ADVICE["throttled"]
    evidence = verdict.evidence
    if verdict.regime is Regime.UNKNOWN and (evidence is None or is_mostly_video(evidence)):
        return None
    if evidence and evidence.starved:
        return STARVED
    if evidence and verdict.regime is Regime.UNKNOWN:
        return _for_unknown(evidence)
    if evidence and verdict.regime is Regime.COMPUTE and is_inferred(evidence):
        return _LIKELY_COMPUTE
    advice = advice_for(
        verdict.regime,
        below_roof=verdict.below_roof,
        cause=verdict.cause,
        kv_dominates=kv_dominates,
    )
    if advice and evidence and verdict.below_roof and gap_ratio(evidence):
        return replace(advice, helps=(_CLOSE_GAPS, *advice.helps))
    return advice


def _for_unknown(evidence: Evidence) -> Advice:
    if evidence.may_be_capped:
        return _CAPPED
    if is_rest_in_doubt(evidence):
        return _NO_WORK_SHOWN
    return _NO_DRAM if evidence.dram_ratio is None else ADVICE["unknown"]


def advice_for(
    regime: Regime,
    *,
    below_roof: bool = False,
    cause: LatencyCause | None = None,
    kv_dominates: bool | None = None,
) -> Advice | None:
    if regime is Regime.MEMORY and kv_dominates:
        return ADVICE["memory_kv"]
    if regime in (Regime.MEMORY, Regime.COMPUTE) and below_roof:
        return ADVICE[f"{regime}_below_roof"]
    if regime is Regime.LATENCY and cause is not None:
        return ADVICE[f"latency_{cause}"]
    return ADVICE.get(regime)
