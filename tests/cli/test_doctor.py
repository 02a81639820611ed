import os
import subprocess

import yaml

from tests.standins import nvml
from tests.standins.dcgm import FakeDcgm
from tests.standins.nvml import FakeDriver
from tests.standins.vllm import FakeVllm, steady
from tests.support.components import GPU_REGIME
from tests.support.waiting import LIMIT_SECONDS


def doctor(folder, driver, **config):
    """Its exit status, and its output as one line."""
    path = folder / "config.yaml"
    usual = {"interval": "200ms", "state_dir": str(folder / "state")}
    path.write_text(yaml.safe_dump(usual | config))
    done = subprocess.run(
        [GPU_REGIME, "doctor", "--config", path],
        env=os.environ | driver.env,
        capture_output=True,
        text=True,
        timeout=LIMIT_SECONDS,
        check=False,
    )
    assert done.stderr == ""
    assert all(line.isprintable() for line in done.stdout.split("\n"))
    return done.returncode, " ".join(done.stdout.split())


def test_it_names_each_gpus_source_and_each_engine_and_changes_nothing(tmp_path):
    with (
        FakeDriver(tmp_path, [nvml.H100, nvml.A100, nvml.A100]) as driver,
        FakeVllm(steady(), model="llama\x1b[2J") as vllm,
        FakeDcgm() as dcgm,
    ):
        for gpu in driver.gpus:
            gpu.set(**nvml.DECODE)
        dcgm.set(driver.gpus[1].uuid, graphics=1, tensor=0.14, dram=0.78)
        engines = [
            {"name": "chat", "url": vllm.url, "gpus": [0]},
            {"name": "mute", "url": f"{vllm.url}/not-here", "gpus": [1]},
        ]
        test = {"enabled": True, "maintenance_windows": [{"cron": "* * * * *", "duration": "1h"}]}
        status, text = doctor(
            tmp_path, driver, engines=engines, dcgm={"url": dcgm.url}, perturbation=test
        )
        assert driver.clock_setting_calls() == 0
        assert driver.users() == []
    assert not (tmp_path / "state").exists()
    assert status == 0
    for words in (
        "ok NVIDIA driver 570.133.20, with 3 GPUs",
        "ok GPU 0 (NVIDIA H100 80GB HBM3): GPM counters; regime now: memory",
        "warn GPU 1 (NVIDIA A100-SXM4-80GB): dcgm-exporter, without some arithmetic pipes",
        "warn GPU 2 (NVIDIA A100-SXM4-80GB): plain NVML",
        r"ok chat: vllm serving llama",
        "answered HTTP 404 -> Check the address",
        "no engine is known on GPU 2",
        "it is on",
        "can judge every GPU",
    ):
        assert words in text


def test_with_no_driver_it_fails_and_says_what_to_install(tmp_path):
    with FakeDriver(tmp_path) as driver:
        driver.uninstall()
        status, text = doctor(tmp_path, driver)
    assert status == 1
    assert "fail cannot start NVML: libnvidia-ml.so.1 was not found" in text


def test_a_lost_gpu_fails_it_and_the_others_are_still_checked(tmp_path):
    with FakeDriver(tmp_path, 2) as driver:
        driver.gpus[1].fail(nvml.GPU_IS_LOST)
        status, text = doctor(tmp_path, driver)
    assert status == 1
    assert "ok GPU 0" in text
    assert "fail GPU at index 1:" in text
    assert "cannot judge every GPU" in text
