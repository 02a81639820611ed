"""What the GPU Operator's labels on a Node, and its pods there, tell."""

from collections.abc import Iterable, Mapping

from gpu_regime.collectors.kubernetes.endpoints import http_ports, origin_of
from gpu_regime.collectors.kubernetes.objects import APP_NAME, Pod
from gpu_regime.core.cluster import OperatorMode

_DCGM_EXPORTER_PORT = 9400
_DEPLOY = "nvidia.com/gpu.deploy."
# Only the states in which the driver is replaced. A node can serve for days in the earlier ones.
_UPGRADE_STATES = frozenset(
    {"pod-deletion-required", "drain-required", "post-maintenance-required", "pod-restart-required"}
)
_MIG_STATES = frozenset({"pending", "rebooting"})


def driver_work(labels: Mapping[str, str]) -> str | None:
    # The driver manager and the MIG manager stop the operator's own NVML clients with these.
    operands = " ".join(value for key, value in labels.items() if key.startswith(_DEPLOY))
    upgrade = labels.get("nvidia.com/gpu-driver-upgrade-state")
    if "paused-for-driver-upgrade" in operands or upgrade in _UPGRADE_STATES:
        return "the GPU Operator is upgrading the driver"
    mig_change = labels.get("nvidia.com/mig.config.state")
    if "paused-for-mig-change" in operands or mig_change in _MIG_STATES:
        return "the GPU Operator is changing the MIG layout"
    return None


def gpus_expected(labels: Mapping[str, str]) -> int | None:
    """Not from the Node's capacity, which counts shares of a GPU as GPUs."""
    count = labels.get("nvidia.com/gpu.count", "")
    counts_mig_devices = "-MIG-" in labels.get("nvidia.com/gpu.product", "")
    if counts_mig_devices or not (count.isascii() and count.isdigit()):
        return None
    return int(count) or None


def mode(labels: Mapping[str, str], pods: Iterable[Pod]) -> OperatorMode | None:
    if labels.get(f"{_DEPLOY}dra-driver"):
        return OperatorMode.DRA
    return OperatorMode.NRI if any(pod.metadata.annotations.nri_devices for pod in pods) else None


def dcgm_url(pods: Iterable[Pod]) -> str | None:
    """A tenant could copy its labels, so we also ask for a host path, which Pod Security denies."""
    for pod in sorted(pods, key=lambda each: each.metadata.name):
        labelled = "dcgm-exporter" in f"{pod.label('app')} {pod.label(APP_NAME)}"
        mounts = any(volume.host_path is not None for volume in pod.spec.volumes)
        if labelled and mounts and pod.owned_by("DaemonSet") and (origin := origin_of(pod)):
            ports = http_ports(pod.spec.containers)
            usual = _DCGM_EXPORTER_PORT in ports or not ports
            return f"{origin}:{_DCGM_EXPORTER_PORT if usual else ports[0]}/metrics"
    return None
