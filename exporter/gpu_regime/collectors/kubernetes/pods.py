"""Follows which pods hold this node's GPUs: from the kubelet, or else from dcgm-exporter."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

import structlog

from gpu_regime.collectors.dcgm.series import GpuOwners
from gpu_regime.collectors.kubernetes.annotations import KnownPod, read_pod
from gpu_regime.collectors.kubernetes.api_server import Api
from gpu_regime.collectors.kubernetes.attribution import Attribution, attribute
from gpu_regime.collectors.kubernetes.devices import DRA_DRIVER, Claimed, published
from gpu_regime.collectors.kubernetes.kubelet import Holding, list_holdings
from gpu_regime.collectors.kubernetes.leaders import Leaders, group_of
from gpu_regime.collectors.kubernetes.mirror import Mirror
from gpu_regime.collectors.kubernetes.objects import Pod, PodKey, ResourceSlice
from gpu_regime.core.cluster import KubernetesSettings
from gpu_regime.core.gpus import Gpu
from gpu_regime.system.clock import Clock, Stopwatch
from gpu_regime.system.http import FetchError

log = structlog.get_logger()

# The socket has no watch. We ask when a pod changes, and this often in case we missed that.
POLL_SECONDS = 10.0
SHORTEST_POLL_SECONDS = 0.5
# With every source down, we would not learn that a pod has gone and another has its address.
FORGET_AFTER_SECONDS = 60.0
_SLICE_PATHS = [
    f"/apis/resource.k8s.io/{version}/resourceslices" for version in ("v1", "v1beta2", "v1beta1")
]


class NodePods:
    def __init__(
        self,
        api: Api,
        clock: Clock,
        node: str,
        settings: KubernetesSettings,
        changed: Callable[[], None],
    ) -> None:
        on_node = f"spec.nodeName={node}"
        self.mirror = Mirror(api, clock, Pod, ["/api/v1/pods"], on_node, self._pods_changed)
        self.slices = Mirror(
            api, clock, ResourceSlice, _SLICE_PATHS, f"{on_node},spec.driver={DRA_DRIVER}", changed
        )
        self.leaders = Leaders(api, clock, changed)
        self.stopwatch = Stopwatch()  # of the kubelet
        self.faults: dict[str, str | None] = {}  # the kubelet's, once it has been asked
        self._clock, self._settings, self._changed = clock, settings, changed
        self._from_kubelet: dict[PodKey, Holding] = {}
        self._from_dcgm: dict[PodKey, Holding] = {}
        self._known: dict[PodKey, KnownPod] = {}
        self._confirmed_at = clock.monotonic()
        self._poll_now = asyncio.Event()
        self._uses_dra = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            if self._settings.read_pods:
                tasks.create_task(self.mirror.run())
            if socket := self._settings.pod_resources_socket:
                tasks.create_task(self._poll(socket))
                await self._uses_dra.wait()  # most clusters have no ResourceSlices to watch
                await self.slices.run()

    def accept_from_dcgm(self, owners: GpuOwners | None) -> None:
        """Call it once a tick, with None while dcgm-exporter is not read."""
        if not self._settings.read_pods:
            return
        if owners is not None and (holdings := _by_pod(owners)) != self._from_dcgm:
            if not self._kubelet_answers:
                self._forget_replaced(self._from_dcgm, holdings)
            self._from_dcgm = holdings
            self._changed()
        now = self._clock.monotonic()
        if owners is not None or self._kubelet_answers or self.mirror.current:
            self._confirmed_at = now
        elif now - self._confirmed_at > FORGET_AFTER_SECONDS:
            self._from_kubelet, self._from_dcgm, self._known = {}, {}, {}
            self._confirmed_at = now
            self._changed()

    def attribution(self, gpus: Sequence[Gpu]) -> Attribution:
        holdings = self._holdings(gpus)
        pods = [self._known[key].pod for key in holdings if key in self._known]
        groups = map(group_of, pods if self._settings.discover_engines else ())
        leaders = self.leaders.look_up({each.leader for each in groups if each and each.position})
        claimable = published(self.slices.objects.values())
        return attribute(
            holdings, self._known, gpus, claimable, leaders, pods_current=self.mirror.current
        )

    @property
    def _kubelet_answers(self) -> bool:
        return self.faults == {"kubelet": None}

    def _holdings(self, gpus: Sequence[Gpu]) -> dict[PodKey, Holding]:
        # dcgm-exporter's page is a few seconds old, and may name a pod that has gone since.
        from_dcgm = {
            key: holding
            for key, holding in self._from_dcgm.items()
            if key in self._known or not self.mirror.current
        }
        # The kubelet names a MIG instance by a UUID that NVML may hide. dcgm-exporter does not.
        if any(gpu.mig_enabled and not gpu.mig_instances for gpu in gpus):
            return self._from_kubelet | from_dcgm
        return self._from_kubelet if self._kubelet_answers else from_dcgm | self._from_kubelet

    def _pods_changed(self) -> None:
        if self.mirror.current:
            before, self._known = self._known, {}
            for key, pod in self.mirror.objects.items():
                self._known[key] = _known(pod, before.get(key))
            # A pod's devices never change, so what a source said of them holds until the pod goes.
            for key, old in before.items():
                new = self.mirror.objects.get(key)
                if new is None or new.metadata.uid != old.pod.metadata.uid:
                    self._from_kubelet.pop(key, None)
                    self._from_dcgm.pop(key, None)
            self._poll_now.set()
        self._changed()

    async def _poll(self, socket: str) -> None:
        while True:
            self._poll_now.clear()
            before = (self._from_kubelet, self.faults)
            try:
                with self.stopwatch:
                    self._accept_from_kubelet(await list_holdings(socket))
                self.faults = {"kubelet": None}
            except FetchError as error:
                self.faults = {"kubelet": str(error)}
            if before != (self._from_kubelet, self.faults):
                self._changed()
            await self._clock.sleep(SHORTEST_POLL_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._poll_now.wait()

    def _accept_from_kubelet(self, holdings: dict[PodKey, Holding]) -> None:
        self._forget_replaced(self._from_kubelet, holdings)
        self._from_kubelet = holdings
        devices = (each for pod in holdings.values() for held in pod.values() for each in held)
        if any(isinstance(each, Claimed) for each in devices):
            self._uses_dra.set()

    def _forget_replaced(self, before: dict[PodKey, Holding], now: dict[PodKey, Holding]) -> None:
        """While the API server is down, a pod whose devices change is taken to be a new pod."""
        if not self.mirror.current:
            for key, holding in before.items():
                if now.get(key) != holding:
                    self._known.pop(key, None)


def _by_pod(owners: GpuOwners) -> dict[PodKey, Holding]:
    holdings: dict[PodKey, Holding] = {}
    for gpu, of_gpu in owners.items():
        for owner in of_gpu:
            if owner.namespace and owner.pod:
                holding = holdings.setdefault((owner.namespace, owner.pod), {})
                container = owner.container or ""
                holding[container] = holding.get(container, frozenset()) | {str(gpu)}
    return holdings


def _known(pod: Pod, before: KnownPod | None) -> KnownPod:
    """A pod is read again only when it has changed, and each fault is logged once."""
    known = before if before and before.pod is pod else read_pod(pod)
    for annotation, cause in known.faults.items():
        if before is None or before.faults.get(annotation) != cause:
            name = f"{pod.metadata.namespace}/{pod.metadata.name}"
            log.warning("bad pod annotation", pod=name, annotation=annotation, cause=cause)
    return known
