"""Advice for someone who runs an inference engine: its own settings, and no tips for kernels.

The flags are those of vLLM 0.35, SGLang 1.0, TGI 3, llama-server and trtllm-serve.
"""

from msgspec.structs import replace

from gpu_regime.core.advice.by_regime import KV_ROOM, RAISE_BATCH_LIMIT, STARVED, Advice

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

# Flags are found by the beginning of a tip, which also finds the tips that the roofline computes.
_ANY_BATCH = (RAISE_BATCH_LIMIT, _BATCH, "Twice the batch", "Batch ")
_ANY_WEIGHTS = (_WEIGHTS, "Weights and arithmetic", _PRECISION)
_FLAGS: dict[str, dict[tuple[str, ...], str]] = {
    "vllm": {
        (_GRAPHS,): "no --enforce-eager",
        _ANY_BATCH: "--max-num-seqs",
        _ANY_WEIGHTS: "--quantization",
        (_KV,): "--kv-cache-dtype fp8",
        (KV_ROOM,): "--gpu-memory-utilization, --kv-cache-dtype fp8",
        (_SPECULATION,): "--speculative-config",
        (_PARALLELISM,): "--tensor-parallel-size, --data-parallel-size",
        (_OFFLOAD,): "no --cpu-offload-gb",
        (_PREFIXES,): "--enable-prefix-caching",
        (_CHUNKS,): "--max-num-batched-tokens",
    },
    "sglang": {
        (_GRAPHS,): "no --disable-decode-cuda-graph",
        _ANY_BATCH: "--max-running-requests",
        _ANY_WEIGHTS: "--quantization",
        (_KV,): "--kv-cache-dtype fp8_e4m3",
        (KV_ROOM,): "--mem-fraction-static, --kv-cache-dtype fp8_e4m3",
        (_SPECULATION,): "--speculative-algorithm",
        (_PARALLELISM,): "--tp-size, --dp-size",
        (_OFFLOAD,): "no --cpu-offload-gb",
        (_PREFIXES,): "no --disable-radix-cache",
        (_CHUNKS,): "--chunked-prefill-size",
    },
    "tgi": {
        (_GRAPHS,): "--cuda-graphs, up to the largest batch",
        _ANY_BATCH: "--max-batch-total-tokens",
        _ANY_WEIGHTS: "--quantize",
        (_KV,): "--kv-cache-dtype fp8_e4m3fn",
        (KV_ROOM,): "--cuda-memory-fraction",
        (_SPECULATION,): "--speculate",
        (_PARALLELISM,): "--num-shard",
        (_CHUNKS,): "--max-batch-prefill-tokens",
    },
    "llamacpp": {
        _ANY_BATCH: "--parallel",
        (_KV,): "--cache-type-k, --cache-type-v",
        (KV_ROOM,): "--ctx-size",
        (_SPECULATION,): "--model-draft",
        (_PARALLELISM,): "--split-mode none",
        (_OFFLOAD,): "--gpu-layers, and no --cpu-moe",
        (_PREFIXES,): "--cache-prompt",
        (_CHUNKS,): "--ubatch-size",
    },
    "trtllm": {
        _ANY_BATCH: "--max_batch_size",
        (KV_ROOM,): "--kv_cache_free_gpu_memory_fraction",
        (_CHUNKS,): "--max_num_tokens",
    },
}


def for_serving(advice: Advice) -> Advice:
    if advice is STARVED:
        return advice
    return replace(advice, helps=_HELPS.get(advice.id, advice.helps))


def with_flags(advice: Advice, engine_kind: str | None) -> Advice:
    return replace(advice, helps=tuple(flagged(step, engine_kind) for step in advice.helps))


def flagged(step: str, engine_kind: str | None) -> str:
    """With the engine's own flag for it, where one is known."""
    flags = _FLAGS.get(engine_kind or "", {})
    flag = next((flag for starts, flag in flags.items() if step.startswith(starts)), None)
    return f"{step} ({flag})" if flag else step
