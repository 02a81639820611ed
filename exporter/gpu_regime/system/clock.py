"""Time, as something that tests can replace."""

import asyncio
import time


class Clock:
    def monotonic(self) -> float:
        """For every duration and deadline, so that a stepped wall clock corrupts nothing."""
        return time.monotonic()

    def wall(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
