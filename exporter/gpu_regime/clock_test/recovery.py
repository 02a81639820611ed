"""Restoring clocks from a process that is about to end, such as `restore-clocks`."""

from contextlib import suppress

import click

from gpu_regime.clock_test.driver.control import GuardProcess, GuardState
from gpu_regime.clock_test.locks import ClockLocks
from gpu_regime.clock_test.past_results import ResultHistory
from gpu_regime.clock_test.records import Permit
from gpu_regime.clock_test.state_dir import StateDir
from gpu_regime.core.cluster import KubernetesSettings
from gpu_regime.core.settings import Settings
from gpu_regime.system.clock import Clock
from gpu_regime.system.http import FetchError
from gpu_regime.terminal.printable import printable

# Time for a guard to start on a busy node and try a few times. A Job or a daemon tries again.
_RESTORE_SECONDS = 15.0


async def restore(state_dir: str, *, interrupt: bool) -> ClockLocks:
    """Undo the journal's locks. Without `interrupt`, another process's running test goes on."""
    locks = ClockLocks(StateDir(state_dir), GuardProcess, Permit(), Clock())
    try:
        await wait_for_restore(locks, interrupt=interrupt)
    finally:
        locks.abandon()
    return locks


async def wait_for_restore(locks: ClockLocks, *, interrupt: bool) -> None:
    await locks.step_while(locks.must_restore, _RESTORE_SECONDS, interrupt=interrupt)


def describe_pending(locks: ClockLocks) -> list[str]:
    return [f"{uuid} is not restored: {cause}" for uuid, cause in locks.pending().items()]


async def restore_now(settings: Settings) -> list[str]:
    """Prints what it restored, clears the cluster's record of it, and returns what went wrong."""
    locks = await restore(settings.state_dir, interrupt=True)
    if fault := locks.fault or locks.no_access:
        problems = [fault]
    else:
        _print_outcomes(locks)
        problems = describe_pending(locks)
    if not problems and settings.kubernetes.enabled:
        problems = await _clear_record(locks, settings.kubernetes)
    history = ResultHistory(locks.state)
    history.refresh()
    return problems + [
        f"{uuid} was last seen at {mhz} MHz after unlocks that the driver accepted. If it still "
        "is, reset the GPU or reboot. This is reported until the daemon sees its clock move."
        for uuid, mhz in history.slow_mhz().items()
    ]


def _print_outcomes(locks: ClockLocks) -> None:
    touched = {uuid: x for uuid, x in locks.outcomes.items() if x.state is not GuardState.UNTOUCHED}
    for uuid, report in sorted(touched.items()):
        if report.state is GuardState.REPLACED:
            click.echo(printable(f"left {uuid} as it is: {report.fault}"))
        else:
            click.echo(printable(f"restored {uuid}"))
            if report.fault:
                click.echo(printable(f"{uuid}: {report.fault}"), err=True)
    if not touched and not locks.pending():
        found = "has no lock from this boot" if locks.state.path.is_dir() else "does not exist"
        hint = "If state_dir has been changed, run this again with a config that names the old one."
        click.echo(printable(f"nothing to restore: {locks.state.path} {found}. {hint}"))


async def _clear_record(locks: ClockLocks, settings: KubernetesSettings) -> list[str]:
    """After the restore, so that a cluster that is down or misconfigured delays nothing."""
    from gpu_regime.clock_test.cluster.lock_record import LockRecord
    from gpu_regime.collectors.kubernetes.node_watch import Cluster

    cluster = Cluster(settings, locks.clock)
    locks.permit = record = LockRecord(cluster)
    try:
        # The only write is under the flock. A later one could erase the record of a new test.
        with suppress(FileNotFoundError), locks.state.ownership() as owned:
            if not owned:
                return []  # a test is running, and clears its own record
            locks.clear_record()
            await record.flush()
        return [
            f"{uuid} is still on record as locked: either the API server refused the change, "
            f"or {locks.state.path} is not the directory that its test used"
            for uuid in await record.read()
        ]
    except FetchError as error:
        return [f"the cluster's record of locks could not be checked: {error}"]
    finally:
        await cluster.close()
