"""SGLang. Tokens and passes move with each step, and gauges with every fortieth."""

from collections.abc import Mapping

from gpu_regime.collectors.engines.page import Page, PageReading, Reader
from gpu_regime.core.engines import RankReading, Role, UpdateTiming, When

RUNNING = "num_running_reqs"
WAITING = "num_queue_reqs"
TOKENS = "realtime_tokens_total"
PASSES = "cuda_graph_passes_total"
KV_USED = "num_used_tokens"
KV_USAGE = "token_usage"
RETRACTED = "num_retracted_requests_total"  # SGLang's word for preempted
ACCEPT_LENGTH = "spec_accept_length"
# These come from the HTTP front end, which knows nothing of ranks.
FINISHED = ("num_requests_total", "num_aborted_requests_total")
GAP_SECONDS = "inter_token_latency_seconds_sum"
GAPS = "inter_token_latency_seconds_count"
FIRST_TOKEN_SECONDS = "time_to_first_token_seconds_sum"
FIRST_TOKENS = "time_to_first_token_seconds_count"

# Every GPU of a tensor- or pipeline-parallel group may report the same work, and each priority its
# part of the total, whose own priority is "".
_COPIES = ("tp_rank", "pp_rank", "priority")
_TIMING = UpdateTiming(prompts=When.LATE, token_gaps=When.LATE, gauges=When.LATE)
_ROLES: dict[str | None, Role] = {"prefill": Role.PREFILL, "decode": Role.DECODE}
_FLAGS = {  # of SGLang 1.0
    "cuda_graphs": "no --disable-decode-cuda-graph",
    "batch": "--max-running-requests",
    "weight_dtype": "--quantization",
    "kv_dtype": "--kv-cache-dtype fp8_e4m3",
    "kv_room": "--mem-fraction-static, --kv-cache-dtype fp8_e4m3",
    "speculation": "--speculative-algorithm",
    "parallelism": "--tp-size, --dp-size",
    "offload": "no --cpu-offload-gb",
    "prefix_cache": "no --disable-radix-cache",
    "chunks": "--chunked-prefill-size",
}
_COMMAND = r"""sglang[\s"']+serve|sglang\.launch_server"""
_WORDS = "sglang|--mem-fraction-static"
_NO_COUNTERS = (
    "This SGLang page has no sglang:realtime_tokens_total: upgrade SGLang, "
    "or wait for its first request if it has only just started."
)


def _read(page: Page) -> PageReading:
    return PageReading(
        # The router's page has every worker behind it.
        tuple(_rank(*each) for each in page.ranks(RUNNING, "worker_addr", "dp_rank")),
        page.label(RUNNING, "model_name"),
        None if page.has(TOKENS) else _NO_COUNTERS,
        _ROLES.get(page.label(RUNNING, "engine_type")),
    )


def _rank(rank: str | None, part: Page, page: Page, ranks: int) -> RankReading:
    first = min(part.label_sets(RUNNING), key=_order)
    one = {name: first[name] for name in _COPIES if name in first}
    # A mode has no series until it is first used.
    passes = [part.total(PASSES, mode=f"decode_{way}", **one) for way in ("cuda_graph", "none")]
    computed, hits = (
        part.total(TOKENS, mode=mode, **one) or 0.0 for mode in ("prefill_compute", "prefill_cache")
    )
    return RankReading(
        rank=rank,
        running=part.total(RUNNING, **one),
        waiting=part.optional(WAITING, **one),
        steps_total=sum(each or 0.0 for each in passes) if part.has(PASSES) else None,
        generated_tokens_total=part.total(TOKENS, mode="decode", **one) or 0.0,
        prefill_tokens_total=computed,
        token_gap_seconds_total=page.optional(GAP_SECONDS),
        token_gaps_total=page.optional(GAPS),
        kv_usage_ratio=part.fraction(KV_USAGE, **one),
        kv_used_tokens=part.optional(KV_USED, **one),
        finished_total=page.sum_of(*FINISHED),
        tokens_per_request_step=max(1.0, part.optional(ACCEPT_LENGTH, **one) or 1.0),
        timing=_TIMING,
        first_tokens_total=page.optional(FIRST_TOKENS),
        first_token_seconds_total=page.optional(FIRST_TOKEN_SECONDS),
        preemptions_total=part.optional(RETRACTED, **one) or 0.0,
        prefix_hit_tokens_total=hits,
        prefix_query_tokens_total=hits + computed,
        front_end_share=1 / ranks,
    )


def _order(labels: Mapping[str, str]) -> list[tuple[int, str]]:
    return [(len(labels.get(name, "")), labels.get(name, "")) for name in _COPIES]


_NAMES = (
    *(WAITING, TOKENS, PASSES, KV_USED, KV_USAGE, ACCEPT_LENGTH, RETRACTED, *FINISHED),
    *(GAP_SECONDS, GAPS, FIRST_TOKEN_SECONDS, FIRST_TOKENS),
)
# SGLang's router, and some OpenTelemetry pipelines, turn the colon into an underscore.
READERS = tuple(
    Reader("sglang", (RUNNING,), _NAMES, _read, prefix, _FLAGS, _COMMAND, _WORDS)
    for prefix in ("sglang:", "sglang_")
)
