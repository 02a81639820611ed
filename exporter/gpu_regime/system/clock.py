"""Time, as something that tests can replace, and the daemon's beat."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

# After a late tick the next waits at least this much of an interval, since a burst of samples
# taken close together would each stand for almost no time.
_SHORTEST_REST = 0.5


class Clock:
    def monotonic(self) -> float:
        """For every duration and deadline, so that a stepped wall clock corrupts nothing."""
        return time.monotonic()

    def wall(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class Stopwatch:
    """`with stopwatch:` times a read in real seconds, whether or not it succeeds."""

    def __init__(self) -> None:
        self.seconds: float | None = None  # of the latest one that has ended
        self._began = 0.0

    def __enter__(self) -> None:
        self._began = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self.seconds = time.monotonic() - self._began


async def ticks(clock: Clock, interval: Callable[[], float]) -> AsyncIterator[None]:
    """Yield at once and then once per interval, without drift. Missed ticks are not made up."""
    due = clock.monotonic()
    while True:
        began = clock.monotonic()
        yield
        due += interval()
        if due < began + interval() * _SHORTEST_REST:
            due = began + interval()
        await clock.sleep(max(due - clock.monotonic(), 0))
