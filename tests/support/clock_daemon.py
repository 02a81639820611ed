"""The installed daemon with the clock test on, for the fixtures in tests/perturbation."""

import signal

from gpu_regime.clock_test.journal import JOURNAL
from tests.support.locked_driver import LOW, kill, wait_locked
from tests.support.waiting import wait_until

ON = {
    "enabled": True,
    "phase": "2s",
    "gpus": [0],
    "maintenance_windows": [{"cron": "* * * * *", "duration": "1h"}],
}
OFF = {"interval": "200ms"}


def wait_retired(state):
    wait_until(lambda: not (state / JOURNAL).exists(), "the journal to be retired")


def kill_all_under_the_lock(serve, gpu):
    with serve() as daemon:
        wait_locked(gpu)
        kill(daemon.process.pid, number=signal.SIGSTOP)
        kill(*daemon.children(), daemon.process.pid)
    assert gpu.lock == LOW
