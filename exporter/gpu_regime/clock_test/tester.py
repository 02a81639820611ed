"""The clock test in a daemon: it always restores leftover locks, and tests inside windows."""

import asyncio
import os
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import structlog

from gpu_regime.clock_test.driver.control import GuardProcess, StartGuard
from gpu_regime.clock_test.experiment import Experiment
from gpu_regime.clock_test.judging import groups, verdict
from gpu_regime.clock_test.locks import ClockLocks
from gpu_regime.clock_test.past_results import ResultHistory
from gpu_regime.clock_test.records import (
    ClockTestResult,
    ClockTestStatus,
    ClockTestStop,
    Permit,
    Reason,
    StopError,
)
from gpu_regime.clock_test.state_dir import StateDir, StateFileError
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Snapshot
from gpu_regime.system.clock import Clock

if TYPE_CHECKING:
    from gpu_regime.clock_test.schedule import Schedule

log = structlog.get_logger()

# These can only come before a lock, so they have no series among the aborts.
_ONLY_SKIPS = ("idle", "unsteady", "no_permission", "no_rate", "pinned", "other_test")
_LONGEST_SLEEP_SECONDS = 1.0
# Together under the second that a shutdown gives us. A slot that is not given back expires.
_CLOSE_UNLOCK_SECONDS = 0.6
_CLOSE_CLUSTER_SECONDS = 0.3
# For a process whose end would kill its guard. Kubernetes allows 30 s by default.
_LINGER_SECONDS = 20.0
_NO_SNAPSHOT = Snapshot(0, 0)  # It has no GPU, so no test is due.


