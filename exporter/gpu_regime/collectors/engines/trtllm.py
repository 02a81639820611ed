"""trtllm-serve. It counts no steps, and publishes those that it made when a request ends."""

from gpu_regime.collectors.engines.page import Page, PageReading, Reader
from gpu_regime.core.engines import RankReading, UpdateTiming, When

RUNNING = "trtllm_num_requests_running"
WAITING = "trtllm_num_requests_waiting"
PREFILLING = "trtllm_num_context_requests"
DECODING = "trtllm_num_generation_requests"
STEP_SECONDS = "trtllm_iteration_latency_seconds"
PREFILL_TOKENS = "trtllm_prefill_batch_tokens_sum"
TOKENS_PER_STEP = "trtllm_avg_decoded_tokens_per_iter"
KV_BLOCKS = "trtllm_kv_cache_used_blocks"
BLOCK_TOKENS = "trtllm_kv_cache_tokens_per_block"
FINISHED = "trtllm_request_success_total"
REUSED_BLOCKS = "trtllm_kv_cache_reused_blocks_total"
MISSED_BLOCKS = "trtllm_kv_cache_missed_blocks_total"
CONFIG = "trtllm_model_config_info"
KV_USAGE = "trtllm_kv_cache_utilization"
# These are of finished requests, and of all ranks together.
FIRST_TOKEN_SECONDS = "trtllm_time_to_first_token_seconds_sum"
FIRST_TOKENS = "trtllm_time_to_first_token_seconds_count"
DECODE_SECONDS = "trtllm_request_decode_time_seconds_sum"
PROMPT_LENGTHS = "trtllm_prompt_tokens_total"
OUTPUT_LENGTHS = "trtllm_generation_tokens_total"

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


def _read(page: Page) -> PageReading:
    parts = page.split(DECODING, "dp_rank")
    return PageReading(
        tuple(_rank(rank, part, page, 1 / len(parts)) for rank, part in parts.items()),
        page.label(DECODING, "model_name") or page.label(FINISHED, "model_name"),
        None if page.has(DECODING) and page.has(STEP_SECONDS) else _NO_STEPS,
    )


def _rank(rank: str | None, part: Page, page: Page, share: float) -> RankReading:
    prefilling = part.total(PREFILLING) or 0.0
    running = prefilling + (part.total(DECODING) or 0.0)
    # The step's own counts still hold the requests that it finished. Ranks do not have this one.
    active = part.total(RUNNING)
    waiting, block = page.optional(WAITING), part.optional(BLOCK_TOKENS) or 0.0
    hits, misses = (block * (part.optional(name) or 0.0) for name in (REUSED_BLOCKS, MISSED_BLOCKS))
    return RankReading(
        rank=rank,
        running=running if active is None else min(running, active),
        waiting=waiting and share * waiting,
        prefill_tokens_total=part.total(PREFILL_TOKENS) or 0.0,
        kv_used_tokens=(part.optional(KV_BLOCKS) or 0.0) * block if block else None,
        kv_usage_ratio=part.fraction(KV_USAGE),
        finished_total=page.total(FINISHED) or 0.0,
        prefilling=prefilling,
        latest_step_seconds=page.total(STEP_SECONDS),
        tokens_per_request_step=max(1.0, page.optional(TOKENS_PER_STEP) or 1.0),
        timing=_TIMING,
        first_tokens_total=page.optional(FIRST_TOKENS),
        first_token_seconds_total=page.optional(FIRST_TOKEN_SECONDS),
        prefix_hit_tokens_total=hits if block else None,
        prefix_query_tokens_total=hits + misses if block else None,
        finished_prompt_tokens_total=page.optional(PROMPT_LENGTHS),
        finished_output_tokens_total=page.optional(OUTPUT_LENGTHS),
        finished_decode_seconds_total=page.optional(DECODE_SECONDS),
        front_end_share=share,
    )


READER = Reader(
    "trtllm",
    (DECODING, FINISHED, CONFIG, KV_USAGE),
    (
        *(RUNNING, WAITING, PREFILLING, STEP_SECONDS, PREFILL_TOKENS, TOKENS_PER_STEP),
        *(KV_BLOCKS, BLOCK_TOKENS, REUSED_BLOCKS, MISSED_BLOCKS, FIRST_TOKEN_SECONDS),
        *(FIRST_TOKENS, DECODE_SECONDS, PROMPT_LENGTHS, OUTPUT_LENGTHS),
    ),
    _read,
    flags=_FLAGS,
    command="trtllm-serve",
    words="trtllm|tensorrt.?llm",
)
