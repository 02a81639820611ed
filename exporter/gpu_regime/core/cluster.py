"""Who holds a node's GPUs, as Kubernetes or Slurm tells, and the settings for asking them."""

from enum import StrEnum

from msgspec import Struct

from gpu_regime.core.engines import EngineTarget, Role
from gpu_regime.core.gpus import GpuSelector
from gpu_regime.core.scalars import HttpUrl, Section

# Each slot is a Lease, and a node that wants one lists them all.
MOST_CONCURRENT_TESTS = 100
JOB_NAMESPACE = "slurm"
# Each owner is a series. This many can share a GPU under MPS, with one percent each.
MOST_OWNERS_OF_A_GPU = 100


class KubernetesSettings(Section, frozen=True):
    enabled: bool = False
    node_name: str | None = None  # default: $NODE_NAME
    namespace: str | None = None  # for Leases; default: $POD_NAMESPACE, or the ServiceAccount's
    api_server: HttpUrl | None = None  # default: the in-cluster address
    service_account_dir: str = "/var/run/secrets/kubernetes.io/serviceaccount"
    pod_resources_socket: str | None = "/var/lib/kubelet/pod-resources/kubelet.sock"
    read_pods: bool = True
    discover_engines: bool = True
    discover_dcgm: bool = True
    max_concurrent_tests: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.max_concurrent_tests <= MOST_CONCURRENT_TESTS:
            raise ValueError(
                f"max_concurrent_tests is {self.max_concurrent_tests} "
                f"and must be from 1 to {MOST_CONCURRENT_TESTS}"
            )

    @property
    def sources(self) -> tuple[str, ...]:
        return ("apiserver", "kubelet") if self.pod_resources_socket else ("apiserver",)


class SlurmSettings(Section, frozen=True):
    job_mapping_dir: str | None = None  # dcgm-exporter's --hpc-job-mapping-dir


class OperatorMode(StrEnum):
    """The GPU Operator's ways to give a pod the driver, other than a RuntimeClass."""

    NRI = "nri"
    DRA = "dra"


class Workload(Struct, frozen=True):
    """A pod or a Slurm job, and those of this node's GPUs that it holds."""

    namespace: str
    pod: str
    gpus: tuple[GpuSelector, ...]
    name: str | None = None  # the top owner; None while the API server has not told us
    revision: str | None = None
    image: str | None = None
    role: Role | None = None
    threshold_ratio: float | None = None
    allows_clock_test: bool = True
    is_job: bool = False  # `pod` and `name` are then the job's id


def job_workload(job_id: str, gpus: tuple[GpuSelector, ...]) -> Workload:
    return Workload(JOB_NAMESPACE, job_id, gpus, name=job_id, is_job=True)


class ClusterView(Struct, frozen=True):
    workloads: tuple[Workload, ...] = ()
    engines: tuple[EngineTarget, ...] = ()
    dcgm_url: str | None = None
    source_faults: dict[str, str | None] = {}  # kubelet, apiserver; None if up, absent if new
    gpus_expected: int | None = None
    driver_work: str | None = None  # why NVML must be let go, as the node's labels tell
    restore_pending: frozenset[str] = frozenset()  # UUIDs with a lock on record in the cluster
    operator_mode: OperatorMode | None = None
