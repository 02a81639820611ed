"""This node as Kubernetes sees it."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpu_regime.collectors.dcgm.series import GpuOwners
from gpu_regime.collectors.kubernetes import node_labels
from gpu_regime.collectors.kubernetes.addresses import dcgm_url
from gpu_regime.collectors.kubernetes.api_server import Api
from gpu_regime.collectors.kubernetes.attribution import Attribution
from gpu_regime.collectors.kubernetes.mirror import Mirror
from gpu_regime.collectors.kubernetes.objects import OBJECT_NAME, Node
from gpu_regime.collectors.kubernetes.pods import NodePods
from gpu_regime.core.cluster import ClusterView, KubernetesSettings, OperatorMode
from gpu_regime.core.errors import SettingError
from gpu_regime.core.gpus import Gpu
from gpu_regime.system.clock import Clock


class Cluster:
    def __init__(self, settings: KubernetesSettings, clock: Clock) -> None:
        self._settings = settings
        self._name = node = _name("node_name", settings.node_name, "NODE_NAME")
        self._namespace = _name(
            "namespace", settings.namespace, "POD_NAMESPACE", _namespace(settings)
        )
        self._api = api = Api(settings)
        self._pods = NodePods(api, clock, node, settings, self._changed)
        self._node = Mirror(
            api, clock, Node, ["/api/v1/nodes"], f"metadata.name={node}", self._changed
        )
        self._mirrors: list[Mirror[Any]] = [self._node]  # those beside the pods' own
        self._gpus: tuple[Gpu, ...] = ()
        self._attribution = Attribution()
        self._view: ClusterView | None = None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._pods.run())
            for mirror in self._mirrors:
                tasks.create_task(mirror.run())

    def view(self, gpus: Sequence[Gpu], from_dcgm: GpuOwners | None = None) -> ClusterView:
        """`from_dcgm` is None while dcgm-exporter is not read."""
        self._pods.accept_from_dcgm(from_dcgm)
        return self._cached_view(gpus)

    def read_seconds(self) -> dict[str, float | None]:
        return {
            "apiserver": self._api.answer_seconds,
            "kubelet": self._pods.kubelet_stopwatch.seconds,
        }

    async def close(self) -> None:
        await self._api.close()

    def _cached_view(self, gpus: Sequence[Gpu]) -> ClusterView:
        if self._view is None or tuple(gpus) != self._gpus:
            self._gpus = tuple(gpus)
            self._attribution = self._pods.attribution(gpus)
            self._view = self._new_view()
        return self._view

    def _new_view(self) -> ClusterView:
        node = self._node.only()
        labels = node.metadata.labels if node else {}
        pods = self._pods.mirror.objects.values()
        return ClusterView(
            workloads=self._attribution.workloads,
            engines=self._attribution.engines if self._settings.discover_engines else (),
            dcgm_url=dcgm_url(pods) if self._settings.discover_dcgm else None,
            source_faults=self._source_faults(),
            gpus_expected=node_labels.gpus_expected(labels),
            driver_work=node_labels.driver_work(labels),
            operator_mode=self._operator_mode(node_labels.uses_dra(labels)),
        )

    def _operator_mode(self, node_is_dra: bool) -> OperatorMode | None:
        if node_is_dra:
            return OperatorMode.DRA
        pods = self._pods.mirror.objects.values()
        nri = any(pod.metadata.annotations.nri_devices for pod in pods)
        return OperatorMode.NRI if nri else None

    def _changed(self) -> None:
        self._view = None

    def _source_faults(self) -> dict[str, str | None]:
        """A source that has neither answered nor failed yet is left out."""
        faults = {"kubelet": self._pods.kubelet_fault} if self._pods.kubelet_asked else {}
        pods = (self._pods.mirror,) if self._settings.read_pods else ()
        needed = (*pods, *self._mirrors)
        if failing := [each.fault for each in (*needed, self._pods.slices) if each.fault]:
            faults["apiserver"] = failing[0]
        elif all(each.current for each in needed):
            faults["apiserver"] = None if self._node.only() else f"no Node is named {self._name}"
        return faults


def _name(key: str, configured: str | None, variable: str, fallback: str = "") -> str:
    name = configured or os.environ.get(variable) or fallback
    if not name:
        raise SettingError(f"kubernetes.{key}", f"not known: set it, or the variable {variable}")
    if not OBJECT_NAME.fullmatch(name):
        raise SettingError(f"kubernetes.{key}", f"{name!r} is not a Kubernetes name")
    return name


def _namespace(settings: KubernetesSettings) -> str:
    try:
        return Path(settings.service_account_dir, "namespace").read_text(errors="replace").strip()
    except OSError:
        return ""
