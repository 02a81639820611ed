"""This node as Kubernetes sees it, with its record of clock locks and its permit to test."""

from msgspec import structs

from gpu_regime.clock_test.cluster.lock_record import LockRecord
from gpu_regime.clock_test.cluster.permit import LeasePermit
from gpu_regime.collectors.kubernetes.node_watch import Cluster
from gpu_regime.core.cluster import ClusterView, KubernetesSettings
from gpu_regime.system.clock import Clock


class ClusterWithPermit(Cluster):
    def __init__(self, settings: KubernetesSettings, clock: Clock) -> None:
        super().__init__(settings, clock)
        self.record = LockRecord(self)
        self.permit = LeasePermit(self, self.record, self._objection)
        self._loops.append(self.record.run)

    async def close(self) -> None:
        await self.permit.close()
        await super().close()

    def _new_view(self) -> ClusterView:
        return structs.replace(super()._new_view(), restore_pending=self.record.left_by_others())

    def _objection(self) -> str | None:
        """Why no clock test may run now. With a source missing, an opt-out could go unseen."""
        if not self.settings.read_pods:
            return "kubernetes.read_pods is false, so a pod's opt-out would go unseen"
        view = self._cached_view(self._gpus)
        for source in self.settings.sources:
            if fault := view.source_faults.get(source, "no answer yet"):
                return f"{source}: {fault}"
        if view.restore_pending:
            return "an earlier lock on this node is still on record in the cluster"
        if self._attribution.unplaced:
            pod = "/".join(self._attribution.unplaced[0])
            return f"pod {pod} has not allowed the test, and which GPUs it uses is not known"
        return view.driver_work
