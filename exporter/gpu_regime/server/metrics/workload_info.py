"""Who uses each GPU. These labels live here alone, so that other series survive a change of pod."""

from gpu_regime.core.metric_specs import Reading, joinable, of_gpu
from gpu_regime.core.ownership import owner_of
from gpu_regime.core.snapshot import GpuStatus


def _owner(gpu: GpuStatus) -> Reading:
    owner = owner_of(gpu)
    return {(owner.namespace, owner.workload, owner.revision, owner.engine, owner.model): 1}


METRICS = (
    of_gpu(
        "workload_info",
        "Exactly one series for each GPU or MIG instance. A label is (shared) where users differ.",
        joinable,
        _owner,
        ("workload_namespace", "workload", "revision", "engine", "model"),
    ),
    of_gpu(
        "pod_info",
        "Each pod that holds the GPU or MIG instance.",
        joinable,
        lambda gpu: {(pod.namespace, pod.pod, pod.image): 1 for pod in gpu.workloads},
        ("workload_namespace", "workload_pod", "image"),
    ),
)
