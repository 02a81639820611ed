"""`perturb` and `restore-clocks`, as installed, on the stand-in driver."""

import contextlib
import json
import os
import signal
import subprocess

import pytest
from click.testing import CliRunner

from gpu_regime.cli import main, restore_clocks
from gpu_regime.clock_test import journal, recovery
from gpu_regime.clock_test.journal import JOURNAL
from gpu_regime.clock_test.past_results import ResultHistory
from gpu_regime.clock_test.state_dir import StateDir
from tests.standins import nvml
from tests.support.components import GPU_REGIME
from tests.support.daemon import Daemon
from tests.support.locked_driver import LOW, busy_driver, wait_locked
from tests.support.waiting import wait_until


@pytest.fixture
def driver(tmp_path, monkeypatch):
    with busy_driver(tmp_path) as driver:
        yield driver.activate(monkeypatch)


@pytest.fixture
def config(tmp_path, monkeypatch):
    path = tmp_path / "config.yaml"
    path.write_text(f"state_dir: {tmp_path}/state\ninterval: 200ms\nperturbation: {{phase: 2s}}\n")
    monkeypatch.setenv("GPU_REGIME_CONFIG", str(path))
    return path


@pytest.fixture
def run(config, driver):
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen([GPU_REGIME, *arguments], **pipes))
            stack.callback(process.kill)
            return process

        yield start


def ended(process):
    out, err = process.communicate()
    return process.returncode, out, err


def leave_locked(tmp_path, gpu, deadline=0):
    gpu.lock = LOW
    entry = {"version": 1, "boot_id": journal.boot_id(), "uuids": [gpu.uuid], "restore_mhz": None}
    entry |= {"written_at": 0, "deadline_monotonic": deadline, "low_mhz": LOW[0]}
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / JOURNAL).write_text(json.dumps(entry))


def test_perturb_beside_a_daemon_which_shows_the_lock_and_the_result(tmp_path, driver, run):
    with Daemon(tmp_path, config={"interval": "200ms"}) as daemon:
        process = run("perturb", "--gpu", "0", driver.gpus[1].uuid)
        during = daemon.wait_for(lambda each: each.total("perturbation_active") == 2, "the lock")
        assert during.total("perturbation_restore_pending") == 0
        status, out, err = ended(process)
        assert status == 0, err
        assert err.splitlines() == ["1/3 baseline", "2/3 low clock, 1485 MHz", "3/3 baseline again"]
        assert "GPU 0: compute" in out
        assert "GPU 1: compute" in out
        assert "1980 to 1485 MHz" in out
        # The stand-in's power ignores its clock, so slower arithmetic only costs energy.
        assert "395 to 395 W" in out
        assert "At 1485 MHz the same work took 33% more energy and 33% more time." in out
        after = daemon.wait_for(lambda each: each.series("perturbation_result_info"), "the result")
        assert after.value("perturbation_result_info", gpu=0, verdict="compute") == 1
        assert after.value("perturbation_sensitivity", gpu=0) == pytest.approx(1, abs=0.05)
        assert after.value("perturbation_power_watts", gpu=0, phase="low") == 395
        assert after.value("perturbation_slowdown_ratio", gpu=0) == pytest.approx(1 / 3)
    assert (driver.calls(nvml.LOCK), driver.calls(nvml.UNLOCK)) == (2, 2)


def test_perturb_times_a_command_and_keeps_its_output_apart(driver, run):
    status, out, err = ended(run("perturb", "--gpu", "0", "--", "sh", "-c", "echo hi; sleep 1.2"))
    assert status == 0, err
    assert err.splitlines().count("hi") == 3
    assert out.startswith("GPU 0: ")
    assert (driver.calls(nvml.LOCK), driver.gpus[0].lock) == (1, None)


def test_ctrl_c_unlocks_and_ends_the_command(tmp_path, driver, run):
    script = f"test -e {tmp_path}/state/{JOURNAL} && exec sleep 600; sleep 1.2"
    process = run("perturb", "--gpu", "0", "--", "sh", "-c", script)
    wait_locked(driver.gpus[0])
    process.send_signal(signal.SIGINT)
    status, _, err = ended(process)  # which waits for all that hold its standard error
    assert (status, driver.gpus[0].lock) == (1, None)
    assert "aborted (shutdown)" in err
    assert not (tmp_path / "state" / JOURNAL).exists()


def test_a_command_that_fails_ends_the_test(driver, run):
    status, _, err = ended(run("perturb", "--gpu", "0", "--", "sh", "-c", "exit 3"))
    assert (status, driver.clock_setting_calls()) == (1, 0)
    assert "skipped (command_failed): sh ended with status 3" in err


