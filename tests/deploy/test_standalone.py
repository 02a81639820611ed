import shutil
import subprocess

import pytest
import yaml

from tests.support.components import GPU_REGIME, ROOT, program

DEPLOY = ROOT / "deploy"


@pytest.mark.parametrize("clock_test", [False, True])
def test_systemd_accepts_the_unit(tmp_path, clock_test):
    unit = tmp_path / "gpu-regime.service"
    text = (DEPLOY / "systemd" / unit.name).read_text()
    unit.write_text(text.replace("/opt/gpu-regime/bin/gpu-regime", GPU_REGIME))
    assert f"\nExecStopPost={GPU_REGIME} restore-clocks " in unit.read_text()
    assert "\nWants=network-online.target\nAfter=network-online.target " in text
    if clock_test:
        (tmp_path / f"{unit.name}.d").mkdir()
        shutil.copy(DEPLOY / "systemd" / "clock-test.conf", tmp_path / f"{unit.name}.d")
    command = [program("systemd-analyze"), "verify", "--man=no", unit]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert str(tmp_path) not in done.stderr


def test_the_compose_file_mounts_what_exists_and_listens_on_loopback():
    folder = DEPLOY / "compose"
    for service in yaml.safe_load((folder / "compose.yaml").read_text())["services"].values():
        assert all(port.startswith("127.0.0.1:") for port in service["ports"])
        for volume in service.get("volumes", ()):
            assert (folder / volume.partition(":")[0]).exists()


def test_prometheus_accepts_the_demos_config_and_finds_the_rules(tmp_path):
    shutil.copy(DEPLOY / "compose" / "prometheus.yaml", tmp_path)
    (tmp_path / "rules").symlink_to(DEPLOY / "rules")
    command = [program("promtool"), "check", "config", tmp_path / "prometheus.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 rule files found" in done.stdout
