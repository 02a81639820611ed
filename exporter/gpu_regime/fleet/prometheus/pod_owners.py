"""Each pod's workload and revision: from kube-state-metrics where it knows, else from the name."""

from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from gpu_regime.collectors.pod_names import WorkloadName, workload_of_controller, workload_of_pod
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.labels import PodKey, cluster_of, duration, matchers_for

_POD_OWNER = "kube_pod_owner"
# For a kind of controller: the metric that gives its own owner, and the label that has its name.
_OWNERS_OF = {
    "ReplicaSet": ("kube_replicaset_owner", "replicaset"),
    "Job": ("kube_job_owner", "job_name"),
}
_NOBODY = ("", "<none>", "Node")
# Azure Monitor gives the values of labels in lower case.
_KINDS = {kind.lower(): kind for kind in (*_OWNERS_OF, *_NOBODY)}
# A pod shows in kube-state-metrics a little before or after it shows on a GPU.
_MARGIN_SECONDS = 600

_T = TypeVar("_T")


class PodOwners:
    def __init__(self) -> None:
        self._known: dict[PodKey, WorkloadName] = {}

    def name_of(self, pod: PodKey) -> WorkloadName:
        if pod not in self._known:
            self._known[pod] = workload_of_pod(pod.name)
        name = self._known[pod]
        # The workers of a LeaderWorkerSet belong to a StatefulSet named after their leader pod.
        leader = self._known.get(pod._replace(name=name.name))
        return leader or name

    async def look_up(
        self, client: Client, pods: Iterable[PodKey], start: float, end: float
    ) -> None:
        """Asks only about the pods that are new to it, since most of a cluster's hold no GPU."""
        new = {pod for pod in pods if pod not in self._known}
        span = start - _MARGIN_SECONDS, end
        if not new or not await client.held([_POD_OWNER], *span, of_any_owner=True):
            return
        owners = await _owners(client, _POD_OWNER, "pod", new, start, end)
        tops: dict[PodKey, tuple[str, str]] = {}
        for kind, (metric, label) in _OWNERS_OF.items():
            asked = {pod._replace(name=name) for pod, (of, name) in owners.items() if of == kind}
            tops |= await _owners(client, metric, label, asked, start, end)
        for pod, (kind, name) in owners.items():
            top = tops.get(pod._replace(name=name)) if kind in _OWNERS_OF else None
            self._known[pod] = _workload(pod.name, kind, name, top)


def of_pod(by_pod: Mapping[PodKey, _T], pod: PodKey) -> _T | None:
    """The series that one exporter gives may lack the cluster's label that another's have."""
    return by_pod.get(pod, by_pod.get(pod._replace(cluster=None)))


def object_of(labels: Mapping[str, str], label: str) -> PodKey:
    """The object that a series of kube-state-metrics describes."""
    namespace = labels.get("exported_namespace") or labels.get("namespace", "")
    name = labels.get(f"exported_{label}") or labels.get(label, "")
    return PodKey(cluster_of(labels), namespace, name)


def object_matchers(objects: Collection[PodKey], label: str) -> list[str]:
    """Without honorLabels, `pod` is kube-state-metrics' own, and the object's is renamed."""
    spellings = (label, "exported_pod") if label == "pod" else (label,)
    return [x for each in spellings for x in matchers_for(each, (key.name for key in objects))]


def _workload(pod: str, kind: str, name: str, top: tuple[str, str] | None) -> WorkloadName:
    if kind in _NOBODY:
        return WorkloadName(pod)
    guess = workload_of_controller(kind, name)
    if top is None:
        return guess
    if top[0] in _NOBODY:
        return WorkloadName(name)
    if kind == "Job":
        return WorkloadName(top[1])
    # Knative and Dynamo make a Deployment for each revision, and only its name shows the service.
    if guess.revision and top[1].startswith(f"{guess.name}-{guess.revision}"):
        return guess
    return WorkloadName(top[1], name.removeprefix(f"{top[1]}-"))


async def _owners(
    client: Client, metric: str, label: str, objects: Collection[PodKey], start: float, end: float
) -> dict[PodKey, tuple[str, str]]:
    """The kind and name of each object's controller."""
    window = duration(end - start + 2 * _MARGIN_SECONDS)
    matchers = object_matchers(objects, label)
    queries = (
        f"max_over_time({client.select_for_any_owner(metric, x)}[{window}])" for x in matchers
    )
    answers = await all_of(client.instant(query, end + _MARGIN_SECONDS) for query in queries)
    found = {}
    for labels, _ in (series for answer in answers for series in answer):
        if labels.get("owner_is_controller") != "false":
            kind = labels.get("owner_kind", "")
            found[object_of(labels, label)] = _KINDS.get(kind, kind), labels.get("owner_name", "")
    return {each: owner for each in objects if (owner := of_pod(found, each))}
