"""Joins pods, the devices that they hold and NVML's GPUs into workloads and engines."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpu_regime.collectors.kubernetes.annotations import KnownPod
from gpu_regime.collectors.kubernetes.devices import Claimed, uuid_of
from gpu_regime.collectors.kubernetes.endpoints import engine_targets
from gpu_regime.collectors.kubernetes.kubelet import Holding
from gpu_regime.collectors.kubernetes.leaders import LeaderLookup
from gpu_regime.collectors.kubernetes.objects import Device, Pod, PodKey
from gpu_regime.collectors.kubernetes.top_owner import workload_name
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
    leaders: Mapping[PodKey, LeaderLookup],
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
            name, revision = workload_name(known)
            image = next((each.image for each in known.pod.containers if each.name in held), None)
            role, threshold = known.role, known.threshold_ratio
            workloads.append(Workload(*key, uuids, name, revision, image, role, threshold, allowed))
            engines += engine_targets(known, held, leaders)
        elif held:
            workloads.append(Workload(*key, uuids, allows_clock_test=False))
    return Attribution(tuple(workloads), tuple(engines), tuple(unplaced))


def _only_monitors(pod: Pod) -> bool:
    """Under DRA, the GPU Operator's pods and ours claim every GPU with admin access.

    The kubelet lists those claims like any other, so we go by the pods' labels.
    """
    labels = pod.metadata.labels
    if not pod.spec.resource_claims:
        return False
    ours = labels.app_name in ("gpu-regime", "gpu-regime-restore")
    return ours or (pod.in_daemon_set and labels.app.startswith("nvidia-"))


def _in_order(uuids: set[str | None], gpus: Sequence[Gpu]) -> tuple[str, ...]:
    """By index, as the container sees them. The kubelet's order changes from call to call."""
    index = {gpu.uuid: gpu.index for gpu in gpus}
    return tuple(sorted(filter(None, uuids), key=lambda uuid: (index.get(uuid, -1), uuid)))
