"""From a window's rates to its mean step: how long it took, and what was in it."""

from collections.abc import Sequence

import numpy as np
from msgspec import structs
from numpy.typing import ArrayLike, NDArray

from gpu_regime.fleet.curve.load import Column, Load, Mask, Table

# With fewer tokens than this, a window's mean is that of a few steps.
_FEWEST_TOKENS = 30
# No engine is faster or slower than this, so such a window comes from a counter's fault.
_STEP_SECONDS_RANGE = (1e-4, 60.0)


class Steps(Table, frozen=True):
    """The windows that have enough decode to measure."""

    seconds: Column  # of the window
    replica: NDArray[np.intp]  # its position among the loads that the table was made from
    step_seconds: Column
    tokens_per_step: Column
    batch: Column
    context_tokens: Column
    prompt_tokens: Column  # in a step
    requests: Column  # finished in the window
    request_prompt_tokens: Column  # in a request
    first_token_seconds: Column
    waiting: Column
    offered_ratio: Column  # requests that came over those that finished, while a queue grows
    dram_seconds: Column  # of a step, at full bandwidth
    throttled_ratio: Column

    @property
    def inter_token_seconds(self) -> Column:
        return self.step_seconds / self.tokens_per_step


@np.errstate(all="ignore")
def steps_of(loads: Sequence[Load]) -> Steps:
    tables = map(structs.astuple, (*loads, Load.of([])))
    load = Load(*(np.concatenate(each, dtype=np.float64) for each in zip(*tables, strict=True)))
    gain = np.where(np.isfinite(load.tokens_per_step), np.fmax(load.tokens_per_step, 1), 1)
    # A preempted request waits outside the batch, and its context is then computed again.
    preemptions = np.nan_to_num(load.preemptions_per_second)
    decoding = np.where(preemptions > 0, np.fmin(load.decoding, load.running), load.decoding)
    prompts = load.prompt_tokens_per_second + preemptions * np.nan_to_num(load.context_tokens)
    step = decoding / load.tokens_per_second * gain
    # Requests that come in bursts share their steps with more others than the window's mean says.
    busy = np.where(load.steps_per_second > 0, np.minimum(load.steps_per_second * step, 1), 1)
    batch = np.maximum(decoding / busy, 1)
    # Under random arrivals a request meets prompts at their mean rate, and in a burst at more.
    crowding = np.fmax((batch - 1) / decoding, 1)
    replica = np.repeat(np.arange(len(loads)), np.array([*map(len, loads)], dtype=np.intp))
    growth = np.diff(load.waiting, prepend=np.nan) / np.diff(load.end, prepend=np.nan)
    growth[np.diff(replica, prepend=0) > 0] = np.nan
    steps = Steps(
        end=load.end,
        seconds=load.seconds,
        replica=replica,
        step_seconds=step,
        tokens_per_step=gain,
        batch=batch,
        context_tokens=_known(load.context_tokens, load.context_tokens > 0),
        prompt_tokens=_known(prompts * step * crowding),
        requests=load.requests_per_second * load.seconds,
        request_prompt_tokens=_known(load.prompt_tokens_per_second / load.requests_per_second),
        first_token_seconds=load.first_token_seconds,
        waiting=load.waiting,
        offered_ratio=_known(1 + growth / load.requests_per_second, growth > 0),
        dram_seconds=_known(load.dram_active_ratio * step / busy, load.dram_active_ratio > 0),
        throttled_ratio=load.throttled_ratio,
    )
    usable = np.flatnonzero(
        (load.tokens_per_second * load.seconds >= _FEWEST_TOKENS)
        & (step > _STEP_SECONDS_RANGE[0])
        & (step < _STEP_SECONDS_RANGE[1])
    )
    return steps[usable[np.argsort(load.end[usable], kind="stable")]]


def quantile(values: Column, share: float = 0.5) -> float:
    """Of the values that are known, and NaN if none is. NumPy's own costs ten times as much."""
    known = np.sort(values[values == values])
    if not len(known):
        return np.nan
    position = share * (len(known) - 1)
    return float(known[int(position)] + known[int(np.ceil(position))]) / 2


def mean_of(values: Column, weights: Column) -> float | None:
    """Of the values that are known."""
    known = np.isfinite(values * weights)
    total = weights[known].sum(dtype=np.float64)
    return float(values[known] @ weights[known] / total) if total > 0 else None


def sums_over(end: Column, values: Column, starts: ArrayLike, ends: ArrayLike) -> Column:
    """For each span of time, the sum over the windows that end in it."""
    sums = np.append(0, values.cumsum(dtype=np.float64))
    firsts, lasts = (end.searchsorted(each, "right") for each in (starts, ends))
    return np.asarray(sums[lasts] - sums[firsts])


def _known(values: Column, valid: Mask | bool = True) -> Column:
    return np.where(np.isfinite(values) & valid, values, np.nan)
