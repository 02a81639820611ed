"""Real daemons on a real API server find and judge the serving stacks, with or without root."""

import contextlib
import os
import socket
from pathlib import Path

import pytest

from tests.standins.dcgm import FakeDcgm
from tests.standins.nvml import DECODE
from tests.standins.vllm import FakeVllm, steady
from tests.support import stacks
from tests.support.chart import CHART, helm
from tests.support.cluster import pod
from tests.support.components import program
from tests.support.waiting import free_port

pytestmark = pytest.mark.xdist_group("kubernetes")

IMAGE_USER = 65532


def run_pod(api, node, document, *indexes):
    for index in indexes:
        node.gpus[index].set(**DECODE)
    api.add_pod(node.name, document)
    node.kubelet.hold(
        "ml", document["metadata"]["name"], {"main": [node.gpus[n].uuid for n in indexes]}
    )


def judged(metrics):
    return sorted(int(each.labels["gpu"]) for each in metrics.series("decode_dram_active_ratio"))


def as_image_user():
    """It keeps the right to pass file permissions, since the tests' own files are private."""
    if os.geteuid():
        return []
    ids = [f"--reuid={IMAGE_USER}", f"--regid={IMAGE_USER}", "--clear-groups", "--no-new-privs"]
    return [program("setpriv"), *ids, "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]


def test_the_restricted_mode_names_the_workload_and_judges_its_decode(api, add_node):
    release = "gpu-regime-restricted"
    levels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    api.add_namespace(release, levels)
    apply = ("apply", "--warnings-as-errors", "--filename=-")
    with pytest.raises(AssertionError, match="would violate PodSecurity"):
        api.kubectl(*apply, "--dry-run=server", text=helm("template", CHART, "-n", release).stdout)
    rendered = helm("template", release, CHART, "-n", release, examples=["restricted"])
    api.kubectl(*apply, text=rendered.stdout)

    node = add_node(gpus=2, release=release)
    node.gpus[1].set(**DECODE)
    with FakeDcgm() as dcgm, FakeVllm(steady(), model="llama") as vllm:
        api.add_pod(node.name, stacks.dcgm_exporter(dcgm.port))
        api.add_pod(node.name, stacks.kserve(vllm.port))
        dcgm.set(node.gpus[0].uuid, dram=0)
        dcgm.set(node.gpus[1].uuid, dram=0.78, pods=["chat-predictor-7d9f-x"])
        daemon = node.start(release, launcher=as_image_user())
        metrics = daemon.wait_for(lambda m: judged(m) == [1], "decode dram%")
        assert "\nUid:\t0" not in Path(f"/proc/{daemon.process.pid}/status").read_text()
        assert metrics.value("decode_dram_active_ratio") == pytest.approx(0.78, abs=0.02)
        named = {"workload": "chat-predictor", "revision": "7d9f", "model": "llama"}
        assert metrics.value("workload_info", gpu=1, workload_namespace="ml", **named) == 1
        up = {each.labels["source"]: each.value for each in metrics.series("source_up")}
        assert (up["apiserver"], up["dcgm"], "kubelet" in up) == (1, 1, False)

        # dcgm-exporter's page still names the pod.
        api.delete_pod("chat-predictor-7d9f-x")
        daemon.wait_for(lambda m: "chat-predictor" not in m.text, "the pod's series to go")


def test_the_four_stacks_are_judged_and_a_prefill_worker_is_not(api, add_node):
    node = add_node(gpus=7)
    with contextlib.ExitStack() as stack:
        kserve, nim, production, *ranks = (
            stack.enter_context(FakeVllm(steady(), model=f"model-{n}")) for n in range(7)
        )
        nim.path = "/v1/metrics"
        ucx = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        production_ports = (production.port, free_port(), ucx.getsockname()[1])
        run_pod(api, node, stacks.kserve(kserve.port), 0)
        run_pod(api, node, stacks.nim(nim.port, free_port()), 1)
        run_pod(api, node, stacks.production_stack(*production_ports), 2)
        decode, prefill = ([each.port for each in pair] for pair in (ranks[:2], ranks[2:]))
        run_pod(api, node, stacks.llm_d(decode, free_port()), 4, 3)
        run_pod(api, node, stacks.llm_d(prefill, free_port(), role="prefill"), 5, 6)

        metrics = node.start().wait_for(lambda m: judged(m) == [0, 1, 2, 3, 4], "decode dram%")
        for gpu in range(5):
            assert metrics.value("workload_info", gpu=gpu, model=f"model-{gpu}") == 1
        assert metrics.total("decode_unobservable_info", reason="prefill_role") == 2
        ucx.setblocking(False)
        with pytest.raises(BlockingIOError):
            ucx.accept()


def test_a_worker_is_judged_on_its_leader_on_another_node_until_that_is_gone(api, add_node):
    first, second = add_node(gpus=2), add_node(gpus=3)
    with FakeVllm(steady(), model="big") as leader, FakeVllm(steady()) as other:
        run_pod(api, first, stacks.group_member(0, 2, leader.port), 0, 1)
        run_pod(api, second, stacks.group_member(1, 2, leader.port, ip="127.0.0.2"), 0, 1)
        run_pod(api, second, pod("other", ports=[other.port]), 2)
        daemons = first.start(), second.start()
        for daemon, gpus in zip(daemons, ([0, 1], [0, 1, 2]), strict=True):
            metrics = daemon.wait_for(lambda m, gpus=gpus: judged(m) == gpus, "decode dram%")
            assert metrics.value("workload_info", gpu=1, workload="big", model="big") == 1

        api.delete_pod("big-0")
        metrics = daemons[1].wait_for(lambda m: judged(m) == [2], "the worker to go blind")
        assert metrics.total("decode_unobservable_info", reason="engine_down") == 2
        assert metrics.value("workload_info", gpu=0, workload="big") == 1
        assert "its leader is missing: pod big-0 is gone" in str(daemons[1].api()["gpus"][0])

        api.add_pod(first.name, stacks.group_member(0, 2, leader.port))
        daemons[1].wait_for(lambda m: judged(m) == [0, 1, 2], "the new leader")
