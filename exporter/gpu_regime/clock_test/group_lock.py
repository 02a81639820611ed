"""One test's lock on its group of GPUs: waits for it, checks that it holds, and ends it."""

from collections.abc import Callable, Mapping

import structlog

from gpu_regime.clock_test.judging import readback
from gpu_regime.clock_test.judging.phases import PhaseSample
from gpu_regime.clock_test.locks import LOCK_WAIT_SECONDS, ClockLocks
from gpu_regime.clock_test.records import GuardState, Reason, StopError
from gpu_regime.core.clock_test_settings import ClockRange
from gpu_regime.system.clock import Clock

log = structlog.get_logger()

POLL_SECONDS = 0.05
# How long part of a group may be locked while the rest has not answered.
_SKEW_SECONDS = 2.0
# The guard's own deadline comes this long after we should have asked it to unlock.
_DEADLINE_MARGIN_SECONDS = _SKEW_SECONDS + 2.0
_CLOCK_CHANGED = "someone else has set or reset the clock"


class GroupLock:
    """Its checks raise StopError. So does `check_running`, once the test has another cause to."""

    def __init__(self, locks: ClockLocks, clock: Clock, check_running: Callable[[], None]) -> None:
        self._locks, self._clock, self._check_running = locks, clock, check_running
        self.was_set = False  # or would have been, in a dry run
        self.holds = False
        self._gpu_count = self._low_mhz = 0
        self._slowed: set[str] = set()

    async def take(
        self, base_mhz: Mapping[str, float], low_mhz: int, pinned: ClockRange | None, seconds: float
    ) -> None:
        """Returns once every GPU of `base_mhz` is locked. A dry run gives none."""
        self._gpu_count, self._low_mhz = len(base_mhz), low_mhz
        await self._locks.lock(base_mhz, low_mhz, pinned, seconds + _DEADLINE_MARGIN_SECONDS)
        self.was_set = True
        if not base_mhz:
            return
        give_up_at = self._clock.monotonic() + LOCK_WAIT_SECONDS
        while (locked := self._count_locked()) < self._gpu_count:
            now = self._clock.monotonic()
            give_up_at = min(give_up_at, now + _SKEW_SECONDS) if locked else give_up_at
            if now > give_up_at:
                raise StopError(Reason.LOCK_FAILED, "the driver did not answer the lock in time")
            await self._clock.sleep(POLL_SECONDS)
            self._check_running()
        self.holds = True
        log.info("clock locked", uuids=list(base_mhz), mhz=low_mhz)

    def check_guard(self) -> None:
        if self.holds:
            self._count_locked()

    def check_clocks(self, tick: PhaseSample) -> None:
        for uuid, point in tick.gpus.items():
            if readback.is_at(point.clock_mhz, self._low_mhz):
                self._slowed.add(uuid)
            elif uuid in self._slowed:
                works_freely = point.busy_ratio >= readback.WORKING_RATIO and not point.power_capped
                if point.clock_mhz > self._low_mhz or works_freely:
                    raise StopError(Reason.LOCK_LOST, _CLOCK_CHANGED)

    def release(self) -> None:
        """Asks the guard to unlock, and never blocks."""
        self.holds = False
        self._locks.release()

    async def unlock(self, may_wait: Callable[[], bool]) -> None:
        """Releases, and waits until the clocks are restored or that is overdue."""
        self.release()
        self._locks.step()
        while self._locks.locked() and may_wait():
            await self._clock.sleep(POLL_SECONDS)
            self._locks.step()

    def check_unlocked(self) -> None:
        if pending := self._locks.pending():
            cause = self._locks.cause(min(pending))
            raise StopError(Reason.RESTORE_PENDING, f"the clock is not restored yet: {cause}")
        if any(each.state is GuardState.REPLACED for each in self._locks.outcomes.values()):
            raise StopError(Reason.LOCK_LOST, _CLOCK_CHANGED)

    def _count_locked(self) -> int:
        reports = list(self._locks.reports().values())
        for report in reports:
            if report.refusal:
                self.was_set = False
                raise StopError(report.refusal, report.fault or "the lock was refused")
        reason = Reason.LOCK_LOST if self.holds else Reason.LOCK_FAILED
        ended = (GuardState.RESTORED, GuardState.REPLACED)
        for report in reports:
            if report.fault and report.state not in ended:
                raise StopError(reason, report.fault)
        self._check_running()  # our own stop, if there is one, is why the guard has ended
        if len(reports) < self._gpu_count or any(report.state in ended for report in reports):
            raise StopError(reason, "the guard ended, or reached its deadline")
        return sum(report.state is GuardState.LOCKED for report in reports)
