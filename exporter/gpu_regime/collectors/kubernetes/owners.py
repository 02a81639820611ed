"""A pod's top owner and revision, from the pod alone.

Controllers leave enough on a pod to tell, so we need no right to read ReplicaSets or Jobs.
"""

import re
from datetime import datetime

from gpu_regime.collectors.kubernetes.objects import PodMeta
from gpu_regime.collectors.pod_names import WorkloadName

# A CronJob names each Job for the minute since 1970 at which it was due.
_CRON_JOB_RUN = re.compile(r"(.+)-(\d{8})", re.ASCII)
# A run's pods start after that minute: soon, or later when it was queued or is being retried.
_LATEST_RUN_SECONDS = 7 * 86400
_CLOCK_SKEW_SECONDS = 60


def top_owner(pod: PodMeta) -> WorkloadName:
    labels = pod.labels
    if labels.disaggregated_set:  # which makes new LeaderWorkerSets for each revision
        name = f"{labels.disaggregated_set}-{labels.disaggregated_role}"
        return WorkloadName(name, labels.disaggregated_revision or None)
    if labels.leader_worker_set:
        return WorkloadName(labels.leader_worker_set, labels.leader_worker_revision or None)
    if labels.knative_service:  # which makes a new Deployment for each revision
        return WorkloadName(labels.knative_service, labels.knative_revision or None)
    if labels.job_set:
        return WorkloadName(labels.job_set)
    owner = next((each for each in pod.owner_references if each.controller), None)
    if owner is None or owner.kind == "Node":
        return WorkloadName(pod.name)
    if owner.kind == "ReplicaSet":
        revision = labels.template_hash or labels.rollout_hash
        return WorkloadName(owner.name.removesuffix(f"-{revision}"), revision or None)
    if owner.kind == "Job":
        return WorkloadName(_cron_job(owner.name, pod.creation_timestamp) or owner.name)
    return WorkloadName(
        owner.name, labels.controller_revision.removeprefix(f"{owner.name}-") or None
    )


def _cron_job(job: str, pod_created: str | None) -> str | None:
    match = _CRON_JOB_RUN.fullmatch(job)
    if match is None or pod_created is None:
        return None
    late_seconds = datetime.fromisoformat(pod_created).timestamp() - 60 * int(match[2])
    return match[1] if -_CLOCK_SKEW_SECONDS <= late_seconds <= _LATEST_RUN_SECONDS else None
