"""A stand-in driver for tests that lock its clocks from real processes."""

import contextlib
import os
import signal
from pathlib import Path

from gpu_regime.clock_test.driver import guard
from tests.standins.nvml import GEMM, FakeDriver
from tests.support.waiting import wait_until

LOW = (1485, 1485)
ADMINISTRATORS_LOCK = (900, 900)


@contextlib.contextmanager
def busy_driver(folder):
    """GPUs 0 and 1 are at work. GPU 2 has an administrator's lock, which must survive."""
    with FakeDriver(folder, 3) as driver:
        for gpu in driver.gpus:
            gpu.set(**GEMM)
        driver.gpus[2].lock = ADMINISTRATORS_LOCK
        try:
            yield driver
            assert driver.gpus[2].lock == ADMINISTRATORS_LOCK
        finally:
            kill(*driver.users())


GUARD = guard.__name__.encode()


def guards(state_dir):
    """The ids of the guards that were started to lock for this state_dir."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            line = path.read_bytes()
            if GUARD in line and os.fsencode(f"{state_dir}/") in line:
                found.append(int(path.parent.name))
    return found


def kill(*pids, number=signal.SIGKILL):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def wait_locked(*gpus):
    wait_until(lambda: all(gpu.lock == LOW for gpu in gpus), "the lock")


def wait_unlocked(*gpus):
    wait_until(lambda: all(gpu.lock is None for gpu in gpus), "the unlock")
