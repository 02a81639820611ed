"""What one scheduler's users asked for and got, as sums over time in which it was watched."""

from msgspec import Struct


class TrafficTotals(Struct, frozen=True):
    """Each field adds up over time and over ranks, and is None where the engine cannot show it."""

    seconds: float = 0.0
    # The time that requests spent between their first and last token, with the prefill in it.
    inter_token_seconds: float | None = None
    tokens: float | None = None  # generated, without each request's first
    steps: float | None = None  # by the engine's own count, which several API servers inflate
    request_steps: float | None = None  # decode steps, summed over requests
    prompt_tokens: float | None = None  # computed, so without prefix-cache hits
    requests: float | None = None  # finished
    first_token_seconds: float | None = None
    first_tokens: float | None = None
    preemptions: float | None = None
    prefix_hit_tokens: float | None = None
    prefix_query_tokens: float | None = None
    # The engine's gauges, multiplied by the time for which they held.
    running_seconds: float | None = None
    waiting_seconds: float | None = None
    kv_usage_seconds: float | None = None
    cached_token_seconds: float | None = None
    # Each finished request's prompt and half of its output, which is its mean context.
    finished_context_tokens: float | None = None


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None
