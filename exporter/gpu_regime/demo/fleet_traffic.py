"""A simulated vLLM replica under random arrivals, minute by minute."""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MINUTE_SECONDS = 60
OUTPUT_TOKENS = 300
# As shares of the time that it takes to read the weights: a cached token, and a prompt token.
_CACHED_TOKEN_COST = 6e-6
_PROMPT_TOKEN_COST = 0.0035
# Of peak bandwidth, while a decode step's kernels run.
_KERNEL_DRAM_RATIO = 0.84
_FULL_KV_RATIO = 0.98
# Clients give up after waiting about this long, which is what bounds the queue.
_PATIENCE_SECONDS = 60


class Server(NamedTuple):
    model: str
    weight_seconds: float  # to read the weights once
    gpus: int = 1
    host_seconds: float = 0.0005  # in each step
    prompt_tokens: int = 250
    kv_tokens: int = 400_000
    most_requests: int = 256


class Served(NamedTuple):
    """Means over the minute that ends at, or holds, each time."""

    server: Server
    requests_per_second: Floats
    prompt_tokens_per_second: Floats
    steps_per_second: Floats
    running: Floats
    waiting: Floats
    context_tokens: Floats
    first_token_seconds: Floats
    prefill_ratio: Floats  # of the time with requests
    decode_dram: Floats
    # What its GPUs read.
    gpu_busy: Floats
    tensor: Floats
    dram: Floats


def noise(times: Floats, seed: str, seconds: float = 1) -> Floats:
    """Bell-shaped with a deviation of 1, and the same for a seed and a stretch of `seconds`."""
    bits = np.ceil(times / seconds).astype(np.uint64) + np.uint64(zlib.crc32(seed.encode()) << 32)
    # SplitMix64's mixing, and then the sum of the four quarters of the result.
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    quarters = bits.view(np.uint16).reshape(-1, 4)
    return np.asarray((quarters.sum(axis=1) / 0x10000 - 2) * 3**0.5, np.float64)


def serve(server: Server, times: Floats, rate: Floats, name: str) -> Served:
    """The steady state at each minute's own arrivals, so slower steps make a larger batch."""

    def chance(what: str) -> Floats:
        return noise(times, f"{name} {what}", MINUTE_SECONDS)

    offered = np.maximum(rate + np.sqrt(rate / MINUTE_SECONDS) * chance("arrivals"), 0)
    prompt = server.prompt_tokens * (1 + 0.08 * chance("prompts"))
    context = prompt + OUTPUT_TOKENS / 2
    weights = server.weight_seconds * (1 + 0.01 * chance("steps"))
    each = weights * (0.002 + _CACHED_TOKEN_COST * context)
    alone, prefill = weights + server.host_seconds + each, weights * _PROMPT_TOKEN_COST * prompt
    # By Little's law, running = rate x output tokens x inter-token latency.
    most = np.minimum(_FULL_KV_RATIO * server.kv_tokens / context, server.most_requests)
    rate = np.minimum(offered, most / (OUTPUT_TOKENS * (alone + each * most) + most * prefill))
    running = rate * OUTPUT_TOKENS * alone / (1 - rate * prefill - rate * OUTPUT_TOKENS * each)
    step, in_prefill = alone + each * running, rate * prefill
    decoding = (1 - np.exp(-running)) * (1 - in_prefill)
    in_kernels = 1 - server.host_seconds / step
    waiting = (offered - rate) * _PATIENCE_SECONDS
    return Served(
        server,
        requests_per_second=rate,
        prompt_tokens_per_second=rate * prompt,
        steps_per_second=decoding / step,
        running=running,
        waiting=waiting,
        context_tokens=context,
        first_token_seconds=2 * step + prefill + waiting / np.maximum(rate, 1e-9),
        prefill_ratio=in_prefill / np.maximum(decoding + in_prefill, 1e-9),
        decode_dram=_KERNEL_DRAM_RATIO * in_kernels,
        gpu_busy=decoding * in_kernels + in_prefill,
        tensor=decoding * in_kernels * 0.003 * running + 0.75 * in_prefill,
        dram=decoding * _KERNEL_DRAM_RATIO * in_kernels + 0.06 * in_prefill,
    )
