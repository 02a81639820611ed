"""The adapter against a real API server, under the chart's own accounts."""

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from gpu_regime.collectors.dcgm.series import DcgmOwner
from gpu_regime.collectors.kubernetes import api_server as client
from gpu_regime.collectors.kubernetes import mirror, node_watch
from gpu_regime.core.cluster import Workload
from gpu_regime.core.gpus import Gpu, MigInstance
from gpu_regime.core.selectors import select
from tests.collectors.kubernetes.conftest import GPUS
from tests.standins.kubelet import Claim
from tests.support.cluster import pod
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("kubernetes")

LLM = {"owner": ("ReplicaSet", "llm-7d9f"), "labels": {"pod-template-hash": "7d9f"}}


async def run_pod(api, node, name="llm-a", devices=("GPU-1",), **details):
    api.add_pod(node.name, pod(name, **LLM | {"ports": [8000]} | details))
    node.kubelet.hold("ml", name, {"main": devices})
    return await node.sees(lambda view: f"ml/{name}" in [each.id for each in view.engines])


async def test_a_pod_comes_with_its_owner_and_engine_and_goes_without_trace(api, join):
    node = await join(account="gpu-regime")
    view = await run_pod(api, node, devices=["GPU-2::1", "GPU-1::0"])
    assert view.workloads == (Workload("ml", "llm-a", ("GPU-1", "GPU-2"), "llm", "7d9f", "vllm:1"),)
    assert [each.urls for each in view.engines] == [("http://127.0.0.1:8000",)]
    node.kubelet.drop("ml", "llm-a")
    api.delete_pod("llm-a")
    await node.sees(lambda view: not view.workloads and not view.engines)


async def test_pods_of_other_nodes_and_pods_without_gpus_are_not_probed(api, join):
    node = await join()
    api.add_pod(api.add_node(), pod("elsewhere", ports=[8000]))
    node.kubelet.hold("ml", "elsewhere", {"main": ["GPU-0"]})
    api.add_pod(node.name, pod("web", ports=[8000]))
    view = await run_pod(api, node)
    assert [each.id for each in view.engines] == ["ml/llm-a"]
    assert view.workloads[0] == Workload("ml", "elsewhere", ("GPU-0",), allows_clock_test=False)


async def test_a_dra_claim_is_resolved_through_the_nodes_resource_slice(api, join):
    node = await join(account="gpu-regime")
    spec = {
        "driver": "gpu.nvidia.com",
        "nodeName": node.name,
        "pool": {"name": node.name, "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": "gpu-0", "attributes": {"uuid": {"string": "GPU-3"}}}],
    }
    document = {"metadata": {"name": node.name}, "spec": spec}
    api.must("POST", "/apis/resource.k8s.io/v1/resourceslices", document)
    view = await run_pod(api, node, devices=[Claim(node.name, "gpu-0")])
    assert view.workloads[0].gpus == ("GPU-3",)


async def test_a_bad_annotation_is_logged_once_and_a_mended_one_takes_effect(api, join):
    node = await join()
    path = "/api/v1/namespaces/ml/pods/llm-a"
    with capture_logs() as logs:
        view = await run_pod(api, node, annotations={"gpu-regime/threshold": "high"})
        assert view.workloads[0].threshold_ratio is None
        api.must("PATCH", path, {"metadata": {"annotations": {"gpu-regime/role": "decode"}}})
        await node.sees(lambda view: view.workloads[0].role == "decode")
        api.must("PATCH", path, {"metadata": {"annotations": {"gpu-regime/threshold": "55%"}}})
        await node.sees(lambda view: view.workloads[0].threshold_ratio == 0.55)
    assert [(each["pod"], each["annotation"]) for each in logs] == [
        ("ml/llm-a", "gpu-regime/threshold")
    ]


async def test_the_nodes_labels_and_its_dcgm_exporter_are_followed(api, join):
    node = await join(api.add_node({"nvidia.com/gpu.count": "8"}), account="gpu-regime")
    assert (node.view().gpus_expected, node.view().driver_work) == (8, None)
    api.label_node(node.name, {"nvidia.com/mig.config.state": "pending"})
    await node.sees(lambda view: view.driver_work)
    exporter = pod(
        "dcgm",
        ports=[9400],
        labels={"app": "nvidia-dcgm-exporter"},
        owner=("DaemonSet", "nvidia-dcgm-exporter"),
        spec={"volumes": [{"name": "pods", "hostPath": {"path": "/var/lib/kubelet"}}]},
    )
    api.add_pod(node.name, exporter)
    await node.sees(lambda view: view.dcgm_url == "http://127.0.0.1:9400/metrics")


async def test_the_gpu_operators_mode_is_told_from_the_node_and_its_device_plugin(api, join):
    node = await join(account="gpu-regime")
    assert node.view().operator_mode is None
    nri = {"nvidia.cdi.k8s.io/container.nvidia-device-plugin": "management.nvidia.com/gpu=all"}
    api.add_pod(node.name, pod("plugin", annotations=nri))
    await node.sees(lambda view: view.operator_mode == "nri")
    api.label_node(node.name, {"nvidia.com/gpu.deploy.dra-driver": "true"})
    await node.sees(lambda view: view.operator_mode == "dra")


