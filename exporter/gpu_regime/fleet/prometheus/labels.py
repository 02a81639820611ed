"""What the names and labels of stored series say, and small pieces of PromQL."""

import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpu_regime.collectors.dcgm.series import DcgmGpu, gpu_of
from gpu_regime.core.signals import SIGNAL_OF_DCGM_NAME

CLUSTER_LABELS = (
    "cluster",
    "cluster_name",
    "k8s_cluster",
    "k8s_cluster_name",
    "kubernetes_cluster",
    "cluster_id",
)
# A pod's namespace and name, as the Prometheus Operator, the older Prometheus chart and the
# OpenTelemetry collector write them. Behind a collector, the first pair is the collector's own.
_POD_LABELS = (
    ("exported_namespace", "exported_pod"),
    ("namespace", "pod"),
    ("namespace", "pod_name"),
    ("kubernetes_namespace", "kubernetes_pod_name"),
    ("k8s_namespace_name", "k8s_pod_name"),
)
# Every label by which dcgm-exporter's series may name the owner of a GPU.
OWNER_LABELS = (
    "hpc_job",
    *(
        prefix + name
        for prefix in ("", "exported_")
        for name in ("namespace", "pod", "container", "pod_namespace", "pod_name", "container_name")
    ),
)
NODE_LABELS = ("node", "kubernetes_node", "instance")
# Every GPU that can be judged has a signal of one of these rows, and the first that the server
# holds stands for its row. A MIG instance has none of the first row.
_SIGNS = (("gpu_busy_ratio", "memory_busy_ratio"), ("graphics", "sm_active", "dram", "tensor"))
# So that a request which has a list of values twice stays under the 8 KB that proxies allow.
_LONGEST_LIST = 3000

# Whether a value can stand in a regular expression as it is.
is_plain = re.compile(r"[\w.:-]{1,253}", re.ASCII).fullmatch


class PodKey(NamedTuple):
    cluster: str | None
    namespace: str
    name: str


def cluster_of(labels: Mapping[str, str]) -> str | None:
    return next((labels[name] for name in CLUSTER_LABELS if labels.get(name)), None)


def pod_of(labels: Mapping[str, str]) -> PodKey | None:
    for namespace, pod in _POD_LABELS:
        if labels.get(pod):
            # Only the labels that clash with the target's are renamed, and that may be this alone.
            space = labels.get("exported_namespace") or labels.get(namespace)
            space = space or labels.get("namespace", "")
            return PodKey(cluster_of(labels), space, labels[pod])
    return None


def names_of(signal: str, held: Iterable[str]) -> list[str]:
    """DCGM's names for a signal, among those that the server holds."""
    return sorted(x for x in held if (of := SIGNAL_OF_DCGM_NAME.get(x)) and of.name == signal)


def signs_among(held: set[str]) -> list[str]:
    """The fewest of dcgm-exporter's metrics that show every GPU."""
    rows = ([names_of(signal, held) for signal in row] for row in _SIGNS)
    return [name for row in rows for name in next(filter(None, row), list[str]())]


def located(labels: Mapping[str, str]) -> DcgmGpu | None:
    """The GPU of a series, with its node's name and a UUID even where the labels lack them."""
    if (gpu := gpu_of(labels)) is None:
        return None
    node = gpu.node or next(filter(None, map(labels.get, NODE_LABELS)), None)
    return gpu._replace(node=node, uuid=gpu.uuid or f"{node}/{gpu.number}")


def matchers_for(label: str, values: Iterable[str]) -> list[str]:
    """Matchers that between them select each of the values that is plain."""
    words = " ".join(sorted(set(filter(is_plain, values))))
    lists = textwrap.wrap(words, _LONGEST_LIST, break_on_hyphens=False)
    return [f'{label}=~"{each.replace(" ", "|")}"' for each in lists]


def duration(seconds: float) -> str:
    return f"{round(seconds * 1000)}ms"
