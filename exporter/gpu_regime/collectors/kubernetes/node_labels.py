"""What the GPU Operator's labels on a Node tell."""

from collections.abc import Mapping

_DRIVER_UPGRADE = "the GPU Operator is upgrading the driver"
_MIG_CHANGE = "the GPU Operator is changing the MIG layout"

# Only the states in which the driver is replaced. A node can serve for days in the earlier ones.
_UPGRADE_STATES = frozenset(
    {"pod-deletion-required", "drain-required", "post-maintenance-required", "pod-restart-required"}
)
_MIG_STATES = frozenset({"pending", "rebooting"})


def driver_work(labels: Mapping[str, str]) -> str | None:
    # The driver manager and the MIG manager stop the operator's own NVML clients with these.
    operands = " ".join(
        value for key, value in labels.items() if key.startswith("nvidia.com/gpu.deploy.")
    )
    if (
        "paused-for-driver-upgrade" in operands
        or labels.get("nvidia.com/gpu-driver-upgrade-state") in _UPGRADE_STATES
    ):
        return _DRIVER_UPGRADE
    if (
        "paused-for-mig-change" in operands
        or labels.get("nvidia.com/mig.config.state") in _MIG_STATES
    ):
        return _MIG_CHANGE
    return None


def uses_dra(labels: Mapping[str, str]) -> bool:
    return bool(labels.get("nvidia.com/gpu.deploy.dra-driver"))


def gpus_expected(labels: Mapping[str, str]) -> int | None:
    """Not from the Node's capacity, which counts shares of a GPU as GPUs."""
    count = labels.get("nvidia.com/gpu.count", "")
    counts_mig_devices = "-MIG-" in labels.get("nvidia.com/gpu.product", "")
    if counts_mig_devices or not (count.isascii() and count.isdigit()):
        return None
    return int(count) or None
