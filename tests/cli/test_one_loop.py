"""What every command that watches the node gets from the one loop."""

import json
import subprocess
import sys

from click.testing import CliRunner

from gpu_regime.cli import main
from gpu_regime.clock_test import journal
from tests.support.locked_driver import LOW, busy_driver


def invoke(tmp_path, *arguments, first=""):
    config = tmp_path / "config.yaml"
    config.write_text(
        f"state_dir: {tmp_path}/state\ninterval: 200ms\nperturbation: {{phase: 2s}}\n"
    )
    script = f"{first}\nfrom gpu_regime.cli import main\nmain()"
    command = [sys.executable, "-c", script, *arguments, "--config", config]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_record_marks_the_seconds_under_another_process_s_clock_lock(tmp_path, monkeypatch):
    with busy_driver(tmp_path) as driver:
        locked, free = driver.activate(monkeypatch).gpus[:2]
        entry = {"version": 1, "boot_id": journal.boot_id(), "uuids": [locked.uuid]}
        entry |= {"written_at": 0, "deadline_monotonic": 0, "low_mhz": LOW[0], "restore_mhz": None}
        (tmp_path / "state").mkdir()
        (tmp_path / "state" / journal.JOURNAL).write_text(json.dumps(entry))
        invoke(tmp_path, "record", tmp_path / "run", "--duration", "3s")
        assert driver.clock_setting_calls() == 0
    analysed = CliRunner().invoke(main, ["analyze", str(tmp_path / "run"), "--json"])
    seconds = {g["uuid"]: sum(g["seconds"].values()) for g in json.loads(analysed.stdout)["gpus"]}
    assert seconds[locked.uuid] == 0 < seconds[free.uuid]


def test_perturb_names_a_failure_of_its_own_sampling(tmp_path, monkeypatch):
    bug = "from gpu_regime.core.pipeline import Pipeline; Pipeline.advance = lambda *_: 1 / 0"
    with busy_driver(tmp_path) as driver:
        driver.activate(monkeypatch)
        result = invoke(tmp_path, "perturb", "--gpu", "0", first=bug)
    assert result.returncode == 1
    assert "own sampling failed: ZeroDivisionError" in result.stderr
    assert "source_lost" not in result.stderr
