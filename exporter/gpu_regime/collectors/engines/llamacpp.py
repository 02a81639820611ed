"""llama.cpp's server. Only its steps move as they happen, and they count a prompt's batches too."""

from gpu_regime.collectors.engines.page import Page, PageReading, Reader, counter, gauge, live
from gpu_regime.core.engines import RankReading, UpdateTiming, When

_TIMING = UpdateTiming(prompts=When.AT_FIRST_TOKEN, token_gaps=When.AT_REQUEST_END)
_NO_STEPS = (
    "This llama.cpp page has no llamacpp:n_decode_total, "
    "and its token counts move only when a request ends: upgrade llama.cpp."
)


class LlamaCpp(Reader):
    kind = "llamacpp"
    command = "llama-server"
    words = "llama.?cpp"
    flags = {
        "batch": "--parallel",
        "kv_dtype": "--cache-type-k, --cache-type-v",
        "kv_room": "--ctx-size",
        "speculation": "--model-draft",
        "parallelism": "--split-mode none",
        "offload": "--gpu-layers, and no --cpu-moe",
        "prefix_cache": "--cache-prompt",
        "chunks": "--ubatch-size",
    }

    running = gauge("llamacpp:requests_processing")
    waiting = gauge("llamacpp:requests_deferred")
    steps = counter("llamacpp:n_decode_total")
    tokens = counter("llamacpp:tokens_predicted_total")
    inter_token_seconds = counter("llamacpp:tokens_predicted_seconds_total")
    prompt_tokens = counter("llamacpp:prompt_tokens_total")
    prefill_seconds = counter("llamacpp:prompt_seconds_total")
    prefix_hit_tokens = live("llamacpp:prompt_tokens_cached_total")
    signs = (running, prompt_tokens)

    def read(self, page: Page) -> PageReading:
        computed, hits = page.total(self.prompt_tokens), page.optional(self.prefix_hit_tokens)
        rank = RankReading(
            running=page.total(self.running),
            waiting=page.optional(self.waiting),
            steps_total=page.total(self.steps),
            prefill_tokens_total=computed,
            prefill_seconds_total=page.total(self.prefill_seconds),
            token_gap_seconds_total=page.optional(self.inter_token_seconds),
            token_gaps_total=page.optional(self.tokens),
            timing=_TIMING,
            prefix_hit_tokens_total=hits,
            prefix_query_tokens_total=None if hits is None else hits + (computed or 0.0),
        )
        is_counted = page.has(self.steps) and page.has(self.running)
        return PageReading((rank,), no_phase=None if is_counted else _NO_STEPS)
