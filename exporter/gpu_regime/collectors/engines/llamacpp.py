"""llama.cpp's server. Only its steps move as they happen, and they count a prompt's batches too."""

from gpu_regime.collectors.engines.page import Page, PageReading, Reader
from gpu_regime.core.engines import RankReading, UpdateTiming, When

RUNNING = "llamacpp:requests_processing"
WAITING = "llamacpp:requests_deferred"
STEPS = "llamacpp:n_decode_total"
PROMPT_TOKENS = "llamacpp:prompt_tokens_total"
CACHED_TOKENS = "llamacpp:prompt_tokens_cached_total"
PROMPT_SECONDS = "llamacpp:prompt_seconds_total"
PREDICTED = "llamacpp:tokens_predicted_total"
PREDICTED_SECONDS = "llamacpp:tokens_predicted_seconds_total"

_TIMING = UpdateTiming(prompts=When.AT_FIRST_TOKEN, token_gaps=When.AT_REQUEST_END)
_FLAGS = {
    "batch": "--parallel",
    "kv_dtype": "--cache-type-k, --cache-type-v",
    "kv_room": "--ctx-size",
    "speculation": "--model-draft",
    "parallelism": "--split-mode none",
    "offload": "--gpu-layers, and no --cpu-moe",
    "prefix_cache": "--cache-prompt",
    "chunks": "--ubatch-size",
}
_NO_STEPS = (
    "This llama.cpp page has no llamacpp:n_decode_total, "
    "and its token counts move only when a request ends: upgrade llama.cpp."
)


def _read(page: Page) -> PageReading:
    computed, hits = page.total(PROMPT_TOKENS), page.optional(CACHED_TOKENS)
    rank = RankReading(
        running=page.total(RUNNING),
        waiting=page.optional(WAITING),
        steps_total=page.total(STEPS),
        prefill_tokens_total=computed,
        prefill_seconds_total=page.total(PROMPT_SECONDS),
        token_gap_seconds_total=page.optional(PREDICTED_SECONDS),
        token_gaps_total=page.optional(PREDICTED),
        timing=_TIMING,
        prefix_hit_tokens_total=hits,
        prefix_query_tokens_total=None if hits is None else hits + (computed or 0.0),
    )
    return PageReading(
        (rank,), no_phase=None if page.has(STEPS) and page.has(RUNNING) else _NO_STEPS
    )


READER = Reader(
    "llamacpp",
    (RUNNING, PROMPT_TOKENS),
    (WAITING, STEPS, CACHED_TOKENS, PROMPT_SECONDS, PREDICTED, PREDICTED_SECONDS),
    _read,
    flags=_FLAGS,
    command="llama-server",
    words="llama.?cpp",
)
