"""trtllm-serve. It counts no steps, and publishes those that it made when a request ends."""

from gpu_regime.collectors.engines.page import Page, PageReading, Reader, counter, gauge, live
from gpu_regime.core.engines import RankReading, UpdateTiming, When

_TIMING = UpdateTiming(prompts=When.LATE, gauges=When.AT_REQUEST_END)
_NO_STEPS = (
    "This TensorRT-LLM page has no figures of its steps: set enable_iter_perf_stats, upgrade "
    "TensorRT-LLM, or wait for its first request to end if it has only just started."
)


class TrtLlm(Reader):
    kind = "trtllm"
    command = "trtllm-serve"
    words = "trtllm|tensorrt.?llm"
    flags = {
        "batch": "--max_batch_size",
        "kv_room": "--kv_cache_free_gpu_memory_fraction",
        "chunks": "--max_num_tokens",
    }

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
    signs = (running, requests, config, kv_usage)

    def read(self, page: Page) -> PageReading:
        parts = page.split(self.running, "dp_rank")
        return PageReading(
            tuple(self._rank(rank, part, page, 1 / len(parts)) for rank, part in parts.items()),
            page.label("model_name", self.running, self.requests),
            None if page.has(self.running) and page.has(self.step_seconds) else _NO_STEPS,
        )

    def _rank(self, rank: str | None, part: Page, page: Page, share: float) -> RankReading:
        prefilling = part.total(self.prefilling) or 0.0
        running = prefilling + (part.total(self.running) or 0.0)
        # The step's own counts still hold the requests that it finished. No rank has this one.
        active = part.total(self.active)
        waiting, block = page.optional(self.waiting), part.optional(self.block_tokens) or 0.0
        hits, misses = (block * (part.optional(x) or 0.0) for x in (self.reused, self.missed))
        return RankReading(
            rank=rank,
            running=running if active is None else min(running, active),
            waiting=waiting and share * waiting,
            prefill_tokens_total=part.total(self.prompt_tokens) or 0.0,
            kv_used_tokens=(part.optional(self.kv_blocks) or 0.0) * block if block else None,
            kv_usage_ratio=part.fraction(self.kv_usage),
            finished_total=page.total(self.requests) or 0.0,
            prefilling=prefilling,
            latest_step_seconds=page.total(self.step_seconds),
            tokens_per_request_step=max(1.0, page.optional(self.tokens_per_step) or 1.0),
            timing=_TIMING,
            first_tokens_total=page.optional(self.first_tokens),
            first_token_seconds_total=page.optional(self.first_token_seconds),
            prefix_hit_tokens_total=hits if block else None,
            prefix_query_tokens_total=hits + misses if block else None,
            finished_prompt_tokens_total=page.optional(self.prompt_lengths),
            finished_output_tokens_total=page.optional(self.outputs),
            finished_decode_seconds_total=page.optional(self.inter_token_seconds),
            front_end_share=share,
        )
