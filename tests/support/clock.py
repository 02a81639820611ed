"""A clock that moves only when the test moves it."""

import asyncio

from gpu_regime.system.clock import Clock


class FakeClock(Clock):
    def __init__(self, wall=1_800_000_000.0):
        self.now = 1000.0
        self.wall_offset = wall - self.now  # change this to step the wall clock
        self._sleepers = []

    def monotonic(self):
        return self.now

    def wall(self):
        return self.now + self.wall_offset

    async def sleep(self, seconds):
        if seconds <= 0:
            await asyncio.sleep(0)
            return
        woken = asyncio.get_running_loop().create_future()
        self._sleepers.append((self.now + seconds, woken))
        await woken

    async def advance(self, seconds):
        """Move on, wake those whose time has come, and let them run until they wait again."""
        self.now += seconds
        for deadline, woken in self._sleepers:
            if deadline <= self.now + 1e-9 and not woken.done():
                woken.set_result(None)
        self._sleepers = [each for each in self._sleepers if not each[1].done()]
        for _ in range(20):
            await asyncio.sleep(0)


class RacingClock(FakeClock):
    """For code with one sleeper: each sleep moves the time on and ends at once."""

    async def sleep(self, seconds):
        self.now += max(seconds, 0)
        await asyncio.sleep(0)
