"""What Kubernetes adds to the picture."""

from msgspec import Struct

from gpu_regime.records.engines import EngineTarget, Role
from gpu_regime.records.gpus import GpuSelector
from gpu_regime.records.scalars import HttpUrl, Section

# Each slot is a Lease, and a node that wants one lists them all.
MOST_CONCURRENT_TESTS = 100


class KubernetesSettings(Section, frozen=True):
    enabled: bool = False
    node_name: str | None = None  # default: $NODE_NAME
    namespace: str | None = None  # for Leases; default: $POD_NAMESPACE, or the ServiceAccount's
    api_server: HttpUrl | None = None  # default: the in-cluster address
    service_account_dir: str = "/var/run/secrets/kubernetes.io/serviceaccount"
    pod_resources_socket: str | None = "/var/lib/kubelet/pod-resources/kubelet.sock"
    discover_engines: bool = True
    discover_dcgm: bool = True
    max_concurrent_tests: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.max_concurrent_tests <= MOST_CONCURRENT_TESTS:
            raise ValueError(
                f"max_concurrent_tests is {self.max_concurrent_tests} "
                f"and must be from 1 to {MOST_CONCURRENT_TESTS}"
            )


class Workload(Struct, frozen=True):
    """One pod's hold on some of this node's GPUs."""

    namespace: str
    pod: str
    gpus: tuple[GpuSelector, ...]
    name: str | None = None  # the top owner; None while the API server has not told us
    revision: str | None = None
    image: str | None = None
    role: Role | None = None
    threshold_ratio: float | None = None
    allows_clock_test: bool = True


class ClusterView(Struct, frozen=True):
    workloads: tuple[Workload, ...] = ()
    engines: tuple[EngineTarget, ...] = ()
    dcgm_url: str | None = None
    source_faults: dict[str, str | None] = {}  # kubelet, apiserver; None if up, absent if new
    gpus_expected: int | None = None
    driver_work: str | None = None  # why NVML must be let go, as the node's labels tell
    restore_pending: frozenset[str] = frozenset()  # UUIDs with a lock on record in the cluster
