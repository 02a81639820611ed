"""vLLM, V0 and V1, and the same metrics as Ray Serve and NVIDIA NIM name them.

Every counter moves with each step that gives a token, but a prompt counts at its first token.
"""

import functools

from gpu_regime.collectors.engines.page import Page, PageReading, Reader
from gpu_regime.core.engines import RankReading, Role, UpdateTiming, When

RUNNING = "num_requests_running"
WAITING = "num_requests_waiting"
STEPS = "iteration_tokens_total_count"
GENERATED = "generation_tokens_total"
FIRST_TOKENS = "time_to_first_token_seconds_count"
FIRST_TOKEN_SECONDS = "time_to_first_token_seconds_sum"
PREEMPTIONS = "num_preemptions_total"
PROMPT_LENGTHS = "request_prompt_tokens_sum"
OUTPUT_LENGTHS = "request_generation_tokens_sum"
FINISHED = ("request_success_total", "request_finish_total")  # the second is NIM's
PROMPTS = "prompt_tokens_total"
PROMPTS_BY_SOURCE = "prompt_tokens_by_source_total"
PREFILL_SECONDS = "request_prefill_time_seconds_sum"
PREFILL_TOKENS = "request_prefill_kv_computed_tokens_sum"
CACHE_QUERIES = "prefix_cache_queries_total"
CACHE_HITS = "prefix_cache_hits_total"
GAP_SECONDS = ("inter_token_latency_seconds_sum", "time_per_output_token_seconds_sum")
GAPS = ("inter_token_latency_seconds_count", "time_per_output_token_seconds_count")
KV_USAGE = ("kv_cache_usage_perc", "gpu_cache_usage_perc")
READ_BYTES = "estimated_read_bytes_per_gpu_total"
CACHE_CONFIG = "cache_config_info"
SLEEP_STATE = "engine_sleep_state"
_NAMES = (
    *(WAITING, STEPS, GENERATED, FIRST_TOKENS, *FINISHED, PROMPTS, PROMPTS_BY_SOURCE),
    *(PREFILL_SECONDS, PREFILL_TOKENS, CACHE_QUERIES, CACHE_HITS, *GAP_SECONDS, *GAPS),
    *(*KV_USAGE, READ_BYTES, CACHE_CONFIG, SLEEP_STATE, FIRST_TOKEN_SECONDS, PREEMPTIONS),
    *(PROMPT_LENGTHS, OUTPUT_LENGTHS),
)

# This one is the HTTP server's, and has no prefix. It is read from a live page only.
HTTP_REQUESTS = "http_requests_total"
_GENERATING = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")

