"""Each pod's workload and revision: from kube-state-metrics where it knows, else from the name."""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import islice

from gpu_regime.collectors.pod_names import WorkloadName, workload_of_controller, workload_of_pod
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.labels import PodKey, cluster_of, duration

_POD_OWNER = "kube_pod_owner"
# For a kind of controller: the metric that gives its own owner, and the label that has its name.
_OWNERS_OF = {
    "ReplicaSet": ("kube_replicaset_owner", "replicaset"),
    "Job": ("kube_job_owner", "job_name"),
}
_NOBODY = ("", "<none>", "Node")
# So that a request stays under the 8 KB that proxies allow, and names need no escaping.
_NAMES_IN_A_QUERY = 50
_OBJECT_NAME = re.compile(r"[a-z0-9.-]{1,100}")
# A pod shows in kube-state-metrics a little before or after it shows on a GPU.
_MARGIN_SECONDS = 600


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
        self, client: Client, metrics: Collection[str], pods: Iterable[PodKey], times: range
    ) -> None:
        """Asks only about these pods, since a cluster has many that hold no GPU."""
        if _POD_OWNER not in metrics:
            return
        new = {pod for pod in pods if pod not in self._known}
        owners = await _owners(client, _POD_OWNER, "pod", new, times)
        tops: dict[PodKey, tuple[str, str]] = {}
        for kind, (metric, label) in _OWNERS_OF.items():
            asked = {pod._replace(name=name) for pod, (of, name) in owners.items() if of == kind}
            if metric in metrics:
                tops |= await _owners(client, metric, label, asked, times)
        for pod, (kind, name) in owners.items():
            top = tops.get(pod._replace(name=name)) if kind in _OWNERS_OF else None
            self._known[pod] = _workload(pod.name, kind, name, top)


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
    # Knative makes a Deployment for each revision, and only the name shows the service.
    if top[1] == f"{guess.name}-{guess.revision}-deployment":
        return guess
    return WorkloadName(top[1], name.removeprefix(f"{top[1]}-"))


async def _owners(
    client: Client, metric: str, label: str, objects: Collection[PodKey], times: range
) -> dict[PodKey, tuple[str, str]]:
    """The kind and name of each object's controller."""
    names = iter(sorted({each.name for each in objects if _OBJECT_NAME.fullmatch(each.name)}))
    window = duration(times[-1] - times[0] + times.step + 2 * _MARGIN_SECONDS)
    selectors = []
    while batch := list(islice(names, _NAMES_IN_A_QUERY)):
        selectors.append(client.server.select(metric, f'{label}=~"{"|".join(batch)}"'))
    answers = await all_of(
        client.instant(f"max_over_time({each}[{window}])", times[-1] + _MARGIN_SECONDS)
        for each in selectors
    )
    found = {
        _key(series.labels, label): (
            series.labels.get("owner_kind", ""),
            series.labels.get("owner_name", ""),
        )
        for answer in answers
        for series in answer
        if series.labels.get("owner_is_controller") != "false"
    }
    return {
        each: owner
        for each in objects
        if (owner := found.get(each) or found.get(each._replace(cluster=None)))
    }


def _key(labels: Mapping[str, str], label: str) -> PodKey:
    namespace = labels.get("exported_namespace") or labels.get("namespace", "")
    return PodKey(cluster_of(labels), namespace, labels.get(label, ""))
