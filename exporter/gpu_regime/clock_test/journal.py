"""The journal: which GPUs may be locked. Written once before a lock, and renamed after it."""

import fcntl
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from gpu_regime.clock_test.driver import receipts as clock_receipts
from gpu_regime.clock_test.driver.control import GuardReport, GuardState
from gpu_regime.clock_test.state_dir import StateDir, StateFileError
from gpu_regime.core.clock_test_settings import ClockRange
from gpu_regime.system.faults import FaultLog

VERSION = 1
JOURNAL = "clock-journal.json"
# The last journal whose GPUs were all restored: the evidence that clears the cluster's record.
RESTORED_JOURNAL = "clock-journal.restored.json"
RECEIPTS = "clock-receipts.jsonl"
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

_Name = Annotated[str, Meta(pattern=r"\A[!-~]{1,96}\Z")]
_Mhz = Annotated[int, Meta(ge=0, le=10_000)]


class Journal(Struct, frozen=True):
    version: int
    boot_id: _Name
    written_at: float  # Unix time, for people
    deadline_monotonic: float  # by when its test will have restored, unless something is wrong
    uuids: Annotated[tuple[_Name, ...], Meta(max_length=64)]
    low_mhz: _Mhz
    restore_mhz: tuple[_Mhz, _Mhz] | None  # null is the driver's default

    def __post_init__(self) -> None:
        if self.restore_mhz:
            ClockRange(*self.restore_mhz)  # raises, so that a senseless range counts as damage

    @property
    def id(self) -> str:
        """Ties receipts to this journal and to no later one."""
        return f"{self.boot_id}/{self.deadline_monotonic!r}"


def written(state: StateDir, journal: Journal) -> AbstractContextManager[int]:
    """Gives its descriptor, with the flock that says that a lock may still land."""
    (state.path / RECEIPTS).unlink(missing_ok=True)  # those of the previous journal
    return state.written(JOURNAL, journal)


def read(state: StateDir) -> Journal | None:
    """Raises StateFileError."""
    return state.read(JOURNAL, Journal, VERSION)


def last_restored(state: StateDir) -> Journal | None:
    try:
        return state.read(RESTORED_JOURNAL, Journal, VERSION)
    except (StateFileError, OSError):
        return None


def finished(state: StateDir, journal: Journal) -> dict[str, GuardReport]:
    """The GPUs for which a guard has left a receipt that they need no reset, by UUID."""
    return {
        uuid: GuardReport(GuardState(receipt.state), receipt.note)
        for uuid, receipt in clock_receipts.read(str(state.path / RECEIPTS), journal.id).items()
        if receipt.state != GuardState.LOCKED
    }


def boot_id() -> str:
    try:
        return BOOT_ID.read_text().strip()
    except OSError as error:
        raise StateFileError(f"{BOOT_ID} cannot be read: {error.strerror}") from None


def known_boot_id() -> str:
    """Empty if it cannot be read, and then no record may be taken for an earlier boot's."""
    try:
        return boot_id()
    except StateFileError:
        return ""


def lock_may_land(state: StateDir) -> bool:
    """Whether some guard has yet to return from its lock call. True when that is unknown."""
    try:
        with (state.path / JOURNAL).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def retire(state: StateDir) -> None:
    """Needs no free space, and no fsync: the crash that could undo it also clears every lock."""
    (state.path / JOURNAL).replace(state.path / RESTORED_JOURNAL)


def still_locked(state: StateDir) -> frozenset[str]:
    """GPUs that a journal of this boot names, and that have no receipt. Raises StateFileError."""
    journal = read(state)
    if journal is None or journal.boot_id != boot_id():
        return frozenset()
    return frozenset(journal.uuids).difference(finished(state, journal))


class OthersLocks:
    """Tells a command that runs no clock test which GPUs another process's test has locked."""

    def __init__(self, state_dir: str) -> None:
        self._state = StateDir(state_dir)
        self._faults = FaultLog("clock journal")
        self._locked: frozenset[str] = frozenset()

    def under_test(self) -> frozenset[str]:
        """Locked now or at the call before, since either touches the interval between them."""
        before, fault = self._locked, None
        try:
            self._locked = still_locked(self._state)
        except StateFileError as error:
            self._locked, fault = frozenset(), f"{error}, so clock locks are not marked"
        self._faults.report("state_dir", fault)
        return before | self._locked
