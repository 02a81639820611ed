"""From sums over each window, named as in `TrafficTotals`, to the columns of a Load."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from gpu_regime.fleet.curve.load import Column

Totals: TypeAlias = dict[str, Column]


def padded(totals: Mapping[str, Column]) -> Totals:
    """The same, with NaN for any other name."""
    absent = np.full_like(totals["seconds"], np.nan)
    return defaultdict(lambda: absent, totals)


def columns_of(given: Mapping[str, Column]) -> dict[str, Column]:
    totals = padded(given)

    def mean(name: str) -> Column:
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


def quotient(top: Column, bottom: Column) -> Column:
    """NaN where there is nothing to divide by."""
    return top / np.where(bottom > 0, bottom, np.nan)


def added_up(one: Column, other: Column) -> Column:
    """A term that is absent counts as 0, unless both are."""
    both = one + other
    return np.where(np.isnan(both), np.fmax(one, other), both)


def first_known(*choices: Column | float) -> Column:
    known = np.asarray(choices[0])
    for choice in choices[1:]:
        known = np.where(np.isnan(known), choice, known)
    return known
