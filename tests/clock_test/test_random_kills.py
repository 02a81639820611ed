"""A hundred kills, at seeded moments from the baseline to the end of a test."""

import json
import random
import signal
import subprocess
import sys
import time

import pytest

from gpu_regime.clock_test.driver.control import GuardProcess
from gpu_regime.clock_test.journal import JOURNAL
from gpu_regime.clock_test.locks import ClockLocks
from gpu_regime.clock_test.records import Permit
from gpu_regime.clock_test.state_dir import StateDir
from gpu_regime.system.clock import Clock
from tests.standins.nvml import LOCK, UNLOCK
from tests.support.components import ROOT
from tests.support.locked_driver import busy_driver, guards, kill
from tests.support.waiting import wait_until


class Victims:
    def __init__(self, server):
        self._server = server

    def start(self, state):
        self._server.stdin.write(f"{state}\n")
        return int(self._server.stdout.readline())

    def wait(self):
        assert self._server.stdout.readline() == "ended\n"
        self._server.stdin.write("\n")


@pytest.fixture
def driver(tmp_path, monkeypatch):
    with busy_driver(tmp_path) as driver:
        # Wide enough for kills to fall inside the calls, and between one GPU's and the other's.
        driver.gpus[0].delay(0.02, LOCK, UNLOCK)
        yield driver.activate(monkeypatch)


@pytest.fixture
def victims(driver):
    command = [sys.executable, "-m", "tests.support.clock_victim"]
    command += [gpu.uuid for gpu in driver.gpus[:2]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as server:
        yield Victims(server)
        kill(-server.pid)


def restart(state):
    locks = ClockLocks(StateDir(state), GuardProcess, Permit(), Clock())
    wait_until(lambda: locks.step() or not locks.journal, "recovery")
    assert locks.fault is None


@pytest.mark.parametrize("seed", range(4))
def test_twenty_five_random_kills_all_end_unlocked(tmp_path, driver, victims, seed):
    gpus, chance = driver.gpus[:2], random.Random(seed)
    victims.start(tmp_path / "undisturbed")
    began = time.monotonic()
    victims.wait()
    test_seconds = time.monotonic() - began
    assert [gpu.calls(LOCK, UNLOCK) for gpu in gpus] == [2, 2]

    def locked():
        return {gpu.uuid for gpu in gpus if gpu.lock}

    caught_locked = 0
    for number in range(25):
        state, locks = tmp_path / f"state-{number}", driver.calls(LOCK)
        target, share = chance.choice(["owner", "guard", "both"]), chance.random()
        pid = victims.start(state)
        # Half count from the lock call, so that a slow machine does not spend them all on start-up.
        if number % 2:
            wait_until(lambda locks=locks: driver.calls(LOCK) > locks, "the lock call")
            share /= 4
        time.sleep(share * test_seconds)
        kill(pid, number=signal.SIGSTOP)
        caught_locked += bool(locked())
        kill(*([] if target == "owner" else guards(state)))
        kill(pid, number=signal.SIGCONT if target == "guard" else signal.SIGKILL)
        victims.wait()
        wait_until(lambda state=state: not guards(state), "the guard to end")

        case = f"kill {number} of the {target}"
        if locked():
            assert target == "both", f"{case}: the survivor did not unlock"
            assert locked() <= set(json.loads((state / JOURNAL).read_text())["uuids"]), case
        restart(state)
        assert not locked(), case
    assert caught_locked
