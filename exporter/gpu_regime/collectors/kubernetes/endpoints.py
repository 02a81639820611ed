"""The engines that a pod with GPUs may run or belong to."""

import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpu_regime.collectors.kubernetes import addresses
from gpu_regime.collectors.kubernetes.annotations import KnownPod
from gpu_regime.collectors.kubernetes.leaders import LeaderGroup, LeaderLookup, group_of
from gpu_regime.collectors.kubernetes.objects import Container, Pod, PodKey
from gpu_regime.collectors.kubernetes.signs import gpu_containers
from gpu_regime.core.engines import EngineTarget

# Every worker of a group reads the same page, which takes the leader's API server time to render.
# Together they aim for this rate, but decode cannot be judged on scrapes further apart than the
# longest pause. With the limit on workers, a leader never gets more than 8 scrapes a second.
LEADER_SCRAPES_PER_SECOND = 2.0
LONGEST_WORKER_PAUSE_SECONDS = 3.0
MOST_WORKERS = 24
MOST_RANK_PORTS = 16
_HEADLESS = re.compile(r"--headless\b")
_NO_PORT = "declares no metrics port: declare it, or annotate the pod with gpu-regime/port"


def engine_targets(
    known: KnownPod, gpus: Mapping[str, tuple[str, ...]], leaders: Mapping[PodKey, LeaderLookup]
) -> list[EngineTarget]:
    """`gpus` is by container. A target has either addresses, or a fault that says why not."""
    pod = known.pod
    holders = [each for each in pod.containers if each.name in gpus]
    if addresses.origin_of(pod) is None or not known.scrape or not holders:
        return []
    group = group_of(pod)
    if not group:  # The container that declares the annotated port is the engine's.
        holders = [x for x in holders if known.port in addresses.http_ports([x])] or holders
    whole_pod = EngineTarget(
        id=f"{pod.metadata.namespace}/{pod.metadata.name}",
        urls=addresses.engine_urls(known, holders),
        gpus=tuple(dict.fromkeys(gpu for each in holders for gpu in gpus[each.name])),
        model=known.model,
        threshold_ratio=known.threshold_ratio,
        role=known.role,
        # Only model servers have llm-d's label, so one that does not answer is reported.
        tentative=known.port is None and not pod.metadata.labels.llm_d_role,
    )
    targets = [whole_pod]
    if group:
        lookup = leaders.get(group.leader, LeaderLookup())
        if known.is_engine or (lookup.known and lookup.known.is_engine):
            targets = [_in_group(whole_pod, pod, group, lookup)]
    elif known.port is None:
        targets = list(_by_container(whole_pod, known, holders, gpus))
    if found := [each for each in targets if each.urls or each.fault]:
        return found
    waits_for_leader = group and group.position
    if whole_pod.tentative or waits_for_leader:
        return []
    return [replace(whole_pod, urls=(), fault=f"its pod {_NO_PORT}")]


def _by_container(
    whole_pod: EngineTarget,
    known: KnownPod,
    holders: list[Container],
    gpus: Mapping[str, tuple[str, ...]],
) -> Iterator[EngineTarget]:
    for holder in holders:
        target, held = whole_pod, gpus[holder.name]
        if len(holders) > 1:
            urls = addresses.engine_urls(known, [holder], only_theirs=True)
            target = replace(target, id=f"{target.id}/{holder.name}", urls=urls, gpus=held)
        ports = addresses.rank_ports(holder)[:MOST_RANK_PORTS] if known.is_engine else []
        if not ports:
            yield target
        elif len(held) % len(ports):
            # Some of these ports are unused, or ranks span pods. Which GPU is whose is not known.
            fault = (
                f"its pod has {len(held)} GPU(s) and {len(ports)} rank ports, which do not divide: "
                "declare only the ports in use, or annotate the pod with gpu-regime/port"
            )
            yield replace(target, urls=(), fault=fault, tentative=False)
        else:
            # vLLM gives its local ranks the container's GPUs in order, in equal parts.
            each = len(held) // len(ports)
            for rank, port in enumerate(ports):
                urls = (f"{addresses.origin_of(known.pod)}:{port}{known.path}",)
                share = held[rank * each : (rank + 1) * each]
                yield replace(target, id=f"{target.id}/rank{rank}", urls=urls, gpus=share)


def _in_group(
    own: EngineTarget, pod: Pod, group: LeaderGroup, lookup: LeaderLookup
) -> EngineTarget:
    """The pods of a group are taken to hold equally many GPUs, but for a leader that has none."""
    own = replace(own, gpus_elsewhere=len(own.gpus) * (group.size - 1))
    if group.position == 0:
        return own
    if _HEADLESS.search(pod.command_line):
        own = replace(own, urls=())
    if group.position > MOST_WORKERS:
        fault = (
            f"only the first {MOST_WORKERS} workers of a group read their leader's metrics: "
            "if this one only decodes, annotate it with gpu-regime/role and gpu-regime/scrape"
        )
        return replace(own, urls=(), fault=fault)
    leader, missing = lookup
    our_set = pod.metadata.labels.leader_worker_set
    if leader and leader.pod.metadata.labels.leader_worker_set != our_set:
        missing = "is in another LeaderWorkerSet"
    if missing:
        fault = f"its leader is missing: pod {group.leader[1]} {missing}"
        return replace(own, urls=(), fault=fault, tentative=False)
    if leader is None or addresses.origin_of(leader.pod) is None or not leader.scrape:
        return own
    serving, workers = gpu_containers(leader.pod), group.size - 1
    urls = own.urls + addresses.engine_urls(leader, serving)
    threshold = leader.threshold_ratio if own.threshold_ratio is None else own.threshold_ratio
    return replace(
        own,
        urls=urls,
        fault=None if urls else f"its leader {_NO_PORT}",
        tentative=own.tentative and leader.port is None,
        model=own.model or leader.model,
        role=own.role or leader.role,
        threshold_ratio=threshold,
        gpus_elsewhere=len(own.gpus) * (workers if serving else workers - 1),
        leader_urls=len(urls) - len(own.urls) if serving or group.position > 1 else 0,
        scrape_seconds=min(workers / LEADER_SCRAPES_PER_SECOND, LONGEST_WORKER_PAUSE_SECONDS),
    )
