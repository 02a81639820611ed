"""This node as Kubernetes sees it, with its record of clock locks and its permit to test."""

import secrets

from msgspec import structs

from gpu_regime.clock_test.cluster.lock_record import LockRecord
from gpu_regime.clock_test.cluster.permit import LeasePermit
from gpu_regime.clock_test.cluster.slots import Slots
from gpu_regime.collectors.kubernetes.node_watch import Cluster
from gpu_regime.core.cluster import ClusterView, KubernetesSettings
from gpu_regime.system.clock import Clock


class ClusterWithPermit(Cluster):
    def __init__(self, settings: KubernetesSettings, clock: Clock) -> None:
        super().__init__(settings, clock)
        api, namespace, node = self._api, self._namespace, self._name
        identity = f"{node}_{secrets.token_hex(4)}"  # differs after a restart
        self._locks = LockRecord(api, clock, namespace, node, self._node, identity, self._changed)
        self._mirrors.append(self._locks.mirror)
        slots = Slots(api, namespace, settings.max_concurrent_tests, identity)
        self.permit = LeasePermit(api, clock, namespace, slots, self._locks, self._objection)

    async def close(self) -> None:
        await self.permit.close()
        await self._locks.close()
        await super().close()

    def _new_view(self) -> ClusterView:
        return structs.replace(super()._new_view(), restore_pending=self._locks.left_by_others())

    def _objection(self) -> str | None:
        """Why no clock test may run now. With a source missing, an opt-out could go unseen."""
        if not self._settings.read_pods:
            return "kubernetes.read_pods is false, so a pod's opt-out would go unseen"
        view = self._cached_view(self._gpus)
        sources = ["apiserver", "kubelet"] if self._settings.pod_resources_socket else ["apiserver"]
        for source in sources:
            if fault := view.source_faults.get(source, "no answer yet"):
                return f"{source}: {fault}"
        if view.restore_pending:
            return "an earlier lock on this node is still on record in the cluster"
        if self._attribution.unplaced:
            pod = "/".join(self._attribution.unplaced[0])
            return f"pod {pod} has not allowed the test, and which GPUs it uses is not known"
        return view.driver_work
