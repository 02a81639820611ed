"""Forks processes that each run one clock test against the stand-in driver, to be killed.

For each state_dir on standard input it prints a process id, and "ended" once that has ended. The
tester, journal and guard are the real ones; the samples are scripted, and phases pass quickly.
"""

import asyncio
import contextlib
import os
import sys
import time
from pathlib import Path

import structlog

from gpu_regime.clock_test.records import StopError
from gpu_regime.clock_test.tester import live_tester
from gpu_regime.core.clock_test_settings import ClockTestSettings
from gpu_regime.core.scalars import Duration
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Snapshot
from gpu_regime.system.clock import Clock
from tests.support.clock_rig import Card


class _Hurried(Clock):
    skipped = 0.0

    def monotonic(self):
        return time.monotonic() + self.skipped

    async def sleep(self, seconds):
        await asyncio.sleep(0.002)


async def _test(state_dir, uuids):
    clock, cards = _Hurried(), [Card(index, uuid) for index, uuid in enumerate(uuids)]
    # The guard's deadline is minutes away, so that it rescues no test that should fail.
    options = ClockTestSettings(phase=Duration(200))
    settings = Settings(Duration(30), Duration(30), state_dir, perturbation=options)
    tester = live_tester(settings, clock, None)

    def observe():
        statuses = tuple(card.status() for card in cards)
        tester.observe(Snapshot(clock.monotonic(), clock.wall(), gpus=statuses))

    observe()
    testing = asyncio.create_task(tester.test(uuids))
    while not testing.done() or tester.locks.journal:
        await clock.sleep(0)
        tester.under_test()
        if not tester.locks.journal:
            clock.skipped += 40
        elif tester.experiment and tester.experiment.holds_lock:
            clock.skipped += 10
        observe()
    with contextlib.suppress(StopError):
        await testing


def main():
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            asyncio.run(_test(str(Path(line.strip())), sys.argv[1:]))
            os._exit(0)
        os.write(1, f"{pid}\n".encode())
        # Left unreaped until the test has done with its id.
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        os.write(1, b"ended\n")
        sys.stdin.readline()
        os.waitpid(pid, 0)


if __name__ == "__main__":
    main()
