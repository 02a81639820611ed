"""One test of one group of GPUs: baseline, low clock, baseline again."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

import structlog
from msgspec import Struct

from gpu_regime.clock_test import command
from gpu_regime.clock_test import journal as journals
from gpu_regime.clock_test.group_lock import POLL_SECONDS, GroupLock
from gpu_regime.clock_test.judging import groups, limits, phases, plan, verdict
from gpu_regime.clock_test.judging.phases import Phase, PhaseSample
from gpu_regime.clock_test.locks import ClockLocks
from gpu_regime.clock_test.past_results import ResultHistory, StuckClock
from gpu_regime.clock_test.records import (
    ClockTestResult,
    Permit,
    PermitError,
    Reason,
    StopError,
)
from gpu_regime.clock_test.state_dir import StateDir, StateFileError
from gpu_regime.core.clock_test_settings import LONGEST_PHASE_SECONDS
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import GpuStatus, Snapshot
from gpu_regime.system.clock import Clock

log = structlog.get_logger()

# A command's run time is the measurement: this is 0.5% of a run of one second.
_COMMAND_POLL_SECONDS = 0.005
# A command's run takes 1.33 times as long at worst; past this, something else is wrong.
_COMMAND_HOLD_FACTOR = 2.0
# Without a sample for this long, on top of three intervals, the limits cannot be checked.
_SILENCE_SECONDS = 2.0
# A slot that is not given back expires, so a slow API server need not hold up a shutdown.
_SHUTDOWN_RELEASE_SECONDS = 0.3


class SharedState(Struct, frozen=True):
    """What every test on this node shares."""

    state: StateDir
    locks: ClockLocks
    history: ResultHistory
    permit: Permit | None
    clock: Clock


class Experiment:
    def __init__(
        self,
        shared: SharedState,
        uuids: Sequence[str],
        settings: Settings,
        snapshot: Snapshot,
        timed_command: Sequence[str] = (),
    ) -> None:
        self.uuids, self.settings = tuple(uuids), settings
        self.phase: str | None = None
        self.phase_ends_at: float | None = None  # monotonic; None while that is not known
        self.lock = GroupLock(shared.locks, shared.clock, self._check_running)
        self.low_mhz: int | None = None
        self._still_low: set[str] = set()
        self.kept_slot = False  # so the caller gives it back, once the clocks are restored
        self._shared, self._locks, self._clock = shared, shared.locks, shared.clock
        self._command = timed_command
        self._snapshot = snapshot
        self._heard_at = self._clock.monotonic()
        self._ticks: list[PhaseSample] = []
        self._baseline: Phase | None = None
        self._stop: StopError | None = None

    def stop(self, reason: Reason, detail: str) -> None:
        """Unlocks before it returns to the loop; run() then raises."""
        self._stop = self._stop or StopError(reason, detail)
        self.lock.release()

    def observe(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        try:
            self._check_node()
            if tick := phases.tick_of(snapshot.at, groups.members(self.uuids, snapshot)):
                self._heard_at = self._clock.monotonic()
                self._ticks.append(tick)
                if self.lock.holds and self._baseline:
                    most = self.settings.perturbation.max_slowdown
                    limits.check_slowdown(self._baseline, self._ticks, most)
                    self.lock.check_clocks(tick)
        except StopError as error:
            self.stop(error.reason, str(error))

    async def run(self) -> dict[str, ClockTestResult]:
        """A result for each GPU. Raises StopError."""
        self._check_node()
        self._check_start()
        state = self._shared.state
        try:
            state.create()
            with state.ownership() as owned:
                if not owned:
                    raise StopError(Reason.OTHER_TEST, "another clock test is running on this node")
                return await self._with_permit()
        except (OSError, StateFileError) as error:
            raise StopError(Reason.STATE_DIR, f"no journal can be kept: {error}") from None

    async def _with_permit(self) -> dict[str, ClockTestResult]:
        permit = self._shared.permit
        try:
            if permit:
                await permit.acquire()
            self._heard_at = self._clock.monotonic()
            results = await self._measure()
        except PermitError as error:
            raise StopError(Reason.NO_PERMIT, str(error)) from None
        finally:
            self.lock.release()
            self.phase = None
            # What made this unlock fail, such as a new driver, may well be on the next node too.
            self.kept_slot = bool(self._locks.pending() or self._still_low)
            if permit and not self.kept_slot:
                limit_seconds = _SHUTDOWN_RELEASE_SECONDS if self._is_shutting_down() else None
                with suppress(TimeoutError):
                    async with asyncio.timeout(limit_seconds):
                        await permit.release()
        self._shared.history.add(results)
        return results

    async def _measure(self) -> dict[str, ClockTestResult]:
        options = self.settings.perturbation
        self._baseline = baseline = await self._phase("baseline")
        statuses = groups.members(self.uuids, self._snapshot)
        gpus = [status.gpu for status in statuses]
        chosen = plan.plan(baseline, gpus, self.settings, timed=bool(self._command))
        self.low_mhz = chosen.low_mhz
        self._shared.history.note_try(self.uuids, self._clock.wall(), dry_run=options.dry_run)
        try:
            await self._lock(chosen, baseline)
            low = await self._phase("low")
        finally:
            await self.lock.unlock(may_wait=lambda: not self._is_shutting_down())
        self.lock.check_unlocked()
        recovery = await self._phase("recovery")

        now = self._clock.wall()
        results = plan.conclude(chosen, (baseline, low, recovery), now)
        if options.dry_run:
            reason = f"A dry run: a real test would have locked {chosen.low_mhz} MHz."
            results = dict.fromkeys(results, plan.inconclusive(chosen, "dry_run", reason, now))
        elif still_low := plan.still_low(chosen, recovery):
            self._unlock_again(still_low, chosen.low_mhz)
            reason = "The driver accepted the unlock, and the clock stayed low."
            results = {
                uuid: verdict.doubted(result, "clock_stayed_low", reason)
                for uuid, result in results.items()
            }
        return {
            each.gpu.uuid: verdict.against_live(results[each.gpu.uuid], self._live(each))
            for each in statuses
        }

    def _unlock_again(self, still_low: set[str], low_mhz: int) -> None:
        self._still_low, uuids = still_low, sorted(still_low)
        log.error("clock stayed low after its unlock", uuids=uuids)
        stuck = StuckClock(low_mhz, journals.boot_id(), self._clock.wall())
        self._shared.history.note_stuck(uuids, stuck)
        self._locks.reopen(uuids, low_mhz, self.settings.perturbation.pinned_clocks)

    def _live(self, status: GpuStatus) -> Regime | None:
        """The label is of a whole window of steady work, which a command's run is not."""
        young = sum(status.state_seconds.values()) < self.settings.window
        return None if self._command or young or not status.verdict else status.verdict.regime

    async def _lock(self, chosen: plan.Plan, baseline: Phase) -> None:
        options = self.settings.perturbation
        seconds = float(options.phase)
        if self._command:
            seconds = phases.settle_seconds(self.settings) + _COMMAND_HOLD_FACTOR * baseline.seconds
        uuids = () if options.dry_run else self.uuids
        self.phase, self.phase_ends_at, self._ticks = "low", None, []
        base_mhz = {uuid: chosen.unpinned_mhz[uuid] for uuid in uuids}
        await self.lock.take(base_mhz, chosen.low_mhz, options.pinned_clocks, seconds)

    def _is_shutting_down(self) -> bool:
        return self._stop is not None and self._stop.reason is Reason.SHUTDOWN

    async def _phase(self, name: str) -> Phase:
        self.phase, self._ticks = name, []
        settle_seconds = phases.settle_seconds(self.settings)
        start = self._clock.monotonic()
        if not self._command:
            self.phase_ends_at = end = start + self.settings.perturbation.phase
            await self._until(lambda: self._clock.monotonic() >= end)
            return Phase(start, end - start, tuple(self._ticks)).since(settle_seconds)
        await self._until(lambda: self._clock.monotonic() >= start + settle_seconds)
        return await self._time_command()

    async def _time_command(self) -> Phase:
        start = self._clock.monotonic()
        limit = start + LONGEST_PHASE_SECONDS * (_COMMAND_HOLD_FACTOR if self._baseline else 1)
        with command.started(self._command) as process:
            await self._until(
                lambda: process.poll() is not None or self._clock.monotonic() > limit,
                _COMMAND_POLL_SECONDS,
            )
            seconds, status = self._clock.monotonic() - start, process.returncode
        if status != 0:
            how = f"ran over {seconds:.0f}s" if status is None else f"ended with status {status}"
            raise StopError(Reason.COMMAND_FAILED, f"{self._command[0]} {how}")
        return Phase(start, seconds, tuple(tick for tick in self._ticks if tick.at >= start))

    async def _until(self, done: Callable[[], bool], poll_seconds: float = POLL_SECONDS) -> None:
        while not done():
            await self._pause(poll_seconds)

    async def _pause(self, seconds: float) -> None:
        await self._clock.sleep(seconds)
        try:
            self._check_running()
            self.lock.check_guard()
        except StopError:
            self.lock.release()
            raise

    def _check_running(self) -> None:
        if self._stop:
            raise self._stop
        if self._shared.permit and not self._shared.permit.held():
            raise StopError(Reason.NO_PERMIT, "the cluster no longer permits this test")
        silence = self._clock.monotonic() - self._heard_at
        if silence > 3 * self.settings.interval + _SILENCE_SECONDS:
            raise StopError(Reason.SOURCE_LOST, f"there was no sample for {silence:.0f}s")

    def _check_start(self) -> None:
        self._locks.step()
        if self._locks.held_elsewhere:
            raise StopError(Reason.OTHER_TEST, "another clock test is running on this node")
        if self._locks.fault or self._locks.pending() or self._snapshot.restore_pending:
            detail = self._locks.fault or "an earlier lock is not known to be restored"
            raise StopError(Reason.RESTORE_PENDING, detail)
        for status in () if self._command else groups.members(self.uuids, self._snapshot):
            if status.verdict and status.verdict.regime is Regime.IDLE:
                raise StopError(Reason.IDLE, f"GPU {status.gpu.index} is idle")

    def _check_node(self) -> None:
        groups.check_testable(self.uuids, self._snapshot, self.settings)
        if self.phase != "recovery":  # by then, stopping would spare the engine nothing
            engines = groups.engines_of(groups.members(self.uuids, self._snapshot))
            limits.check_engines(engines, self.settings.perturbation.max_queue)
