"""LeaderWorkerSet groups: one engine on several pods, of which only the leader serves metrics."""

import asyncio
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpu_regime.collectors.kubernetes.addresses import rank_ports
from gpu_regime.collectors.kubernetes.api_server import Api
from gpu_regime.collectors.kubernetes.mirror import Mirror
from gpu_regime.collectors.kubernetes.objects import OBJECT_NAME, Container, Pod, PodKey
from gpu_regime.collectors.kubernetes.signs import command_of
from gpu_regime.system.clock import Clock

# With any of these flags, each pod runs vLLM API servers that report only that pod's ranks.
_OWN_API_SERVERS = re.compile(r"--data.parallel.(?:hybrid.lb|external.lb|multi.port|rank\b)")
_GPU_RESOURCE = re.compile(r"gpu|/mig-")


class LeaderGroup(NamedTuple):
    size: int  # in pods, with the leader
    position: int  # of this pod; the leader's is 0
    leader: PodKey


class LeaderLookup(NamedTuple):
    """What the API server has said of a leader. Both are None until it has answered."""

    pod: Pod | None = None
    fault: str | None = None


def group_of(pod: Pod) -> LeaderGroup | None:
    """None unless the pod shares one engine with other pods."""
    meta = pod.metadata
    size, index = _count(meta.annotations.group_size), _count(meta.labels.leader_worker_index)
    if not meta.labels.leader_worker_set or size is None or index is None or size < 2:
        return None
    if any(rank_ports(each) for each in pod.spec.containers) or has_flag(pod, _OWN_API_SERVERS):
        return None
    # A worker is named for its leader. Older releases of LeaderWorkerSet lack the annotation.
    leader = meta.annotations.leader_name or meta.name.rpartition("-")[0] if index else meta.name
    return (
        LeaderGroup(size, index, (meta.namespace, leader))
        if OBJECT_NAME.fullmatch(leader)
        else None
    )


def has_flag(pod: Pod, flag: re.Pattern[str]) -> bool:
    return flag.search(command_of(pod.containers)) is not None


def gpu_containers(pod: Pod) -> list[Container]:
    """By what they request, since the kubelet of another node cannot be asked."""
    return [
        each
        for each in pod.spec.containers
        if each.resources.claims or any(map(_GPU_RESOURCE.search, each.resources.limits))
    ]


def _count(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,6}", text) else None


class Leaders:
    """Watches the leader of each worker on this node, by name and in the worker's namespace."""

    def __init__(self, api: Api, clock: Clock, changed: Callable[[], None]) -> None:
        self._api = api
        self._clock = clock
        self._changed = changed
        self._mirrors: dict[PodKey, Mirror[Pod]] = {}
        self._mirrors_changed = asyncio.Event()

    def look_up(self, leaders: Iterable[PodKey]) -> dict[PodKey, LeaderLookup]:
        """Starts to watch those that are new, and stops watching all others."""
        self._mirrors = {key: self._mirrors.get(key) or self._mirror(*key) for key in leaders}
        self._mirrors_changed.set()
        return {key: _lookup(mirror) for key, mirror in self._mirrors.items()}

    async def run(self) -> None:
        running: dict[Mirror[Pod], asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._mirrors_changed.clear()
                wanted = set(self._mirrors.values())
                for mirror in running.keys() - wanted:
                    running.pop(mirror).cancel()
                for mirror in wanted - running.keys():
                    running[mirror] = tasks.create_task(mirror.run())
                await self._mirrors_changed.wait()

    def _mirror(self, namespace: str, name: str) -> Mirror[Pod]:
        paths = [f"/api/v1/namespaces/{namespace}/pods"]
        return Mirror(self._api, self._clock, Pod, paths, f"metadata.name={name}", self._changed)


def _lookup(mirror: Mirror[Pod]) -> LeaderLookup:
    pod = mirror.only()
    if pod and not pod.finished:
        return LeaderLookup(pod)
    if mirror.current:
        return LeaderLookup(fault="is gone (check the events of its LeaderWorkerSet)")
    return LeaderLookup(fault=mirror.fault and f"cannot be looked up ({mirror.fault})")
