"""What the curve is made from: each replica's load, window by window, and its mean step in each."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from msgspec import Struct, structs
from numpy.typing import ArrayLike, NDArray

from gpu_regime.core.quantities import title_of

Column = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]

# With fewer tokens than this, a window's mean is that of a few steps.
_FEWEST_TOKENS = 30
# No engine is faster or slower than this, so such a window comes from a counter's fault.
_STEP_SECONDS_RANGE = (1e-4, 60.0)


class Table(Struct, frozen=True, eq=False):
    """Columns with a row for each window, in order of time."""

    end: Column  # Unix time

    def __len__(self) -> int:
        return len(self.end)

    def __getitem__(self, rows: slice | Mask | NDArray[np.intp]) -> Self:
        chosen = rows if isinstance(rows, slice) else np.arange(len(self))[rows]
        return type(self)(*(column[chosen] for column in structs.astuple(self)))

    def between(self, start: float, end: float = np.inf) -> Self:
        """The windows that end after `start`, and no later than `end`."""
        return self[slice(*self.end.searchsorted((start, end), side="right"))]


class Load(Table, frozen=True):
    """Each figure is a mean over its window, and NaN where the engine does not show it.

    A window is up to a few minutes long. One scheduler's do not overlap, and may have gaps.
    """

    seconds: Column
    # The requests between their first and their last token. It is the rate of the sum of the
    # inter-token latency, so the prefill that interrupts them is counted.
    decoding: Column
    tokens_per_second: Column  # generated, without each request's first token
    tokens_per_step: Column  # what one request gains in a step, which speculation puts above 1
    steps_per_second: Column  # by the engine's own count, which may be too high
    context_tokens: Column  # cached tokens for each running request
    prompt_tokens_per_second: Column  # computed, so without prefix-cache hits
    prefill_ratio: Column  # the share of the busy time that prompts took
    requests_per_second: Column  # finished
    running: Column
    waiting: Column
    kv_usage_ratio: Column
    preemptions_per_second: Column
    first_token_seconds: Column
    dram_active_ratio: Column  # of the scheduler's GPUs
    throttled_ratio: Column  # the share of time in which heat or a hardware fault slowed them

    @classmethod
    def of(cls, end: ArrayLike, **figures: ArrayLike) -> Self:
        """A figure that is left out or impossible is absent. One number stands for every window."""
        times = np.asarray(end, dtype=np.float64)
        given = dict.fromkeys(cls.__struct_fields__[1:], np.nan) | figures
        columns = {
            name: np.broadcast_to(_possible(np.asarray(values, dtype=np.float32)), times.shape)
            for name, values in given.items()
        }
        return cls(end=times, **columns)

    @classmethod
    def joined(cls, loads: Iterable["Load"]) -> Self:
        """The windows of several schedulers or stretches, in one table."""
        tables = [structs.astuple(each) for each in loads]
        if not tables:
            return cls.of([])
        whole = cls(*map(np.concatenate, zip(*tables, strict=True)))
        return whole[np.argsort(whole.end, kind="stable")]


def _possible(values: Column) -> Column:
    return np.where((values >= 0) & (values < np.inf), values, np.nan)


class WorkloadKey(NamedTuple):
    """What shares one curve."""

    cluster: str | None
    namespace: str | None
    workload: str
    model: str | None
    gpu_model: str | None

    @property
    def title(self) -> str:
        return title_of(self.namespace, self.workload)


class Replica(Struct, frozen=True):
    """One scheduler: a pod's engine, or one data-parallel rank of it."""

    name: str
    load: Load
    revision: str | None = None
    pod: str | None = None  # what an autoscaler counts, where several ranks share it
    node: str | None = None
    engine: str | None = None  # its kind, such as vllm
    gpus: float | None = None


Workloads: TypeAlias = dict[WorkloadKey, list[Replica]]


class Expectations(Struct, frozen=True):
    """What the config says about one workload."""

    token_time_target_seconds: float | None = None
    baseline_since: float | None = None  # Unix time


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
