"""SGLang. Tokens and passes move with each step, and gauges with every fortieth."""

from collections.abc import Mapping

from gpu_regime.collectors.engines.page import Page, PageReading, Reader, counter, gauge, live
from gpu_regime.core.engines import RankReading, Role, UpdateTiming, When

# Every GPU of a tensor- or pipeline-parallel group may report the same work, and each priority its
# part of the total, whose own priority is "".
_COPIES = ("tp_rank", "pp_rank", "priority")
_WHOLE = ('priority=""',)
_TIMING = UpdateTiming(prompts=When.LATE, token_gaps=When.LATE, gauges=When.LATE)
_ROLES: dict[str | None, Role] = {"prefill": Role.PREFILL, "decode": Role.DECODE}
_NO_COUNTERS = (
    "This SGLang page has no sglang:realtime_tokens_total: upgrade SGLang, "
    "or wait for its first request if it has only just started."
)


class Sglang(Reader):
    kind = "sglang"
    words = "sglang|--mem-fraction-static"
    command = r"""sglang[\s"']+serve|sglang\.launch_server"""
    # SGLang's router, and some OpenTelemetry pipelines, turn the colon into an underscore.
    prefixes = ("sglang:", "sglang_")
    flags = {  # of SGLang 1.0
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

    running = gauge("num_running_reqs")._replace(matchers=_WHOLE)
    waiting = gauge("num_queue_reqs")._replace(matchers=_WHOLE)
    cached = gauge("num_used_tokens")._replace(matchers=_WHOLE)
    kv_usage = gauge("token_usage")._replace(matchers=_WHOLE)
    tokens_per_step = gauge("spec_accept_length")._replace(matchers=_WHOLE)
    tokens = counter("realtime_tokens_total", mode="decode")._replace(matchers=_WHOLE)
    prompt_tokens = counter(*tokens.names, mode="prefill_compute")._replace(matchers=_WHOLE)
    prefix_hit_tokens = live(*tokens.names, mode="prefill_cache")
    steps = counter("cuda_graph_passes_total")._replace(matchers=('mode=~"decode_.*"', *_WHOLE))
    preemptions = counter("num_retracted_requests_total")._replace(matchers=_WHOLE)
    # These come from the HTTP front end, which knows nothing of ranks.
    requests = counter("num_requests_total")
    aborted = live("num_aborted_requests_total")
    gaps = counter("inter_token_latency_seconds_count")
    gap_seconds = counter("inter_token_latency_seconds_sum")
    first_tokens = counter("time_to_first_token_seconds_count")
    first_token_seconds = counter("time_to_first_token_seconds_sum")
    signs = (running,)

    def read(self, page: Page) -> PageReading:
        return PageReading(
            # The router's page has every worker behind it.
            tuple(self._rank(*x) for x in page.ranks(self.running, "worker_addr", "dp_rank")),
            page.label("model_name", self.running),
            None if page.has(self.tokens) else _NO_COUNTERS,
            _ROLES.get(page.label("engine_type", self.running)),
        )

    def _rank(self, rank: str | None, part: Page, page: Page, ranks: int) -> RankReading:
        first = min(part.label_sets(self.running), key=_order)
        one = {name: first[name] for name in _COPIES if name in first}
        # A mode has no series until it is first used.
        passes = (part.total(self.steps, mode=f"decode_{x}", **one) for x in ("cuda_graph", "none"))
        computed = part.total(self.prompt_tokens, **one) or 0.0
        hits = part.total(self.prefix_hit_tokens, **one) or 0.0
        return RankReading(
            rank=rank,
            running=part.total(self.running, **one),
            waiting=part.optional(self.waiting, **one),
            steps_total=sum(each or 0.0 for each in passes) if part.has(self.steps) else None,
            generated_tokens_total=part.total(self.tokens, **one) or 0.0,
            prefill_tokens_total=computed,
            token_gap_seconds_total=page.optional(self.gap_seconds),
            token_gaps_total=page.optional(self.gaps),
            kv_usage_ratio=part.fraction(self.kv_usage, **one),
            kv_used_tokens=part.optional(self.cached, **one),
            finished_total=page.sum_of(self.requests, self.aborted),
            tokens_per_request_step=max(1.0, part.optional(self.tokens_per_step, **one) or 1.0),
            timing=_TIMING,
            first_tokens_total=page.optional(self.first_tokens),
            first_token_seconds_total=page.optional(self.first_token_seconds),
            preemptions_total=part.optional(self.preemptions, **one) or 0.0,
            prefix_hit_tokens_total=hits,
            prefix_query_tokens_total=hits + computed,
            front_end_share=1 / ranks,
        )


def _order(labels: Mapping[str, str]) -> list[tuple[int, str]]:
    return [(len(labels.get(name, "")), labels.get(name, "")) for name in _COPIES]
