"""The daemon's beat."""

from collections.abc import AsyncIterator, Callable

from gpu_regime.system.clock import Clock

# After a late tick the next waits at least this much of an interval, since a burst of samples
# taken close together would each stand for almost no time.
_SHORTEST_REST = 0.5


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
