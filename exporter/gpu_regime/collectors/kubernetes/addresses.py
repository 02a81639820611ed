"""Where a pod may serve metrics. The host is always the IP in the pod's status."""

import ipaddress
import re
from collections.abc import Iterable, Sequence

from gpu_regime.collectors.kubernetes.annotations import KnownPod
from gpu_regime.collectors.kubernetes.objects import Container, Pod, Port

MOST_PORTS_PROBED = 8
DCGM_EXPORTER_PORT = 9400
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


def engine_urls(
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


def rank_ports(container: Container) -> list[int]:
    """In the order of their ranks. Empty unless the container serves several ranks."""
    by_rank = {
        int(match[1]): port.container_port
        for port in container.ports
        if _may_be_http(port) and (match := _RANK_PORT_NAME.fullmatch(port.name))
    }
    return [by_rank[rank] for rank in sorted(by_rank)] if len(by_rank) > 1 else []


def dcgm_url(pods: Iterable[Pod]) -> str | None:
    for pod in sorted(filter(_is_dcgm_exporter, pods), key=lambda each: each.metadata.name):
        if origin := origin_of(pod):
            ports = http_ports(pod.spec.containers)
            usual = DCGM_EXPORTER_PORT in ports or not ports
            return f"{origin}:{DCGM_EXPORTER_PORT if usual else ports[0]}/metrics"
    return None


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
        if _may_be_http(port)
        and port.container_port not in map(int, _RENDEZVOUS_FLAG.findall(container.command_line))
    ]


def _may_be_http(port: Port) -> bool:
    return (
        port.protocol == "TCP"
        and port.container_port not in _NOT_HTTP_PORTS
        and not _NOT_HTTP_NAMES.search(port.name)
    )


def _is_dcgm_exporter(pod: Pod) -> bool:
    """A tenant could copy its labels, so we also ask for a host path, which Pod Security denies."""
    labels = pod.metadata.labels
    return (
        "dcgm-exporter" in f"{labels.app} {labels.app_name}"
        and pod.in_daemon_set
        and any(volume.host_path is not None for volume in pod.spec.volumes)
    )
