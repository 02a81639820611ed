"""gpu-regime with the rests between ticks skipped: accelerated.py SHARED_FILE serve ...

It keeps the seconds skipped, the ticks taken and its number of tasks in the shared file.
"""

import asyncio
import ctypes
import mmap
import sys
import time
from pathlib import Path

from gpu_regime.cli import main
from gpu_regime.collectors.nvml import process
from gpu_regime.system import clock

DAY_SECONDS = 86400
# Time slows for the nightly clock test, or its Lease would expire before the API server answered.
TEST_HOUR = 3
TEST_SECONDS = 300
TEST_SPEEDUP = 25


class Shared(ctypes.Structure):
    _fields_ = [(name, ctypes.c_double) for name in ("skipped_seconds", "ticks", "tasks")]

    @classmethod
    def at(cls, path):
        with Path(path).open("a+b") as file:
            file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))

    def monotonic(self):
        return time.monotonic() + self.skipped_seconds


class SkippingClock(clock.Clock):
    def __init__(self):
        self._shared = Shared.at(sys.argv[1])
        self._sleepers = {}

    def monotonic(self):
        return self._shared.monotonic()

    def wall(self):
        return time.time() + self._shared.skipped_seconds

    async def sleep(self, seconds):
        if asyncio.current_task().get_name() == "tick":
            self._skip(seconds)
            testing = self.wall() % DAY_SECONDS // TEST_SECONDS == TEST_HOUR * 3600 // TEST_SECONDS
            await asyncio.sleep(seconds / TEST_SPEEDUP if testing else 0)
            return
        woken = asyncio.Event()
        self._sleepers[woken] = self.monotonic() + seconds
        # Real time counts too, for when the tick is not running.
        timer = asyncio.get_running_loop().call_later(seconds, woken.set)
        try:
            await woken.wait()
        finally:
            timer.cancel()
            del self._sleepers[woken]

    def _skip(self, seconds):
        self._shared.skipped_seconds += seconds
        self._shared.ticks += 1
        if self._shared.ticks % 100 == 0:
            self._shared.tasks = len(asyncio.all_tasks())
        for woken, due in self._sleepers.items():
            if due <= self.monotonic():
                woken.set()


if __name__ == "__main__":
    clock.Clock = SkippingClock
    process._WORKER = "accelerated_worker"
    main(sys.argv[2:])
