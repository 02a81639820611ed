"""One name for whatever uses a GPU, so that a join on it never meets two."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpu_regime.core.cluster import Workload
from gpu_regime.core.engines import EngineStatus
from gpu_regime.core.snapshot import GpuStatus

SHARED = "(shared)"


class Owner(Struct, frozen=True):
    namespace: str | None
    workload: str | None
    revision: str | None
    engine: str | None
    model: str | None


def owner_of(gpu: GpuStatus) -> Owner:
    return owner_among(users_of(gpu.workloads), gpu.engines)


def users_of(holders: Sequence[Workload]) -> Sequence[Workload]:
    """Where Slurm runs in Kubernetes, its daemon's pod holds every GPU, and the job is the user."""
    return [each for each in holders if each.is_job] or holders


def owner_among(pods: Sequence[Workload], engines: Sequence[EngineStatus]) -> Owner:
    namespace = _agreed(pod.namespace for pod in pods)
    # Where no scheduler names the workload, the engine's name in config does.
    workload = _agreed(pod.name for pod in pods) or _agreed(each.id for each in engines)
    if namespace == SHARED:
        workload = SHARED
    return Owner(
        namespace,
        workload,
        SHARED if workload == SHARED else _agreed(pod.revision for pod in pods),
        _agreed(engine.kind for engine in engines if engine.kind),
        _agreed(engine.model_name for engine in engines if engine.model_name),
    )


def _agreed(values: Iterable[str | None]) -> str | None:
    distinct = set(values)
    return SHARED if len(distinct) > 1 else next(iter(distinct), None)
