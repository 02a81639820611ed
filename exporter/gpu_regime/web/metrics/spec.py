"""What an entry of the catalogue is."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias, TypeVar

from msgspec import Struct

from gpu_regime.records.gpus import GpuKey
from gpu_regime.records.report import Report
from gpu_regime.records.snapshot import GpuStatus

PREFIX = "gpu_regime_"

# None is absent. A metric with labels of its own gives a value for each set of them.
Reading: TypeAlias = float | Mapping[tuple[str | None, ...], float | None] | None
Series: TypeAlias = tuple[dict[str, str], float]
_Part = TypeVar("_Part")
_Label = TypeVar("_Label", bound=str)


class Metric(Struct, frozen=True):
    """A name that ends in _total is a counter, and any other is a gauge."""

    name: str
    help: str
    labels: tuple[str, ...]
    per_gpu: bool
    # Each thing that has the metric: its GPU labels, if any, and its reading.
    read: Callable[[Report], Iterable[tuple[dict[str, str], Reading]]]

    def series(self, report: Report) -> list[Series]:
        found: list[Series] = []
        for base, reading in self.read(report):
            if isinstance(reading, float | int):
                found.append((base, reading))
            elif reading:
                for values, value in reading.items():
                    if value is not None:
                        own = zip(self.labels, values, strict=True)
                        found.append(({**base, **{k: str(v or "") for k, v in own}}, value))
        return found


def of_node(
    name: str, text: str, read: Callable[[Report], Reading], labels: tuple[str, ...] = ()
) -> Metric:
    return Metric(PREFIX + name, text, labels, False, lambda report: [({}, read(report))])


def of_gpu(
    name: str,
    text: str,
    part: Callable[[GpuStatus, Report], _Part | None],
    read: Callable[[_Part], Reading],
    labels: tuple[str, ...] = (),
) -> Metric:
    """For each GPU and MIG instance that has that `part`."""

    def readings(report: Report) -> Iterable[tuple[dict[str, str], Reading]]:
        for gpu in report.snapshot.gpus:
            found = part(gpu, report)
            if found is not None:
                yield gpu_labels(gpu.key, gpu.gpu.index), read(found)

    return Metric(PREFIX + name, text, labels, True, readings)


def gpu_labels(key: GpuKey, index: int | None) -> dict[str, str]:
    labels = {"uuid": key.uuid, "gpu": "" if index is None else str(index)}
    if key.gpu_instance_id is not None:
        labels["gpu_instance_id"] = str(key.gpu_instance_id)
    return labels


def by_label(values: Mapping[_Label, float]) -> Reading:
    return {(label,): value for label, value in values.items()}


def physical(gpu: GpuStatus, _report: Report) -> GpuStatus | None:
    return gpu if gpu.instance is None else None


def joinable(gpu: GpuStatus, _report: Report) -> GpuStatus | None:
    """A whole GPU or a MIG instance, whether or not it is answering."""
    return gpu if gpu.instance or not gpu.gpu.mig_instances else None
