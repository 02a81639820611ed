"""From the names that device plugins and DRA give GPUs to the names that NVML gives them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gpu_regime.collectors.kubernetes.objects import DeviceAttributes, ResourceSlice
from gpu_regime.core.gpus import Gpu, MigInstance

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


def published(slices: Iterable[ResourceSlice]) -> dict[Claimed, DeviceAttributes]:
    """While a pool is being replaced, its newest generation counts."""
    return {
        Claimed(each.spec.pool.name, device.name): (device.basic or device).attributes
        for each in sorted(slices, key=lambda each: each.spec.pool.generation)
        for device in each.spec.devices or ()
    }


def uuid_of(
    device: DeviceName, gpus: Sequence[Gpu], claimable: Mapping[Claimed, DeviceAttributes]
) -> str | None:
    """The UUID of the GPU or MIG device, or None while that cannot be told."""
    if isinstance(device, str):
        return device
    if isinstance(device, DeviceFile):
        gpu = next((each for each in gpus if each.minor == device.minor), None)
        if gpu is None or device.gpu_instance_id is None:
            return gpu.uuid if gpu else None
        return _only(i for i in gpu.mig_instances if i.gpu_instance_id == device.gpu_instance_id)
    attributes = claimable.get(device, DeviceAttributes())
    # A MIG device that is made on demand is published with no UUID.
    return attributes.uuid.string or _only(
        instance
        for gpu in gpus
        for instance in gpu.mig_instances
        if (gpu.uuid, instance.profile)
        == (attributes.parent_uuid.string, attributes.profile.string)
    )


def _only(instances: Iterable[MigInstance]) -> str | None:
    found = list(instances)
    return found[0].uuids[0] if len(found) == 1 and found[0].uuids else None
