"""Who owns each GPU, from Kubernetes, Slurm and the labels on dcgm-exporter's page."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import structs

from gpu_regime.collectors.dcgm.series import DcgmOwner, GpuOwners, workload_of
from gpu_regime.collectors.slurm import JobMapping
from gpu_regime.core.cluster import ClusterView, Workload
from gpu_regime.core.gpus import Gpu, GpuSelector
from gpu_regime.core.settings import Settings
from gpu_regime.system.clock import Clock
from gpu_regime.system.supervision import cancel, supervise


class Owners:
    """One source of pods and one of jobs. dcgm-exporter stands in for either that is not set up."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        kubernetes, folder = settings.kubernetes, settings.slurm.job_mapping_dir
        self.cluster = None
        if kubernetes.enabled:
            from gpu_regime.clock_test.cluster.membership import ClusterWithPermit

            self.cluster = ClusterWithPermit(kubernetes, clock)
        self._has_pods = self.cluster and (kubernetes.read_pods or kubernetes.pod_resources_socket)
        self._jobs = JobMapping(folder, clock) if folder else None
        self._tasks = (
            supervise("kubernetes", self.cluster.run, clock) if self.cluster else None,
            supervise("slurm", self._jobs.run, clock) if self._jobs else None,
        )

    def view(self, gpus: Sequence[Gpu], from_dcgm: GpuOwners | None) -> ClusterView:
        """What is known now, without waiting. `from_dcgm` is None unless dcgm-exporter answers."""
        view = self.cluster.view(gpus, from_dcgm) if self.cluster else ClusterView()
        jobs = self._jobs.view(gpus) if self._jobs else ClusterView()
        workloads = view.workloads + jobs.workloads + self._named_by(from_dcgm or {})
        faults = view.source_faults | jobs.source_faults
        return structs.replace(view, workloads=workloads, source_faults=faults)

    def read_seconds(self) -> dict[str, float | None]:
        of_cluster = self.cluster.read_seconds() if self.cluster else {}
        return of_cluster | (self._jobs.read_seconds() if self._jobs else {})

    async def close(self) -> None:
        await cancel(*self._tasks)
        if self.cluster:
            await self.cluster.close()

    def _named_by(self, from_dcgm: GpuOwners) -> tuple[Workload, ...]:
        """With no pod to read, its workload and revision are told from its name."""
        held: dict[DcgmOwner, dict[GpuSelector, None]] = defaultdict(dict)
        for gpu, owners in from_dcgm.items():
            for owner in owners:
                if owner.namespace and owner.pod and not self._has_pods:
                    held[DcgmOwner(owner.namespace, owner.pod)][gpu] = None
                if owner.job and not self._jobs:
                    held[DcgmOwner(job=owner.job)][gpu] = None
        return tuple(workload_of(each, tuple(held[each])) for each in sorted(held, key=str))
