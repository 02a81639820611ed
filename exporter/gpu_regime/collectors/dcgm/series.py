"""The labels and units of any release of dcgm-exporter, from its page, a file or Prometheus."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gpu_regime.collectors.pod_names import workload_of_pod
from gpu_regime.core.cluster import Workload, job_workload
from gpu_regime.core.gpus import GpuSelector
from gpu_regime.core.signals import SIGNAL_NAMED, Unit

_LONGEST_NUMBER = 9

# This is the one name that has had two units: whole percent in DCGM 4.6, and a ratio from DCGM 4.7
# (dcgm-exporter 4.9) on.
TWO_UNITS = "DCGM_FI_DEV_GPU_UTIL_RATIO"
# These are on by default in dcgm-exporter 4.9, and DCGM 4.6 does not have them. The names that end
# in _HERTZ and _JOULES_TOTAL prove nothing, because DCGM 4.6.1 has those.
ONLY_SINCE_4_9 = frozenset(
    f"DCGM_FI_DEV_{name}"
    for name in ("MEMORY_UTIL_RATIO", "ENC_UTIL_RATIO", "DEC_UTIL_RATIO", "FB_USED_BYTES")
)

_BUSY = SIGNAL_NAMED["gpu_busy_ratio"]
# No GPU that is 1% busy keeps any of these units active for this share of the time. An idle GPU at
# a low memory clock can show 23% of memory utilisation.
_ACTIVITIES = ("graphics", "sm_active", "dram", "tensor", "memory_busy_ratio")
_ACTIVE_RATIO = 0.3
# Kernels ran for less than this share of the time on a GPU that is 1% busy.
_INACTIVE_RATIO = 0.05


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
    """The pod or Slurm job that a series names as the GPU's owner.

    Prometheus renames each label that clashes with one of the target's to exported_*, so on a GPU
    that nobody holds, `pod` may name the exporter. Old releases of dcgm-exporter, and newer ones
    under --use-old-namespace, write pod_name, pod_namespace and container_name.
    """
    job = labels.get("hpc_job") or None
    for label in ("exported_pod", "exported_pod_name", "pod_name", "pod"):
        pod = labels.get(label)
        if pod and (label.startswith("exported_") or "dcgm-exporter" not in pod):
            namespaces, containers = ["namespace", "pod_namespace"], ["container", "container_name"]
            if label.endswith("_name"):
                namespaces.reverse()
                containers.reverse()
            return DcgmOwner(_exported(labels, namespaces), pod, _exported(labels, containers), job)
    return DcgmOwner(job=job) if job else None


def workload_of(owner: DcgmOwner, gpus: tuple[GpuSelector, ...]) -> Workload:
    """With no API server to ask, the workload's name is a guess from the pod's."""
    if owner.job or not owner.pod:
        return job_workload(owner.job or "", gpus)
    return Workload(owner.namespace or "", owner.pod, gpus, *workload_of_pod(owner.pod))


def _exported(labels: Mapping[str, str], names: Sequence[str]) -> str | None:
    found = (labels.get(f"exported_{name}") or labels.get(name) for name in names)
    return next(filter(None, found), None)


def _label(labels: Mapping[str, str], name: str) -> str | None:
    """Newer releases, and some collectors, write the names in lower case."""
    return labels.get(name) or labels.get(name.lower()) or None


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) <= _LONGEST_NUMBER else None


def busy_ratio_of(
    figure: float, beside: Mapping[str, float | None], is_ratio: bool
) -> float | None:
    """A value of TWO_UNITS as a ratio, or None if it is invalid or its unit cannot be told.

    Percent comes in whole numbers, so only 1 can be either. The GPU's other values, `beside`, may
    settle that. Each moment is settled by itself, so a history may span an upgrade.
    """
    if is_ratio or (figure != 1 and figure <= Unit.RATIO.value):
        return _BUSY.valid(figure)
    if figure != 1:
        return _BUSY.valid(figure / 100)
    if any((beside.get(name) or 0) >= _ACTIVE_RATIO for name in _ACTIVITIES):
        return 1.0
    graphics = beside.get("graphics")
    return 0.01 if graphics is not None and graphics < _INACTIVE_RATIO else None
