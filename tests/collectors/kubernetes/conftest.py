import asyncio
import contextlib

import pytest
from msgspec.structs import replace

from gpu_regime.clock_test.cluster import lock_record, permit
from gpu_regime.clock_test.cluster.lock_record import leases_path
from gpu_regime.clock_test.cluster.permit import LeasePermit
from gpu_regime.collectors.kubernetes import mirror, node_watch
from gpu_regime.core.cluster import KubernetesSettings
from gpu_regime.core.gpus import Gpu
from gpu_regime.system.clock import Clock
from gpu_regime.system.supervision import cancel
from tests.standins.kubelet import FakeKubelet
from tests.support.cluster import ControlPlane, Link
from tests.support.node import Node
from tests.support.waiting import eventually

GPUS = tuple(Gpu(f"GPU-{index}", index) for index in range(4))


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    """With the chart installed as gpu-regime, whose accounts all the code under test runs under."""
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as started:
        started.install("gpu-regime", "clock-test")
        yield started


@pytest.fixture
def api(control_plane):
    yield control_plane
    for path in (
        leases_path("gpu-regime"),
        "/api/v1/namespaces/gpu-regime/events",
        "/api/v1/namespaces/gpu-regime/configmaps/gpu-regime-stop",
    ):
        control_plane.call("DELETE", path)
    control_plane.must("DELETE", "/api/v1/namespaces/ml/pods", {"gracePeriodSeconds": 0})


@pytest.fixture
def add_node(api, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda gpus=1, release="gpu-regime": Node(stack, api, tmp_path, gpus, release)


class SkewedClock(Clock):
    skew_seconds = 0.0

    def monotonic(self):
        return super().monotonic() + self.skew_seconds

    def wall(self):
        return super().wall() + self.skew_seconds


class Member:
    """One node's adapter, in this process, with its own kubelet and link to the API server."""

    def __init__(self, stack, api, name, account, settings):
        self.name = name or api.add_node()
        self.kubelet = stack.enter_context(FakeKubelet())
        self.link = stack.enter_context(Link(api.port))
        self.account = api.account("gpu-regime", account)
        self.clock = SkewedClock()
        usual = {
            "node_name": self.name,
            "api_server": self.link.url,
            "service_account_dir": str(self.account),
            "pod_resources_socket": self.kubelet.socket,
        }
        self.cluster = node_watch.Cluster(KubernetesSettings(**usual | settings), self.clock)
        self.permit = LeasePermit(self.cluster)
        self._tasks = [asyncio.create_task(each.run()) for each in (self.cluster, self.permit)]
        stack.push_async_callback(self.end)

    def view(self):
        for task in self._tasks:
            if task.done():
                task.result()
        return replace(self.cluster.view(GPUS), restore_pending=self.permit.left_by_others())

    async def sees(self, condition, what="the view"):
        await eventually(lambda: condition(self.view()), what)
        return self.view()

    async def source(self, name, *, up):
        def reached(view):
            return name in view.source_faults and (view.source_faults[name] is None) == up

        return (await self.sees(reached, f"{name} to be up={up}")).source_faults[name]

    async def stop_kubelet(self):
        """A call that was under way fails in its own way first."""
        await asyncio.to_thread(self.kubelet.stop)
        await self.sees(lambda view: "cannot connect" in str(view.source_faults["kubelet"]))

    async def end(self):
        """As a kill does, it gives nothing back."""
        await cancel(*self._tasks)
        await self.permit.close()
        await self.cluster.close()


@pytest.fixture
async def join(api, monkeypatch):
    monkeypatch.delenv("POD_NAMESPACE", raising=False)
    for module, name in (
        (mirror, "FIRST_RETRY_SECONDS"),
        (node_watch, "POLL_SECONDS"),
        (node_watch, "SHORTEST_POLL_SECONDS"),
        (permit, "RENEW_SECONDS"),
        (lock_record, "RETRY_SECONDS"),
    ):
        monkeypatch.setattr(module, name, 0.05)
    async with contextlib.AsyncExitStack() as stack:

        async def joined(name=None, account="gpu-regime-clock-test", up=True, **settings):
            member = Member(stack, api, name, account, settings)
            await member.source("apiserver", up=up)
            if "pod_resources_socket" not in settings:
                await member.source("kubelet", up=True)
            return member

        yield joined
