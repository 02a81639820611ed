"""How a feature declares its metrics: a name, a text, and a way to read it from a report."""

from collections.abc import Callable, Iterable, Mapping
from typing import Generic, Protocol, TypeAlias, TypeVar

from msgspec import Struct

from gpu_regime.core.gpus import GpuKey
from gpu_regime.core.snapshot import GpuStatus, Snapshot

PREFIX = "gpu_regime_"

# None is absent. A metric with labels of its own gives a value for each set of them.
Reading: TypeAlias = float | dict[tuple[str | None, ...], float | None] | None
# What a series is about: a GPU's key and index, or None for the node.
Subject: TypeAlias = tuple[GpuKey, int | None] | None
_Label = TypeVar("_Label", bound=str)
_Report = TypeVar("_Report", contravariant=True)


class Report(Protocol):
    """All that most metrics need of the daemon's report."""

    @property
    def snapshot(self) -> Snapshot: ...


class Metric(Struct, Generic[_Report], frozen=True):
    """A name that ends in _total is a counter, and any other is a gauge."""

    name: str
    help: str
    labels: tuple[str, ...]
    per_gpu: bool
    read: Callable[[_Report], Iterable[tuple[Subject, Reading]]]


def of_node(
    name: str, text: str, read: Callable[[_Report], Reading], labels: tuple[str, ...] = ()
) -> Metric[_Report]:
    return Metric(PREFIX + name, text, labels, False, lambda report: [(None, read(report))])


def of_gpu(
    name: str, text: str, read: Callable[[GpuStatus], Reading], labels: tuple[str, ...] = ()
) -> Metric[Report]:
    """`read` is given each GPU, each MIG instance and each parent of instances."""

    def readings(report: Report) -> Iterable[tuple[Subject, Reading]]:
        return [((gpu.key, gpu.gpu.index), read(gpu)) for gpu in report.snapshot.gpus]

    return Metric(PREFIX + name, text, labels, True, readings)


def by_label(values: Mapping[_Label, float | None]) -> Reading:
    return {(label,): value for label, value in values.items()}
