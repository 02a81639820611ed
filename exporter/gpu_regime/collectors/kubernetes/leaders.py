"""LeaderWorkerSet groups: one engine on several pods, of which only the leader serves metrics."""

import asyncio
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from gpu_regime.collectors.kubernetes.addresses import rank_ports
from gpu_regime.collectors.kubernetes.annotations import KnownPod, read_pod
from gpu_regime.collectors.kubernetes.api_server import Api
from gpu_regime.collectors.kubernetes.mirror import Mirror
from gpu_regime.collectors.kubernetes.objects import OBJECT_NAME, Pod, PodKey
from gpu_regime.system.clock import Clock
from gpu_regime.system.supervision import supervise

# With any of these flags, each pod runs vLLM API servers that report only that pod's ranks.
_OWN_API_SERVERS = re.compile(r"--data.parallel.(?:hybrid.lb|external.lb|multi.port|rank\b)")


class LeaderGroup(NamedTuple):
    size: int  # in pods, with the leader
    position: int  # of this pod; the leader's is 0
    leader: PodKey


class LeaderLookup(NamedTuple):
    """What the API server has said of a leader. Both are None until it has answered."""

    known: KnownPod | None = None
    fault: str | None = None


def group_of(pod: Pod) -> LeaderGroup | None:
    """None unless the pod shares one engine with other pods."""
    meta = pod.metadata
    size, index = _count(meta.annotations.group_size), _count(meta.labels.leader_worker_index)
    if not meta.labels.leader_worker_set or size is None or index is None or size < 2:
        return None
    if any(map(rank_ports, pod.spec.containers)) or _OWN_API_SERVERS.search(pod.command_line):
        return None
    # A worker is named for its leader. Older releases of LeaderWorkerSet lack the annotation.
    leader = meta.annotations.leader_name or meta.name.rpartition("-")[0] if index else meta.name
    if not OBJECT_NAME.fullmatch(leader):
        return None
    return LeaderGroup(size, index, (meta.namespace, leader))


def _count(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,6}", text) else None


class Leaders:
    """Watches the leader of each worker on this node, by name and in the worker's namespace."""

    def __init__(self, api: Api, clock: Clock, changed: Callable[[], None]) -> None:
        self._api, self._clock, self._changed = api, clock, changed
        self._watches: dict[PodKey, tuple[Mirror[Pod], asyncio.Task[None]]] = {}

    def look_up(self, leaders: Collection[PodKey]) -> dict[PodKey, LeaderLookup]:
        """Starts to watch those that are new, and stops watching all others."""
        for key in self._watches.keys() - leaders:
            self._watches.pop(key)[1].cancel()
        for namespace, name in leaders - self._watches.keys():
            paths, selector = [f"/api/v1/namespaces/{namespace}/pods"], f"metadata.name={name}"
            mirror = Mirror(self._api, self._clock, Pod, paths, selector, self._changed)
            self._watches[namespace, name] = mirror, supervise("leader", mirror.run, self._clock)
        return {key: _lookup(mirror) for key, (mirror, _) in self._watches.items()}


def _lookup(mirror: Mirror[Pod]) -> LeaderLookup:
    pod = mirror.only()
    if pod and not pod.finished:
        return LeaderLookup(read_pod(pod))
    if mirror.current:
        return LeaderLookup(fault="is gone (check the events of its LeaderWorkerSet)")
    return LeaderLookup(fault=mirror.fault and f"cannot be looked up ({mirror.fault})")
