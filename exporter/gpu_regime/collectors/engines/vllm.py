"""vLLM, V0 and V1, and the same metrics as Ray Serve and NVIDIA NIM name them.

Every counter moves with each step that gives a token, but a prompt counts at its first token.
"""

from collections.abc import Mapping

from gpu_regime.collectors.engines.page import Page, PageReading, Reader, counter, gauge, live
from gpu_regime.core.engines import RankReading, Role, UpdateTiming, When

# This one is the HTTP server's, and has no prefix. It is read from a live page only.
HTTP_REQUESTS = live("http_requests_total", status="2xx")
_GENERATING = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
_FINISHED = ("request_success_total", "request_finish_total")  # the second is NIM's
_MOST_DIGITS = 12
_NO_COUNTERS = (
    "This vLLM page does not count both prompt and generated tokens: "
    "start vLLM without --disable-log-stats, and do not filter its metrics."
)


def _kv_capacity_tokens(labels: Mapping[str, str], *, is_alone: bool = True) -> float | None:
    texts = (labels.get(x, "") for x in ("kv_cache_size_tokens", "num_gpu_blocks", "block_size"))
    size, blocks, block = (int(x) if x.isdecimal() and len(x) <= _MOST_DIGITS else 0 for x in texts)
    # An older page has only the blocks of all ranks together, or of one: it does not say which.
    return float(size or is_alone * blocks * block) or None


class _Metrics(Reader):
    """All that has vLLM's metrics."""

    gauges = When.EACH_STEP
    running = gauge("num_requests_running")
    waiting = gauge("num_requests_waiting")
    awake = live("engine_sleep_state", sleep_state="awake")
    kv_usage = gauge("kv_cache_usage_perc", "gpu_cache_usage_perc")
    kv_capacity = gauge("cache_config_info")._replace(of_labels=_kv_capacity_tokens)
    steps = counter("iteration_tokens_total_count")
    generated = counter("generation_tokens_total")
    gaps = counter("inter_token_latency_seconds_count", "time_per_output_token_seconds_count")
    gap_seconds = counter("inter_token_latency_seconds_sum", "time_per_output_token_seconds_sum")
    first_tokens = counter("time_to_first_token_seconds_count")
    first_token_seconds = counter("time_to_first_token_seconds_sum")
    prompts = counter("prompt_tokens_total")
    prompt_tokens = counter("prompt_tokens_by_source_total", source="local_compute")
    prefix_hit_tokens = counter("prefix_cache_hits_total")
    prefix_query_tokens = live("prefix_cache_queries_total")
    preemptions = counter("num_preemptions_total")
    read_bytes = live("estimated_read_bytes_per_gpu_total")
    # These are of finished requests.
    requests = counter(*_FINISHED)._replace(summed="finished_reason")
    timed_prompt_seconds = counter("request_prefill_time_seconds_sum")
    timed_prompt_tokens = counter("request_prefill_kv_computed_tokens_sum")
    prompt_lengths = live("request_prompt_tokens_sum")
    output_lengths = live("request_generation_tokens_sum")
    signs = (running,)

    def read(self, page: Page) -> PageReading:
        # Releases that count a finished request's computed tokens schedule a step ahead by default.
        steps_in_prefill = 2 if page.has(self.timed_prompt_tokens) else 1
        timing = UpdateTiming(When.AT_FIRST_TOKEN, When.EACH_STEP, self.gauges, steps_in_prefill)
        # A Ray node's page has every replica on the node, each with ranks of its own.
        parts = {rank: part for rank, part, _, _ in page.ranks(self.running, "WorkerId", "engine")}
        ranks = tuple(self._rank(rank, part, timing, len(parts)) for rank, part in parts.items())
        counted = page.has(self.generated) and page.has(self.prompts, self.prompt_tokens)
        # A generating model gives every request that finishes at least one token.
        answered = any(each.finished_total and each.prefill_tokens_total for each in ranks)
        generated = any(each.generated_tokens_total or each.token_gaps_total for each in ranks)
        # Ray shows no counter until it has moved.
        counted |= self.gauges is When.PERIODICALLY and not generated
        return PageReading(
            ranks,
            page.label("model_name", self.running),
            None if counted else _NO_COUNTERS,
            Role.PREFILL if counted and answered and not generated else None,
        )

    def _rank(self, rank: str | None, page: Page, timing: UpdateTiming, ranks: int) -> RankReading:
        # An engine that was put to sleep keeps its queue, and has not stalled.
        asleep = page.optional(self.awake) == 0
        computed = page.total(self.prompt_tokens)
        finished = page.optional(self.requests)
        hits, queries = map(page.optional, (self.prefix_hit_tokens, self.prefix_query_tokens))
        # Without prefix caching, nothing is ever looked up.
        misses = max(queries - (hits or 0.0), 0.0) if queries else None
        cache, *_ = page.label_sets(self.kv_capacity) or [{}]
        # Only V0 has no `engine` label. A NIM may hold another engine under vLLM's names.
        v0 = self.kind != "nim" and rank is None and not page.has(self.prompt_tokens)
        return RankReading(
            rank=rank,
            running=0.0 if asleep else page.total(self.running),
            waiting=0.0 if asleep else page.optional(self.waiting),
            steps_total=page.optional(self.steps),
            generated_tokens_total=page.total(self.generated),
            prefill_tokens_total=page.total(self.prompts) if computed is None else computed,
            admitted_tokens_total=misses if computed is None else None,
            token_gap_seconds_total=page.optional(self.gap_seconds),
            token_gaps_total=page.optional(self.gaps),
            kv_usage_ratio=page.fraction(self.kv_usage),
            kv_capacity_tokens=_kv_capacity_tokens(cache, is_alone=ranks == 1),
            finished_total=finished,
            timing=timing,
            first_tokens_total=page.optional(self.first_tokens),
            finished_prefill_seconds_total=page.optional(self.timed_prompt_seconds),
            finished_prefill_tokens_total=page.optional(self.timed_prompt_tokens),
            read_bytes_total=page.optional(self.read_bytes),
            # V0 computes prompts in steps of their own, some together and some beside decode.
            prefill_steps_total=finished / 2 if v0 and finished is not None else None,
            first_token_seconds_total=page.optional(self.first_token_seconds),
            preemptions_total=page.optional(self.preemptions),
            prefix_hit_tokens_total=hits,
            prefix_query_tokens_total=queries,
            finished_prompt_tokens_total=page.optional(self.prompt_lengths),
            finished_output_tokens_total=page.optional(self.output_lengths),
        )


