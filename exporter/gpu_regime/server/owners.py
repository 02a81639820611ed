"""Who owns each GPU, from Kubernetes, Slurm and the labels on dcgm-exporter's page."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import structs

from gpu_regime.clock_test.records import Permit
from gpu_regime.collectors.dcgm.series import DcgmOwner, GpuOwners, workload_of
from gpu_regime.core.cluster import ClusterView
from gpu_regime.core.gpus import Gpu, GpuSelector
from gpu_regime.core.settings import Settings
from gpu_regime.server.protocols import OwnerSource
from gpu_regime.system.clock import Clock
from gpu_regime.system.supervision import cancel, supervise


class Owners:
    """One source of pods and one of jobs. dcgm-exporter stands in for either that is not set up."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.permit: Permit | None = None
        self._sources: list[OwnerSource] = []
        self._tasks = []
        kubernetes = settings.kubernetes
        if kubernetes.enabled:
            from gpu_regime.clock_test.cluster.membership import ClusterWithPermit

            cluster = ClusterWithPermit(kubernetes, clock)
            self._sources.append(cluster)
            self.permit = cluster.permit
            self._tasks.append(supervise("kubernetes", cluster.run, clock))
        if settings.slurm.job_mapping_dir:
            from gpu_regime.collectors.slurm import JobMapping

            mapping = JobMapping(settings.slurm.job_mapping_dir, clock)
            self._sources.append(mapping)
            self._tasks.append(supervise("slurm", mapping.run, clock))
        has_pods = kubernetes.enabled and (kubernetes.read_pods or kubernetes.pod_resources_socket)
        self._sources.append(
            _DcgmOwners(pods=not has_pods, jobs=not settings.slurm.job_mapping_dir)
        )

    def view(self, gpus: Sequence[Gpu], from_dcgm: GpuOwners | None) -> ClusterView:
        """Only Kubernetes, which is first, knows of more than workloads."""
        view, *others = [source.view(gpus, from_dcgm) for source in self._sources]
        for other in others:
            if other.workloads or other.source_faults:
                workloads = view.workloads + other.workloads
                faults = view.source_faults | other.source_faults
                view = structs.replace(view, workloads=workloads, source_faults=faults)
        return view

    def read_seconds(self) -> dict[str, float | None]:
        return dict(item for each in self._sources for item in each.read_seconds().items())

    async def close(self) -> None:
        for task in self._tasks:
            await cancel(task)
        for source in self._sources:
            await source.close()


class _DcgmOwners(OwnerSource):
    """With no pod to read, its workload and revision are told from its name."""

    def __init__(self, *, pods: bool, jobs: bool) -> None:
        self._pods, self._jobs = pods, jobs

    def view(self, gpus: Sequence[Gpu], from_dcgm: GpuOwners | None) -> ClusterView:
        held: dict[DcgmOwner, dict[GpuSelector, None]] = defaultdict(dict)
        for gpu, owners in (from_dcgm or {}).items():
            for owner in owners:
                if self._pods and owner.namespace and owner.pod:
                    held[DcgmOwner(owner.namespace, owner.pod)][gpu] = None
                if self._jobs and owner.job:
                    held[DcgmOwner(job=owner.job)][gpu] = None
        in_order = sorted(held, key=str)
        return ClusterView(tuple(workload_of(each, tuple(held[each])) for each in in_order))
