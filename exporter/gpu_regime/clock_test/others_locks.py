"""Tells a command that runs no clock test which GPUs another process's test has locked."""

from gpu_regime.clock_test import journal as journals
from gpu_regime.clock_test.state_dir import StateDir, StateFileError
from gpu_regime.system.faults import FaultLog


class OthersLocks:
    """It only reads the journal."""

    def __init__(self, state_dir: str) -> None:
        self._state = StateDir(state_dir)
        self._faults = FaultLog("clock journal")
        self._before: frozenset[str] = frozenset()

    def under_test(self) -> frozenset[str]:
        """Locked now or at the call before, since either touches the interval between them."""
        before, self._before = self._before, self._locked()
        return before | self._before

    def _locked(self) -> frozenset[str]:
        try:
            uuids = journals.still_locked(self._state)
        except StateFileError as error:
            self._faults.report_all({"state_dir": f"{error}, so clock locks are not marked"})
            return frozenset()
        self._faults.report_all({"state_dir": None})
        return uuids