class Tester:
    guard_dies_with_us = False  # If so, close() waits longer for an unlock.

    def __init__(
        self, settings: Settings, clock: Clock, start_guard: StartGuard, permit: Permit | None
    ) -> None:
        self._settings, self._clock, self._permit = settings, clock, permit or Permit()
        self.locks = ClockLocks(StateDir(settings.state_dir), start_guard, self._permit, clock)
        self.experiment: Experiment | None = None
        self._history = ResultHistory(self.locks.state)
        self._shares_slots = permit is not None
        self._schedule: Schedule | None = None
        self.snapshot = _NO_SNAPSHOT
        self._closed = self._has_slot = False
        self._needed = asyncio.Event()
        self._was_locked: frozenset[str] = frozenset()
        self._stops: dict[str, ClockTestStop] = {}
        self._skips: Counter[str] = Counter()
        self._aborts: Counter[str] = Counter()

    async def run(self) -> None:
        while not self._closed:
            self._refresh()
            await self._give_back_slot()
            self._follow_settings()
            if self._schedule and (uuids := self._next_due(self._schedule)):
                await self._run_scheduled(self._schedule, uuids)
            if self._has_work():
                await self._clock.sleep(min(self._settings.interval, _LONGEST_SLEEP_SECONDS))
            else:
                # The schedule wakes this loop for a window, and a tick does for a journal.
                self._needed.clear()
                await self._needed.wait()

    def wants_snapshots(self) -> bool:
        """Mostly false outside a window, where `observe` has nothing to do."""
        on_record = self.snapshot.restore_pending
        return self._has_work() or bool(self.experiment or on_record or self._history.stuck)

    def observe(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        if self.experiment:
            self.experiment.observe(snapshot)
        self._history.follow_stuck(snapshot)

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
        locked, self._was_locked = self._was_locked, self.locks.locked()
        return locked

    def status(self, snapshot: Snapshot | None = None) -> ClockTestStatus:
        """`snapshot` is the latest, for a caller that does not have each one observed."""
        phases = dict.fromkeys(self.locks.locked(), "low")
        if self.experiment and self.experiment.phase:
            phases |= dict.fromkeys(self.experiment.uuids, self.experiment.phase)
        enabled = self._settings.perturbation.enabled
        # From 0, since increase() does not see the first count of a series that starts at 1.
        zeros = {reason.value: 0 for reason in Reason} if enabled else {}
        locked_mhz = self._history.slow_mhz()
        if journal := self.locks.journal:
            locked_mhz |= dict.fromkeys(
                self.locks.locked() or self.locks.pending(), journal.low_mhz
            )
        snapshot = snapshot or self.snapshot
        return ClockTestStatus(
            enabled=enabled,
            phases=phases,
            restore_pending=self._left_slow(),
            journal_fault=self.locks.fault,
            locked_mhz=locked_mhz,
            stops=dict(self._stops),
            exclusions=groups.exclusions(snapshot, self._settings) if enabled else {},
            results=self._history.latest,
            skips=zeros | self._skips,
            aborts={key: 0 for key in zeros if key not in _ONLY_SKIPS} | self._aborts,
            next_window=self._schedule.open_or_next if self._schedule else None,
            dry_run=self._settings.perturbation.dry_run,
        )

    async def test(
        self, uuids: Sequence[str], command: Sequence[str] = ()
    ) -> dict[str, ClockTestResult]:
        """One test, now, whatever the windows. Raises StopError, which it has counted."""
        experiment = Experiment(self.locks, uuids, self._settings, self.snapshot, command)
        self.experiment = experiment
        try:
            results = await self._run_alone(experiment)
        except StopError as error:
            self._count(uuids, error, aborted=experiment.was_locked)
            raise
        finally:
            self.experiment = None
        for uuid, result in results.items():
            self._stops.pop(uuid, None)
            found = {"verdict": result.verdict, "reason": result.reason}
            if trade := verdict.describe_energy(result):
                found["energy"] = trade
            log.info("clock test finished", uuid=uuid, **found)
        return results

    async def close(self) -> None:
        self._closed = True
        self._needed.set()
        if self.experiment:
            self.experiment.stop(Reason.SHUTDOWN, "the process is ending")
        self._follow_settings()
        slow = self.locks.must_restore
        await self.locks.step_while(lambda: self.experiment or slow(), _CLOSE_UNLOCK_SECONDS)
        if self.guard_dies_with_us:
            await self.locks.step_while(slow, _LINGER_SECONDS)
        self.locks.abandon()
        await self._permit.flush(_CLOSE_CLUSTER_SECONDS)

    async def _run_alone(self, experiment: Experiment) -> dict[str, ClockTestResult]:
        """With the state_dir's flock against other processes, and a slot against other nodes."""
        try:
            self.locks.state.create()
            with self.locks.state.ownership() as owned:
                if not owned:
                    raise StopError(Reason.OTHER_TEST, "another clock test is running on this node")
                self._check_restored()
                experiment.check_start()
                self._has_slot = True  # Even a request that fails may have taken one.
                try:
                    await self._permit.acquire()
                    results = await experiment.run(self._history)
                finally:
                    experiment.phase = None
                    await self._give_back_slot(hurried=experiment.is_shutting_down())
                self._history.add(results)
                return results
        except (OSError, StateFileError) as error:
            raise StopError(Reason.STATE_DIR, f"no journal can be kept: {error}") from None

    def _check_restored(self) -> None:
        self._refresh()
        if self.locks.fault:
            raise StopError(Reason.RESTORE_PENDING, self.locks.fault)
        if slow := self._left_slow() | self.snapshot.restore_pending:
            detail = f"an earlier lock on {min(slow)} is not known to be restored"
            raise StopError(Reason.RESTORE_PENDING, detail)

    async def _give_back_slot(self, *, hurried: bool = False) -> None:
        # What made an unlock fail here, such as a new driver, may well be on the next node too.
        if self._has_slot and not self._left_slow():
            self._has_slot = False
            await self._permit.release(_CLOSE_CLUSTER_SECONDS if hurried else None)

    def _has_work(self) -> bool:
        return bool(self.locks.journal or self.locks.fault or self._has_slot or self._open_window())

    def _open_window(self) -> tuple[float, float] | None:
        return self._schedule.open_now() if self._schedule else None

    def _window_changed(self) -> None:
        if self.experiment is None:
            # Ticks are not observed between windows, so a test must wait for a fresh one.
            self.snapshot = _NO_SNAPSHOT
        elif not self._open_window():
            self.experiment.stop(Reason.WINDOW, "the maintenance window is over")
        self._needed.set()

    def _left_slow(self) -> frozenset[str]:
        return frozenset([*self.locks.pending(), *self._history.slow_mhz()])

    def _refresh(self) -> None:
        self._was_locked |= self.locks.locked()
        self.locks.step()
        self._was_locked |= self.locks.locked()
        self._history.refresh()
        if self.snapshot.restore_pending and not self.experiment:
            self.locks.clear_record(self.snapshot.restore_pending)

    def _follow_settings(self) -> None:
        options = self._settings.perturbation
        windows = options.maintenance_windows if options.enabled and not self._closed else ()
        if self._schedule and self._schedule.windows != windows:
            self._schedule.close()
            self._schedule = None
        if windows and not self._schedule:
            from gpu_regime.clock_test.schedule import Schedule

            self._schedule = Schedule(windows, self._clock, self._window_changed)

    def _next_due(self, schedule: "Schedule") -> groups.Group | None:
        window, options = schedule.open_now(), self._settings.perturbation
        if window is None:
            return None
        for uuids in schedule.due(groups.scheduled(self.snapshot, self._settings)):
            if self._history.tried(uuids, window, dry_run=options.dry_run):
                continue
            left_seconds = window[1] - self._clock.wall()
            if left_seconds >= options.test_seconds:
                return uuids
            schedule.postpone(uuids, left_seconds)
            error = StopError(Reason.WINDOW, "too little of the window is left")
            self._count(uuids, error, aborted=False)
        return None

    async def _run_scheduled(self, schedule: "Schedule", uuids: groups.Group) -> None:
        reason = None
        try:
            await self.test(uuids)
        except StopError as error:
            reason = error.reason
        finally:
            phase_seconds = self._settings.perturbation.phase
            schedule.ended(uuids, reason, phase_seconds, shares_slots=self._shares_slots)

    def _count(self, uuids: Sequence[str], error: StopError, *, aborted: bool) -> None:
        (self._aborts if aborted else self._skips)[error.reason.value] += 1
        stop = ClockTestStop(self._clock.wall(), aborted, error.reason, str(error))
        self._stops |= dict.fromkeys(uuids, stop)
        report = log.warning if aborted else log.info
        event = "clock test aborted" if aborted else "clock test skipped"
        report(event, uuids=list(uuids), reason=error.reason.value, detail=str(error))


def live_tester(settings: Settings, clock: Clock, permit: Permit | None) -> Tester:
    tester = Tester(settings, clock, GuardProcess, permit)
    # When a container's first process ends, or the child of its init does, all the rest are killed.
    tester.guard_dies_with_us = 1 in (os.getpid(), os.getppid())
    return tester
