"""An administrator's lock survives, whenever it is set: the installed commands, on the stand-in."""

import json
import signal
import subprocess

import pytest

from gpu_regime.clock_test.journal import JOURNAL
from tests.standins.nvml import IDLE, LOCK, UNLOCK
from tests.support.clock_daemon import OFF, kill_all_under_the_lock, wait_retired
from tests.support.components import GPU_REGIME
from tests.support.locked_driver import guards, kill, wait_locked, wait_unlocked
from tests.support.waiting import wait_until

LOWER, HIGHER = (900, 900), (1740, 1740)


def wait_lock_sampled(daemon):
    daemon.wait_for(lambda each: each.value("sm_clock_hertz", gpu=0) == 1485e6, "the low clock")


@pytest.mark.parametrize("pin", [LOWER, HIGHER])
def test_a_pin_in_the_low_phase_aborts_the_test_and_stays(serve, gpu, state, pin):
    with serve() as daemon:
        wait_lock_sampled(daemon)
        gpu.lock = pin
        wait_retired(state)
        assert (gpu.lock, gpu.calls(UNLOCK)) == (pin, 0)
        assert daemon.wait_for_log("clock test aborted")["reason"] == "lock_lost"
        assert f"runs at {pin[0]} MHz" in daemon.wait_for_log("clock left as it is")["note"]


def test_a_pin_that_idleness_could_explain_is_lost_and_the_log_says_so(serve, gpu):
    with serve() as daemon:
        wait_lock_sampled(daemon)
        gpu.set(**IDLE)
        gpu.lock = LOWER
        wait_unlocked(gpu)
        assert "someone else" in daemon.wait_for_log("clock restored")["note"]


def test_a_pin_while_the_guard_starts_is_not_overwritten(serve, driver, gpu):
    guards_first_call = "nvmlDeviceGetSupportedMemoryClocks"
    gpu.hang(guards_first_call)
    with serve() as daemon:
        wait_until(lambda: gpu.hung_calls(guards_first_call), "the guard")
        gpu.lock = HIGHER
        gpu.release()
        wait_until(lambda: gpu.calls(LOCK) or daemon.logs("clock test skipped"), "its decision")
        assert (gpu.lock, driver.clock_setting_calls()) == (HIGHER, 0)
        assert daemon.wait_for_log("clock test skipped")["reason"] == "pinned"


@pytest.mark.parametrize("killed", ["serve", "perturb"])
def test_a_pin_after_the_guard_has_unlocked_survives_the_next_start(serve, gpu, state, killed):
    daemon = serve()
    if killed == "serve":
        with daemon:
            wait_locked(gpu)
            kill(daemon.process.pid)
    else:
        command = [GPU_REGIME, "perturb", "--gpu", "0", "--config", daemon.config_path]
        with subprocess.Popen(command) as process:
            wait_locked(gpu)
            process.kill()
    wait_until(lambda: not guards(state), "the guard to end")
    # At the test's own clock, so that only the receipt can tell whose it is.
    gpu.lock = pin = (1485, 1485)
    with serve(OFF):
        wait_retired(state)
    assert (gpu.lock, gpu.calls(UNLOCK)) == (pin, 1)


def test_a_pin_over_an_orphaned_lock_survives_restore_clocks(serve, gpu, state):
    with serve() as daemon:
        wait_lock_sampled(daemon)
        kill(daemon.process.pid, number=signal.SIGSTOP)
        kill(*daemon.children(), daemon.process.pid)
    gpu.lock = LOWER
    command = [GPU_REGIME, "restore-clocks", "--config", daemon.config_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert gpu.lock == LOWER
    assert done.stdout.startswith(f"left {gpu.uuid} as it is: it runs at 900 MHz")
    assert not (state / JOURNAL).exists()


def test_a_lock_that_no_guard_saw_take_effect_is_reset_whatever_the_clock(serve, gpu, state):
    kill_all_under_the_lock(serve, gpu)
    another = json.loads((state / JOURNAL).read_text()) | {"deadline_monotonic": 1}
    (state / JOURNAL).write_text(json.dumps(another))
    gpu.lock = HIGHER  # as if the driver had rounded the test's lock a long way
    with serve(OFF) as daemon:
        wait_unlocked(gpu)
        assert "never seen" in daemon.wait_for_log("clock restored")["note"]
