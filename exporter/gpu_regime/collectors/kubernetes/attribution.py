"""Joins pods, the devices that they hold and NVML's GPUs into workloads and engines."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpu_regime.collectors.kubernetes.endpoints import Leaders, engine_targets
from gpu_regime.collectors.kubernetes.known_pod import KnownPod
from gpu_regime.collectors.kubernetes.kubelet import Claimed, DeviceFile, DeviceName, Holding
from gpu_regime.collectors.kubernetes.objects import APP_NAME, Device, Pod, PodKey, ResourceSlice
from gpu_regime.core.cluster import Workload
from gpu_regime.core.engines import EngineTarget
from gpu_regime.core.gpus import Gpu
from gpu_regime.core.selectors import select


class Attribution(NamedTuple):
    workloads: tuple[Workload, ...] = ()
    engines: tuple[EngineTarget, ...] = ()
    # Pods that refuse the clock test and whose GPUs are not known. While there is one, none runs.
    unplaced: tuple[PodKey, ...] = ()


def attribute(
    holdings: Mapping[PodKey, Holding],
    pods: Mapping[PodKey, KnownPod],
    gpus: Sequence[Gpu],
    claimable: Mapping[Claimed, Device],
    leaders: Leaders,
    *,
    pods_current: bool,
) -> Attribution:
    workloads: list[Workload] = []
    engines: list[EngineTarget] = []
    refusing = [key for key, x in pods.items() if not (x.allows_clock_test or x.pod.finished)]
    unplaced = [key for key in refusing if key not in holdings]
    for key, holding in sorted(holdings.items()):
        known = pods.get(key)
        # Kubelets before 1.34 go on listing finished pods with their old devices.
        if known and (known.pod.finished or _only_monitors(known.pod)):
            continue
        found = {
            container: {uuid_of(device, gpus, claimable) for device in devices}
            for container, devices in holding.items()
        }
        held = {name: _in_order(uuids, gpus) for name, uuids in found.items() if any(uuids)}
        allowed = pods_current and known is not None and known.allows_clock_test
        every = set[str | None]().union(*found.values())
        if not allowed and not all(uuid and select([uuid], gpus) for uuid in every):
            unplaced.append(key)
        uuids = _in_order(every, gpus)
        if held and known:
            name, revision = known.workload_name()
            image = next((each.image for each in known.pod.containers if each.name in held), None)
            role, threshold = known.role, known.threshold_ratio
            workloads.append(Workload(*key, uuids, name, revision, image, role, threshold, allowed))
            engines += engine_targets(known, held, leaders)
        elif held:
            workloads.append(Workload(*key, uuids, allows_clock_test=False))
    return Attribution(tuple(workloads), tuple(engines), tuple(unplaced))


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


def _only_monitors(pod: Pod) -> bool:
    """Under DRA, the GPU Operator's pods and ours claim every GPU with admin access.

    The kubelet lists those claims like any other, so we go by the pods' labels.
    """
    ours = pod.label(APP_NAME) in ("gpu-regime", "gpu-regime-restore")
    operators = pod.owned_by("DaemonSet") and pod.label("app").startswith("nvidia-")
    return bool(pod.spec.resource_claims) and (ours or operators)


def _in_order(uuids: set[str | None], gpus: Sequence[Gpu]) -> tuple[str, ...]:
    """By index, as the container sees them. The kubelet's order changes from call to call."""
    index = {gpu.uuid: gpu.index for gpu in gpus}
    return tuple(sorted(filter(None, uuids), key=lambda uuid: (index.get(uuid, -1), uuid)))
