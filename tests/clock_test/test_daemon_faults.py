"""The installed daemon, real pynvml and the stand-in driver: each fault ends unlocked."""

import resource
import signal
import time
from pathlib import Path

import pytest

from gpu_regime.clock_test.journal import JOURNAL, RESTORED_JOURNAL
from tests.standins import nvml
from tests.standins.nvml import LOCK, UNLOCK
from tests.standins.vllm import FakeVllm, steady
from tests.support.clock_daemon import OFF, ON, kill_all_under_the_lock, wait_retired
from tests.support.clock_rig import SUNDAY_0300
from tests.support.locked_driver import GUARD, LOW, guards, kill, wait_locked, wait_unlocked
from tests.support.waiting import wait_until


def wait_pending(daemon, value):
    def shown(metrics):
        return metrics.value("perturbation_restore_pending", gpu=0) == value

    daemon.wait_for(shown, f"restore_pending {value}")


def test_switched_off_it_sets_no_clock_loads_no_scheduler_and_needs_no_state(serve, driver, state):
    config = OFF | {"perturbation": ON | {"enabled": False}}
    with serve(config, PYTHONPROFILEIMPORTTIME="1") as daemon:
        daemon.wait_for(lambda each: each.total("state_seconds_total", gpu=0) > 1, "some ticks")
        assert not any(GUARD.decode() in line for line in daemon.children().values())
    assert driver.clock_setting_calls() == 0
    assert not state.exists()
    imports = daemon.log_path.read_text()
    assert "gpu_regime.clock_test.locks" in imports
    assert "apscheduler" not in imports


def test_sigterm(serve, gpu, state):
    with serve() as daemon:
        wait_locked(gpu)
        assert daemon.stop() == 0
        wait_unlocked(gpu)
        assert daemon.logs("clock test aborted")


def test_sigkill_of_the_daemon_and_its_process_group(serve, gpu):
    with serve() as daemon:
        wait_locked(gpu)
        kill(-daemon.process.pid)
        wait_unlocked(gpu)


def test_sigkill_of_the_guard_and_the_sampling_worker(serve, gpu, state):
    with serve() as daemon:
        wait_locked(gpu)
        kill(*daemon.children())
        wait_unlocked(gpu)
        wait_retired(state)
        daemon.wait_for(lambda each: each.total("perturbation_aborts_total") == 1, "the abort")


def test_sigkill_of_all_and_a_restart_with_the_test_off(serve, gpu, state):
    kill_all_under_the_lock(serve, gpu)
    with serve(OFF):
        wait_unlocked(gpu)
        wait_retired(state)


def test_sigkill_of_all_and_a_restart_that_fails_on_its_config(serve, gpu, state):
    kill_all_under_the_lock(serve, gpu)
    daemon = serve({"intervall": "1s"})
    with pytest.raises(AssertionError, match="intervall: unknown key"):
        daemon.start()
    assert (daemon.process.returncode, gpu.lock) == (2, None)
    assert not (state / JOURNAL).exists()


def test_a_frozen_daemon(serve, gpu, state):
    with serve() as daemon:
        wait_locked(gpu)
        kill(-daemon.process.pid, number=signal.SIGSTOP)
        wait_unlocked(gpu)
        kill(-daemon.process.pid, number=signal.SIGCONT)
        daemon.wait_for_log("clock test aborted")
        wait_retired(state)


def test_a_gpu_that_hangs_under_the_lock_holds_up_no_other(serve, driver, state):
    hung, other = driver.gpus[:2]
    with FakeVllm(steady(step_seconds=0.05)) as vllm:
        # One engine makes the two a group.
        config = {"engines": [{"url": vllm.url, "gpus": [0, 1]}]}
        options = ON | {"gpus": [0, 1], "max_slowdown": 10}
        with serve(OFF | config | {"perturbation": options}) as daemon:
            wait_locked(hung, other)
            hung.hang()
            wait_unlocked(other)
            wait_pending(daemon, 1)
            assert hung.lock == LOW
            assert daemon.metrics().value("perturbation_restore_pending", gpu=1) == 0
            hung.release()
            wait_unlocked(hung)
            wait_pending(daemon, 0)
            wait_retired(state)


