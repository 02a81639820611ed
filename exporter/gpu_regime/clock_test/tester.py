"""The clock test in a daemon: it always restores leftover locks, and tests inside windows."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import structlog

from gpu_regime.clock_test.driver.control import NvmlClockControl
from gpu_regime.clock_test.experiment import Experiment, SharedState
from gpu_regime.clock_test.group_queue import GroupQueue
from gpu_regime.clock_test.judging import energy, groups
from gpu_regime.clock_test.locks import ClockLocks
from gpu_regime.clock_test.past_results import ResultHistory
from gpu_regime.clock_test.records import (
    ClockControl,
    ClockTestResult,
    ClockTestStatus,
    ClockTestStop,
    Permit,
    Reason,
    StopError,
)
from gpu_regime.clock_test.state_dir import StateDir
from gpu_regime.clock_test.stuck_clocks import StuckClocks
from gpu_regime.clock_test.windows import seconds_needed
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Snapshot
from gpu_regime.system.clock import Clock

if TYPE_CHECKING:
    from gpu_regime.clock_test.schedule import Schedule

log = structlog.get_logger()

# These can only come before a lock, so they have no series among the aborts.
_ONLY_SKIPS = ("idle", "unsteady", "no_permission", "no_rate", "pinned", "other_test")
_LONGEST_SLEEP_SECONDS = 1.0
_POLL_SECONDS = 0.02
# Together under the second that a shutdown gives us.
_CLOSE_UNLOCK_SECONDS = 0.6
_CLOSE_FLUSH_SECONDS = 0.3
# For a process whose end would kill its guard. Kubernetes allows 30 s by default.
_LINGER_SECONDS = 20.0


class Tester:
    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        control: ClockControl,
        permit: Permit | None,
        *,
        guard_dies_with_us: bool = False,
    ) -> None:
        self._guard_dies_with_us = guard_dies_with_us
        state = StateDir(settings.state_dir)
        self.locks = ClockLocks(state, control, permit, clock)
        self.experiment: Experiment | None = None
        self._shared = SharedState(state, self.locks, ResultHistory(state), permit, clock)
        self._settings, self._clock = settings, clock
        self._schedule: Schedule | None = None
        self._snapshot: Snapshot | None = None
        self._closed = self._keeps_slot = False
        self._needed = asyncio.Event()
        self._was_locked: set[str] = set()
        self._stuck = StuckClocks(state, self._shared.history)
        self._stops: dict[str, ClockTestStop] = {}
        self._queue = GroupQueue(shares_slots=permit is not None)
        self._skips: Counter[str] = Counter()
        self._aborts: Counter[str] = Counter()

    async def run(self) -> None:
        while not self._closed:
            self._refresh()
            await self._give_back_slot()
            self._follow_settings()
            if uuids := self._next_due():
                await self._run_scheduled(uuids)
            if self._has_work():
                await self._clock.sleep(min(self._settings.interval, _LONGEST_SLEEP_SECONDS))
            else:
                # The schedule wakes this loop for a window, and a tick does for a journal.
                self._needed.clear()
                await self._needed.wait()

    def wants_snapshots(self) -> bool:
        """Mostly false outside a window, where `observe` has nothing to do."""
        on_record = self._snapshot and self._snapshot.restore_pending
        return self._has_work() or bool(self.experiment or on_record or self._shared.history.stuck)

    def observe(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        if self.experiment:
            self.experiment.observe(snapshot)
        self._stuck.observe(snapshot)

    def configure(self, settings: Settings) -> None:
        """A test runs under the settings that it began with, or not at all."""
        if self.experiment and settings.perturbation != self._settings.perturbation:
            self.experiment.stop(Reason.DISABLED, "a reload changed the clock test's settings")
        self._settings = settings
        self._needed.set()

    def under_test(self) -> frozenset[str]:
        # Here too, so that a lock set by `perturb` is known before the sample that shows it.
        self._refresh()
        if self._schedule:
            self._schedule.catch_up()
        if self._has_work():
            self._needed.set()
        locked, self._was_locked = frozenset(self._was_locked), set(self.locks.locked())
        return locked

    def status(self, snapshot: Snapshot | None = None) -> ClockTestStatus:
        """`snapshot` is the latest, for a caller that does not have each one observed."""
        phases = dict.fromkeys(self.locks.locked(), "low")
        if self.experiment and self.experiment.phase:
            phases |= dict.fromkeys(self.experiment.uuids, self.experiment.phase)
        enabled = self._settings.perturbation.enabled
        # From 0, since increase() does not see the first count of a series that starts at 1.
        zeros = {reason.value: 0 for reason in Reason} if enabled else {}
        locked_mhz = self._stuck.slow_mhz()
        if journal := self.locks.journal:
            locked_mhz |= dict.fromkeys(self.locks.locked() | self.locks.pending(), journal.low_mhz)
        snapshot = (snapshot or self._snapshot) if enabled else None
        return ClockTestStatus(
            enabled=enabled,
            phases=phases,
            restore_pending=self._left_slow(),
            journal_fault=self.locks.fault,
            locked_mhz=locked_mhz,
            stops=dict(self._stops),
            exclusions=groups.exclusions(snapshot, self._settings) if snapshot else {},
            results=self._shared.history.latest,
            skips=zeros | self._skips,
            aborts={key: 0 for key in zeros if key not in _ONLY_SKIPS} | self._aborts,
            next_window=self._schedule.open_or_next if self._schedule else None,
            dry_run=self._settings.perturbation.dry_run,
        )

    async def test(
        self, uuids: Sequence[str], command: Sequence[str] = ()
    ) -> dict[str, ClockTestResult]:
        """One test, now, whatever the windows. Raises StopError, which it has counted."""
        assert self._snapshot, "nothing has been observed"
        experiment = Experiment(self._shared, uuids, self._settings, self._snapshot, command)
        self.experiment = experiment
        try:
            self._shared.history.refresh()
            if slow := self._stuck.slow_mhz():
                detail = f"the clock of {min(slow)} stayed low after its unlock"
                raise StopError(Reason.RESTORE_PENDING, detail)
            results = await experiment.run()
        except StopError as error:
            self._count(uuids, error, aborted=experiment.lock.was_set)
            raise
        finally:
            self.experiment = None
            self._keeps_slot |= experiment.kept_slot
        for uuid in uuids:
            self._stops.pop(uuid, None)
        return results

    async def close(self) -> None:
        self._closed = True
        self._needed.set()
        if self.experiment:
            self.experiment.stop(Reason.SHUTDOWN, "the process is ending")
        if self._schedule:
            self._schedule.close()
            self._schedule = None
        locks = self.locks

        def slow() -> bool:
            return not locks.held_elsewhere and bool(locks.locked() or locks.pending())

        await self._step_while(lambda: bool(self.experiment) or slow(), _CLOSE_UNLOCK_SECONDS)
        if self._guard_dies_with_us:
            await self._step_while(slow, _LINGER_SECONDS)
        self.locks.abandon()
        if self._shared.permit:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._shared.permit.flush(), _CLOSE_FLUSH_SECONDS)

    async def _step_while(self, busy: Callable[[], bool], limit_seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_seconds):
                while busy():
                    await asyncio.sleep(_POLL_SECONDS)
                    self.locks.step()

    def _has_work(self) -> bool:
        unsettled = self.locks.journal or self.locks.fault or self._keeps_slot
        return bool(unsettled or self._open_window())

    def _open_window(self) -> tuple[float, float] | None:
        return self._schedule.open_now() if self._schedule else None

    def _window_changed(self) -> None:
        if self.experiment is None:
            # Ticks are not observed between windows, so a test must wait for a fresh one.
            self._snapshot = None
        elif not self._open_window():
            self.experiment.stop(Reason.WINDOW, "the maintenance window is over")
        self._needed.set()

    def _left_slow(self) -> frozenset[str]:
        return self.locks.pending() | frozenset(self._stuck.slow_mhz())

    async def _give_back_slot(self) -> None:
        if self._keeps_slot and self._shared.permit and not self._left_slow():
            self._keeps_slot = False
            await self._shared.permit.release()

    def _refresh(self) -> None:
        self._was_locked |= self.locks.locked()
        self.locks.step()
        self._was_locked |= self.locks.locked()
        self._shared.history.refresh()
        if self._snapshot and self._snapshot.restore_pending and not self.experiment:
            self.locks.clear_record(self._snapshot.restore_pending)

    def _follow_settings(self) -> None:
        options = self._settings.perturbation
        windows = options.maintenance_windows if options.enabled else ()
        if self._schedule and self._schedule.windows != windows:
            self._schedule.close()
            self._schedule = None
        if windows and not self._schedule:
            from gpu_regime.clock_test.schedule import Schedule

            self._schedule = Schedule(windows, self._clock, self._window_changed)

    def _next_due(self) -> tuple[str, ...] | None:
        window = self._open_window()
        if window is None or self._snapshot is None:
            self._queue.forget()
            return None
        options, now = self._settings.perturbation, self._clock.monotonic()
        for uuids in self._queue.due(groups.scheduled(self._snapshot, self._settings), now):
            if self._shared.history.tried(uuids, window, dry_run=options.dry_run):
                continue
            left_seconds = window[1] - self._clock.wall()
            if left_seconds >= seconds_needed(options):
                return uuids
            self._queue.postpone(uuids, now + left_seconds)
            error = StopError(Reason.WINDOW, "too little of the window is left")
            self._count(uuids, error, aborted=False)
        return None

    async def _run_scheduled(self, uuids: tuple[str, ...]) -> None:
        reason = None
        try:
            for uuid, result in (await self.test(uuids)).items():
                log.info(
                    "clock test finished",
                    uuid=uuid,
                    verdict=result.verdict,
                    reason=result.reason,
                    **({"energy": trade} if (trade := energy.describe(result)) else {}),
                )
        except StopError as error:
            reason = error.reason
        finally:
            phase_seconds = self._settings.perturbation.phase
            self._queue.ended(uuids, reason, self._clock.monotonic(), phase_seconds)

    def _count(self, uuids: Sequence[str], error: StopError, *, aborted: bool) -> None:
        (self._aborts if aborted else self._skips)[error.reason.value] += 1
        stop = ClockTestStop(self._clock.wall(), aborted, error.reason, str(error))
        self._stops |= dict.fromkeys(uuids, stop)
        report = log.warning if aborted else log.info
        event = "clock test aborted" if aborted else "clock test skipped"
        report(event, uuids=list(uuids), reason=error.reason.value, detail=str(error))


def live_tester(settings: Settings, clock: Clock, permit: Permit | None) -> Tester:
    # When a container's first process ends, or the child of its init does, all the rest are killed.
    first = 1 in (os.getpid(), os.getppid())
    return Tester(settings, clock, NvmlClockControl(), permit, guard_dies_with_us=first)
