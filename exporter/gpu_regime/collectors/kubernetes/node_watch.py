"""This node as Kubernetes sees it, with the pods that hold its GPUs.

The kubelet says which those are, or else dcgm-exporter does.
"""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import structlog

from gpu_regime.collectors.dcgm.series import GpuOwners
from gpu_regime.collectors.kubernetes import gpu_operator
from gpu_regime.collectors.kubernetes.api_server import Api
from gpu_regime.collectors.kubernetes.attribution import Attribution, attribute, published
from gpu_regime.collectors.kubernetes.endpoints import Leaders, group_of
from gpu_regime.collectors.kubernetes.known_pod import KnownPod
from gpu_regime.collectors.kubernetes.kubelet import DRA_DRIVER, Claimed, Holding, list_holdings
from gpu_regime.collectors.kubernetes.mirror import Mirror
from gpu_regime.collectors.kubernetes.objects import (
    OBJECT_NAME,
    Object,
    Pod,
    PodKey,
    ResourceSlice,
    T,
)
from gpu_regime.core.cluster import ClusterView, KubernetesSettings
from gpu_regime.core.errors import SettingError
from gpu_regime.core.gpus import Gpu
from gpu_regime.system.clock import Clock, Stopwatch
from gpu_regime.system.http import FetchError
from gpu_regime.system.supervision import cancel, supervise

log = structlog.get_logger()

# The socket has no watch. We ask when a pod changes, and this often in case we missed that.
POLL_SECONDS = 10.0
SHORTEST_POLL_SECONDS = 0.5
# With every source down, we would not learn that a pod has gone and another has its address.
FORGET_AFTER_SECONDS = 60.0
_SLICE_PATHS = [
    f"/apis/resource.k8s.io/{version}/resourceslices" for version in ("v1", "v1beta2", "v1beta1")
]
NODES_PATH = "/api/v1/nodes"


