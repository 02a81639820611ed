"""llama.cpp's server. Only its steps move as they happen, and they count a prompt's batches too."""

from gpu_regime.collectors.engines.page import Page, PageReading, Reader
from gpu_regime.core.engines import RankReading, UpdateTiming, When

_RUNNING = "llamacpp:requests_processing"
_WAITING = "llamacpp:requests_deferred"
_STEPS = "llamacpp:n_decode_total"
_PROMPT_TOKENS = "llamacpp:prompt_tokens_total"
_CACHED_TOKENS = "llamacpp:prompt_tokens_cached_total"
_PROMPT_SECONDS = "llamacpp:prompt_seconds_total"
_PREDICTED = "llamacpp:tokens_predicted_total"
_PREDICTED_SECONDS = "llamacpp:tokens_predicted_seconds_total"

_TIMING = UpdateTiming(prompts=When.AT_FIRST_TOKEN, token_gaps=When.AT_REQUEST_END)
_NO_STEPS = (
    "This llama.cpp page has no llamacpp:n_decode_total, "
    "and its token counts move only when a request ends: upgrade llama.cpp."
)


def _read(page: Page) -> PageReading:
    computed, hits = page.total(_PROMPT_TOKENS), page.optional(_CACHED_TOKENS)
    rank = RankReading(
        running=page.total(_RUNNING),
        waiting=page.optional(_WAITING),
        steps_total=page.total(_STEPS),
        prefill_tokens_total=computed,
        prefill_seconds_total=page.total(_PROMPT_SECONDS),
        token_gap_seconds_total=page.optional(_PREDICTED_SECONDS),
        token_gaps_total=page.optional(_PREDICTED),
        timing=_TIMING,
        prefix_hit_tokens_total=hits,
        prefix_query_tokens_total=None if hits is None else hits + (computed or 0.0),
    )
    return PageReading(
        (rank,), no_phase=None if page.has(_STEPS) and page.has(_RUNNING) else _NO_STEPS
    )


READER = Reader(
    "llamacpp",
    (_RUNNING, _PROMPT_TOKENS),
    (_WAITING, _STEPS, _CACHED_TOKENS, _PROMPT_SECONDS, _PREDICTED, _PREDICTED_SECONDS),
    _read,
)
