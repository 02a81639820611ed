"""Clock control for the simulated node."""

from collections.abc import Sequence

from gpu_regime.clock_test.records import (
    ClockGuard,
    GuardReport,
    GuardState,
    LockOrder,
    RestoreOrder,
)


class SimulatedClocks:
    def __init__(self, limits_mhz: dict[str, float]) -> None:
        self._limits_mhz = limits_mhz

    def lock(self, order: LockOrder) -> ClockGuard:
        self._limits_mhz.update(dict.fromkeys(order.uuids, order.low_mhz))
        return _Guard(self._limits_mhz, order.uuids)

    def restore(self, order: RestoreOrder) -> ClockGuard:
        guard = _Guard(self._limits_mhz, order.uuids)
        guard.release()
        return guard


class _Guard:
    """Needs no deadline: these GPUs end with the process."""

    def __init__(self, limits_mhz: dict[str, float], uuids: Sequence[str]) -> None:
        self._limits_mhz, self._uuids = limits_mhz, uuids
        self._state = GuardState.LOCKED

    def reports(self) -> dict[str, GuardReport]:
        return dict.fromkeys(self._uuids, GuardReport(self._state))

    def running(self) -> bool:
        return self._state is GuardState.LOCKED

    def release(self) -> None:
        if self.running():
            self._state = GuardState.RESTORED
            for uuid in self._uuids:
                self._limits_mhz.pop(uuid, None)

    def kill(self) -> None:
        self.release()