def closed_requests(page: Page) -> float:
    """Requests for tokens whose connection has ended. A client that aborts counts as a 2xx."""
    counts = (page.optional(HTTP_REQUESTS, handler=path) for path in _GENERATING)
    return sum(filter(None, counts))


class Vllm(_Metrics):
    kind = "vllm"
    words = "vllm|llm-d|huggingfaceserver|--gpu.memory.utilization|--max.model.len"
    command = r"""vllm[\s"']+serve|vllm\.entrypoints|--served.model.name"""
    # OpenTelemetry pipelines may turn the colon into an underscore, and KServe adds its own name.
    prefixes = ("vllm:", "vllm_", "kserve_vllm:")
    flags = {  # of vLLM 0.35
        "cuda_graphs": "no --enforce-eager",
        "batch": "--max-num-seqs",
        "weight_dtype": "--quantization",
        "kv_dtype": "--kv-cache-dtype fp8",
        "kv_room": "--gpu-memory-utilization, --kv-cache-dtype fp8",
        "speculation": "--speculative-config",
        "parallelism": "--tensor-parallel-size, --data-parallel-size",
        "offload": "no --cpu-offload-gb",
        "prefix_cache": "--enable-prefix-caching",
        "chunks": "--max-num-batched-tokens",
    }


class Ray(_Metrics):
    kind = "ray_vllm"
    words = "ray-llm"
    prefixes = ("ray_vllm_",)
    gauges = When.PERIODICALLY


class RayBeforeOpenTelemetry(Ray):
    kind = "ray_vllm_legacy"
    prefixes = ("ray_vllm:",)


class Nim(_Metrics):
    kind = "nim"
    words = r"\bnim\b"
