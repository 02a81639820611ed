"""This node as Kubernetes sees it."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpu_regime.collectors.dcgm.series import GpuOwners
from gpu_regime.collectors.kubernetes.addresses import dcgm_url
from gpu_regime.collectors.kubernetes.api_server import Api
from gpu_regime.collectors.kubernetes.attribution import Attribution
from gpu_regime.collectors.kubernetes.mirror import Mirror
from gpu_regime.collectors.kubernetes.objects import OBJECT_NAME, Node, T
from gpu_regime.collectors.kubernetes.pods import NodePods
from gpu_regime.core.cluster import ClusterView, KubernetesSettings, OperatorMode
from gpu_regime.core.errors import SettingError
from gpu_regime.core.gpus import Gpu
from gpu_regime.system.clock import Clock

_DEPLOY = "nvidia.com/gpu.deploy."
# Only the states in which the driver is replaced. A node can serve for days in the earlier ones.
_UPGRADE_STATES = frozenset(
    {"pod-deletion-required", "drain-required", "post-maintenance-required", "pod-restart-required"}
)
_MIG_STATES = frozenset({"pending", "rebooting"})


class Cluster:
    def __init__(self, settings: KubernetesSettings, clock: Clock) -> None:
        self.settings, self.clock, self.api = settings, clock, Api(settings)
        account = ""
        with suppress(OSError):
            account = Path(settings.service_account_dir, "namespace").read_text(errors="replace")
        self.name = _name("node_name", settings.node_name, "NODE_NAME")
        self.namespace = _name("namespace", settings.namespace, "POD_NAMESPACE", account.strip())
        self._pods = NodePods(self.api, clock, self.name, settings, self.changed)
        self._loops = [self._pods.run]
        self._needed: list[Mirror[Any]] = [self._pods.mirror] if settings.read_pods else []
        self.node = self.follow(Node, "/api/v1/nodes", self.name, self.changed)
        self._gpus: tuple[Gpu, ...] = ()
        self._attribution = Attribution()
        self._view: ClusterView | None = None

    def follow(self, kind: type[T], path: str, name: str, changed: Callable[[], None]) -> Mirror[T]:
        """Mirrors one object from the next run() on. The API server is up only while that works."""
        mirror = Mirror(self.api, self.clock, kind, [path], f"metadata.name={name}", changed)
        self._needed.append(mirror)
        self._loops.append(mirror.run)
        return mirror

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for loop in self._loops:
                tasks.create_task(loop())

    def view(self, gpus: Sequence[Gpu], from_dcgm: GpuOwners | None = None) -> ClusterView:
        """`from_dcgm` is None while dcgm-exporter is not read."""
        self._pods.accept_from_dcgm(from_dcgm)
        return self._cached_view(gpus)

    def read_seconds(self) -> dict[str, float | None]:
        return {"apiserver": self.api.answer_seconds, "kubelet": self._pods.stopwatch.seconds}

    def changed(self) -> None:
        self._view = None

    async def close(self) -> None:
        self._pods.leaders.look_up(())
        await self.api.close()

    def _cached_view(self, gpus: Sequence[Gpu]) -> ClusterView:
        if self._view is None or tuple(gpus) != self._gpus:
            self._gpus = tuple(gpus)
            self._attribution = self._pods.attribution(gpus)
            self._view = self._new_view()
        return self._view

    def _new_view(self) -> ClusterView:
        node, pods = self.node.only(), self._pods.mirror.objects.values()
        labels = node.metadata.labels if node else {}
        mode = OperatorMode.NRI if any(x.metadata.annotations.nri_devices for x in pods) else None
        faults = dict(self._pods.faults)  # A source that has not been heard of yet is left out.
        if failing := [each.fault for each in (*self._needed, self._pods.slices) if each.fault]:
            faults["apiserver"] = failing[0]
        elif all(each.current for each in self._needed):
            faults["apiserver"] = None if node else f"no Node is named {self.name}"
        return ClusterView(
            workloads=self._attribution.workloads,
            engines=self._attribution.engines if self.settings.discover_engines else (),
            dcgm_url=dcgm_url(pods) if self.settings.discover_dcgm else None,
            source_faults=faults,
            gpus_expected=gpus_expected(labels),
            driver_work=driver_work(labels),
            operator_mode=OperatorMode.DRA if labels.get(f"{_DEPLOY}dra-driver") else mode,
        )


def driver_work(labels: Mapping[str, str]) -> str | None:
    # The driver manager and the MIG manager stop the operator's own NVML clients with these.
    operands = " ".join(value for key, value in labels.items() if key.startswith(_DEPLOY))
    upgrade = labels.get("nvidia.com/gpu-driver-upgrade-state")
    if "paused-for-driver-upgrade" in operands or upgrade in _UPGRADE_STATES:
        return "the GPU Operator is upgrading the driver"
    mig_change = labels.get("nvidia.com/mig.config.state")
    if "paused-for-mig-change" in operands or mig_change in _MIG_STATES:
        return "the GPU Operator is changing the MIG layout"
    return None


def gpus_expected(labels: Mapping[str, str]) -> int | None:
    """Not from the Node's capacity, which counts shares of a GPU as GPUs."""
    count = labels.get("nvidia.com/gpu.count", "")
    counts_mig_devices = "-MIG-" in labels.get("nvidia.com/gpu.product", "")
    if counts_mig_devices or not (count.isascii() and count.isdigit()):
        return None
    return int(count) or None


def _name(key: str, configured: str | None, variable: str, fallback: str = "") -> str:
    name = configured or os.environ.get(variable) or fallback
    if not name:
        raise SettingError(f"kubernetes.{key}", f"not known: set it, or the variable {variable}")
    if not OBJECT_NAME.fullmatch(name):
        raise SettingError(f"kubernetes.{key}", f"{name!r} is not a Kubernetes name")
    return name