class Cluster:
    def __init__(self, settings: KubernetesSettings, clock: Clock) -> None:
        self.settings, self.clock, self.api = settings, clock, Api(settings)
        account = ""
        with suppress(OSError):
            account = Path(settings.service_account_dir, "namespace").read_text(errors="replace")
        self.name = _name("node_name", settings.node_name, "NODE_NAME")
        self.namespace = _name("namespace", settings.namespace, "POD_NAMESPACE", account.strip())
        # What the API server says.
        here = f"spec.nodeName={self.name}"
        claimable = f"{here},spec.driver={DRA_DRIVER}"
        self.node = self.mirror_of(Object, NODES_PATH, self.name, self.changed)
        self._pods = Mirror(self.api, clock, Pod, ["/api/v1/pods"], here, self._pods_changed)
        self._slices = Mirror(self.api, clock, ResourceSlice, _SLICE_PATHS, claimable, self.changed)
        self._leaders: dict[PodKey, tuple[Mirror[Pod], asyncio.Task[None]]] = {}
        # It counts as up only while all of these are current.
        self.needed: list[Mirror[Any]] = [self._pods] if settings.read_pods else []
        self.needed.append(self.node)
        self._known: dict[PodKey, KnownPod] = {}
        # Which pod holds what.
        self._from_kubelet: dict[PodKey, Holding] = {}
        self._from_dcgm: dict[PodKey, Holding] = {}
        self._confirmed_at = clock.monotonic()
        self._kubelet_fault: dict[str, str | None] = {}  # empty until it has been asked
        self._kubelet_stopwatch = Stopwatch()
        self._poll_now, self._uses_dra = asyncio.Event(), asyncio.Event()
        # Worked out again after a change.
        self._gpus: tuple[Gpu, ...] = ()
        self._attribution = Attribution()
        self._view: ClusterView | None = None

    def mirror_of(
        self, kind: type[T], path: str, name: str, changed: Callable[[], None]
    ) -> Mirror[T]:
        return Mirror(self.api, self.clock, kind, [path], f"metadata.name={name}", changed)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for mirror in self.needed:
                tasks.create_task(mirror.run())
            if socket := self.settings.pod_resources_socket:
                tasks.create_task(self._poll(socket))
                await self._uses_dra.wait()  # most clusters have no ResourceSlices to watch
                await self._slices.run()

    def view(self, gpus: Sequence[Gpu], from_dcgm: GpuOwners | None = None) -> ClusterView:
        """Call it once a tick. `from_dcgm` is None while dcgm-exporter is not read."""
        if self.settings.read_pods:
            self._accept_from_dcgm(from_dcgm)
        if tuple(gpus) != self._gpus:
            self._gpus, self._view = tuple(gpus), None
        return self._current_view()

    def objection(self) -> str | None:
        """Why no clock test may run now. With a source missing, an opt-out could go unseen."""
        if not self.settings.read_pods:
            return "kubernetes.read_pods is false, so a pod's opt-out would go unseen"
        view = self._current_view()
        for source in self.settings.sources:
            if fault := view.source_faults.get(source, "no answer yet"):
                return f"{source}: {fault}"
        if self._attribution.unplaced:
            pod = "/".join(self._attribution.unplaced[0])
            return f"pod {pod} has not allowed the test, and which GPUs it uses is not known"
        return view.driver_work

    def read_seconds(self) -> dict[str, float | None]:
        return {"apiserver": self.api.answer_seconds, "kubelet": self._kubelet_stopwatch.seconds}

    def changed(self) -> None:
        self._view = None

    async def close(self) -> None:
        await cancel(*(task for _, task in self._leaders.values()))
        await self.api.close()

    def _current_view(self) -> ClusterView:
        self._view = self._view or self._new_view()
        return self._view

    def _new_view(self) -> ClusterView:
        holdings, claimable = self._holdings(), published(self._slices.objects.values())
        leaders = self._follow_leaders([self._known[key] for key in holdings if key in self._known])
        self._attribution = attribute(
            holdings, self._known, self._gpus, claimable, leaders, pods_current=self._pods.current
        )
        node, pods = self.node.only(), self._pods.objects.values()
        labels = node.metadata.labels if node else {}
        faults = dict(self._kubelet_fault)  # A source that has not been heard of yet is left out.
        if failing := [each.fault for each in (*self.needed, self._slices) if each.fault]:
            faults["apiserver"] = failing[0]
        elif all(each.current for each in self.needed):
            faults["apiserver"] = None if node else f"no Node is named {self.name}"
        return ClusterView(
            workloads=self._attribution.workloads,
            engines=self._attribution.engines if self.settings.discover_engines else (),
            dcgm_url=gpu_operator.dcgm_url(pods) if self.settings.discover_dcgm else None,
            source_faults=faults,
            gpus_expected=gpu_operator.gpus_expected(labels),
            driver_work=gpu_operator.driver_work(labels),
            operator_mode=gpu_operator.mode(labels, pods),
        )

    def _follow_leaders(self, pods: Sequence[KnownPod]) -> Leaders:
        """Watches the leader of each worker, by name and in its namespace, and no other."""
        groups = [group_of(known.pod) for known in pods if self.settings.discover_engines]
        wanted = {group.leader for group in groups if group and group.position}
        for key in self._leaders.keys() - wanted:
            self._leaders.pop(key)[1].cancel()
        for namespace, name in wanted - self._leaders.keys():
            mirror = self.mirror_of(Pod, f"/api/v1/namespaces/{namespace}/pods", name, self.changed)
            self._leaders[namespace, name] = mirror, supervise("leader", mirror.run, self.clock)
        return {key: found for key, (each, _) in self._leaders.items() if (found := _leader(each))}

    @property
    def _kubelet_answers(self) -> bool:
        return self._kubelet_fault == {"kubelet": None}

    def _holdings(self) -> dict[PodKey, Holding]:
        # dcgm-exporter's page is a few seconds old, and may name a pod that has gone since.
        from_dcgm = {
            key: holding
            for key, holding in self._from_dcgm.items()
            if key in self._known or not self._pods.current
        }
        # The kubelet names a MIG instance by a UUID that NVML may hide. dcgm-exporter does not.
        if any(gpu.mig_enabled and not gpu.mig_instances for gpu in self._gpus):
            return self._from_kubelet | from_dcgm
        return self._from_kubelet if self._kubelet_answers else from_dcgm | self._from_kubelet

    def _pods_changed(self) -> None:
        if self._pods.current:
            before, self._known = self._known, {}
            for key, pod in self._pods.objects.items():
                self._known[key] = _known(pod, before.get(key))
            # A pod's devices never change, so what a source said of them holds until the pod goes.
            for key, old in before.items():
                new = self._pods.objects.get(key)
                if new is None or new.metadata.uid != old.pod.metadata.uid:
                    self._from_kubelet.pop(key, None)
                    self._from_dcgm.pop(key, None)
            self._poll_now.set()
        self.changed()

    def _accept_from_dcgm(self, owners: GpuOwners | None) -> None:
        if owners is not None and (holdings := _by_pod(owners)) != self._from_dcgm:
            if not self._kubelet_answers:
                self._forget_replaced(self._from_dcgm, holdings)
            self._from_dcgm = holdings
            self.changed()
        now = self.clock.monotonic()
        if owners is not None or self._kubelet_answers or self._pods.current:
            self._confirmed_at = now
        elif now - self._confirmed_at > FORGET_AFTER_SECONDS:
            self._from_kubelet, self._from_dcgm, self._known = {}, {}, {}
            self._confirmed_at = now
            self.changed()

    async def _poll(self, socket: str) -> None:
        while True:
            self._poll_now.clear()
            before = (self._from_kubelet, self._kubelet_fault)
            try:
                with self._kubelet_stopwatch:
                    self._accept_from_kubelet(await list_holdings(socket))
                self._kubelet_fault = {"kubelet": None}
            except FetchError as error:
                self._kubelet_fault = {"kubelet": str(error)}
            if before != (self._from_kubelet, self._kubelet_fault):
                self.changed()
            await self.clock.sleep(SHORTEST_POLL_SECONDS)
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
        if not self._pods.current:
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
    known = before if before and before.pod is pod else KnownPod(pod)
    for annotation, cause in known.faults.items():
        if before is None or before.faults.get(annotation) != cause:
            name = f"{pod.metadata.namespace}/{pod.metadata.name}"
            log.warning("bad pod annotation", pod=name, annotation=annotation, cause=cause)
    return known


def _leader(mirror: Mirror[Pod]) -> KnownPod | str | None:
    pod = mirror.only()
    if pod and not pod.finished:
        return KnownPod(pod)
    if mirror.current:
        return "is gone (check the events of its LeaderWorkerSet)"
    return mirror.fault and f"cannot be looked up ({mirror.fault})"


def _name(key: str, configured: str | None, variable: str, fallback: str = "") -> str:
    name = configured or os.environ.get(variable) or fallback
    if not name:
        raise SettingError(f"kubernetes.{key}", f"not known: set it, or the variable {variable}")
    if not OBJECT_NAME.fullmatch(name):
        raise SettingError(f"kubernetes.{key}", f"{name!r} is not a Kubernetes name")
    return name
