"""`perturb`: one clock test, now, outside the daemon."""

import asyncio
import signal
from collections.abc import AsyncIterator, Sequence
from typing import Protocol

import click
import structlog

from gpu_regime.clock_test.judging import groups
from gpu_regime.clock_test.records import GuardState, Permit, Reason, StopError
from gpu_regime.clock_test.recovery import describe_pending, wait_for_restore
from gpu_regime.clock_test.terminal_output import print_results, show_phases
from gpu_regime.clock_test.tester import Tester, live_tester
from gpu_regime.core.errors import InputError
from gpu_regime.core.gpus import GpuSelector
from gpu_regime.core.loop import Tick, watch
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation, Snapshot
from gpu_regime.system.clock import Clock
from gpu_regime.system.supervision import cancel
from gpu_regime.terminal.printable import printable

log = structlog.get_logger()

# For the driver, the engines and the cluster to answer for the first time.
_START_SECONDS = 15.0
_POLL_SECONDS = 0.05


class _Node(Protocol):
    permit: Permit | None

    def observations(self) -> AsyncIterator[tuple[Observation, Settings]]: ...

    async def close(self) -> None: ...


class OneTest:
    def __init__(self, node: _Node, settings: Settings, clock: Clock) -> None:
        self._node, self._settings, self._clock = node, settings, clock
        self._snapshot = Snapshot(0, 0)
        self._stopped: str | None = None  # why

    async def run(self, selectors: Sequence[GpuSelector], timed: Sequence[str]) -> list[str]:
        """Prints its progress and its results, and returns what went wrong."""
        node = self._node
        tester = live_tester(self._settings, self._clock, node.permit)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, tester, "interrupted")
        tasks = [
            asyncio.create_task(self._watch(node, tester)),
            # A timed command writes to the terminal itself, and would garble a bar.
            asyncio.create_task(show_phases(tester, self._clock, with_bar=not timed)),
        ]
        failures = []
        try:
            uuids = await self._find(selectors, tester)
            results = await tester.test(uuids, timed)
            await cancel(*tasks)
            print_results(results, self._snapshot)
        except StopError as error:
            what = "aborted" if any(tester.status().aborts.values()) else "skipped"
            failures.append(f"the test was {what} ({error.reason}): {error}")
        finally:
            await cancel(*tasks)
            await wait_for_restore(tester.locks, self._clock, interrupt=False)
            await tester.close()
            if node.permit:
                await node.permit.flush()
            await node.close()
        for uuid, report in tester.locks.outcomes.items():
            if report.fault and report.state is not GuardState.UNTOUCHED:
                click.echo(printable(f"{uuid}: {report.fault}"), err=True)
        if tester.status().restore_pending:
            failures += describe_pending(tester.locks)
            failures.append("A GPU may still be slow: run gpu-regime restore-clocks.")
        return failures

    def _stop(self, tester: Tester, why: str) -> None:
        self._stopped = why
        if tester.experiment:
            tester.experiment.stop(Reason.SHUTDOWN, why)

    async def _watch(self, node: _Node, tester: Tester) -> None:
        def keep(tick: Tick) -> None:
            self._snapshot = tick.snapshot
            tester.observe(tick.snapshot)

        try:
            await watch(node.observations(), keep, locked=tester.under_test)
        except Exception as error:
            # A fault of ours, which must not pass for a GPU that stopped answering.
            log.exception("the sampling loop failed")
            self._stop(tester, f"gpu-regime's own sampling failed: {error!r}")

    async def _find(self, selectors: Sequence[GpuSelector], tester: Tester) -> list[str]:
        give_up_at = self._clock.monotonic() + _START_SECONDS + self._settings.interval
        while not self._ready(selectors, tester) and self._clock.monotonic() < give_up_at:
            await self._clock.sleep(_POLL_SECONDS)
            if self._stopped:
                raise StopError(Reason.SHUTDOWN, self._stopped)
        snapshot = self._snapshot
        known = {status.gpu.uuid: status.gpu.index for status in snapshot.gpus}
        if not known:
            fault = snapshot.source_faults.get("nvml") or "the driver lists no GPU"
            raise StopError(Reason.SOURCE_LOST, fault)
        for selector in selectors:
            if not groups.selected([selector], snapshot):
                indexes = ", ".join(map(str, known.values()))
                raise InputError(f"there is no GPU {selector}: this node has {indexes}")
        return sorted(groups.selected(selectors, snapshot), key=known.__getitem__)

    def _ready(self, selectors: Sequence[GpuSelector], tester: Tester) -> bool:
        snapshot, cluster = self._snapshot, self._settings.kubernetes
        if not snapshot.gpus:
            return bool(snapshot.source_faults.get("nvml"))  # waiting would not help
        awaited = {"apiserver", "kubelet"} if cluster.pod_resources_socket else {"apiserver"}
        if cluster.enabled and not awaited <= snapshot.source_faults.keys():
            return False
        statuses = groups.members(list(groups.selected(selectors, snapshot)), snapshot)
        return (
            not tester.locks.pending()
            and all(status.up for status in statuses)
            and all(engine.up for engine in groups.engines_of(statuses))
        )
