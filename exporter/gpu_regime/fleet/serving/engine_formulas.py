"""For each engine, the series to read and how they give the fields of `TrafficTotals`.

The names are those of the daemon's readers. A gauge is read as its mean over the window.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from gpu_regime.collectors.engines import llamacpp, sglang, tgi, triton, trtllm, vllm
from gpu_regime.collectors.engines.readers import READERS
from gpu_regime.fleet.serving.figures import Figure, counter, gauge
from gpu_regime.fleet.serving.load_columns import Totals, first_known, quotient

# Under random arrivals, a server with this many requests on average is idle 2% of the time.
_ALWAYS_BUSY_REQUESTS = 4
# With more prompts than this in a step, their times overlap too much to give the prefill cost.
_MOST_CROWDING = 0.3


class Engine(NamedTuple):
    # The one called "running" is there from the start, once for each scheduler.
    figures: dict[str, Figure]
    # The totals that are not simply the figure of the same name.
    derive: Callable[[Totals], Totals]
    kind: str = ""


def _kv_capacity_tokens(labels: Mapping[str, str]) -> float:
    size, blocks, block = (
        float(text) if (text := labels.get(name, "")).isdecimal() else np.nan
        for name in ("kv_cache_size_tokens", "num_gpu_blocks", "block_size")
    )
    return size if size > 0 else blocks * block


def _from_vllm(read: Totals) -> Totals:
    started = first_known(read["first_tokens"], read["requests"], 0.0)
    tokens = np.fmax(np.maximum(read["generated"] - started, 0), read["request_steps"])
    prompt_length = quotient(read["prompts"], started)
    uncached = np.maximum(read["prompts"] - first_known(read["prefix_hit_tokens"], 0.0), 0)
    computed = first_known(read["prompt_tokens"], uncached)
    # A prompt is timed together with two decode steps, and with any prompts that share its own.
    # Under random arrivals, that is two mean steps.
    step = quotient(read["inter_token_seconds"], read["request_steps"])
    crowding = read["requests"] / read["seconds"] * step
    alone = np.maximum(read["timed_prompt_seconds"] - 2 * read["requests"] * step, 0)
    cost = quotient(alone, read["timed_prompt_tokens"])
    return {
        "tokens": tokens,
        "prompt_tokens": computed,
        "prefill_seconds": np.where(crowding <= _MOST_CROWDING, cost * computed, np.nan),
        "busy_seconds": np.fmin(read["steps"] * step, read["seconds"]),
        "cached": read["kv_usage"] * read["kv_capacity"],
        "finished_context_tokens": read["requests"] * prompt_length + read["generated"] / 2,
    }


def _from_sglang(read: Totals) -> Totals:
    # The front end times each token, but for all ranks together.
    tokens = first_known(read["tokens"], read["gaps"], 0.0)
    return {
        "tokens": tokens,
        "inter_token_seconds": tokens * quotient(read["gap_seconds"], read["gaps"]),
        "request_steps": tokens / np.fmax(read["tokens_per_step"], 1),
    }


def _from_tgi(read: Totals) -> Totals:
    # No series exists until it first moves, and a prompt interrupts every request but its own.
    steps, prefill = (first_known(read[name], 0.0) for name in ("steps", "prefill_seconds"))
    tokens = first_known(np.maximum(read["outputs"] - read["requests"], 0), read["running"] * steps)
    batch = np.fmax(quotient(tokens, steps), 1)
    step = quotient(read["decode_seconds"] + prefill * (1 - 1 / batch), steps)
    return {
        "tokens": tokens,
        "inter_token_seconds": tokens * step,
        "busy_seconds": read["decode_seconds"] + prefill,
        "finished_context_tokens": read["prompt_tokens"] + read["outputs"] / 2,
    }


def _from_llamacpp(read: Totals) -> Totals:
    step = quotient(read["inter_token_seconds"], read["tokens"])
    busy = np.fmin(read["steps"] * step, read["seconds"])
    return {"busy_seconds": np.maximum(busy, read["prefill_seconds"])}


def _from_trtllm(read: Totals) -> Totals:
    # Older releases show only the latest step, and keep showing it while no request ends.
    gain = np.fmax(read["tokens_per_step"], 1)
    decoding = np.where(read["requests"] == 0, 0, read["running"] * read["seconds"])
    timed = ~np.isnan(read["inter_token_seconds"])
    counted = np.maximum(read["outputs"] - read["requests"], 0)
    tokens = np.where(timed, counted, quotient(decoding * gain, read["step_seconds"]))
    return {
        "tokens": tokens,
        "inter_token_seconds": np.where(timed, read["inter_token_seconds"], decoding),
        "request_steps": tokens / gain,
        "cached": read["kv_blocks"] * read["block_tokens"],
    }


def _from_triton(read: Totals) -> Totals:
    # Nothing shows idle time, so the steps can be timed only where there was next to none.
    busy = (read["running"] >= _ALWAYS_BUSY_REQUESTS) | (read["fewest_running"] >= read["running"])
    tokens = read["running"] * read["steps"]
    cached = read["kv_blocks"] * read["block_tokens"]
    return {"tokens": np.where(busy, tokens, np.nan), "cached": cached}


_VLLM = {
    "running": gauge(vllm.RUNNING),
    "waiting": gauge(vllm.WAITING),
    "kv_usage": gauge(vllm.KV_USAGE),
    "kv_capacity": gauge(vllm.CACHE_CONFIG)._replace(of_labels=_kv_capacity_tokens),
    "inter_token_seconds": counter(vllm.GAP_SECONDS),
    "request_steps": counter(vllm.GAPS),
    "generated": counter(vllm.GENERATED),
    "steps": counter(vllm.STEPS),
    "prompts": counter(vllm.PROMPTS),
    "prompt_tokens": counter(vllm.PROMPTS_BY_SOURCE, 'source="local_compute"'),
    "timed_prompt_seconds": counter(vllm.PREFILL_SECONDS),
    "timed_prompt_tokens": counter(vllm.PREFILL_TOKENS),
    "requests": counter(vllm.FINISHED, summed="finished_reason"),
    "first_tokens": counter(vllm.FIRST_TOKENS),
    "first_token_seconds": counter(vllm.FIRST_TOKEN_SECONDS),
    "preemptions": counter(vllm.PREEMPTIONS),
    "prefix_hit_tokens": counter(vllm.CACHE_HITS),
}
_ALL_PRIORITIES = 'priority=""'
_SGLANG = {
    "running": gauge(sglang.RUNNING, _ALL_PRIORITIES),
    "waiting": gauge(sglang.WAITING, _ALL_PRIORITIES),
    "kv_usage": gauge(sglang.KV_USAGE, _ALL_PRIORITIES),
    "cached": gauge(sglang.KV_USED, _ALL_PRIORITIES),
    "tokens_per_step": gauge(sglang.ACCEPT_LENGTH, _ALL_PRIORITIES),
    "tokens": counter(sglang.TOKENS, 'mode="decode"', _ALL_PRIORITIES),
    "prompt_tokens": counter(sglang.TOKENS, 'mode="prefill_compute"', _ALL_PRIORITIES),
    "steps": counter(sglang.PASSES, 'mode=~"decode_.*"', _ALL_PRIORITIES),
    "preemptions": counter(sglang.RETRACTED, _ALL_PRIORITIES),
    "gap_seconds": counter(sglang.GAP_SECONDS),
    "gaps": counter(sglang.GAPS),
    "requests": counter(sglang.FINISHED[0]),
    "first_tokens": counter(sglang.FIRST_TOKENS),
    "first_token_seconds": counter(sglang.FIRST_TOKEN_SECONDS),
}
_TGI = {
    "running": gauge(tgi.RUNNING),
    "waiting": gauge(tgi.WAITING),
    "steps": counter(tgi.CALLS, 'method="decode"'),
    "decode_seconds": counter(tgi.SECONDS, 'method="decode"'),
    "prefill_seconds": counter(tgi.SECONDS, 'method="prefill"'),
    "requests": counter(tgi.SUCCEEDED),
    "prompt_tokens": counter(tgi.LENGTHS[0]),
    "outputs": counter(tgi.LENGTHS[1]),
}
_LLAMACPP = {
    "running": gauge(llamacpp.RUNNING),
    "waiting": gauge(llamacpp.WAITING),
    "steps": counter(llamacpp.STEPS),
    "tokens": counter(llamacpp.PREDICTED),
    "inter_token_seconds": counter(llamacpp.PREDICTED_SECONDS),
    "prompt_tokens": counter(llamacpp.PROMPT_TOKENS),
    "prefill_seconds": counter(llamacpp.PROMPT_SECONDS),
}
_TRTLLM = {
    "running": gauge(trtllm.DECODING),
    "waiting": gauge(trtllm.WAITING),
    "kv_usage": gauge(trtllm.KV_USAGE),
    "kv_blocks": gauge(trtllm.KV_BLOCKS),
    "block_tokens": gauge(trtllm.BLOCK_TOKENS),
    "step_seconds": gauge(trtllm.STEP_SECONDS),
    "tokens_per_step": gauge(trtllm.TOKENS_PER_STEP),
    "inter_token_seconds": counter(trtllm.DECODE_SECONDS),
    "outputs": counter(trtllm.OUTPUT_LENGTHS),
    "prompt_tokens": counter(trtllm.PREFILL_TOKENS),
    "requests": counter(trtllm.FINISHED),
    "first_tokens": counter(trtllm.FIRST_TOKENS),
    "first_token_seconds": counter(trtllm.FIRST_TOKEN_SECONDS),
}
_TRITON = {
    "running": gauge(triton.REQUESTS, 'request_type="active"'),
    "fewest_running": gauge(triton.REQUESTS, 'request_type="active"', over="min_over_time"),
    "kv_blocks": gauge(triton.KV_BLOCKS, 'kv_cache_block_type="used"'),
    "block_tokens": gauge(triton.KV_BLOCKS, 'kv_cache_block_type="tokens_per"'),
    "steps": counter(triton.GENERAL, 'general_type="iteration_counter"'),
    "prompt_tokens": counter(triton.INPUT_TOKENS),
    "requests": counter(triton.FINISHED[0]),
}
_BY_KIND = {
    **dict.fromkeys(("vllm", "ray_vllm", "ray_vllm_legacy", "nim"), Engine(_VLLM, _from_vllm)),
    "sglang": Engine(_SGLANG, _from_sglang),
    "tgi": Engine(_TGI, _from_tgi),
    "llamacpp": Engine(_LLAMACPP, _from_llamacpp),
    "trtllm": Engine(_TRTLLM, _from_trtllm),
    "triton": Engine(_TRITON, _from_triton),
}


def _spelt(engine: Engine, prefix: str, kind: str) -> Engine:
    figures = {
        name: figure._replace(names=tuple(prefix + each for each in figure.names))
        for name, figure in engine.figures.items()
    }
    return Engine(figures, engine.derive, kind)


# One for each spelling of an engine's names.
ENGINES = [_spelt(_BY_KIND[x.kind], x.prefix, x.kind) for x in READERS if x.kind in _BY_KIND]
