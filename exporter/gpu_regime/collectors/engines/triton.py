"""Triton's TensorRT-LLM backend. Gauges of the latest step, one of which is that step's number."""

from gpu_regime.collectors.engines.page import Page, PageReading, Reader, counter, gauge, live
from gpu_regime.core.engines import RankReading, UpdateTiming, When

_TIMING = UpdateTiming(prompts=When.AT_REQUEST_END)
_NO_COUNTERS = (
    "This Triton page lacks the iteration counter or nv_inference_request_success, "
    "so idle time cannot be told from slow steps: leave Triton's counter metrics on."
)


class Triton(Reader):
    kind = "triton"
    command = "tritonserver"
    words = "triton.?(?:server|inference)"

    running = gauge("nv_trt_llm_request_metrics", request_type="active")
    fewest_running = running._replace(over="min_over_time")
    prefilling = live(*running.names, request_type="context")
    steps = counter("nv_trt_llm_general_metrics", general_type="iteration_counter")
    kv_blocks = gauge("nv_trt_llm_kv_cache_block_metrics", kv_cache_block_type="used")
    block_tokens = gauge(*kv_blocks.names, kv_cache_block_type="tokens_per")
    kv_usage = live(*kv_blocks.names, kv_cache_block_type="fraction")
    prompt_tokens = counter("nv_llm_input_token_len_sum")
    requests = counter("nv_inference_request_success")
    failed = live("nv_inference_request_failure")
    signs = (running,)

    def read(self, page: Page) -> PageReading:
        # Several models on one server have no GPU identity, just as data-parallel ranks have none.
        models = page.split(self.running, "model")
        ranks = tuple(self._rank(x, part, several=len(models) > 1) for x, part in models.items())
        shown = all(None not in (each.steps_total, each.finished_total) for each in ranks)
        model = page.label("model", self.running)
        return PageReading(ranks, model, None if shown else _NO_COUNTERS)

    def _rank(self, model: str | None, page: Page, *, several: bool) -> RankReading:
        # The tokeniser and the ensemble around the model count the same requests by their names.
        own = {"model": model} if model else {}
        succeeded, failed = (page.total(each, **own) for each in (self.requests, self.failed))
        used, size = page.optional(self.kv_blocks), page.optional(self.block_tokens)
        # "waiting" is active less scheduled, which goes negative when a step finishes a request.
        return RankReading(
            rank=model if several else None,
            running=page.total(self.running),
            steps_total=page.total(self.steps),
            prefill_tokens_total=page.total(self.prompt_tokens, **own),
            kv_usage_ratio=page.fraction(self.kv_usage),
            kv_used_tokens=used * size if used is not None and size else None,
            finished_total=None if succeeded is None else succeeded + (failed or 0.0),
            prefilling=page.total(self.prefilling),
            timing=_TIMING,
        )
