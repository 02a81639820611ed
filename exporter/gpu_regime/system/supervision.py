"""Keeps a background task's failure from ending the daemon, or from going unnoticed."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from gpu_regime.system.backoff import Backoff
from gpu_regime.system.clock import Clock

log = structlog.get_logger()

_FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0


def supervise(name: str, run: Callable[[], Awaitable[None]], clock: Clock) -> asyncio.Task[None]:
    """Start `run`, and start it again with back-off whenever it raises."""

    async def keep_running() -> None:
        backoff = Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
        while True:
            try:
                return await run()
            except Exception:
                delay = backoff.next_seconds()
                log.exception("task failed and will start again", task=name, retry_seconds=delay)
            await clock.sleep(delay)

    return asyncio.create_task(keep_running(), name=name)


async def cancel(*tasks: asyncio.Task[object] | None) -> None:
    running = [task for task in tasks if task]
    for task in running:
        task.cancel()
    if running:
        await asyncio.gather(*running, return_exceptions=True)
