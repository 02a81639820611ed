"""GPU and driver faults as an operator sees them: in /metrics, the probes and the log."""

import pytest

from tests.standins import nvml
from tests.standins.nvml import DECODE, FakeDriver
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until

CONFIG = {"interval": "200ms", "window": "600ms"}
# All that may be left of a GPU that is down: who it is, and what does not rest on a reading.
LASTING = {
    "gpu_up", "gpu_info", "workload_info", "decode_dram_threshold_ratio", "decode_observable",
    "perturbation_active", "perturbation_restore_pending",
}  # fmt: skip


@pytest.fixture
def driver(tmp_path):
    with FakeDriver(tmp_path, 4) as driver:
        for gpu in driver.gpus:
            gpu.set(**DECODE)
        yield driver


def up(metrics):
    return [metrics.value("gpu_up", gpu=index) for index in range(4)]


def causes(daemon, event, name):
    return [entry["cause"] for entry in daemon.logs(event) if entry["name"] == name]


def test_with_no_driver_it_says_why_once_stays_alive_and_becomes_ready_later(tmp_path, driver):
    driver.fail(nvml.DRIVER_NOT_LOADED, nvml.INIT)
    with Daemon(tmp_path, config=CONFIG, env=driver.env) as daemon:
        wait_until(lambda: driver.calls(nvml.INIT) >= 2, "a second attempt")
        metrics = daemon.wait_for(lambda each: each.value("source_up", source="nvml") == 0, "down")
        assert not metrics.series("gpu_up")
        assert metrics.value("build_info", mode="live") == 1
        status, _, body = daemon.get("/readyz")
        assert (status, daemon.status("/healthz")) == (503, 200)
        assert b"kernel driver is not loaded" in body

        driver.heal()
        metrics = daemon.wait_for_regime("memory", gpu=0)
        assert (metrics.value("source_up", source="nvml"), daemon.status("/readyz")) == (1, 200)
        (cause,) = causes(daemon, "source failing", "nvml")
        assert "kernel driver is not loaded" in cause
        assert "--demo" in cause
        assert daemon.logs("source recovered")


def test_lost_hung_and_unsupported_gpus_go_down_alone_and_come_back(tmp_path, driver):
    lost, hung, unsupported, _ = driver.gpus
    with Daemon(tmp_path, config=CONFIG, env=driver.env) as daemon:
        daemon.wait_for(lambda each: up(each) == [1, 1, 1, 1], "every GPU")
        lost.fail(nvml.GPU_IS_LOST)
        hung.hang()
        unsupported.fail(nvml.NOT_SUPPORTED)

        metrics = daemon.wait_for(lambda each: up(each) == [0, 0, 0, 1], "three GPUs down")
        for gpu in (lost, hung, unsupported):
            left = {each.name for each in metrics.samples if each.labels.get("uuid") == gpu.uuid}
            assert {name.removeprefix("gpu_regime_") for name in left} <= LASTING
        assert metrics.regime(gpu=3) == "memory"
        assert metrics.value("gpus_expected") == 4
        assert metrics.value("source_up", source="nvml") == 1
        assert (daemon.status("/healthz"), daemon.status("/readyz")) == (200, 200)
        wait_until(lambda: len(daemon.logs("gpu failing")) >= 3, "the faults in the log")
        assert causes(daemon, "gpu failing", lost.uuid) == ["GPU is lost (NVML error 15)"]
        assert causes(daemon, "gpu failing", hung.uuid) == ["a call to the driver has not returned"]
        assert causes(daemon, "gpu failing", unsupported.uuid) == ["Not Supported (NVML error 3)"]

        driver.heal()
        daemon.wait_for(lambda each: each.total("state", regime="memory") == 4, "recovery")
        assert driver.clock_setting_calls() == 0


def test_a_gpu_lost_before_the_start_shows_as_a_shortfall_and_in_the_log(tmp_path, driver):
    driver.gpus[2].fail(nvml.GPU_IS_LOST)
    with Daemon(tmp_path, config=CONFIG, env=driver.env) as daemon:
        metrics = daemon.wait_for(lambda each: up(each) == [1, 1, None, 1], "the other GPUs")
        assert metrics.value("gpus_expected") == 4
        daemon.wait_for_log("gpu failing")
        assert causes(daemon, "gpu failing", "index 2") == ["GPU is lost (NVML error 15)"]


def test_sigterm_while_nvml_hangs_ends_the_daemon_and_its_worker(tmp_path, driver):
    with Daemon(tmp_path, config=CONFIG, env=driver.env) as daemon:
        daemon.wait_for(lambda each: each.series("gpu_up"), "a GPU")
        driver.hang()
        wait_until(driver.hung_calls, "the hang")
        assert daemon.status("/metrics") == 200
        assert daemon.stop() == 0
        wait_until(lambda: not driver.users(), "the worker to end")
