"""Makes sense of dcgm-exporter's series, whether from its page, a saved file or Prometheus."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gpu_regime.collectors.pod_names import workload_of_pod
from gpu_regime.core.cluster import Workload, job_workload
from gpu_regime.core.gpus import GpuSelector
from gpu_regime.core.signals import SIGNAL_OF_DCGM_NAME

_LONGEST_NUMBER = 9


class DcgmGpu(NamedTuple):
    """A GPU or a MIG instance, as far as the labels of a series name it."""

    uuid: str | None = None
    instance: int | None = None
    number: int | None = None  # its index
    node: str | None = None
    name: str | None = None
    mig_profile: str | None = None


class DcgmOwner(NamedTuple):
    """A pod or a Slurm job that holds a GPU."""

    namespace: str | None = None
    pod: str | None = None
    container: str | None = None
    job: str | None = None


GpuOwners: TypeAlias = Mapping[GpuSelector, Sequence[DcgmOwner]]


def gpu_of(labels: Mapping[str, str]) -> DcgmGpu | None:
    """None for a series about something else, such as a switch, or with a garbled instance id."""
    instance = _label(labels, "GPU_I_ID")
    gpu = DcgmGpu(
        _label(labels, "UUID"),
        _number(instance),
        _number(_label(labels, "gpu")),
        _label(labels, "Hostname"),
        _label(labels, "modelName"),
        _label(labels, "GPU_I_PROFILE"),
    )
    if (instance and gpu.instance is None) or (gpu.uuid is None and gpu.number is None):
        return None
    return gpu


def owner_of(labels: Mapping[str, str]) -> DcgmOwner | None:
    """Prometheus renames the owner's labels to exported_*, and puts the exporter's own in their
    place. So on a GPU that nobody holds, `pod` may name the exporter.
    """
    job = labels.get("hpc_job") or None
    prefix = "exported_" if labels.get("exported_pod") else ""
    pod = labels.get(f"{prefix}pod")
    if not pod or (not prefix and "dcgm-exporter" in pod):
        return DcgmOwner(job=job) if job else None
    namespace, container = (
        labels.get(prefix + name) or labels.get(name) or None for name in ("namespace", "container")
    )
    return DcgmOwner(namespace, pod, container, job)


def workload_of(owner: DcgmOwner, gpus: tuple[GpuSelector, ...]) -> Workload:
    """With no API server to ask, the workload's name is a guess from the pod's."""
    if owner.job or not owner.pod:
        return job_workload(owner.job or "", gpus)
    return Workload(owner.namespace or "", owner.pod, gpus, *workload_of_pod(owner.pod))


def value_of(name: str, raw: float) -> tuple[str, float] | None:
    """A series' signal and its value in our unit. None for an unknown name or an invalid value."""
    signal = SIGNAL_OF_DCGM_NAME.get(name)
    value = signal.valid(raw * signal.dcgm_scale) if signal else None
    return None if signal is None or value is None else (signal.name, value)


class DcgmScrape:
    """The series of one moment, gathered by GPU."""

    def __init__(self) -> None:
        self.values: dict[DcgmGpu, dict[str, float]] = {}
        self.owners: dict[DcgmGpu, list[DcgmOwner]] = {}
        self._of_whole_gpu: set[tuple[DcgmGpu, str]] = set()

    def add(self, name: str, labels: Mapping[str, str], raw: float) -> None:
        gpu = gpu_of(labels)
        if gpu is None:
            return
        owner = owner_of(labels)
        if owner and owner not in (owners := self.owners.setdefault(gpu, [])):
            owners.append(owner)
        found = value_of(name, raw)
        if found is None:
            return
        signal, value = found
        values = self.values.setdefault(gpu, {})
        # A shared GPU has a series for each pod. They must not add up, and one that has no pod
        # describes the whole GPU.
        if owner is None and (gpu, signal) not in self._of_whole_gpu:
            self._of_whole_gpu.add((gpu, signal))
            values[signal] = value
        else:
            values.setdefault(signal, value)


def _label(labels: Mapping[str, str], name: str) -> str | None:
    """Newer releases, and some collectors, write the names in lower case."""
    return labels.get(name) or labels.get(name.lower()) or None


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) <= _LONGEST_NUMBER else None
