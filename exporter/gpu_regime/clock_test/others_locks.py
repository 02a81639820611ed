"""Tells a command that runs no clock test which GPUs another process's test has locked."""

from gpu_regime.clock_test import journal as journals
from gpu_regime.clock_test.state_dir import StateDir, StateFileError
from gpu_regime.system.faults import FaultLog


class OthersLocks:
    def __init__(self, state_dir: str) -> None:
        self._state = StateDir(state_dir)
        self._faults = FaultLog("clock journal")
        self._locked: frozenset[str] = frozenset()

    def under_test(self) -> frozenset[str]:
        """Locked now or at the call before, since either touches the interval between them."""
        before, fault = self._locked, None
        try:
            self._locked = journals.still_locked(self._state)
        except StateFileError as error:
            self._locked, fault = frozenset(), f"{error}, so clock locks are not marked"
        self._faults.report("state_dir", fault)
        return before | self._locked
