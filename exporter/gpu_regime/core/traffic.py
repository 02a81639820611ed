"""What one scheduler's users asked for and got, whether they queue, and why."""

from enum import StrEnum

from msgspec import Struct

# At random arrivals some request often waits for a step or two. A queue counts once it holds a
# whole request on average, and a request waits in it for this long.
_FEWEST_WAITING = 1.0
_LEAST_WAIT_SECONDS = 1.0
# A scheduler admits a request only if its prompt fits, so a full cache reads a little under 100%.
FULL_KV_RATIO = 0.9
# One preemption in this many requests shows a full cache, even if it is full only at times.
_REQUESTS_PER_PREEMPTION = 100
# A batch at its limit dips only between one request's end and the next one's start.
_PINNED_SHARE = 0.9
# Engines' default limits are 128 requests or more, by which the steps of most models have grown so
# long that a larger batch adds little throughput.
_ROOMY_BATCH = 96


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


class Shortage(StrEnum):
    """Why requests queue. Only a whole workload and its history can show the last two."""

    CAPACITY = "capacity"
    BATCH_LIMIT = "batch_limit"  # with room to spare in the KV cache and the latency
    KV_CACHE = "kv_cache"
    UNEVEN = "uneven"  # some replicas queue while others have room
    SLOWER = "slower"  # it would keep up at its usual speed


def is_queueing(waiting: float, requests_per_second: float | None) -> bool:
    """By Little's law, a request waits for the queue's mean length over the request rate."""
    brief = waiting < _LEAST_WAIT_SECONDS * (requests_per_second or 0.0)
    return waiting >= _FEWEST_WAITING and not brief


def why_queued(
    *,
    waiting: float,
    running: float | None,
    most_running: float | None,
    requests_per_second: float | None,
    kv_usage_ratio: float | None,
    preemptions_per_second: float | None,
    has_room: bool | None = None,
) -> Shortage | None:
    """From one scheduler's means over a minute or so. An unknown figure is None or NaN.

    `has_room` says whether a larger batch would raise the throughput at an acceptable latency. If
    not, more memory or a higher limit would not help. Without it, the batch's size decides.
    """
    if not is_queueing(waiting, requests_per_second):
        return None
    batch = running or 0.0
    if batch > _ROOMY_BATCH if has_room is None else not has_room:
        return Shortage.CAPACITY
    preempted = (preemptions_per_second or 0.0) * _REQUESTS_PER_PREEMPTION
    is_preempting = preempted > 0 and not preempted < (requests_per_second or 0.0)
    if is_preempting or (kv_usage_ratio or 0.0) >= FULL_KV_RATIO:
        return Shortage.KV_CACHE
    if most_running and batch >= _PINNED_SHARE * most_running:
        return Shortage.BATCH_LIMIT
    return Shortage.CAPACITY
