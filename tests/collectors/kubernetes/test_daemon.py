"""Real daemons with the config, environment and account that the installed chart gives a pod."""

import contextlib
import os
import signal
import subprocess

import pytest
import yaml

from gpu_regime.clock_test.cluster.lock_record import leases_path
from tests.standins.nvml import DECODE, GEMM, INIT, UNLOCK
from tests.standins.vllm import FakeVllm, steady
from tests.support.chart import render
from tests.support.cluster import pod
from tests.support.components import GPU_REGIME
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("kubernetes")

SLOT = f"{leases_path('gpu-regime')}/gpu-regime-test-slot-0"


def test_an_engine_is_found_and_judged_on_its_own_gpu_with_no_engine_config(api, add_node):
    node = add_node(gpus=3)
    node.gpus[0].set(**GEMM)
    node.gpus[1].set(**DECODE)
    daemon = node.start()
    with FakeVllm(steady(), model="llama") as vllm:
        api.add_pod(node.name, pod("train-x", owner=("Job", "train"), ip=None))
        node.kubelet.hold("ml", "train-x", {"main": [node.gpus[0].uuid]})
        serving = pod(
            "llm-7d9f-x",
            ports=[vllm.port],
            owner=("ReplicaSet", "llm-7d9f"),
            labels={"pod-template-hash": "7d9f"},
            annotations={"gpu-regime/threshold": "60%"},
        )
        api.add_pod(node.name, serving)
        node.kubelet.hold("ml", "llm-7d9f-x", {"main": [node.gpus[1].uuid]})

        # The first figure rests on twenty steps, and each step more or less moves it by 0.015.
        daemon.wait_for(lambda m: m.total("decode_seconds_total") > 1, "a second of decode")
        metrics = daemon.wait_for(lambda m: m.series("decode_dram_active_ratio"), "decode dram%")
        (decode,) = metrics.series("decode_dram_active_ratio")
        assert (decode.labels["uuid"], decode.value) == (
            node.gpus[1].uuid,
            pytest.approx(0.78, abs=0.02),
        )
        assert metrics.value("decode_dram_threshold_ratio", gpu=1) == 0.6
        named = {"workload": "llm", "revision": "7d9f", "engine": "vllm", "model": "llama"}
        assert metrics.value("workload_info", gpu=1, workload_namespace="ml", **named) == 1
        assert metrics.value("workload_info", gpu=0, workload="train") == 1
        assert metrics.value("pod_info", gpu=1, workload_pod="llm-7d9f-x", image="vllm:1") == 1
        assert [metrics.value("source_up", source=s) for s in ("kubelet", "apiserver")] == [1, 1]
        assert "llm-7d9f-x" in str(daemon.api()["gpus"][1])
        assert not any("Authorization" in headers for _, headers in vllm.requests)

        node.link.cut()
        metrics = daemon.wait_for(lambda m: m.value("source_up", source="apiserver") == 0, "a 0")
        assert metrics.value("gpu_up", gpu=1) == 1
        assert metrics.value("workload_info", gpu=1, workload="llm") == 1
        assert [daemon.status(probe) for probe in ("/healthz", "/readyz")] == [200, 200]

        node.kubelet.drop("ml", "llm-7d9f-x")
        api.delete_pod("llm-7d9f-x")
        node.link.mend()
        gone = daemon.wait_for(lambda m: "llm-7d9f-x" not in m.text, "the pod's series to go")
        assert not gone.series("workload_info", workload="llm")
        assert not gone.series("decode_dram_active_ratio")


def test_the_driver_is_let_go_while_the_gpu_operator_works_on_it(api, add_node):
    node = add_node()
    daemon = node.start()
    daemon.wait_for(lambda m: m.value("gpu_up") == 1, "the GPU")
    assert node.driver.users()
    api.label_node(node.name, {"nvidia.com/gpu.deploy.dcgm": "paused-for-driver-upgrade"})
    daemon.wait_for(lambda m: m.value("nvml_released") == 1, "the metric")
    wait_until(lambda: not node.driver.users(), "NVML to be let go")
    assert [daemon.status(probe) for probe in ("/healthz", "/readyz")] == [200, 200]
    api.label_node(node.name, {"nvidia.com/gpu.deploy.dcgm": "true"})
    daemon.wait_for(lambda m: m.value("gpu_up") == 1 and not m.value("nvml_released"), "it")


def test_three_daemons_never_test_at_once_even_when_the_holder_is_killed(api, add_node):
    nodes = [add_node() for _ in range(3)]
    for node in nodes:
        node.gpus[0].set(**GEMM)
        node.driver.hang(INIT)  # or the first could finish its test before the last has started
    daemons = {node: node.start("gpu-regime-clock-test") for node in nodes}
    for node in nodes:
        node.driver.release(INIT)
    tested = []

    def watch():
        # Read twice, since a hand-over between two readings is no overlap.
        locked = [node for node in [each for each in nodes if each.locked()] if node.locked()]
        assert len(locked) <= 1
        tested.extend(node for node in locked if node not in tested)
        return locked

    (holder,) = wait_until(watch, "the first lock")
    daemons[holder].stop(signal.SIGKILL)
    wait_until(lambda: not watch(), "its guard to unlock")

    for node in set(nodes) - {holder}:
        daemon = daemons[node]
        skips = daemon.metrics().total("perturbation_skips_total", reason="no_permit")
        daemon.wait_for(
            lambda m, before=skips: (
                m.total("perturbation_skips_total", reason="no_permit") > before
            ),
            "a refusal while the dead holder's slot lasts",
        )
    watch()
    assert tested == [holder]
    assert api.must("GET", SLOT)["spec"]["holderIdentity"].startswith(holder.name)

    api.must("PATCH", SLOT, {"spec": {"leaseDurationSeconds": 1}})  # rather than wait a minute
    wait_until(lambda: watch() and len(tested) == 3, "the other two to test in turn", limit=120)


def test_a_lock_left_by_a_kill_is_reported_after_a_rollback_until_the_job_restores(api, add_node):
    node = add_node()
    gpu = node.gpus[0]
    gpu.set(**GEMM)
    gpu.hang(UNLOCK)  # so that no guard can unlock between the two kills
    daemon = node.start("gpu-regime-clock-test")
    wait_until(node.locked, "the lock")
    for pid in {daemon.process.pid, *daemon.children(), *node.driver.users()}:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not node.driver.users(), "the container to be gone")
    gpu.release(UNLOCK)

    calls = node.driver.clock_setting_calls()
    unprivileged = node.start()
    unprivileged.wait_for(
        lambda m: m.value("perturbation_restore_pending", uuid=gpu.uuid) == 1, "the report"
    )
    assert node.locked()
    assert node.driver.clock_setting_calls() == calls

    job = render(values={"restore": {"node": node.name}})
    documents = [each for (_, name), each in job.items() if name.startswith("gpu-regime-restore")]
    api.kubectl("apply", "--filename=-", text=yaml.safe_dump_all(documents))
    config = node.folder / "restore.yaml"
    config.write_text(yaml.safe_dump(node.config("gpu-regime-restore")))
    done = subprocess.run(
        [GPU_REGIME, "restore-clocks", "--config", config],
        env=os.environ | node.env,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stdout) == (0, f"restored {gpu.uuid}\n"), done.stderr
    assert not node.locked()
    unprivileged.wait_for(
        lambda m: m.value("perturbation_restore_pending", uuid=gpu.uuid) == 0, "the all-clear"
    )
    events = api.must("GET", "/api/v1/namespaces/gpu-regime/events")["items"]
    assert "ClockUnlocked" in [each["reason"] for each in events]
