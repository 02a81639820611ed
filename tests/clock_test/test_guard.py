"""The guard, through real pynvml. Its deadline is an hour off unless that is what is tested."""

import fcntl
import signal

import pytest

from gpu_regime.clock_test.driver import receipts as clock_receipts
from gpu_regime.clock_test.driver.control import GuardProcess, GuardState, LockOrder
from gpu_regime.clock_test.journal import JOURNAL, RECEIPTS, lock_may_land
from gpu_regime.clock_test.obstacles import missing_privilege
from gpu_regime.clock_test.state_dir import StateDir
from tests.standins import nvml
from tests.standins.nvml import INIT, LOCK, UNLOCK
from tests.support.locked_driver import busy_driver, guards, kill, wait_locked, wait_unlocked
from tests.support.waiting import wait_until

INVALID_ARGUMENT = 2


@pytest.fixture
def driver(tmp_path, monkeypatch):
    with busy_driver(tmp_path) as driver:
        yield driver.activate(monkeypatch)


@pytest.fixture
def lock(driver, tmp_path):
    def start(mhz=1485, pinned=None, hold_seconds=3600):
        uuids = tuple(gpu.uuid for gpu in driver.gpus[:2])
        with (tmp_path / JOURNAL).open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            restore = (uuids, pinned, "journal", str(tmp_path / RECEIPTS), True)
            lock = (mhz, dict.fromkeys(uuids, 1980), hold_seconds, file.name, file.fileno())
            return GuardProcess(LockOrder(*restore, *lock))

    return start


def last_words(guard):
    wait_until(lambda: not guard.running(), "the guard to end")
    return list(guard.reports().values())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_unlocks(driver, lock, tmp_path, number):
    guard = lock(mhz=1490)  # which is rounded to a clock that the GPU lists
    wait_locked(*driver.gpus[:2])
    kill(*guards(tmp_path), number=number)
    assert [report.state for report in last_words(guard)] == [GuardState.RESTORED] * 2
    assert [gpu.lock for gpu in driver.gpus[:2]] == [None, None]


def test_the_deadline_unlocks(driver, lock):
    last_words(lock(hold_seconds=0.05))
    assert driver.calls(LOCK) == driver.calls(UNLOCK) > 0
    assert [gpu.lock for gpu in driver.gpus[:2]] == [None, None]


def test_a_stopped_guard_is_woken_to_unlock(driver, lock, tmp_path):
    guard = lock()
    wait_locked(*driver.gpus[:2])
    kill(*guards(tmp_path), number=signal.SIGSTOP)
    guard.release()
    wait_unlocked(*driver.gpus[:2])


def test_a_hung_lock_holds_up_no_other_gpu_and_is_undone_when_it_lands(driver, lock, tmp_path):
    hung, other = driver.gpus[:2]
    hung.hang(LOCK)
    guard = lock()
    wait_locked(other)
    wait_until(lambda: hung.hung_calls(LOCK), "the hang")
    guard.release()
    wait_unlocked(other)
    assert lock_may_land(StateDir(tmp_path))
    hung.release()
    last_words(guard)
    assert (hung.lock, hung.calls(UNLOCK)) == (None, 1)
    assert not lock_may_land(StateDir(tmp_path))


def test_a_lock_that_is_called_off_in_time_is_never_set(driver, lock):
    driver.hang(INIT)
    guard = lock()
    guard.release()
    wait_until(lambda: driver.hung_calls(INIT), "the guard to start")
    driver.release()
    assert [report.state for report in last_words(guard)] == [GuardState.UNTOUCHED] * 2
    assert driver.clock_setting_calls() == 0


@pytest.mark.parametrize(
    ("code", "refusal", "resets"),
    [
        (nvml.NO_PERMISSION, "no_permission", 0),
        (nvml.NOT_SUPPORTED, "unsupported", 0),
        (nvml.UNKNOWN, None, 1),
    ],
)
def test_one_failed_lock_ends_the_groups(driver, lock, code, refusal, resets):
    failing, other = driver.gpus[:2]
    failing.fail(code, LOCK)
    assert last_words(lock())[0].refusal == refusal
    assert (failing.calls(UNLOCK), other.lock) == (resets, None)


@pytest.mark.parametrize("ending", ["the driver recovers", "someone else restores"])
def test_it_goes_on_trying_to_unlock_until(driver, lock, tmp_path, ending):
    gpu = driver.gpus[0]
    gpu.fail(nvml.UNKNOWN, UNLOCK)
    guard = lock()
    wait_locked(gpu)
    guard.release()
    wait_until(lambda: gpu.calls(UNLOCK) >= 3, "retries")
    assert guard.reports()[gpu.uuid].fault == "NVML: Unknown Error"
    if ending == "the driver recovers":
        gpu.heal()
        wait_unlocked(gpu)
    else:
        (tmp_path / JOURNAL).unlink()
    last_words(guard)


@pytest.mark.parametrize(("error", "ends_at"), [(0, (1800, 1980)), (INVALID_ARGUMENT, None)])
def test_a_pinned_range_is_put_back_or_else_the_clock_is_reset(driver, lock, error, ends_at):
    guard = lock(pinned=(1800, 1980))
    wait_locked(*driver.gpus[:2])
    driver.fail(error, LOCK)
    guard.release()
    last_words(guard)
    assert [gpu.lock for gpu in driver.gpus[:2]] == [ends_at] * 2


@pytest.mark.parametrize("fault", ["hang", "fail", "power cap", "heat", "idle"])
def test_a_clock_that_cannot_be_read_or_has_a_reason_to_be_lower_is_unlocked(
    driver, lock, tmp_path, fault
):
    gpu, guard = driver.gpus[0], lock()
    wait_until(lambda: gpu.uuid in clock_receipts.read(tmp_path / RECEIPTS, "journal"), "the lock")
    gpu.lock = (900, 900)  # the stand-in's only way to run under a lock
    {
        "hang": lambda: gpu.hang("nvmlDeviceGetClockInfo"),
        "fail": lambda: gpu.fail(nvml.UNKNOWN, "nvmlDeviceGetClockInfo"),
        "power cap": lambda: gpu.set(throttle_mask=0x4),
        "heat": lambda: gpu.set(throttle_mask=0x20),
        "idle": lambda: gpu.set(throttle_mask=0x1),
    }[fault]()
    guard.release()
    assert "so it was unlocked" in last_words(guard)[0].fault
    assert gpu.lock is None


def test_privilege_is_cap_sys_admin_on_the_host():
    host, container = "  0  0 4294967295\n", "0 100000 65536\n"
    assert missing_privilege("Name:\tx\nCapEff:\t0000000000200000\n", host) is None
    assert "lacks" in missing_privilege("CapEff:\t00000000a80425fb\n", host)
    assert "user namespace" in missing_privilege("CapEff:\t000001ffffffffff\n", container)
