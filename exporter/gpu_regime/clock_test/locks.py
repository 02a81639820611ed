"""When a clock gets locked or restored. Audit this file, restoration.py and driver/guard.py.

1. No journal, no lock.
2. The journal stays until each GPU in it was restored at a time when no lock could still land.
3. Only GPUs in a journal of this boot are ever reset, and none that has a guard's receipt.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress

from gpu_regime.clock_test import journal as journals
from gpu_regime.clock_test.journal import JOURNAL, RECEIPTS, RESTORED_JOURNAL, Journal
from gpu_regime.clock_test.records import (
    ClockControl,
    ClockGuard,
    GuardReport,
    LockOrder,
    Permit,
    PermitError,
    Reason,
    StopError,
)
from gpu_regime.clock_test.restoration import Restoration
from gpu_regime.clock_test.state_dir import NoAccessError, StateDir, StateFileError
from gpu_regime.core.clock_test_settings import ClockRange
from gpu_regime.system.clock import Clock
from gpu_regime.system.descriptors import DescriptorReserve
from gpu_regime.system.faults import FaultLog

# Recording the lock, starting Python and initialising NVML, on a busy node with eight GPUs.
LOCK_WAIT_SECONDS = 20.0
# An unlock takes milliseconds. After this it is pending, and a second guard tries as well.
UNLOCK_WAIT_SECONDS = 3.0
# Starting a guard takes 7 at once, beside the directory's and the pipes of earlier guards.
_RESERVED_DESCRIPTORS = 16


class ClockLocks:
    def __init__(
        self, state: StateDir, control: ClockControl, permit: Permit | None, clock: Clock
    ) -> None:
        self._state, self._control, self._permit, self._clock = state, control, permit, clock
        self._faults = FaultLog("clock restore")
        self._reserve = DescriptorReserve(_RESERVED_DESCRIPTORS)
        self._dying: list[ClockGuard] = []
        self._restoration = Restoration(state, control, clock, ())
        self._adopt(None)
        self.fault: str | None = None  # the journal is unreadable, so nobody knows what is locked
        self.no_access: str | None = None  # why this user cannot tell whether there is a journal
        self.outcomes: dict[str, GuardReport] = {}  # by UUID: how its latest lock ended

    def _adopt(self, journal: Journal | None) -> None:
        self._dying += self._restoration.end()
        uuids = journal.uuids if journal else ()
        self._restoration = Restoration(self._state, self._control, self._clock, uuids)
        self.journal = journal
        self.held_elsewhere = False  # the journal is another process's, whose test is running
        self._holding = self._unlock_recorded = False
        self._unlock_due_at = 0.0

    def locked(self) -> frozenset[str]:
        """GPUs that a test has locked, or may have, on purpose."""
        unlocking = self._clock.monotonic() < self._unlock_due_at
        on_purpose = self._holding or self.held_elsewhere or unlocking
        return frozenset(self._restoration.unrestored if on_purpose else ())

    def pending(self) -> frozenset[str]:
        """GPUs whose lock may have outlived its test."""
        return frozenset() if self.locked() else frozenset(self._restoration.unrestored)

    def cause(self, uuid: str) -> str:
        """Why a pending GPU is not restored yet."""
        return self._restoration.causes.get(uuid, "the driver does not answer")

    def reports(self) -> dict[str, GuardReport]:
        """From the guard of our own lock."""
        return self._restoration.locker_reports()

    async def lock(
        self,
        base_mhz: Mapping[str, float],
        low_mhz: int,
        pinned: ClockRange | None,
        hold_seconds: float,
    ) -> None:
        """Start locking the GPUs of `base_mhz`, which has the clock that each has without a lock.

        The caller owns the state_dir, and calls release() whatever happens.
        """
        uuids = tuple(base_mhz)
        self.step()
        if self.journal or self.fault:
            raise StopError(Reason.RESTORE_PENDING, self.fault or "an earlier lock is still there")
        journal = self._entry(uuids, low_mhz, pinned, hold_seconds)
        with self._written(journal) as descriptor:
            self._adopt(journal)
            self._restoration.unrestored, self._holding, self.outcomes = set(), True, {}
            if not uuids:  # a dry run, which proves only that the journal can be written
                return
            if self._permit:
                try:
                    await self._permit.record_lock(uuids)
                except PermitError as error:
                    raise StopError(Reason.NO_PERMIT, str(error)) from None
            if not self._holding:  # released while the cluster was being asked
                return
            order = LockOrder(
                uuids,
                low_mhz,
                pinned,
                hold_seconds,
                journal_path=str(self._state.path / JOURNAL),
                journal_fd=descriptor,
                journal_id=journal.id,
                receipts_path=str(self._state.path / RECEIPTS),
                base_mhz=dict(base_mhz),
            )
            try:
                self._restoration.locker = self._control.lock(order)
            except OSError as error:
                raise StopError(Reason.LOCK_FAILED, f"no guard could start: {error}") from None
            self._restoration.unrestored = set(uuids)

    def release(self) -> None:
        """End our own lock. Never blocks; step() finishes the work."""
        if self._holding:
            self._holding = False
            self._unlock_due_at = self._clock.monotonic() + UNLOCK_WAIT_SECONDS
            self._restoration.next_guard_at = self._unlock_due_at
            if self._restoration.locker:
                self._restoration.locker.release()

    def reopen(self, uuids: Sequence[str], low_mhz: int, pinned: ClockRange | None) -> None:
        """Restore once more, after an unlock that was accepted and moved no clock."""
        with self._written(self._entry(uuids, low_mhz, pinned, 0)):
            pass
        self.step()

    def step(self, *, interrupt: bool = False) -> None:
        """Do what the journal calls for now. Never blocks. `interrupt` ends a running test."""
        self._dying = [guard for guard in self._dying if guard.running()]
        if self._holding:
            return
        fault = self.no_access = None
        try:
            if self.journal or self._state.has(JOURNAL):
                with self._reserve.released():
                    self._follow_journal(interrupt=interrupt)
            self.fault = None
        except NoAccessError as error:
            # That is no sign of a lock, so it is logged and pages nobody.
            self.fault, self.no_access = None, str(error)
            fault = self.no_access
        except StateFileError as error:
            self.fault = fault = (
                f"{error}. A GPU may be slow: see which with nvidia-smi, reset it with "
                "nvidia-smi -i INDEX -rgc, then move the file away"
            )
        except OSError as error:
            fault = str(error)
            if self.journal is None:  # there is one, and we could not even begin on it
                self.fault = f"the journal in {self._state.path} cannot be acted on: {error}"
        self._faults.report_all({"journal": fault} | self._restoration.causes)

    def clear_record(self, only: frozenset[str] | None = None) -> None:
        """Clear the cluster's record of locks that this very directory shows to be restored.

        No journal is no evidence: a pod without the host's directory has none either.
        """
        restored = self._last_restored()
        with suppress(StateFileError):
            if restored and self._permit and not self.journal and not self._state.has(JOURNAL):
                uuids = [uuid for uuid in restored.uuids if only is None or uuid in only]
                if uuids:
                    self._permit.record_unlock(uuids)

    def abandon(self) -> None:
        """Before the process ends. The guard that locked is left to go on trying."""
        self._restoration.abandon()

    def _last_restored(self) -> Journal | None:
        try:
            return journals.read(self._state, RESTORED_JOURNAL)
        except (StateFileError, OSError):
            return None

    def _written(self, journal: Journal) -> AbstractContextManager[int]:
        (self._state.path / RECEIPTS).unlink(missing_ok=True)  # those of the previous journal
        return self._state.written(JOURNAL, journal)

    def _entry(
        self, uuids: Sequence[str], low_mhz: int, pinned: ClockRange | None, hold_seconds: float
    ) -> Journal:
        deadline = self._clock.monotonic() + LOCK_WAIT_SECONDS + hold_seconds
        restore_mhz = (pinned.min_mhz, pinned.max_mhz) if pinned else None
        boot, now = journals.boot_id(), self._clock.wall()
        return Journal(journals.VERSION, boot, now, deadline, tuple(uuids), low_mhz, restore_mhz)

    def _follow_journal(self, *, interrupt: bool) -> None:
        if self.journal and self._restoration.locker and self._restoration.unrestored:
            # Our own lock is restored from memory, whatever has become of the files.
            self.outcomes |= self._restoration.newly_restored(self.journal)
            if self._last_restored() == self.journal:
                self._restoration.unrestored.clear()
            self._drive_restore(self.journal)
            if self._restoration.unrestored:
                return
        if journals.read(self._state) is None:
            self._adopt(None)
        else:
            with self._state.ownership() as owned:
                self._recover(owned=owned, interrupt=interrupt)

    def _recover(self, *, owned: bool, interrupt: bool) -> None:
        # Read again, now that it cannot change.
        if (journal := journals.read(self._state)) != self.journal:
            self._adopt(journal)
        if journal is None:
            return
        if journal.boot_id != journals.boot_id():
            # A reboot cleared our lock, so any lock is not ours.
            self._restoration.unrestored.clear()
        self.held_elsewhere = not (
            owned or interrupt or self._clock.monotonic() > journal.deadline_monotonic
        )
        if self.held_elsewhere:
            return
        self._drive_restore(journal)
        if owned and not self._restoration.unrestored:
            journals.retire(self._state)
            self._adopt(None)

    def _drive_restore(self, journal: Journal) -> None:
        self.outcomes |= self._restoration.newly_restored(journal)
        if self._restoration.unrestored:
            self._restoration.retry(journal)
        elif self._permit and journal.uuids and not self._unlock_recorded:
            self._unlock_recorded = True
            self._permit.record_unlock(journal.uuids)
