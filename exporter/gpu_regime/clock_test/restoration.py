"""Starts guards for one journal's GPUs until each is known to be restored."""

from collections.abc import Iterable

import structlog

from gpu_regime.clock_test import journal as journals
from gpu_regime.clock_test.journal import RECEIPTS, Journal
from gpu_regime.clock_test.records import (
    ClockControl,
    ClockGuard,
    GuardReport,
    GuardState,
    RestoreOrder,
)
from gpu_regime.clock_test.state_dir import StateDir
from gpu_regime.system.backoff import Backoff
from gpu_regime.system.clock import Clock

log = structlog.get_logger()

# Longer than the 45 s for which a call blocks after Xid 119.
_HUNG_SECONDS = 60.0
# Between restoring guards. Each one retries by itself for as long as it lives.
_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0
_SAFE = (GuardState.RESTORED, GuardState.REPLACED, GuardState.UNTOUCHED)


class Restoration:
    def __init__(
        self, state: StateDir, control: ClockControl, clock: Clock, uuids: Iterable[str]
    ) -> None:
        self._state, self._control, self._clock = state, control, clock
        self.unrestored = set(uuids)
        self.causes: dict[str, str] = {}  # by UUID: why it is not restored yet
        self.locker: ClockGuard | None = None  # the guard that locked, if this process started it
        self.next_guard_at = 0.0  # monotonic
        self._restorer: ClockGuard | None = None
        self._restorer_since = 0.0
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        self._reset_is_final = False  # no lock could still land when the restorer started

    def locker_reports(self) -> dict[str, GuardReport]:
        """Once that guard has died, only its outcomes and faults."""
        running = self.locker is not None and self.locker.running()
        reports = self.locker.reports() if self.locker else {}
        return {
            uuid: report
            for uuid, report in reports.items()
            if running or report.state in _SAFE or report.fault
        }

    def newly_restored(self, journal: Journal) -> dict[str, GuardReport]:
        """Reads the receipts and the guards, and takes those GPUs out of `unrestored`."""
        if self.locker and not self.locker.running() and self._restorer_since == 0:
            self.next_guard_at = 0.0  # the guard has ended, so there is nothing to wait for
        ended = self._restorer is not None and not self._restorer.running()
        outcomes = {}
        for reports, final in (
            (journals.finished(self._state, journal), True),
            (self.locker.reports() if self.locker else {}, True),
            (self._restorer.reports() if self._restorer else {}, self._reset_is_final),
        ):
            for uuid in sorted(reports.keys() & self.unrestored):
                report = reports[uuid]
                if report.state in _SAFE and final:
                    self.unrestored.remove(uuid)
                    self.causes.pop(uuid, None)
                    outcomes[uuid] = report
                    _log_outcome(uuid, report)
                elif report.state in _SAFE:
                    self.causes[uuid] = "reset, but a lock call that hangs may still land"
                elif report.fault:
                    self.causes[uuid] = report.fault
        if ended:
            self._restorer = None
        return outcomes

    def retry(self, journal: Journal) -> None:
        """Starts a restoring guard, if one is due."""
        now = self._clock.monotonic()
        if self._restorer:
            if now - self._restorer_since > _HUNG_SECONDS:
                self._restorer.kill()  # and the next one waits for its death, so none pile up
            return
        final = not self._lock_may_land()
        became_final = final and not self._reset_is_final and self._restorer_since > 0
        if now < self.next_guard_at and not became_final:
            return
        self._reset_is_final, self._restorer_since = final, now
        self.next_guard_at = now + self._backoff.next_seconds()
        uuids, receipts = tuple(sorted(self.unrestored)), str(self._state.path / RECEIPTS)
        order = RestoreOrder(uuids, journal.pinned(), journal.id, receipts, final)
        self._restorer = self._control.restore(order)

    def abandon(self) -> None:
        """The restoring guard ends after its current try."""
        if self._restorer:
            self._restorer.release()

    def end(self) -> list[ClockGuard]:
        """The guards that may still run. One that locked is never killed: it ends by itself."""
        if self._restorer:
            self._restorer.kill()
        return [guard for guard in (self.locker, self._restorer) if guard]

    def _lock_may_land(self) -> bool:
        # The journal's flock says so for any guard, unless someone has moved the journal away.
        unanswered = GuardReport() in self.locker_reports().values()
        return unanswered or journals.lock_may_land(self._state)


def _log_outcome(uuid: str, report: GuardReport) -> None:
    if report.state is GuardState.REPLACED:
        log.warning("clock left as it is", uuid=uuid, note=report.fault)
    elif report.state is GuardState.RESTORED and report.fault:
        log.warning("clock restored", uuid=uuid, note=report.fault)
    elif report.state is GuardState.RESTORED:
        log.info("clock restored", uuid=uuid)
