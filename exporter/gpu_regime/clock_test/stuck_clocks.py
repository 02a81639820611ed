"""GPUs whose clock stayed low after an unlock that the driver accepted.

They are kept in the history, so that a restart does not forget them, until their clock moves.
"""

from contextlib import suppress

from gpu_regime.clock_test import journal as journals
from gpu_regime.clock_test.judging import groups, readback
from gpu_regime.clock_test.judging.readback import ClockReading
from gpu_regime.clock_test.past_results import ResultHistory, StuckClock
from gpu_regime.clock_test.state_dir import StateDir, StateFileError
from gpu_regime.core.snapshot import Snapshot


class StuckClocks:
    def __init__(self, state: StateDir, history: ResultHistory) -> None:
        self._state, self._history = state, history
        self._boot_id: str | None = None
        with suppress(StateFileError):
            self._boot_id = journals.boot_id()
        # Also in memory, for a process that may not write the history.
        self._recovered: dict[str, StuckClock] = {}
        self._elsewhere: set[str] = set()  # idle or throttled below the lock, which proves nothing

    def slow_mhz(self) -> dict[str, int]:
        """By UUID: those last seen at the low clock, or not seen since the process started."""
        stuck = self._unrecovered()
        return {uuid: each.mhz for uuid, each in stuck.items() if uuid not in self._elsewhere}

    def observe(self, snapshot: Snapshot) -> None:
        stuck = self._unrecovered()
        self._elsewhere &= stuck.keys()
        for status in groups.members(list(stuck), snapshot) if stuck else ():
            uuid, sample = status.gpu.uuid, status.sample
            if not (sample and sample.sm_clock_mhz):
                continue
            reading = ClockReading(sample.sm_clock_mhz, sample.gpu_busy_ratio, sample.throttle_mask)
            if readback.lock_is_gone([reading], stuck[uuid].mhz):
                self._recovered[uuid] = stuck[uuid]
            elif readback.is_at(reading.mhz, stuck[uuid].mhz):
                self._elsewhere.discard(uuid)
            else:
                self._elsewhere.add(uuid)
        if self._recovered.items() & self._history.stuck.items():
            self._store_recovered()

    def _unrecovered(self) -> dict[str, StuckClock]:
        return {
            uuid: each
            for uuid, each in self._history.stuck.items()
            if self._boot_id in (None, each.boot_id) and self._recovered.get(uuid) != each
        }

    def _store_recovered(self) -> None:
        with suppress(OSError), self._state.ownership() as owned:
            if owned:
                self._history.refresh()
                recovered = self._recovered.items() & self._history.stuck.items()
                self._history.note_stuck([uuid for uuid, _ in recovered], None)
