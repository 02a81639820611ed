"""`restore-clocks`: undoes the journal's locks, and clears the cluster's record of them."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from gpu_regime.clock_test.driver.control import NvmlClockControl
from gpu_regime.clock_test.locks import ClockLocks
from gpu_regime.clock_test.past_results import ResultHistory
from gpu_regime.clock_test.records import GuardState
from gpu_regime.clock_test.recovery import describe_pending, restore
from gpu_regime.clock_test.state_dir import StateDir
from gpu_regime.clock_test.stuck_clocks import StuckClocks
from gpu_regime.core.cluster import ClusterView, KubernetesSettings
from gpu_regime.core.settings import Settings
from gpu_regime.system.clock import Clock
from gpu_regime.system.supervision import cancel
from gpu_regime.terminal.printable import printable

if TYPE_CHECKING:
    from gpu_regime.collectors.kubernetes.node_watch import Cluster

_CLUSTER_SECONDS = 10.0
_POLL_SECONDS = 0.02


async def restore_now(settings: Settings) -> list[str]:
    """Prints what it restored, and returns what went wrong."""
    state = StateDir(settings.state_dir)
    locks = await restore(settings.state_dir, interrupt=True)
    if fault := locks.fault or locks.no_access:
        problems = [fault]
    else:
        for line in _describe_outcomes(locks, state):
            click.echo(printable(line))
        problems = describe_pending(locks)
    if not problems and settings.kubernetes.enabled:
        problems = await _clear_record(state, settings.kubernetes)
    return problems + _describe_stuck(state)


def _describe_outcomes(locks: ClockLocks, state: StateDir) -> list[str]:
    lines = []
    for uuid, report in sorted(locks.outcomes.items()):
        if report.state is GuardState.REPLACED:
            lines.append(f"left {uuid} as it is: {report.fault}")
        elif report.state is GuardState.RESTORED:
            lines.append(f"restored {uuid}")
            if report.fault:
                click.echo(printable(f"{uuid}: {report.fault}"), err=True)
    if not lines and not locks.pending():
        found = "has no lock from this boot" if state.path.is_dir() else "does not exist"
        lines.append(
            f"nothing to restore: {state.path} {found}. If state_dir has been changed, "
            "run this again with a config that names the old directory."
        )
    return lines


def _describe_stuck(state: StateDir) -> list[str]:
    history = ResultHistory(state)
    history.refresh()
    return [
        f"{uuid} was last seen at {mhz} MHz after unlocks that the driver accepted. If it still "
        "is, reset the GPU or reboot. This is reported until the daemon sees its clock move."
        for uuid, mhz in StuckClocks(state, history).slow_mhz().items()
    ]


async def _clear_record(state: StateDir, settings: KubernetesSettings) -> list[str]:
    """After the restore, so that a cluster that is down or misconfigured delays nothing."""
    from gpu_regime.clock_test.cluster.membership import ClusterWithPermit

    clock = Clock()
    cluster = ClusterWithPermit(settings, clock)
    try:
        with suppress(FileNotFoundError), state.ownership() as owned:
            if not owned:
                return []  # a test is running, and clears its own record
            ClockLocks(state, NvmlClockControl(), cluster.permit, clock).clear_record()
            await cluster.permit.flush()
    finally:
        await cluster.close()
    # Read by a second client, since the first hides what it has been told to clear.
    view = await _first_view(ClusterWithPermit(settings, clock), clock)
    if fault := view.source_faults.get("apiserver", "no answer"):
        return [f"the cluster's record of locks could not be checked: {fault}"]
    return [
        f"{uuid} is still on record as locked: either the API server refused the change, "
        f"or {state.path} is not the directory that its test used"
        for uuid in sorted(view.restore_pending)
    ]


async def _first_view(cluster: "Cluster", clock: Clock) -> ClusterView:
    following = asyncio.create_task(cluster.run())
    give_up_at = clock.monotonic() + _CLUSTER_SECONDS
    try:
        while clock.monotonic() < give_up_at:
            if "apiserver" in cluster.view(()).source_faults:
                break
            await clock.sleep(_POLL_SECONDS)
        return cluster.view(())
    finally:
        await cancel(following)
        await cluster.close()
