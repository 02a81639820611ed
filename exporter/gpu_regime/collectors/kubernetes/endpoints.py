"""The engines that a pod with GPUs may run or belong to, and where they may serve metrics.

The host is always the IP in a pod's status. The pods of a LeaderWorkerSet's group are one engine,
of which only the leader serves metrics.
"""

import ipaddress
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpu_regime.collectors.kubernetes.known_pod import LLM_D_ROLE, KnownPod, gpu_containers
from gpu_regime.collectors.kubernetes.objects import OBJECT_NAME, Container, Pod, PodKey
from gpu_regime.core.engines import EngineTarget

MOST_PORTS_PROBED = 8
# HTTP sent to a training job's rendezvous or to a KV transfer port can upset the job. These are
# the defaults of SSH, Ray's GCS and client, Kubeflow's PyTorchJob, torchrun and torch.distributed.
_NOT_HTTP_PORTS = frozenset({22, 6379, 10001, 23456, 29400, 29500})
_NOT_HTTP_NAMES = re.compile(
    r"grpc|ssh|nccl|nixl|ucx|zmq|gcs|rdzv|rendezvous|c10d|dist|job-port|bootstrap|side-?channel"
)
# An engine on several nodes has such ports too.
_RENDEZVOUS_FLAG = re.compile(
    r"--(?:master.port|main.process.port|rdzv.endpoint|dist.init.addr|nccl.port"
    r"""|data.parallel.rpc.port)[\s="']++(?:[^\s:]{0,300}+:)?(\d{1,5})\b"""
)
# Reading trtllm-serve's /metrics empties a queue, so no other path is tried on it.
_TRTLLM_PATH = "/prometheus/metrics"
# llm-d names the port of each data-parallel rank rank0, rank1, ... or vllm-rank0, ...
_RANK_PORT_NAME = re.compile(r"(?:.*-)?rank-?(\d+)", re.ASCII)
# Every worker of a group reads the same page, which takes the leader's API server time to render.
# Together they aim for this rate, but decode cannot be judged on scrapes further apart than the
# longest pause. With the limit on workers, a leader never gets more than 8 scrapes a second.
LEADER_SCRAPES_PER_SECOND = 2.0
LONGEST_WORKER_PAUSE_SECONDS = 3.0
MOST_WORKERS = 24
MOST_RANK_PORTS = 16
_HEADLESS = re.compile(r"--headless\b")
_NO_PORT = "declares no metrics port: declare it, or annotate the pod with gpu-regime/port"
# With any of these flags, each pod runs vLLM API servers that report only that pod's ranks.
_OWN_API_SERVERS = re.compile(r"--data.parallel.(?:hybrid.lb|external.lb|multi.port|rank\b)")

# By name, each leader of a worker here, or why it is missing. Absent until the API server answers.
Leaders = Mapping[PodKey, KnownPod | str]


class LeaderGroup(NamedTuple):
    size: int  # in pods, with the leader
    position: int  # of this pod; the leader's is 0
    leader: PodKey


def group_of(pod: Pod) -> LeaderGroup | None:
    """None unless the pod shares one engine with other pods."""
    meta = pod.metadata
    counts = meta.annotations.group_size, pod.lws_label("worker-index")
    if not pod.lws_label("name") or not all(re.fullmatch(r"[0-9]{1,6}", each) for each in counts):
        return None
    if any(map(_rank_ports, pod.spec.containers)) or _OWN_API_SERVERS.search(pod.command_line):
        return None
    size, index = map(int, counts)
    # A worker is named for its leader. Older releases of LeaderWorkerSet lack the annotation.
    leader = meta.annotations.leader_name or meta.name.rpartition("-")[0] if index else meta.name
    if size < 2 or not OBJECT_NAME.fullmatch(leader):
        return None
    return LeaderGroup(size, index, (meta.namespace, leader))