_FLAGS = {  # of vLLM 0.35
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
_COMMAND = r"""vllm[\s"']+serve|vllm\.entrypoints|--served.model.name"""
_WORDS = "vllm|llm-d|huggingfaceserver|--gpu.memory.utilization|--max.model.len"
_MOST_DIGITS = 12
_NO_COUNTERS = (
    "This vLLM page does not count both prompt and generated tokens: "
    "start vLLM without --disable-log-stats, and do not filter its metrics."
)


def _read(page: Page, gauges: When = When.EACH_STEP, *, surely_vllm: bool = True) -> PageReading:
    # The releases that count a finished request's computed tokens schedule a step ahead by default.
    steps_in_prefill = 2 if page.has(PREFILL_TOKENS) else 1
    timing = UpdateTiming(When.AT_FIRST_TOKEN, When.EACH_STEP, gauges, steps_in_prefill)
    # A Ray node's page has every replica on the node, each with ranks of its own.
    parts = {rank: part for rank, part, _, _ in page.ranks(RUNNING, "WorkerId", "engine")}
    # Only V0 has no `engine` label. A NIM may hold another engine under vLLM's names.
    v0 = surely_vllm and None in parts and not page.has(PROMPTS_BY_SOURCE)
    ranks = tuple(_rank(rank, part, timing, len(parts), v0) for rank, part in parts.items())
    counted = page.has(GENERATED) and page.has(PROMPTS, PROMPTS_BY_SOURCE)
    # A generating model gives every request that finishes at least one token.
    answered = any(each.finished_total and each.prefill_tokens_total for each in ranks)
    generated = any(each.generated_tokens_total or each.token_gaps_total for each in ranks)
    # Ray shows no counter until it has moved.
    counted |= gauges is When.PERIODICALLY and not generated
    return PageReading(
        ranks,
        page.label(RUNNING, "model_name"),
        None if counted else _NO_COUNTERS,
        Role.PREFILL if counted and answered and not generated else None,
    )


def _rank(rank: str | None, page: Page, timing: UpdateTiming, ranks: int, v0: bool) -> RankReading:
    # An engine that was put to sleep keeps its queue, and has not stalled.
    asleep = page.optional(SLEEP_STATE, sleep_state="awake") == 0
    computed = page.total(PROMPTS_BY_SOURCE, source="local_compute")
    finished = page.optional(*FINISHED)
    return RankReading(
        rank=rank,
        running=0.0 if asleep else page.total(RUNNING),
        waiting=0.0 if asleep else page.optional(WAITING),
        steps_total=page.optional(STEPS),
        generated_tokens_total=page.total(GENERATED),
        prefill_tokens_total=page.total(PROMPTS) if computed is None else computed,
        admitted_tokens_total=_cache_misses(page) if computed is None else None,
        token_gap_seconds_total=page.optional(*GAP_SECONDS),
        token_gaps_total=page.optional(*GAPS),
        kv_usage_ratio=page.fraction(*KV_USAGE),
        kv_capacity_tokens=_kv_capacity_tokens(page, ranks),
        finished_total=finished,
        timing=timing,
        first_tokens_total=page.optional(FIRST_TOKENS),
        finished_prefill_seconds_total=page.optional(PREFILL_SECONDS),
        finished_prefill_tokens_total=page.optional(PREFILL_TOKENS),
        read_bytes_total=page.optional(READ_BYTES),
        # V0 computes prompts in steps of their own, some of them together and some beside decode.
        prefill_steps_total=finished / 2 if v0 and finished is not None else None,
        first_token_seconds_total=page.optional(FIRST_TOKEN_SECONDS),
        preemptions_total=page.optional(PREEMPTIONS),
        prefix_hit_tokens_total=page.optional(CACHE_HITS),
        prefix_query_tokens_total=page.optional(CACHE_QUERIES),
        finished_prompt_tokens_total=page.optional(PROMPT_LENGTHS),
        finished_output_tokens_total=page.optional(OUTPUT_LENGTHS),
    )


def closed_requests(page: Page) -> float:
    """Requests for tokens whose connection has ended. A client that aborts counts as a 2xx."""
    counts = (page.optional(HTTP_REQUESTS, handler=path, status="2xx") for path in _GENERATING)
    return sum(filter(None, counts))


def _cache_misses(page: Page) -> float | None:
    """None without prefix caching, when nothing is ever looked up."""
    queries = page.optional(CACHE_QUERIES)
    return max(queries - (page.optional(CACHE_HITS) or 0.0), 0.0) if queries else None


def _kv_capacity_tokens(page: Page, ranks: int) -> float | None:
    def figure(name: str) -> float:
        text = page.label(CACHE_CONFIG, name) or ""
        return float(text) if text.isdecimal() and len(text) <= _MOST_DIGITS else 0.0

    if tokens := figure("kv_cache_size_tokens"):
        return tokens
    # An older page has only the blocks of all ranks together, or of one: it does not say which.
    return (figure("num_gpu_blocks") * figure("block_size") or None) if ranks == 1 else None


_read_ray = functools.partial(_read, gauges=When.PERIODICALLY)
READERS = (
    # OpenTelemetry pipelines may turn the colon into an underscore, and KServe adds its own name.
    *(
        Reader("vllm", (RUNNING,), _NAMES, _read, prefix, _FLAGS, _COMMAND, _WORDS)
        for prefix in ("vllm:", "vllm_", "kserve_vllm:")
    ),
    # Ray kept vLLM's colon until it moved to OpenTelemetry.
    Reader("ray_vllm", (RUNNING,), _NAMES, _read_ray, "ray_vllm_", words="ray-llm"),
    Reader("ray_vllm_legacy", (RUNNING,), _NAMES, _read_ray, "ray_vllm:"),
)
NIM_READER = Reader(
    "nim", (RUNNING,), _NAMES, functools.partial(_read, surely_vllm=False), words=r"\bnim\b"
)
