"""A pod's top owner and revision, from the pod alone.

Controllers leave enough on a pod to tell, so we need no right to read ReplicaSets or Jobs.
"""

import re
from datetime import datetime

from gpu_regime.collectors.kubernetes.annotations import KnownPod
from gpu_regime.collectors.kubernetes.objects import OwnerReference, PodMeta
from gpu_regime.collectors.pod_names import WorkloadName, workload_of_controller

# A CronJob names each Job for the minute since 1970 at which it was due.
_CRON_JOB_RUN = re.compile(r"(.+)-(\d{8})", re.ASCII)
# A run's pods start after that minute: soon, or later when it was queued or is being retried.
_LATEST_RUN_SECONDS = 7 * 86400
_CLOCK_SKEW_SECONDS = 60


def workload_name(known: KnownPod) -> WorkloadName:
    """The top owner, unless the pod's annotations say otherwise."""
    name, revision = top_owner(known.pod.metadata)
    if known.workload and not revision and _controller(known.pod.metadata):
        revision = name  # such an operator makes a new controller for each rollout
    return WorkloadName(known.workload or name, known.revision or revision)


def top_owner(pod: PodMeta) -> WorkloadName:
    labels, owner = pod.labels, _controller(pod)
    if labels.dynamo_graph and labels.dynamo_component:  # a new controller for each revision
        name = f"{labels.dynamo_graph}-{labels.dynamo_component}".lower()
        revision = labels.dynamo_revision or labels.template_hash or labels.leader_worker_revision
        return WorkloadName(name, revision or None)
    if labels.disaggregated_set:  # which makes new LeaderWorkerSets for each revision
        name = f"{labels.disaggregated_set}-{labels.disaggregated_role}"
        return WorkloadName(name, labels.disaggregated_revision or None)
    if labels.leader_worker_set:
        return WorkloadName(labels.leader_worker_set, labels.leader_worker_revision or None)
    if labels.knative_service:  # which makes a new Deployment for each revision
        return WorkloadName(labels.knative_service, labels.knative_revision or None)
    if labels.job_set:
        return WorkloadName(labels.job_set)
    if cluster := labels.ray_cluster or (owner and owner.kind == "RayCluster" and owner.name):
        if labels.ray_origin and cluster.startswith(f"{labels.ray_origin}-"):
            return WorkloadName(labels.ray_origin, cluster.rpartition("-")[2])
        return workload_of_controller("RayCluster", cluster)
    if owner is None:
        return WorkloadName(pod.name)
    if owner.kind == "ReplicaSet":
        revision = labels.template_hash or labels.rollout_hash
        return WorkloadName(owner.name.removesuffix(f"-{revision}"), revision or None)
    if owner.kind == "Job":
        return WorkloadName(_cron_job(owner.name, pod.creation_timestamp) or owner.name)
    revision = labels.controller_revision.removeprefix(f"{owner.name}-")
    return WorkloadName(owner.name, revision or None)


def _controller(pod: PodMeta) -> OwnerReference | None:
    """A static pod names its Node, which is no workload."""
    return next((x for x in pod.owner_references if x.controller and x.kind != "Node"), None)


def _cron_job(job: str, pod_created: str | None) -> str | None:
    match = _CRON_JOB_RUN.fullmatch(job)
    if match is None or pod_created is None:
        return None
    late_seconds = datetime.fromisoformat(pod_created).timestamp() - 60 * int(match[2])
    return match[1] if -_CLOCK_SKEW_SECONDS <= late_seconds <= _LATEST_RUN_SECONDS else None