def engine_targets(
    known: KnownPod, gpus: Mapping[str, tuple[str, ...]], leaders: Leaders
) -> list[EngineTarget]:
    """`gpus` is by container. A target has either addresses, or a fault that says why not."""
    pod = known.pod
    holders = [each for each in pod.containers if each.name in gpus]
    if origin_of(pod) is None or not known.scrape or not holders:
        return []
    group = group_of(pod)
    if not group:  # The container that declares the annotated port is the engine's.
        holders = [x for x in holders if known.port in http_ports([x])] or holders
    whole_pod = EngineTarget(
        id=f"{pod.metadata.namespace}/{pod.metadata.name}",
        urls=_urls(known, holders),
        gpus=tuple(dict.fromkeys(gpu for each in holders for gpu in gpus[each.name])),
        model=known.model,
        threshold_ratio=known.threshold_ratio,
        role=known.role,
        # Only model servers have llm-d's label, so one that does not answer is reported.
        tentative=known.port is None and not pod.label(LLM_D_ROLE),
    )
    targets = [whole_pod]
    if group:
        leader = leaders.get(group.leader)
        if known.is_engine or (isinstance(leader, KnownPod) and leader.is_engine):
            targets = [_in_group(whole_pod, pod, group, leader)]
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
            urls = _urls(known, [holder], only_theirs=True)
            target = replace(target, id=f"{target.id}/{holder.name}", urls=urls, gpus=held)
        ports = _rank_ports(holder)[:MOST_RANK_PORTS] if known.is_engine else []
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
                urls = (f"{origin_of(known.pod)}:{port}{known.path}",)
                share = held[rank * each : (rank + 1) * each]
                yield replace(target, id=f"{target.id}/rank{rank}", urls=urls, gpus=share)


def _in_group(
    own: EngineTarget, pod: Pod, group: LeaderGroup, leader: KnownPod | str | None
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
    if isinstance(leader, KnownPod) and leader.pod.lws_label("name") != pod.lws_label("name"):
        leader = "is in another LeaderWorkerSet"
    if isinstance(leader, str):
        fault = f"its leader is missing: pod {group.leader[1]} {leader}"
        return replace(own, urls=(), fault=fault, tentative=False)
    if leader is None or origin_of(leader.pod) is None or not leader.scrape:
        return own
    serving, workers = gpu_containers(leader.pod), group.size - 1
    urls = own.urls + _urls(leader, serving)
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


def _urls(
    known: KnownPod, serving: Sequence[Container], *, only_theirs: bool = False
) -> tuple[str, ...]:
    """Best first. Unless `only_theirs`, the pod's other ports follow those of `serving`.

    A pod that shows no sign of being an engine is asked only at a port that it offers to scrapers.
    """
    origin = origin_of(known.pod)
    if origin is None:
        return ()
    is_trtllm = any("trtllm-serve" in each.command_line for each in serving)
    path = known.path or (_TRTLLM_PATH if is_trtllm else "")
    if known.port is not None:
        return (f"{origin}:{known.port}{path}",)
    ports = http_ports(serving if only_theirs else [*serving, *known.pod.spec.containers])
    urls = [f"{origin}:{port}{path}" for port in ports if known.is_engine]
    if known.hinted_port and (known.hinted_port in ports or not only_theirs):
        urls.insert(0, f"{origin}:{known.hinted_port}{path or known.hinted_path}")
    return tuple(dict.fromkeys(urls))[:MOST_PORTS_PROBED]


def origin_of(pod: Pod) -> str | None:
    """Only while the pod runs: afterwards another pod may get its address."""
    if pod.status.phase != "Running" or "%" in pod.status.pod_ip:
        return None
    try:
        address = ipaddress.ip_address(pod.status.pod_ip)
    except ValueError:
        return None
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_link_local or address.is_multicast or address.is_unspecified:
        return None
    return f"http://[{address}]" if address.version == 6 else f"http://{address}"


def http_ports(containers: Iterable[Container]) -> list[int]:
    return [
        port.container_port
        for container in containers
        for port in sorted(container.ports, key=lambda each: "metrics" not in each.name)
        if port.protocol == "TCP"
        and port.container_port not in _NOT_HTTP_PORTS
        and not _NOT_HTTP_NAMES.search(port.name)
        and port.container_port not in map(int, _RENDEZVOUS_FLAG.findall(container.command_line))
    ]


def _rank_ports(container: Container) -> list[int]:
    """In the order of their ranks. Empty unless the container serves several ranks."""
    usable = http_ports([container])
    by_rank = {
        int(match[1]): port.container_port
        for port in container.ports
        if port.container_port in usable and (match := _RANK_PORT_NAME.fullmatch(port.name))
    }
    return [by_rank[rank] for rank in sorted(by_rank)] if len(by_rank) > 1 else []