def test_a_restart_while_the_old_guards_lock_hangs(serve, gpu, state):
    gpu.hang(LOCK)
    with serve() as daemon:
        wait_until(lambda: gpu.hung_calls(LOCK), "the hang")
        kill(daemon.process.pid)
    with serve(OFF) as daemon:
        wait_until(lambda: gpu.calls(UNLOCK), "a reset")
        daemon.wait_for_log("clock restore failing")
        wait_pending(daemon, 1)
        assert guards(state)
        gpu.release()
        wait_retired(state)
        wait_unlocked(gpu)


def test_a_lock_that_lands_late_after_its_journal_was_moved_away(serve, gpu, state):
    gpu.hang(LOCK)
    with serve() as daemon:
        wait_until(lambda: gpu.hung_calls(LOCK), "the hang")
        (state / JOURNAL).unlink()
        daemon.write_config(OFF)
        assert "may still land" in daemon.wait_for_log("clock restore failing")["cause"]
        gpu.release()
        wait_until(lambda: not guards(state), "the guard to end")
        assert gpu.lock is None


def test_an_unlock_that_fails_and_later_works(serve, gpu, state):
    gpu.fail(nvml.UNKNOWN, UNLOCK)
    with serve() as daemon:
        wait_locked(gpu)
        daemon.write_config(OFF)
        wait_pending(daemon, 1)
        assert gpu.lock == LOW
        gpu.heal()
        wait_unlocked(gpu)
        wait_pending(daemon, 0)
        wait_retired(state)


@pytest.mark.parametrize("fault", ["full", "unwritable"])
def test_a_state_dir_that_takes_no_journal_means_no_lock(serve, driver, state, fault):
    # Root ignores file modes, so these are a size limit and a file in the directory's place.
    with serve(OFF) as daemon:
        if fault == "full":
            resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (0, 0))
        else:
            state.touch()
        daemon.write_config(OFF | {"perturbation": ON})
        daemon.wait_for(
            lambda each: each.value("perturbation_skips_total", reason="state_dir"), fault
        )
    assert driver.clock_setting_calls() == 0


def test_a_state_dir_that_fails_under_the_lock(serve, gpu, state):
    with serve() as daemon:
        wait_locked(gpu)
        (state / RESTORED_JOURNAL).mkdir()
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (0, 0))
        daemon.write_config(OFF)
        wait_unlocked(gpu)
        daemon.wait_for(lambda each: each.value("perturbation_active", gpu=0) == 0, "the end")
        wait_pending(daemon, 0)


def test_a_wall_clock_jump(serve, gpu, tmp_path):
    offset = tmp_path / "offset"

    def set_wall_clock(to):
        (draft := tmp_path / "draft").write_text(str(to - time.time()))
        draft.replace(offset)

    (tmp_path / "sitecustomize.py").write_text(
        "import pathlib, time\n"
        f"time.time = lambda real=time.time: real() + float(pathlib.Path('{offset}').read_text())\n"
    )
    set_wall_clock(SUNDAY_0300)
    weekly = ON | {"maintenance_windows": [{"cron": "0 3 * * 0", "duration": "1h"}]}
    with serve(OFF | {"perturbation": weekly}, PYTHONPATH=str(tmp_path)) as daemon:
        wait_locked(gpu)
        set_wall_clock(SUNDAY_0300 - 86400)
        wait_unlocked(gpu)
        assert daemon.wait_for_log("clock test aborted")["reason"] in ("window", "source_lost")


@pytest.mark.parametrize("guard", ["alive", "killed"])
def test_a_daemon_that_is_out_of_file_descriptors(serve, gpu, state, guard):
    with serve() as daemon:
        wait_locked(gpu)
        daemon.wait_for_log("clock locked")
        pid, (_, hard) = daemon.process.pid, resource.getrlimit(resource.RLIMIT_NOFILE)
        # Only numbers under the limit can be opened, and every one of those is taken. The guard's
        # pipes are the newest, so closing them frees none.
        taken = {int(each.name) for each in Path(f"/proc/{pid}/fd").iterdir()}
        first_free = min(set(range(len(taken) + 1)) - taken)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (first_free, hard))
        if guard == "killed":
            kill(*guards(state))
        wait_unlocked(gpu)
        wait_retired(state)
        assert not daemon.logs("clock restore failing")
