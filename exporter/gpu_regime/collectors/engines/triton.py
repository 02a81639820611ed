"""Triton's TensorRT-LLM backend. Gauges of the latest step, one of which is that step's number."""

from gpu_regime.collectors.engines.page import Page, PageReading, Reader
from gpu_regime.core.engines import RankReading, UpdateTiming, When

REQUESTS = "nv_trt_llm_request_metrics"
GENERAL = "nv_trt_llm_general_metrics"
KV_BLOCKS = "nv_trt_llm_kv_cache_block_metrics"
INPUT_TOKENS = "nv_llm_input_token_len_sum"
FINISHED = ("nv_inference_request_success", "nv_inference_request_failure")

_TIMING = UpdateTiming(prompts=When.AT_REQUEST_END)
_NO_COUNTERS = (
    "This Triton page lacks the iteration counter or nv_inference_request_success, "
    "so idle time cannot be told from slow steps: leave Triton's counter metrics on."
)


def _read(page: Page) -> PageReading:
    # Several models on one server have no GPU identity, just as data-parallel ranks have none.
    models = page.split(REQUESTS, "model")
    ranks = tuple(_rank(model, part, several=len(models) > 1) for model, part in models.items())
    shown = all(None not in (each.steps_total, each.finished_total) for each in ranks)
    return PageReading(ranks, page.label(REQUESTS, "model"), None if shown else _NO_COUNTERS)


def _rank(model: str | None, page: Page, *, several: bool) -> RankReading:
    # The tokeniser and the ensemble around the model count the same requests under their own names.
    own = {"model": model} if model else {}
    succeeded, failed = (page.total(name, **own) for name in FINISHED)
    used, size = (
        page.optional(KV_BLOCKS, kv_cache_block_type=kind) for kind in ("used", "tokens_per")
    )
    # "waiting" is active less scheduled, which goes negative when a step finishes a request.
    return RankReading(
        rank=model if several else None,
        running=page.total(REQUESTS, request_type="active"),
        steps_total=page.total(GENERAL, general_type="iteration_counter"),
        prefill_tokens_total=page.total(INPUT_TOKENS, **own),
        kv_usage_ratio=page.fraction(KV_BLOCKS, kv_cache_block_type="fraction"),
        kv_used_tokens=used * size if used is not None and size else None,
        finished_total=None if succeeded is None else succeeded + (failed or 0.0),
        prefilling=page.total(REQUESTS, request_type="context"),
        timing=_TIMING,
    )


READER = Reader(
    "triton",
    (REQUESTS,),
    (GENERAL, KV_BLOCKS, INPUT_TOKENS, *FINISHED),
    _read,
    command="tritonserver",
    words="triton.?(?:server|inference)",
)
