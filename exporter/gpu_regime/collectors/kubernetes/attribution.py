"""Joins pods, the devices that they hold and NVML's GPUs into workloads and engines."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from gpu_regime.collectors.kubernetes.devices import Claimed, uuid_of
from gpu_regime.collectors.kubernetes.endpoints import Leaders, engine_targets
from gpu_regime.collectors.kubernetes.known_pod import DYNAMO_GRAPH, KnownPod
from gpu_regime.collectors.kubernetes.kubelet import Holding
from gpu_regime.collectors.kubernetes.objects import (
    APP_NAME,
    LEADER_WORKER_SET,
    Device,
    OwnerReference,
    Pod,
    PodKey,
)
from gpu_regime.collectors.pod_names import WorkloadName, workload_of_controller
from gpu_regime.core.cluster import Workload
from gpu_regime.core.engines import EngineTarget
from gpu_regime.core.gpus import Gpu
from gpu_regime.core.selectors import select
from gpu_regime.core.time_units import DAY

_SET = "disaggregatedset.x-k8s.io"
_GROUP_REVISION = f"{LEADER_WORKER_SET}/template-revision-hash"
# These operators make several controllers for one workload, or a new one for each revision. Each
# row has the labels that together give the name, and those that may hold the revision.
_OPERATORS: Sequence[tuple[list[str], list[str]]] = (
    (
        [DYNAMO_GRAPH, "nvidia.com/dynamo-component"],
        ["nvidia.com/dynamo-worker-hash", "pod-template-hash", _GROUP_REVISION],
    ),
    ([f"{_SET}/name", f"{_SET}/role"], [f"{_SET}/revision"]),
    ([f"{LEADER_WORKER_SET}/name"], [_GROUP_REVISION]),
    (["serving.knative.dev/service"], ["serving.knative.dev/revision"]),
    (["jobset.sigs.k8s.io/jobset-name"], []),
)
# A CronJob names each Job for the minute since 1970 at which it was due.
_CRON_JOB_RUN = re.compile(r"(.+)-(\d{8})", re.ASCII)
# A run's pods start after that minute: soon, or later when it was queued or is being retried.
_LATEST_RUN_SECONDS = 7 * DAY
_CLOCK_SKEW_SECONDS = 60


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
            name, revision = _workload_name(known)
            image = next((each.image for each in known.pod.containers if each.name in held), None)
            role, threshold = known.role, known.threshold_ratio
            workloads.append(Workload(*key, uuids, name, revision, image, role, threshold, allowed))
            engines += engine_targets(known, held, leaders)
        elif held:
            workloads.append(Workload(*key, uuids, allows_clock_test=False))
    return Attribution(tuple(workloads), tuple(engines), tuple(unplaced))


def top_owner(pod: Pod) -> WorkloadName:
    """From the pod alone, so that we need no right to read ReplicaSets or Jobs."""
    for naming, revising in _OPERATORS:
        if all(map(pod.label, naming)):
            name = "-".join(map(pod.label, naming)).lower()
            return WorkloadName(name, next(filter(None, map(pod.label, revising)), None))
    if cluster := pod.label("ray.io/cluster"):
        return workload_of_controller("RayCluster", cluster)
    owner = _controller(pod)
    if owner is None:
        return WorkloadName(pod.metadata.name)
    if owner.kind == "RayCluster":
        return workload_of_controller(owner.kind, owner.name)
    if owner.kind == "ReplicaSet":
        revision = pod.label("pod-template-hash") or pod.label("rollouts-pod-template-hash")
        return WorkloadName(owner.name.removesuffix(f"-{revision}"), revision or None)
    if owner.kind == "Job":
        return WorkloadName(_cron_job(owner.name, pod.metadata.creation_timestamp) or owner.name)
    revision = pod.label("controller-revision-hash").removeprefix(f"{owner.name}-")
    return WorkloadName(owner.name, revision or None)


def _workload_name(known: KnownPod) -> WorkloadName:
    """The top owner, unless the pod's annotations say otherwise."""
    name, revision = top_owner(known.pod)
    if known.workload and not revision and _controller(known.pod):
        revision = name  # such an operator makes a new controller for each rollout
    return WorkloadName(known.workload or name, known.revision or revision)


def _controller(pod: Pod) -> OwnerReference | None:
    """A static pod names its Node, which is no workload."""
    owners = pod.metadata.owner_references
    return next((each for each in owners if each.controller and each.kind != "Node"), None)


def _cron_job(job: str, pod_created: str | None) -> str | None:
    match = _CRON_JOB_RUN.fullmatch(job)
    if match is None or pod_created is None:
        return None
    late_seconds = datetime.fromisoformat(pod_created).timestamp() - 60 * int(match[2])
    return match[1] if -_CLOCK_SKEW_SECONDS <= late_seconds <= _LATEST_RUN_SECONDS else None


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
