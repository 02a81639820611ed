"""trtllm-serve. It counts no steps, and publishes those that it made when a request ends."""

from gpu_regime.collectors.engines.page import Page, PageReading, Reader, counter, gauge, live
from gpu_regime.core.engines import RankReading, UpdateTiming, When

_TIMING = UpdateTiming(prompts=When.LATE, gauges=When.AT_REQUEST_END)
_FLAGS = {
    "batch": "--max_batch_size",
    "kv_room": "--kv_cache_free_gpu_memory_fraction",
    "chunks": "--max_num_tokens",
}
_NO_STEPS = (
    "This TensorRT-LLM page has no figures of its steps: set enable_iter_perf_stats, upgrade "
    "TensorRT-LLM, or wait for its first request to end if it has only just started."
)


class TrtLlm:
    running = gauge("trtllm_num_generation_requests")
    prefilling = live("trtllm_num_context_requests")
    active = live("trtllm_num_requests_running")
    waiting = gauge("trtllm_num_requests_waiting")
    step_seconds = gauge("trtllm_iteration_latency_seconds")
    tokens_per_step = gauge("trtllm_avg_decoded_tokens_per_iter")
    prompt_tokens = counter("trtllm_prefill_batch_tokens_sum")
    kv_usage = gauge("trtllm_kv_cache_utilization")
    kv_blocks = gauge("trtllm_kv_cache_used_blocks")
    block_tokens = gauge("trtllm_kv_cache_tokens_per_block")
    reused = live("trtllm_kv_cache_reused_blocks_total")
    missed = live("trtllm_kv_cache_missed_blocks_total")
    config = live("trtllm_model_config_info")
    # These are of finished requests, and of all ranks together.
    requests = counter("trtllm_request_success_total")
    first_tokens = counter("trtllm_time_to_first_token_seconds_count")
    first_token_seconds = counter("trtllm_time_to_first_token_seconds_sum")
    inter_token_seconds = counter("trtllm_request_decode_time_seconds_sum")
    prompt_lengths = live("trtllm_prompt_tokens_total")
    outputs = counter("trtllm_generation_tokens_total")


def _read(page: Page) -> PageReading:
    parts = page.split(TrtLlm.running, "dp_rank")
    return PageReading(
        tuple(_rank(rank, part, page, 1 / len(parts)) for rank, part in parts.items()),
        page.label("model_name", TrtLlm.running, TrtLlm.requests),
        None if page.has(TrtLlm.running) and page.has(TrtLlm.step_seconds) else _NO_STEPS,
    )


def _rank(rank: str | None, part: Page, page: Page, share: float) -> RankReading:
    prefilling = part.total(TrtLlm.prefilling) or 0.0
    running = prefilling + (part.total(TrtLlm.running) or 0.0)
    # The step's own counts still hold the requests that it finished. Ranks do not have this one.
    active = part.total(TrtLlm.active)
    waiting, block = page.optional(TrtLlm.waiting), part.optional(TrtLlm.block_tokens) or 0.0
    hits, misses = (block * (part.optional(x) or 0.0) for x in (TrtLlm.reused, TrtLlm.missed))
    return RankReading(
        rank=rank,
        running=running if active is None else min(running, active),
        waiting=waiting and share * waiting,
        prefill_tokens_total=part.total(TrtLlm.prompt_tokens) or 0.0,
        kv_used_tokens=(part.optional(TrtLlm.kv_blocks) or 0.0) * block if block else None,
        kv_usage_ratio=part.fraction(TrtLlm.kv_usage),
        finished_total=page.total(TrtLlm.requests) or 0.0,
        prefilling=prefilling,
        latest_step_seconds=page.total(TrtLlm.step_seconds),
        tokens_per_request_step=max(1.0, page.optional(TrtLlm.tokens_per_step) or 1.0),
        timing=_TIMING,
        first_tokens_total=page.optional(TrtLlm.first_tokens),
        first_token_seconds_total=page.optional(TrtLlm.first_token_seconds),
        prefix_hit_tokens_total=hits if block else None,
        prefix_query_tokens_total=hits + misses if block else None,
        finished_prompt_tokens_total=page.optional(TrtLlm.prompt_lengths),
        finished_output_tokens_total=page.optional(TrtLlm.outputs),
        finished_decode_seconds_total=page.optional(TrtLlm.inter_token_seconds),
        front_end_share=share,
    )


READER = Reader(
    "trtllm",
    TrtLlm,
    (TrtLlm.running, TrtLlm.requests, TrtLlm.config, TrtLlm.kv_usage),
    _read,
    flags=_FLAGS,
    command="trtllm-serve",
    words="trtllm|tensorrt.?llm",
)
