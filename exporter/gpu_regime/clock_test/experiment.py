"""One test of one group of GPUs: baseline, low clock, baseline again."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import structlog

from gpu_regime.clock_test.driver.control import GuardState
from gpu_regime.clock_test.judging import groups, phases, plan, verdict
from gpu_regime.clock_test.judging.phases import Phase, PhaseSample
from gpu_regime.clock_test.locks import LOCK_WAIT_SECONDS, ClockLocks
from gpu_regime.clock_test.past_results import ResultHistory
from gpu_regime.clock_test.records import ClockTestResult, PermitError, Reason, StopError
from gpu_regime.core.clock_test_settings import LONGEST_PHASE_SECONDS
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import GpuStatus, Snapshot

log = structlog.get_logger()

_POLL_SECONDS = 0.05
# How long part of a group may be locked while the rest has not answered.
_SKEW_SECONDS = 2.0
# The guard's own deadline comes this long after we should have asked it to unlock.
_DEADLINE_MARGIN_SECONDS = _SKEW_SECONDS + 2.0
# Without a sample for this long, on top of three intervals, the limits cannot be checked.
_SILENCE_SECONDS = 2.0
# A command's run time is the measurement: this is 0.5% of a run of one second.
_COMMAND_POLL_SECONDS = 0.005
# A command's run takes 1.33 times as long at worst; past this, something else is wrong.
_COMMAND_HOLD_FACTOR = 2.0
_COMMAND_GRACE_SECONDS = 0.5


class Experiment:
    """Each of its checks raises StopError."""

    def __init__(
        self,
        locks: ClockLocks,
        uuids: Sequence[str],
        settings: Settings,
        snapshot: Snapshot,
        command: Sequence[str],  # to time, in place of the live work
    ) -> None:
        self.uuids = uuids
        self.phase: str | None = None
        self.plan: plan.Plan | None = None  # once the baseline has passed
        self.was_locked = False  # or would have been, in a dry run
        self.holds_lock = False
        self._locks, self._clock = locks, locks.clock
        self._settings, self._options = settings, settings.perturbation
        self._snapshot, self._command = snapshot, command
        self._heard_at = 0.0
        self._ticks: list[PhaseSample] = []
        self._stop: StopError | None = None

    def stop(self, reason: Reason, detail: str) -> None:
        """Unlocks before it returns to the loop; run() then raises."""
        self._stop = self._stop or StopError(reason, detail)
        self._release()

    def is_shutting_down(self) -> bool:
        return self._stop is not None and self._stop.reason is Reason.SHUTDOWN

    def observe(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        try:
            self._check_node()
            if tick := phases.tick_of(snapshot.at, self._members()):
                self._heard_at = self._clock.monotonic()
                self._ticks.append(tick)
                if self.holds_lock and self.plan:
                    plan.check_slowdown(self.plan.baseline, self._ticks, self._options.max_slowdown)
                    plan.check_clocks(self._ticks, self.plan.low_mhz)
        except StopError as error:
            self.stop(error.reason, str(error))

    def check_start(self) -> None:
        self._check_node()
        for status in () if self._command else self._members():
            if status.verdict and status.verdict.regime is Regime.IDLE:
                raise StopError(Reason.IDLE, f"GPU {status.gpu.index} is idle")

    async def run(self, history: ResultHistory) -> dict[str, ClockTestResult]:
        """A result for each GPU. The caller owns the state_dir and holds the permit."""
        self._heard_at = self._clock.monotonic()
        baseline = await self._phase("baseline")
        statuses = self._members()
        gpus = [status.gpu for status in statuses]
        self.plan = chosen = plan.plan(baseline, gpus, self._settings, timed=bool(self._command))
        history.note_try(self.uuids, self._clock.wall(), dry_run=self._options.dry_run)
        try:
            await self._lock(chosen)
            low = await self._phase("low")
        finally:
            self._release()
            # Until the clocks are restored, or that is overdue.
            await self._locks.step_while(
                lambda: self._locks.locked() and not self.is_shutting_down()
            )
        if cause := next(iter(self._locks.pending().values()), None):
            raise StopError(Reason.RESTORE_PENDING, f"the clock is not restored yet: {cause}")
        if any(each.state is GuardState.REPLACED for each in self._locks.outcomes.values()):
            raise StopError(Reason.LOCK_LOST, plan.CLOCK_CHANGED)
        recovery = await self._phase("recovery")

        now, dry_run = self._clock.wall(), self._options.dry_run
        if not dry_run and (uuids := plan.still_low(chosen, recovery)):
            log.error("clock stayed low after its unlock", uuids=uuids)
            history.note_stuck(uuids, chosen.low_mhz, now)
            self._locks.reopen(uuids, chosen.low_mhz, self._options.pinned_clocks)
        results = plan.conclude(chosen, (baseline, low, recovery), now, dry_run=dry_run)
        return {
            each.gpu.uuid: verdict.against_live(results[each.gpu.uuid], self._live(each))
            for each in statuses
        }

    def _members(self) -> list[GpuStatus]:
        return groups.members(self.uuids, self._snapshot)

    def _live(self, status: GpuStatus) -> Regime | None:
        """The label is of a whole window of steady work, which a command's run is not."""
        young = sum(status.state_seconds.values()) < self._settings.window
        return None if self._command or young or not status.verdict else status.verdict.regime

    async def _lock(self, chosen: plan.Plan) -> None:
        """Returns once every GPU is locked. A dry run writes a journal that names none."""
        self.phase, self._ticks = "low", []
        seconds = float(self._options.phase)
        if self._command:
            seconds = self._options.settle_seconds + _COMMAND_HOLD_FACTOR * chosen.baseline.seconds
        seconds += _DEADLINE_MARGIN_SECONDS
        base_mhz = {} if self._options.dry_run else chosen.unpinned_mhz
        await self._locks.lock(base_mhz, chosen.low_mhz, self._options.pinned_clocks, seconds)
        self.was_locked = True
        if not base_mhz:
            return
        give_up_at = self._clock.monotonic() + LOCK_WAIT_SECONDS
        while (locked := self._count_locked()) < len(self.uuids):
            now = self._clock.monotonic()
            give_up_at = min(give_up_at, now + _SKEW_SECONDS) if locked else give_up_at
            if now > give_up_at:
                raise StopError(Reason.LOCK_FAILED, "the driver did not answer the lock in time")
            await self._clock.sleep(_POLL_SECONDS)
            self._check_running()
        self.holds_lock = True
        log.info("clock locked", uuids=list(self.uuids), mhz=chosen.low_mhz)

    def _count_locked(self) -> int:
        reports = self._locks.reports().values()
        for report in reports:
            if report.refusal:
                self.was_locked = False
                raise StopError(report.refusal, report.fault or "the lock was refused")
        reason = Reason.LOCK_LOST if self.holds_lock else Reason.LOCK_FAILED
        ended = (GuardState.RESTORED, GuardState.REPLACED)
        for report in reports:
            if report.fault and report.state not in ended:
                raise StopError(reason, report.fault)
        self._check_running()  # our own stop, if there is one, is why the guard has ended
        if len(reports) < len(self.uuids) or any(report.state in ended for report in reports):
            raise StopError(reason, "the guard ended, or reached its deadline")
        return sum(report.state is GuardState.LOCKED for report in reports)

    def _release(self) -> None:
        self.holds_lock = False
        self._locks.release()

    async def _phase(self, name: str) -> Phase:
        self.phase, self._ticks = name, []
        start, settle_seconds = self._clock.monotonic(), self._options.settle_seconds
        seconds = settle_seconds if self._command else self._options.phase
        await self._until(lambda: self._clock.monotonic() >= start + seconds)
        if self._command:
            return await self._time_command()
        return Phase(start, seconds, tuple(self._ticks)).since(settle_seconds)

    async def _time_command(self) -> Phase:
        start = self._clock.monotonic()
        limit = start + LONGEST_PHASE_SECONDS * (_COMMAND_HOLD_FACTOR if self.plan else 1)
        with _started(self._command) as process:
            await self._until(
                lambda: process.poll() is not None or self._clock.monotonic() > limit,
                _COMMAND_POLL_SECONDS,
            )
            seconds, status = self._clock.monotonic() - start, process.returncode
        if status != 0:
            how = f"ran over {seconds:.0f}s" if status is None else f"ended with status {status}"
            raise StopError(Reason.COMMAND_FAILED, f"{self._command[0]} {how}")
        return Phase(start, seconds, tuple(tick for tick in self._ticks if tick.at >= start))

    async def _until(self, done: Callable[[], bool], poll_seconds: float = _POLL_SECONDS) -> None:
        try:
            while not done():
                await self._clock.sleep(poll_seconds)
                self._check_running()
                if self.holds_lock:
                    self._count_locked()
        except StopError:
            self._release()  # before a timed command is given its time to end
            raise

    def _check_running(self) -> None:
        if self._stop:
            raise self._stop
        if not self._locks.permit.held():
            raise PermitError("the cluster no longer permits this test")
        silence = self._clock.monotonic() - self._heard_at
        if silence > 3 * self._settings.interval + _SILENCE_SECONDS:
            raise StopError(Reason.SOURCE_LOST, f"there was no sample for {silence:.0f}s")

    def _check_node(self) -> None:
        groups.check_testable(self.uuids, self._snapshot, self._settings)
        if self.phase != "recovery":  # by then, stopping would spare the engine nothing
            groups.check_engines(groups.engines_of(self._members()), self._options.max_queue)


@contextmanager
def _started(command: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Its output goes to standard error. If it is cut short, so is whatever it started."""
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=sys.stderr.fileno(), start_new_session=True
        )
    except OSError as error:
        raise StopError(Reason.COMMAND_FAILED, f"{command[0]}: {error.strerror}") from None
    try:
        yield process
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            if process.poll() is None:
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(_COMMAND_GRACE_SECONDS)
