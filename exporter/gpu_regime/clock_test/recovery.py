"""Restoring clocks from a process that is about to end."""

import os

from gpu_regime.clock_test.driver.control import NvmlClockControl
from gpu_regime.clock_test.journal import JOURNAL
from gpu_regime.clock_test.locks import ClockLocks
from gpu_regime.clock_test.state_dir import StateDir
from gpu_regime.system.clock import Clock

# Time for a guard to start on a busy node and try a few times. A Job or a daemon tries again.
_RESTORE_SECONDS = 15.0
_POLL_SECONDS = 0.02


def has_journal(state_dir: str) -> bool:
    return os.access(StateDir(state_dir).path / JOURNAL, os.F_OK)


async def restore(state_dir: str, *, interrupt: bool) -> ClockLocks:
    """Undo the journal's locks. Without `interrupt`, another process's running test goes on."""
    clock = Clock()
    locks = ClockLocks(StateDir(state_dir), NvmlClockControl(), None, clock)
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
