"""From an engine's figures to sums named as in `TrafficTotals`, and from those to a Load's columns.

A figure has the name of the sum that it is, or of a gauge's sum less `_seconds`, or else a name
that a formula here reads. Each is a counter's growth or a gauge's mean, for each window.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from gpu_regime.fleet.arrays import Floats, first_known, quotient

# Under random arrivals, a server with this many requests on average is idle 2% of the time.
_ALWAYS_BUSY_REQUESTS = 4
# With more prompts than this in a step, their times overlap too much to give the prefill cost.
_MOST_CROWDING = 0.3

Totals: TypeAlias = dict[str, Floats]


def _padded(totals: Mapping[str, Floats]) -> Totals:
    """The same, with NaN for any other name."""
    absent = np.full_like(totals["seconds"], np.nan)
    return defaultdict(lambda: absent, totals)


def columns_of(given: Mapping[str, Floats]) -> Totals:
    totals = _padded(given)

    def mean(name: str) -> Floats:
        return quotient(totals[name], totals["seconds"])

    context = first_known(
        quotient(totals["cached_token_seconds"], totals["running_seconds"]),
        quotient(totals["finished_context_tokens"], totals["requests"]),
    )
    return {
        "seconds": totals["seconds"],
        "decoding": mean("inter_token_seconds"),
        "tokens_per_second": mean("tokens"),
        "steps_per_second": mean("steps"),
        "tokens_per_step": quotient(totals["tokens"], totals["request_steps"]),
        "context_tokens": context,
        "prompt_tokens_per_second": mean("prompt_tokens"),
        "requests_per_second": mean("requests"),
        "running": mean("running_seconds"),
        "waiting": mean("waiting_seconds"),
        "kv_usage_ratio": mean("kv_usage_seconds"),
        "preemptions_per_second": mean("preemptions"),
        "first_token_seconds": quotient(totals["first_token_seconds"], totals["first_tokens"]),
        "prefill_ratio": quotient(totals["prefill_seconds"], totals["busy_seconds"]),
    }


def totals_of(figures: Totals) -> Totals:
    read, formula = _padded(figures), next(f for name, f in _FORMULAS.items() if name in figures)
    totals, seconds = _padded(figures | formula(read)), read["seconds"]
    for name in ("running", "waiting", "kv_usage"):
        totals[f"{name}_seconds"] = read[name] * seconds
    in_blocks = read["kv_blocks"] * read["block_tokens"]
    cached = first_known(read["cached"], in_blocks, read["kv_usage"] * read["kv_capacity"])
    totals["cached_token_seconds"] = cached * seconds
    # Where an engine times no tokens, a running request is between two of them nearly throughout.
    untimed = np.where(totals["tokens"] == 0, 0, totals["running_seconds"])
    totals["inter_token_seconds"] = first_known(totals["inter_token_seconds"], untimed)
    return totals


def _by_gaps_between_steps(read: Totals) -> Totals:
    started = first_known(read["first_tokens"], read["requests"], 0.0)
    prompt_length = quotient(read["prompts"], started)
    uncached = np.maximum(read["prompts"] - first_known(read["prefix_hit_tokens"], 0.0), 0)
    computed = first_known(read["prompt_tokens"], uncached)
    # A prompt is timed together with two decode steps, and with any prompts that share its own.
    # Under random arrivals, that is two mean steps.
    step = quotient(read["gap_seconds"], read["gaps"])
    crowding = read["requests"] / read["seconds"] * step
    alone = np.maximum(read["timed_prompt_seconds"] - 2 * read["requests"] * step, 0)
    cost = quotient(alone, read["timed_prompt_tokens"])
    return {
        "tokens": np.fmax(np.maximum(read["generated"] - started, 0), read["gaps"]),
        "inter_token_seconds": read["gap_seconds"],
        "request_steps": read["gaps"],
        "prompt_tokens": computed,
        "prefill_seconds": np.where(crowding <= _MOST_CROWDING, cost * computed, np.nan),
        "busy_seconds": np.fmin(read["steps"] * step, read["seconds"]),
        "finished_context_tokens": read["requests"] * prompt_length + read["generated"] / 2,
    }


def _by_gaps_between_tokens(read: Totals) -> Totals:
    # The front end times each token, but for all ranks together.
    tokens = first_known(read["tokens"], read["gaps"], 0.0)
    return {
        "tokens": tokens,
        "inter_token_seconds": tokens * quotient(read["gap_seconds"], read["gaps"]),
        "request_steps": tokens / np.fmax(read["tokens_per_step"], 1),
    }


def _by_timed_phases(read: Totals) -> Totals:
    # No series exists until it first moves, and a prompt interrupts every request but its own.
    steps, prefill = (first_known(read[name], 0.0) for name in ("steps", "prefill_seconds"))
    tokens = first_known(np.maximum(read["outputs"] - read["requests"], 0), read["running"] * steps)
    batch = np.fmax(quotient(tokens, steps), 1)
    step = quotient(read["decode_seconds"] + prefill * (1 - 1 / batch), steps)
    return {
        "tokens": tokens,
        "inter_token_seconds": tokens * step,
        "busy_seconds": read["decode_seconds"] + prefill,
        "finished_context_tokens": read["prompt_tokens"] + read["outputs"] / 2,
    }


def _by_the_latest_step(read: Totals) -> Totals:
    # Older releases show only the latest step, and keep showing it while no request ends.
    gain = np.fmax(read["tokens_per_step"], 1)
    decoding = np.where(read["requests"] == 0, 0, read["running"] * read["seconds"])
    timed = ~np.isnan(read["inter_token_seconds"])
    counted = np.maximum(read["outputs"] - read["requests"], 0)
    tokens = np.where(timed, counted, quotient(decoding * gain, read["step_seconds"]))
    seconds = first_known(read["inter_token_seconds"], decoding)
    return {"tokens": tokens, "inter_token_seconds": seconds, "request_steps": tokens / gain}


def _by_timed_tokens(read: Totals) -> Totals:
    step = quotient(read["inter_token_seconds"], read["tokens"])
    busy = np.fmin(read["steps"] * step, read["seconds"])
    return {"busy_seconds": np.maximum(busy, read["prefill_seconds"])}


def _by_counted_steps(read: Totals) -> Totals:
    # Nothing shows idle time, so the steps can be timed only where there was next to none.
    busy = (read["running"] >= _ALWAYS_BUSY_REQUESTS) | (read["fewest_running"] >= read["running"])
    return {"tokens": np.where(busy, read["running"] * read["steps"], np.nan)}


# The first of these figures that an engine has says how its tokens are timed.
_FORMULAS = {
    "generated": _by_gaps_between_steps,
    "gaps": _by_gaps_between_tokens,
    "decode_seconds": _by_timed_phases,
    "step_seconds": _by_the_latest_step,
    "tokens": _by_timed_tokens,
    "running": _by_counted_steps,
}