async def test_dcgm_exporter_says_who_holds_a_gpu_only_while_the_kubelet_does_not(api, join):
    node = await join()
    api.add_pod(node.name, pod("llm-b", **LLM))
    await run_pod(api, node)
    from_dcgm = {"GPU-2": [DcgmOwner("ml", "llm-b", "main")]}

    def held(gpus=GPUS):
        return {each.pod: each.gpus for each in node.cluster.view(gpus, from_dcgm).workloads}

    assert held() == {"llm-a": ("GPU-1",)}
    await node.stop_kubelet()
    assert held() == {"llm-a": ("GPU-1",), "llm-b": ("GPU-2",)}
    assert len(node.view().workloads) == 2, "both keep their GPUs with dcgm-exporter down too"


async def test_a_mig_instance_that_nvml_hides_gets_its_pod_from_dcgm_exporter(api, join):
    node = await join()
    await run_pod(api, node, devices=["MIG-1"])
    hidden = Gpu("GPU-m", 0, mig_enabled=True)
    view = node.cluster.view([hidden], {"GPU-m/gi2": [DcgmOwner("ml", "llm-a", "main")]})
    from_dcgm = replace(hidden, mig_instances=(MigInstance(1), MigInstance(2)))
    for user in (*view.workloads, *view.engines):
        assert select(user.gpus, [from_dcgm]) == [("GPU-m", 2)]
    assert (len(view.workloads), len(view.engines)) == (1, 1)


async def test_engine_discovery_can_be_switched_off(api, join):
    node = await join(discover_engines=False)
    api.add_pod(node.name, pod("llm-a", ports=[8000], **LLM))
    api.add_pod(node.name, pod("later", **LLM))  # once this is seen, llm-a is known to be running
    node.kubelet.pods = {("ml", name): {"main": ["GPU-1"]} for name in ("llm-a", "later")}
    view = await node.sees(lambda view: [each.name for each in view.workloads] == ["llm", "llm"])
    assert view.engines == ()


async def test_with_the_api_server_cut_off_known_pods_stay_and_none_may_be_tested(api, join):
    node = await join()
    before = await run_pod(api, node)
    node.link.cut()
    await node.sees(lambda view: not view.workloads[0].allows_clock_test)
    assert node.view().source_faults["apiserver"]
    assert node.view().source_faults["kubelet"] is None
    assert (node.view().engines, node.view().workloads[0].name) == (before.engines, "llm")

    api.delete_pod("llm-a")
    api.add_pod(node.name, pod("llm-a", owner=("StatefulSet", "other")))
    node.kubelet.hold("ml", "llm-a", {"main": ["GPU-3"]})
    view = await node.sees(lambda view: view.workloads[0].gpus == ("GPU-3",))
    assert (view.workloads[0].name, view.engines) == (None, ())
    node.link.mend()
    await node.sees(lambda view: [each.name for each in view.workloads] == ["other"])


async def test_with_the_kubelet_down_a_pod_keeps_its_gpus_until_it_is_deleted(api, join):
    node = await join()
    before = await run_pod(api, node)
    await node.stop_kubelet()
    assert node.view().workloads == before.workloads
    api.delete_pod("llm-a")
    await node.sees(lambda view: not view.workloads)
    node.kubelet.start()
    await node.source("kubelet", up=True)


async def test_with_both_down_for_long_no_old_address_is_scraped(api, join):
    node = await join()
    await run_pod(api, node)
    await node.stop_kubelet()
    node.link.cut()
    await node.sees(lambda view: not view.workloads[0].allows_clock_test)
    node.clock.skew_seconds = node_watch.FORGET_AFTER_SECONDS + 1
    await node.sees(lambda view: not view.workloads and not view.engines)


async def test_a_connection_that_dies_in_silence_is_noticed(api, join, monkeypatch):
    for module, name in ((mirror, "WATCH_SECONDS"), (mirror, "ANSWER_SECONDS")):
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(client, "ANSWER_SECONDS", 2)
    node = await join()
    node.link.go_silent()
    assert await node.source("apiserver", up=False) == "no answer in time"
    api.label_node(node.name, {"nvidia.com/gpu.count": "2"})
    node.link.mend()
    await node.sees(lambda view: view.gpus_expected == 2)


async def test_a_rotated_token_is_used(join):
    node = await join()
    token = node.account / "token"
    good = token.read_text()
    token.write_text("expired")
    node.link.mend()
    await eventually(lambda: node.view().source_faults["apiserver"] == "answered HTTP 401", "a 401")
    token.write_text(good)
    await node.source("apiserver", up=True)


async def test_a_missing_right_and_a_wrong_node_name_are_named(join):
    refused = await join(namespace="ml", up=False)
    assert 'cannot list resource "leases"' in refused.view().source_faults["apiserver"]
    astray = await join("no-such-node", up=False)
    assert astray.view().source_faults["apiserver"] == "no Node is named no-such-node"


async def test_without_the_socket_there_is_no_kubelet_source(join):
    node = await join(pod_resources_socket=None)
    assert node.view().source_faults == {"apiserver": None}
