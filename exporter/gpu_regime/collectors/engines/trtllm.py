"""trtllm-serve. It counts no steps, and publishes those that it made when a request ends."""

from gpu_regime.collectors.engines.page import Page, PageReading, Reader
from gpu_regime.core.engines import RankReading, UpdateTiming, When

_RUNNING = "trtllm_num_requests_running"
_WAITING = "trtllm_num_requests_waiting"
_PREFILLING = "trtllm_num_context_requests"
_DECODING = "trtllm_num_generation_requests"
_STEP_SECONDS = "trtllm_iteration_latency_seconds"
_PREFILL_TOKENS = "trtllm_prefill_batch_tokens_sum"
_TOKENS_PER_STEP = "trtllm_avg_decoded_tokens_per_iter"
_KV_BLOCKS = "trtllm_kv_cache_used_blocks"
_BLOCK_TOKENS = "trtllm_kv_cache_tokens_per_block"
_FINISHED = "trtllm_request_success_total"
_REUSED_BLOCKS = "trtllm_kv_cache_reused_blocks_total"
_MISSED_BLOCKS = "trtllm_kv_cache_missed_blocks_total"
_CONFIG = "trtllm_model_config_info"
_KV_USAGE = "trtllm_kv_cache_utilization"
# These are of finished requests, and of all ranks together.
_FIRST_TOKEN_SECONDS = "trtllm_time_to_first_token_seconds_sum"
_FIRST_TOKENS = "trtllm_time_to_first_token_seconds_count"
_DECODE_SECONDS = "trtllm_request_decode_time_seconds_sum"
_PROMPT_LENGTHS = "trtllm_prompt_tokens_total"
_OUTPUT_LENGTHS = "trtllm_generation_tokens_total"

_TIMING = UpdateTiming(prompts=When.LATE, gauges=When.AT_REQUEST_END)
_NO_STEPS = (
    "This TensorRT-LLM page has no figures of its steps: set enable_iter_perf_stats, upgrade "
    "TensorRT-LLM, or wait for its first request to end if it has only just started."
)


def _read(page: Page) -> PageReading:
    parts = page.split(_DECODING, "dp_rank")
    return PageReading(
        tuple(_rank(rank, part, page, 1 / len(parts)) for rank, part in parts.items()),
        page.label(_DECODING, "model_name") or page.label(_FINISHED, "model_name"),
        None if page.has(_DECODING) and page.has(_STEP_SECONDS) else _NO_STEPS,
    )


def _rank(rank: str | None, part: Page, page: Page, share: float) -> RankReading:
    prefilling = part.total(_PREFILLING) or 0.0
    running = prefilling + (part.total(_DECODING) or 0.0)
    # The step's own counts still hold the requests that it finished. Ranks do not have this one.
    active = part.total(_RUNNING)
    waiting, block = page.optional(_WAITING), part.optional(_BLOCK_TOKENS) or 0.0
    hits, misses = (
        block * (part.optional(name) or 0.0) for name in (_REUSED_BLOCKS, _MISSED_BLOCKS)
    )
    return RankReading(
        rank=rank,
        running=running if active is None else min(running, active),
        waiting=waiting and share * waiting,
        prefill_tokens_total=part.total(_PREFILL_TOKENS) or 0.0,
        kv_used_tokens=(part.optional(_KV_BLOCKS) or 0.0) * block if block else None,
        kv_usage_ratio=part.fraction(_KV_USAGE),
        finished_total=page.total(_FINISHED) or 0.0,
        prefilling=prefilling,
        latest_step_seconds=page.total(_STEP_SECONDS),
        tokens_per_request_step=max(1.0, page.optional(_TOKENS_PER_STEP) or 1.0),
        timing=_TIMING,
        first_tokens_total=page.optional(_FIRST_TOKENS),
        first_token_seconds_total=page.optional(_FIRST_TOKEN_SECONDS),
        prefix_hit_tokens_total=hits if block else None,
        prefix_query_tokens_total=hits + misses if block else None,
        finished_prompt_tokens_total=page.optional(_PROMPT_LENGTHS),
        finished_output_tokens_total=page.optional(_OUTPUT_LENGTHS),
        finished_decode_seconds_total=page.optional(_DECODE_SECONDS),
        front_end_share=share,
    )


READER = Reader(
    "trtllm",
    (_DECODING, _FINISHED, _CONFIG, _KV_USAGE),
    (
        *(_RUNNING, _WAITING, _PREFILLING, _STEP_SECONDS, _PREFILL_TOKENS, _TOKENS_PER_STEP),
        *(_KV_BLOCKS, _BLOCK_TOKENS, _REUSED_BLOCKS, _MISSED_BLOCKS, _FIRST_TOKEN_SECONDS),
        *(_FIRST_TOKENS, _DECODE_SECONDS, _PROMPT_LENGTHS, _OUTPUT_LENGTHS),
    ),
    _read,
)
