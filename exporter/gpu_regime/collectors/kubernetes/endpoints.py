"""The engines that a pod with GPUs may run or belong to."""

import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpu_regime.collectors.kubernetes.addresses import (
    engine_urls,
    http_ports,
    origin_of,
    rank_ports,
)
from gpu_regime.collectors.kubernetes.annotations import PodOptions, read_options
from gpu_regime.collectors.kubernetes.leaders import (
    LeaderGroup,
    LeaderLookup,
    gpu_containers,
    group_of,
    has_flag,
)
from gpu_regime.collectors.kubernetes.objects import Container, Pod, PodKey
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
    pod: Pod,
    options: PodOptions,
    gpus: Mapping[str, tuple[str, ...]],
    leaders: Mapping[PodKey, LeaderLookup],
) -> list[EngineTarget]:
    """`gpus` is by container. A target has either addresses, or a fault that says why not."""
    holders = [each for each in pod.containers if each.name in gpus]
    if origin_of(pod) is None or not options.scrape or not holders:
        return []
    whole_pod = EngineTarget(
        id=f"{pod.metadata.namespace}/{pod.metadata.name}",
        urls=engine_urls(pod, options, holders),
        gpus=tuple(dict.fromkeys(gpu for each in holders for gpu in gpus[each.name])),
        model=options.model,
        threshold_ratio=options.threshold_ratio,
        role=options.role,
        # Only model servers have llm-d's label, so one that does not answer is reported.
        tentative=options.port is None and not pod.metadata.labels.llm_d_role,
    )
    if group := group_of(pod):
        lookup = leaders.get(group.leader, LeaderLookup())
        serves = options.is_engine or (lookup.pod and read_options(lookup.pod).is_engine)
        targets = [_in_group(whole_pod, pod, group, lookup) if serves else whole_pod]
    elif options.port is not None:
        serving = [each for each in holders if options.port in http_ports([each])] or holders
        held = dict.fromkeys(gpu for each in serving for gpu in gpus[each.name])
        targets = [replace(whole_pod, gpus=tuple(held))]
    else:
        targets = list(_by_container(whole_pod, pod, options, holders, gpus))
    if found := [each for each in targets if each.urls or each.fault]:
        return found
    waits_for_leader = group and group.position
    if whole_pod.tentative or waits_for_leader:
        return []
    return [replace(whole_pod, urls=(), fault=f"its pod {_NO_PORT}")]


def _by_container(
    whole_pod: EngineTarget,
    pod: Pod,
    options: PodOptions,
    holders: list[Container],
    gpus: Mapping[str, tuple[str, ...]],
) -> Iterator[EngineTarget]:
    for holder in holders:
        target, held = whole_pod, gpus[holder.name]
        if len(holders) > 1:
            urls = engine_urls(pod, options, [holder], only_theirs=True)
            target = replace(target, id=f"{target.id}/{holder.name}", urls=urls, gpus=held)
        ports = rank_ports(holder)[:MOST_RANK_PORTS] if options.is_engine else []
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
                yield replace(
                    target,
                    id=f"{target.id}/rank{rank}",
                    urls=(f"{origin_of(pod)}:{port}{options.path}",),
                    gpus=held[rank * each : (rank + 1) * each],
                )


def _in_group(
    own: EngineTarget, pod: Pod, group: LeaderGroup, lookup: LeaderLookup
) -> EngineTarget:
    """The pods of a group are taken to hold equally many GPUs, but for a leader that has none."""
    own = replace(own, gpus_elsewhere=len(own.gpus) * (group.size - 1))
    if group.position == 0:
        return own
    if has_flag(pod, _HEADLESS):
        own = replace(own, urls=())
    leader, subject = lookup.pod, f"pod {group.leader[1]}"
    if group.position > MOST_WORKERS:
        fault = (
            f"only the first {MOST_WORKERS} workers of a group read their leader's metrics: "
            "if this one only decodes, annotate it with gpu-regime/role and gpu-regime/scrape"
        )
        return replace(own, urls=(), fault=fault)
    if leader and leader.metadata.labels.leader_worker_set != pod.metadata.labels.leader_worker_set:
        lookup, leader = LeaderLookup(fault="is in another LeaderWorkerSet"), None
    if lookup.fault:
        fault = f"its leader is missing: {subject} {lookup.fault}"
        return replace(own, urls=(), fault=fault, tentative=False)
    if leader is None or origin_of(leader) is None:
        return own
    theirs, serving = read_options(leader), gpu_containers(leader)
    if not theirs.scrape:
        return own
    urls = own.urls + engine_urls(leader, theirs, serving)
    workers = group.size - 1
    return replace(
        own,
        urls=urls,
        fault=None if urls else f"its leader {_NO_PORT}",
        tentative=own.tentative and theirs.port is None,
        model=own.model or theirs.model,
        role=own.role or theirs.role,
        threshold_ratio=(
            theirs.threshold_ratio if own.threshold_ratio is None else own.threshold_ratio
        ),
        gpus_elsewhere=len(own.gpus) * (workers if serving else workers - 1),
        leader_urls=len(urls) - len(own.urls) if serving or group.position > 1 else 0,
        scrape_seconds=min(workers / LEADER_SCRAPES_PER_SECOND, LONGEST_WORKER_PAUSE_SECONDS),
    )
