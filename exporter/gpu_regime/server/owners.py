"""Who owns each GPU, from Kubernetes, Slurm and the labels on dcgm-exporter's page."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import structs

from gpu_regime.clock_test.records import Permit
from gpu_regime.collectors.dcgm.series import GpuOwners
from gpu_regime.collectors.pod_names import workload_of_pod
from gpu_regime.core.cluster import ClusterView, Workload, job_workloads
from gpu_regime.core.gpus import Gpu, GpuSelector
from gpu_regime.core.settings import Settings
from gpu_regime.server.protocols import OwnerSource
from gpu_regime.system.clock import Clock
from gpu_regime.system.supervision import cancel, supervise

_NO_OWNERS = ClusterView()


class Owners:
    """One source of pods and one of jobs. dcgm-exporter stands in for either that is not set up."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.permit: Permit | None = None
        self._sources: list[OwnerSource] = []
        self._tasks = []
        kubernetes = settings.kubernetes
        if kubernetes.enabled:
            from gpu_regime.clock_test.cluster.node import ClusterWithPermit

            cluster = ClusterWithPermit(kubernetes, clock)
            self._sources.append(cluster)
            self.permit = cluster.permit
            self._tasks.append(supervise("kubernetes", cluster.run, clock))
        if not (kubernetes.enabled and (kubernetes.read_pods or kubernetes.pod_resources_socket)):
            self._sources.append(_DcgmPods())
        if settings.slurm.job_mapping_dir:
            from gpu_regime.collectors.slurm import JobMapping

            mapping = JobMapping(settings.slurm.job_mapping_dir, clock)
            self._sources.append(mapping)
            self._tasks.append(supervise("slurm", mapping.run, clock))
        else:
            self._sources.append(_DcgmJobs())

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


class _DcgmPods(OwnerSource):
    """With no pod to read, its workload and revision are told from its name."""

    def view(self, gpus: Sequence[Gpu], from_dcgm: GpuOwners | None) -> ClusterView:
        if not from_dcgm:
            return _NO_OWNERS
        held: dict[tuple[str, str], dict[GpuSelector, None]] = defaultdict(dict)
        for gpu, owners in from_dcgm.items():
            for owner in owners:
                if owner.namespace and owner.pod:
                    held[owner.namespace, owner.pod][gpu] = None
        return ClusterView(
            tuple(
                Workload(namespace, pod, tuple(its_gpus), *workload_of_pod(pod))
                for (namespace, pod), its_gpus in sorted(held.items())
            )
        )


class _DcgmJobs(OwnerSource):
    def view(self, gpus: Sequence[Gpu], from_dcgm: GpuOwners | None) -> ClusterView:
        if not from_dcgm:
            return _NO_OWNERS
        jobs = {
            gpu: [owner.job for owner in owners if owner.job] for gpu, owners in from_dcgm.items()
        }
        return ClusterView(job_workloads(jobs))
