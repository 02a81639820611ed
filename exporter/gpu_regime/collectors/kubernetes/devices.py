"""From the names that device plugins and DRA give GPUs to the names that NVML gives them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gpu_regime.collectors.kubernetes.objects import Device, ResourceSlice
from gpu_regime.core.gpus import Gpu

DRA_DRIVER = "gpu.nvidia.com"

# NVIDIA's plugin numbers the replicas of a shared device with ::N, and GKE's with /vgpuN.
_NVIDIA_ID = re.compile(r"((?:GPU|MIG)-[\w/-]{1,90})(?:::\d+)?", re.ASCII)
_GKE_ID = re.compile(r"nvidia(\d{1,4})(?:/gi(\d{1,4}))?(?:/vgpu\d+)?", re.ASCII)


class DeviceFile(NamedTuple):
    """GKE's name for a GPU: the N of /dev/nvidiaN, which need not be its index."""

    minor: int
    gpu_instance_id: int | None


class Claimed(NamedTuple):
    """DRA's name for a GPU, whose UUID is in a ResourceSlice."""

    pool: str
    name: str


DeviceName: TypeAlias = str | DeviceFile | Claimed


def parse_device_id(device_id: str) -> DeviceName | None:
    """None for other devices. The resource name is no guide: nvidia.com/ has network cards too."""
    if match := _NVIDIA_ID.fullmatch(device_id):
        return match[1]
    if match := _GKE_ID.fullmatch(device_id):
        return DeviceFile(int(match[1]), int(match[2]) if match[2] else None)
    return None


def published(slices: Iterable[ResourceSlice]) -> dict[Claimed, Device]:
    """While a pool is being replaced, its newest generation counts."""
    return {
        Claimed(each.spec.pool.name, device.name): device.basic or device
        for each in sorted(slices, key=lambda each: each.spec.pool.generation)
        for device in each.spec.devices or ()
    }


def uuid_of(
    device: DeviceName, gpus: Sequence[Gpu], claimable: Mapping[Claimed, Device]
) -> str | None:
    """The UUID of the GPU or MIG device, or None while that cannot be told."""
    if isinstance(device, str):
        return device
    instances = [(gpu, each) for gpu in gpus for each in gpu.mig_instances]
    if isinstance(device, DeviceFile):
        if device.gpu_instance_id is None:
            return next((gpu.uuid for gpu in gpus if gpu.minor == device.minor), None)
        found = [each for gpu, each in instances if (gpu.minor, each.gpu_instance_id) == device]
    else:
        given = {key: x.string for key, x in claimable.get(device, Device()).attributes.items()}
        if uuid := given.get("uuid"):
            return uuid
        # A MIG device that is made on demand is published with no UUID.
        wanted = given.get("parentUUID"), given.get("profile", "")
        found = [each for gpu, each in instances if (gpu.uuid, each.profile) == wanted]
    return found[0].uuids[0] if len(found) == 1 and found[0].uuids else None
