"""What the curve is made from: the load and the latency of each replica, window by window."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec import Struct, structs
from numpy.typing import ArrayLike, NDArray

Column = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]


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


class Replica(Struct, frozen=True):
    """One scheduler: a pod's engine, or one data-parallel rank of it."""

    name: str
    load: Load
    revision: str | None = None
    pod: str | None = None  # what an autoscaler counts, where several ranks share it
    node: str | None = None
    engine: str | None = None  # its kind, such as vllm
    gpus: float | None = None


class Expectations(Struct, frozen=True):
    """What the config says about one workload."""

    token_time_target_seconds: float | None = None
    baseline_since: float | None = None  # Unix time