def test_beside_a_running_test_perturb_is_refused_and_restore_clocks_works(tmp_path, driver, run):
    leave_locked(tmp_path, driver.gpus[0], deadline=1e12)
    with StateDir(tmp_path / "state").ownership():
        status, _, err = ended(run("perturb", "--gpu", "1"))
        assert (status, driver.clock_setting_calls()) == (1, 0)
        assert "other_test" in err
        assert ended(run("restore-clocks"))[:2] == (0, f"restored {driver.gpus[0].uuid}\n")
    assert driver.gpus[0].lock is None
    assert (tmp_path / "state" / JOURNAL).exists(), "it is the running test's to retire"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu", "0", "train.sh"], "a command goes after --"),
        (["--gpu", "0", "--", "no-such-program"], "no such program"),
        (["--gpu", "7"], "there is no GPU 7: this node has 0, 1, 2"),
    ],
)
def test_bad_usage_is_status_2(driver, run, arguments, message):
    status, _, err = ended(run("perturb", *arguments))
    assert (status, driver.clock_setting_calls()) == (2, 0)
    assert message in err


def test_restore_clocks_with_no_journal_touches_nothing(tmp_path, driver, run):
    status, out, _ = ended(run("restore-clocks"))
    assert (status, driver.calls()) == (0, 0)
    assert f"nothing to restore: {tmp_path}/state does not exist. If state_dir has been" in out
    assert not (tmp_path / "state").exists()


def test_restore_clocks_restores_before_it_complains_of_the_config(tmp_path, config, driver, run):
    leave_locked(tmp_path, driver.gpus[0])
    config.write_text(config.read_text() + "engines: [oops\n")
    status, _, err = ended(run("restore-clocks"))
    assert (status, driver.gpus[0].lock) == (2, None)
    assert "config.yaml" in err


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("serve --listen nonsense", 2),
        ("serve --no-such-flag", 2),
        ("serve --listen nonsense 2>&-", 2),
        ("restore-clocks <&- >&- 2>&-", 0),
    ],
)
def test_an_orphaned_lock_is_restored_by_a_bad_start(tmp_path, config, driver, script, status):
    leave_locked(tmp_path, driver.gpus[0])
    command = ["sh", "-c", f'exec "$0" {script} --config "$1"', GPU_REGIME, config]
    done = subprocess.run(command, env=os.environ | {"GPU_REGIME_CONFIG": ""}, check=False)
    assert (done.returncode, driver.gpus[0].lock) == (status, None)


def test_a_daemon_with_no_standard_error_restores_and_runs(tmp_path, config, driver):
    leave_locked(tmp_path, driver.gpus[0])
    command = ["sh", "-c", 'exec "$0" serve --listen 127.0.0.1:0 2>&-', GPU_REGIME]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: process.poll() or not driver.gpus[0].lock, "the restore")
        finally:
            process.terminate()
    assert (process.returncode, driver.gpus[0].lock) == (0, None)


def test_restore_clocks_fails_on_a_damaged_journal_and_keeps_it(tmp_path, driver, run):
    leave_locked(tmp_path, driver.gpus[0])
    os.truncate(tmp_path / "state" / JOURNAL, 30)
    status, _, err = ended(run("restore-clocks"))
    assert (status, driver.clock_setting_calls()) == (1, 0)
    assert "is damaged" in err
    assert "nvidia-smi -i INDEX -rgc" in err
    assert (tmp_path / "state" / JOURNAL).exists()


def test_restore_clocks_fails_if_the_driver_refuses(tmp_path, config, driver, monkeypatch):
    leave_locked(tmp_path, driver.gpus[0])
    driver.fail(nvml.NO_PERMISSION, nvml.UNLOCK)
    monkeypatch.setattr(recovery, "_RESTORE_SECONDS", 0.3)
    monkeypatch.setattr(restore_clocks, "command_logs", lambda _: contextlib.nullcontext())
    result = CliRunner().invoke(main, ["restore-clocks"])
    assert result.exit_code == 1
    assert f"{driver.gpus[0].uuid} is not restored" in result.stderr
    assert (tmp_path / "state" / JOURNAL).exists()


@pytest.mark.parametrize(("rebooted", "expected"), [(False, 1), (True, 0)])
def test_restore_clocks_fails_while_a_gpu_is_known_to_have_stayed_slow(
    tmp_path, monkeypatch, driver, run, rebooted, expected
):
    state, uuid = StateDir(tmp_path / "state"), driver.gpus[0].uuid
    state.create()
    if rebooted:
        monkeypatch.setattr(journal, "boot_id", lambda: "an-earlier-boot")
    ResultHistory(state).note_stuck([uuid], LOW[0], 0)
    status, _, err = ended(run("restore-clocks"))
    assert (status, driver.clock_setting_calls()) == (expected, 0)
    assert (f"{uuid} was last seen at {LOW[0]} MHz" in err) != rebooted
