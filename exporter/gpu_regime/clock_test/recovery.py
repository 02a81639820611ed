"""Restoring clocks from a process that is about to end."""

import asyncio
import os

from gpu_regime.clock_test.driver.control import NvmlClockControl
from gpu_regime.clock_test.journal import JOURNAL
from gpu_regime.clock_test.locks import ClockLocks
from gpu_regime.clock_test.state_dir import StateDir
from gpu_regime.system.clock import Clock

# Time for a guard to start on a busy node and try a few times. A Job or a daemon tries again.
_RESTORE_SECONDS = 15.0
_POLL_SECONDS = 0.02


def recover_after_failed_start(state_dir: str) -> None:
    """A daemon that cannot start must not leave a GPU slow. Another process's test goes on."""
    state = StateDir(state_dir)
    if os.access(state.path / JOURNAL, os.F_OK):
        asyncio.run(restore(state, interrupt=False))


async def restore(state: StateDir, *, interrupt: bool) -> ClockLocks:
    """Undo the journal's locks. What comes back tells how that went."""
    clock = Clock()
    locks = ClockLocks(state, NvmlClockControl(), None, clock)
    try:
        await wait_for_restore(locks, clock, interrupt=interrupt)
    finally:
        locks.abandon()
    return locks


async def wait_for_restore(locks: ClockLocks, clock: Clock, *, interrupt: bool) -> None:
    give_up_at = clock.monotonic() + _RESTORE_SECONDS
    while clock.monotonic() < give_up_at:
        locks.step(interrupt=interrupt)
        if locks.held_elsewhere or not (locks.locked() or locks.pending()):
            return
        await clock.sleep(_POLL_SECONDS)


def describe_pending(locks: ClockLocks) -> list[str]:
    return [f"{uuid} is not restored: {locks.cause(uuid)}" for uuid in sorted(locks.pending())]
