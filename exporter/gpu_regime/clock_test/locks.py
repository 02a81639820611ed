"""When a clock gets locked or restored. To audit that, read this file and driver/guard.py.

1. No journal, no lock.
2. The journal stays until each GPU in it was restored at a time when no lock could still land.
3. Only GPUs in a journal of this boot are ever reset, and none that has a guard's receipt.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

import structlog

from gpu_regime.clock_test import journal as journals
from gpu_regime.clock_test.driver import control
from gpu_regime.clock_test.driver.control import Guard, GuardReport, GuardState, StartGuard
from gpu_regime.clock_test.journal import JOURNAL, RECEIPTS, Journal
from gpu_regime.clock_test.records import Permit, Reason, StopError
from gpu_regime.clock_test.state_dir import NoAccessError, StateDir, StateFileError
from gpu_regime.core.clock_test_settings import ClockRange
from gpu_regime.system.backoff import Backoff
from gpu_regime.system.clock import Clock
from gpu_regime.system.descriptors import DescriptorReserve
from gpu_regime.system.faults import FaultLog

log = structlog.get_logger()

# Recording the lock, starting Python and initialising NVML, on a busy node with eight GPUs.
LOCK_WAIT_SECONDS = 20.0
# An unlock takes milliseconds. After this it is pending, and a second guard tries as well.
_UNLOCK_WAIT_SECONDS = 3.0
# Longer than the 45 s for which a call blocks after Xid 119.
_HUNG_SECONDS = 60.0
# Between restoring guards. Each one retries by itself for as long as it lives.
_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0
# Starting a guard takes 7 at once, beside the directory's and the pipes of earlier guards.
_RESERVED_DESCRIPTORS = 16
_POLL_SECONDS = 0.02
_SAFE = (GuardState.RESTORED, GuardState.REPLACED, GuardState.UNTOUCHED)


class ClockLocks:
    def __init__(self, state: StateDir, start: StartGuard, permit: Permit, clock: Clock) -> None:
        self.state, self.permit, self.clock = state, permit, clock
        self.fault: str | None = None  # the journal is unreadable, so nobody knows what is locked
        self.no_access: str | None = None  # why this user cannot tell whether there is a journal
        self.outcomes: dict[str, GuardReport] = {}  # by UUID: how its latest lock ended
        self._start_guard = start
        self._faults = FaultLog("clock restore")
        self._reserve = DescriptorReserve(_RESERVED_DESCRIPTORS)
        self._started: list[Guard] = []  # kept until they have ended, so that each is reaped
        self._restorer: Guard | None = None
        self._adopt(None)

    def _adopt(self, journal: Journal | None) -> None:
        """Start afresh on this journal. A guard that locked is never killed: it ends by itself."""
        if self._restorer:
            self._restorer.kill()
        self.journal = journal
        self.held_elsewhere = False  # the journal is another process's, whose test is running
        self._unrestored = set(journal.uuids if journal else ())
        self._causes: dict[str, str] = {}  # by UUID: why it is not restored yet
        self._holding = self._unlock_recorded = False
        self._locker: Guard | None = None  # the guard that locked, if this process started it
        self._restorer = None
        self._reset_is_final = False  # no lock could still land when the restorer started
        self._unlock_due_at = self._restorer_since = self._next_restorer_at = 0.0  # monotonic
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)

    def locked(self) -> frozenset[str]:
        """GPUs that a test has locked, or may have, on purpose."""
        unlocking = self.clock.monotonic() < self._unlock_due_at
        on_purpose = self._holding or self.held_elsewhere or unlocking
        return frozenset(self._unrestored if on_purpose else ())

    def pending(self) -> dict[str, str]:
        """GPUs whose lock may have outlived its test, and why each is not restored yet."""
        uuids = () if self.locked() else sorted(self._unrestored)
        return {uuid: self._causes.get(uuid, "the driver does not answer") for uuid in uuids}

    def must_restore(self) -> bool:
        """Whether a GPU may be slow that no other process's running test looks after."""
        return bool(self._unrestored) and not self.held_elsewhere

    def reports(self) -> dict[str, GuardReport]:
        """From the guard of our own lock. Once it has died, only its outcomes and faults."""
        running = self._locker and self._locker.running()
        return {
            uuid: report
            for uuid, report in (self._locker.reports() if self._locker else {}).items()
            if running or report.state in _SAFE or report.fault
        }

    async def lock(
        self, base_mhz: dict[str, float], low_mhz: int, pinned: ClockRange | None, seconds: float
    ) -> None:
        """Start locking the GPUs of `base_mhz`, which has the clock that each has without a lock.

        The caller owns the state_dir, and calls release() whatever happens.
        """
        self.step()
        if self.journal or self.fault:
            raise StopError(Reason.RESTORE_PENDING, self.fault or "an earlier lock is still there")
        journal = self._entry(tuple(base_mhz), low_mhz, pinned, seconds)
        with journals.written(self.state, journal) as descriptor:
            self._adopt(journal)
            self._unrestored, self._holding, self.outcomes = set(), True, {}
            if not journal.uuids:  # a dry run, which proves only that the journal can be written
                return
            await self.permit.record_lock(journal.uuids, LOCK_WAIT_SECONDS + seconds)
            if not self._holding:  # released while the cluster was being asked
                self.permit.record_unlock(journal.uuids)  # An earlier call came before the record.
                return
            order = control.LockOrder(
                journal.uuids,
                journal.restore_mhz,
                journal.id,
                str(self.state.path / RECEIPTS),
                final=True,
                low_mhz=low_mhz,
                base_mhz=base_mhz,
                hold_seconds=seconds,
                journal_path=str(self.state.path / JOURNAL),
                journal_fd=descriptor,
            )
            try:
                self._locker = self._start(order)
            except OSError as error:
                raise StopError(Reason.LOCK_FAILED, f"no guard could start: {error}") from None
            self._unrestored = set(journal.uuids)

    def release(self) -> None:
        """End our own lock. Never blocks; step() finishes the work."""
        if self._holding:
            self._holding = False
            self._unlock_due_at = self.clock.monotonic() + _UNLOCK_WAIT_SECONDS
            self._next_restorer_at = self._unlock_due_at
            if self._locker:
                self._locker.release()

    def reopen(self, uuids: Sequence[str], low_mhz: int, pinned: ClockRange | None) -> None:
        """Restore once more, after an unlock that was accepted and moved no clock."""
        with journals.written(self.state, self._entry(uuids, low_mhz, pinned, 0)):
            pass
        self.step()

    def step(self, *, interrupt: bool = False) -> None:
        """Do what the journal calls for now. Never blocks. `interrupt` ends a running test."""
        self._started = [guard for guard in self._started if guard.running()]
        if self._holding:
            return
        fault = self.no_access = None
        try:
            if self.journal or self.state.has(JOURNAL):
                with self._reserve.released():
                    self._follow_journal(interrupt=interrupt)
            self.fault = None
        except NoAccessError as error:
            self.fault = None  # That is no sign of a lock, so it is logged and pages nobody.
            self.no_access = fault = str(error)
        except StateFileError as error:
            self.fault = fault = (
                f"{error}. A GPU may be slow: see which with nvidia-smi, reset it with "
                "nvidia-smi -i INDEX -rgc, then move the file away"
            )
        except OSError as error:
            fault = str(error)
            if self.journal is None:  # there is one, and we could not even begin on it
                self.fault = f"the journal in {self.state.path} cannot be acted on: {error}"
        self._faults.report_all({"journal": fault} | self._causes)

    async def step_while(
        self,
        busy: Callable[[], object],
        limit_seconds: float = math.inf,
        *,
        interrupt: bool = False,
    ) -> None:
        give_up_at = self.clock.monotonic() + limit_seconds
        self.step(interrupt=interrupt)
        while busy() and self.clock.monotonic() < give_up_at:
            await self.clock.sleep(_POLL_SECONDS)
            self.step(interrupt=interrupt)

    def clear_record(self, only: frozenset[str] | None = None) -> None:
        """Clear the cluster's record of locks that this very directory shows to be restored.

        No journal is no evidence: a pod without the host's directory has none either.
        """
        restored = journals.last_restored(self.state)
        uuids = [x for x in restored.uuids if only is None or x in only] if restored else []
        if uuids and not self.journal:
            # Under the flock, no test can lock between this look for a journal and the call.
            with suppress(OSError, StateFileError), self.state.ownership() as owned:
                if owned and not self.state.has(JOURNAL):
                    self.permit.record_unlock(uuids)

    def abandon(self) -> None:
        """As the process ends: a restorer stops after this try, and a guard that locked goes on."""
        if self._restorer:
            self._restorer.release()

    def _entry(
        self, uuids: Sequence[str], low_mhz: int, pinned: ClockRange | None, hold_seconds: float
    ) -> Journal:
        deadline = self.clock.monotonic() + LOCK_WAIT_SECONDS + hold_seconds
        restore_mhz = (pinned.min_mhz, pinned.max_mhz) if pinned else None
        boot, now = journals.boot_id(), self.clock.wall()
        return Journal(journals.VERSION, boot, now, deadline, tuple(uuids), low_mhz, restore_mhz)

    def _start(self, order: control.Order) -> Guard:
        self._started.append(self._start_guard(order))
        return self._started[-1]

    def _follow_journal(self, *, interrupt: bool) -> None:
        if self.journal and self._locker and self._unrestored:
            # Our own lock is restored from memory, whatever has become of the files.
            self._hear_guards(self.journal)
            if journals.last_restored(self.state) == self.journal:
                self._unrestored.clear()
            self._drive_restore(self.journal)
            if self._unrestored:
                return
        if journals.read(self.state) is None:
            self._adopt(None)
        else:
            with self.state.ownership() as owned:
                self._recover(owned=owned, interrupt=interrupt)

    def _recover(self, *, owned: bool, interrupt: bool) -> None:
        # Read again, now that it cannot change.
        if (journal := journals.read(self.state)) != self.journal:
            self._adopt(journal)
        if journal is None:
            return
        if journal.boot_id != journals.boot_id():
            self._unrestored.clear()  # A reboot cleared our lock, so any lock is not ours.
        overdue = self.clock.monotonic() > journal.deadline_monotonic
        self.held_elsewhere = not (owned or interrupt or overdue)
        if self.held_elsewhere:
            return
        self._drive_restore(journal)
        if owned and not self._unrestored:
            journals.retire(self.state)
            self._adopt(None)

    def _drive_restore(self, journal: Journal) -> None:
        self._hear_guards(journal)
        if self._unrestored:
            self._retry(journal)
        elif journal.uuids and not self._unlock_recorded:
            self._unlock_recorded = True
            self.permit.record_unlock(journal.uuids)

    def _hear_guards(self, journal: Journal) -> None:
        """Reads the receipts and the guards' reports, and strikes off the GPUs that are safe."""
        if self._locker and not self._locker.running() and self._restorer_since == 0:
            self._next_restorer_at = 0.0  # the guard has ended, so there is nothing to wait for
        ended = self._restorer and not self._restorer.running()
        for reports, final in (
            (journals.finished(self.state, journal), True),
            (self._locker.reports() if self._locker else {}, True),
            (self._restorer.reports() if self._restorer else {}, self._reset_is_final),
        ):
            for uuid in sorted(reports.keys() & self._unrestored):
                report = reports[uuid]
                if report.state in _SAFE and final:
                    self._strike_off(uuid, report)
                elif report.state in _SAFE:
                    self._causes[uuid] = "reset, but a lock call that hangs may still land"
                elif report.fault:
                    self._causes[uuid] = report.fault
        if ended:
            self._restorer = None

    def _strike_off(self, uuid: str, report: GuardReport) -> None:
        self._unrestored.remove(uuid)
        self._causes.pop(uuid, None)
        self.outcomes[uuid] = report
        if report.state is GuardState.REPLACED:
            log.warning("clock left as it is", uuid=uuid, note=report.fault)
        elif report.state is GuardState.RESTORED and report.fault:
            log.warning("clock restored", uuid=uuid, note=report.fault)
        elif report.state is GuardState.RESTORED:
            log.info("clock restored", uuid=uuid)

    def _retry(self, journal: Journal) -> None:
        """Starts a restoring guard, if one is due."""
        now = self.clock.monotonic()
        if self._restorer:
            if now - self._restorer_since > _HUNG_SECONDS:
                self._restorer.kill()  # and the next one waits for its death, so none pile up
            return
        # The journal's flock tells of any guard's lock call, unless someone has moved the journal.
        unanswered = GuardReport() in self.reports().values()
        final = not (unanswered or journals.lock_may_land(self.state))
        became_final = final and not self._reset_is_final and self._restorer_since > 0
        if now < self._next_restorer_at and not became_final:
            return
        self._reset_is_final, self._restorer_since = final, now
        self._next_restorer_at = now + self._backoff.next_seconds()
        uuids, receipts = tuple(sorted(self._unrestored)), str(self.state.path / RECEIPTS)
        order = control.Order(uuids, journal.restore_mhz, journal.id, receipts, final)
        self._restorer = self._start(order)
