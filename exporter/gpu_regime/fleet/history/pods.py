"""What other series tell of the pods that dcgm-exporter names: which are no owners, and when."""

import re
from collections.abc import Collection, Iterable

import numpy as np

from gpu_regime.collectors.pod_names import workload_of_pod
from gpu_regime.fleet.history.arrays import Floats
from gpu_regime.fleet.history.holders import Labels
from gpu_regime.fleet.history.piece import Piece, window
from gpu_regime.fleet.prometheus.client import all_of
from gpu_regime.fleet.prometheus.labels import CLUSTER_LABELS, PodKey, matchers_for
from gpu_regime.fleet.prometheus.matrix import Table
from gpu_regime.fleet.prometheus.pod_owners import object_of

_PHASE = "kube_pod_status_phase"
_FINISHED = 'phase=~"Succeeded|Failed|succeeded|failed"'
_POD = ",".join((*CLUSTER_LABELS, "namespace", "exported_namespace", "pod"))
# kube-state-metrics may be scraped only once a minute.
_SHORTEST_PHASE_SECONDS = 90
# A pod's name and its container's, as NVIDIA's charts give them to the exporter's DaemonSet.
_NAMED_LIKE_THE_EXPORTER = re.compile(r"/(nvidia-)?dcgm-exporter$|(gpu|dcgm).*-\w{5}/exporter$")


async def exporters_among(piece: Piece, found: list[Labels]) -> set[tuple[str | None, str]]:
    """The namespaces and pods of the exporter itself, which a GPU's series name while it is free.

    `up` has the labels of what was scraped. Where the store lacks it, the GPUs' series must tell.
    """
    renamed = {_target(each) for each in found if each.get("exported_pod")}
    plain = [
        x for x in found if x.get("pod") and not {"exported_pod", "exported_namespace"} & x.keys()
    ]
    unsure = {each.get("instance", "") for each in plain if _target(each) not in renamed}
    scraped = await _scraped_pods(piece, unsure)

    def is_exporter(labels: Labels) -> bool:
        if pods := scraped.get(labels.get("instance")):
            return labels["pod"] in pods
        names = {labels.get(each, "").rpartition("/")[2] for each in ("job", "service")}
        return (
            _target(labels) in renamed
            or workload_of_pod(labels["pod"]).name in names
            or bool(_NAMED_LIKE_THE_EXPORTER.search(f"{labels['pod']}/{labels.get('container')}"))
        )

    return {(each.get("namespace"), each["pod"]) for each in plain if is_exporter(each)}


def _target(labels: Labels) -> tuple[str | None, ...]:
    """Where the owner's labels were renamed, these are the exporter's own."""
    return labels.get("job"), labels.get("namespace"), labels.get("container")


async def _scraped_pods(piece: Piece, instances: Iterable[str]) -> dict[str | None, set[str]]:
    """By each target's address."""
    start, end, _ = piece.steps
    pods: dict[str | None, set[str]] = {}
    for some in matchers_for("instance", instances):
        up = piece.client.select_for_any_owner("up", some, 'pod!=""')
        query = f"group by (instance, pod) (count_over_time({up}[{end - start}s]))"
        for labels, _ in await piece.client.instant(query, end):
            pods.setdefault(labels["instance"], set()).add(labels["pod"])
    return pods


async def seconds_lived(piece: Piece, pods: Collection[PodKey]) -> dict[PodKey, Floats]:
    """For the steps in which a pod was seen finished, the seconds before that. Others have NaN."""
    client, (start, end, _) = piece.client, piece.steps
    if not pods or not await client.held([_PHASE], start, end, of_any_owner=True):
        return {}

    def phases(some: Iterable[PodKey]) -> list[str]:
        matchers = matchers_for("pod", (each.name for each in some))
        return [client.select_for_any_owner(_PHASE, _FINISHED, each) for each in matchers]

    async def was_finished(series: str) -> Table:
        return await piece.ask(
            lambda seconds: (
                f"max by ({_POD}) (max_over_time({series}"
                f"[{window(max(seconds, _SHORTEST_PHASE_SECONDS))}])) > 0"
            )
        )

    async def unfinished(series: str) -> Table:
        # A StatefulSet gives a finished pod's name to a new pod with another uid.
        return await piece.seconds_with(f"min by ({_POD}) (max by ({_POD},uid) ({series})) == 0")

    ended = _by_pod(await all_of(map(was_finished, phases(pods))))
    lived = _by_pod(await all_of(map(unfinished, phases(ended))))
    return {
        pod: np.where(seen > 0, np.nan_to_num(lived.get(pod, 0.0)), np.nan)
        for pod, seen in ended.items()
    }


def _by_pod(tables: list[Table]) -> dict[PodKey, Floats]:
    return {object_of(x, "pod"): row for each in tables for x, row in zip(*each, strict=True)}
