"""Past results, when each GPU was last tried, and which stayed slow after its unlock.

Only the owner of the state_dir writes. Keys may be added within a version, if they have a default:
earlier releases ignore them.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated

import structlog
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpu_regime.clock_test import journal as journals
from gpu_regime.clock_test.judging import readback
from gpu_regime.clock_test.records import ClockTestResult
from gpu_regime.clock_test.state_dir import NoAccessError, StateDir, StateFileError
from gpu_regime.core.snapshot import Snapshot
from gpu_regime.system.textfiles import file_version

log = structlog.get_logger()

VERSION = 1
HISTORY = "clock-history.json"
# Half a year of weekly tests, for four times the GPUs of the largest node.
RESULTS_PER_GPU = 26
MOST_GPUS = 64


class _StuckClock(Struct, frozen=True):
    """The driver accepted an unlock, and the clock stayed here."""

    mhz: Annotated[int, Meta(gt=0, le=50_000)]
    boot_id: str
    since: float  # Unix time


class _Gpu(Struct):
    tried_at: float | None = None  # Unix time
    dry_run: bool = False  # of that try
    results: list[ClockTestResult] = []  # oldest first
    stuck: _StuckClock | None = None


class _Document(Struct):
    version: int
    gpus: dict[str, _Gpu]  # by UUID, the longest untouched first


class ResultHistory:
    def __init__(self, state: StateDir) -> None:
        self._state = state
        self._seen: tuple[int, ...] | None = None
        self._unreadable = False
        self._elsewhere: set[str] = set()  # stuck GPUs that were last seen at another clock
        self._boot_id = journals.known_boot_id()
        self._adopt({})

    def refresh(self) -> None:
        """Picks up what `perturb` wrote. One stat when nothing has changed."""
        seen = file_version(f"{self._state.path}/{HISTORY}")
        if seen == self._seen:
            return
        self._seen = seen
        try:
            document = self._state.read(HISTORY, _Document, VERSION)
        except (NoAccessError, OSError):  # nothing is wrong with the file, so look again later
            self._seen = None
        except StateFileError as error:
            log.warning("clock test history is unreadable, and will be set aside", cause=str(error))
            self._unreadable = True
        else:
            self._unreadable = False
            self._adopt(document.gpus if document else {})

    def tried(self, uuids: Iterable[str], window: tuple[float, float], *, dry_run: bool) -> bool:
        """A dry run does not use up the window for a real test."""
        tries = [gpu for gpu in map(self._of, uuids) if dry_run or not gpu.dry_run]
        return any(x.tried_at is not None and window[0] <= x.tried_at < window[1] for x in tries)

    def note_try(self, uuids: Iterable[str], now: float, *, dry_run: bool) -> None:
        """Raises OSError."""
        self.refresh()
        self._save({uuid: replace(self._of(uuid), tried_at=now, dry_run=dry_run) for uuid in uuids})

    def add(self, results: Mapping[str, ClockTestResult]) -> None:
        self.refresh()
        changed = {}
        for uuid, result in results.items():
            old = self._of(uuid)
            changed[uuid] = replace(old, results=[*old.results, result][-RESULTS_PER_GPU:])
        self._save_or_remember(changed)

    def note_stuck(self, uuids: Sequence[str], mhz: int, now: float) -> None:
        self.refresh()
        self._elsewhere.difference_update(uuids)
        stuck = _StuckClock(mhz, journals.boot_id(), now)
        self._save_or_remember({uuid: replace(self._of(uuid), stuck=stuck) for uuid in uuids})

    def slow_mhz(self) -> dict[str, int]:
        """The stuck GPUs that were last seen at the low clock, or not since the process started."""
        return {
            uuid: stuck.mhz
            for uuid, stuck in self.stuck.items()
            if self._boot_id in ("", stuck.boot_id) and uuid not in self._elsewhere
        }

    def follow_stuck(self, snapshot: Snapshot) -> None:
        """Forgets a stuck clock once it has moved. One that only idles under it proves nothing."""
        self._elsewhere &= self.stuck.keys()
        for status in snapshot.gpus:
            uuid, sample = status.gpu.uuid, status.sample
            if not ((stuck := self.stuck.get(uuid)) and sample and (mhz := sample.sm_clock_mhz)):
                continue
            if readback.is_at(mhz, stuck.mhz):
                self._elsewhere.discard(uuid)
            else:
                self._elsewhere.add(uuid)
            reading = readback.ClockReading(mhz, sample.gpu_busy_ratio, sample.throttle_mask)
            if readback.lock_is_gone([reading], stuck.mhz):
                with suppress(OSError), self._state.ownership() as owned:
                    self.refresh()
                    if owned and self.stuck.get(uuid) == stuck:
                        self._save_or_remember({uuid: replace(self._of(uuid), stuck=None)})

    def _save_or_remember(self, changed: dict[str, _Gpu]) -> None:
        """What cannot be stored is still shown, until the process ends."""
        try:
            self._save(changed)
        except OSError as error:
            log.warning("clock test result was not stored", cause=error.strerror)
            self._adopt(self._gpus | changed)

    def _of(self, uuid: str) -> _Gpu:
        return self._gpus.get(uuid, _Gpu())

    def _save(self, changed: dict[str, _Gpu]) -> None:
        others = [each for each in self._gpus.items() if each[0] not in changed]
        gpus = dict([*others, *changed.items()][-MOST_GPUS:])
        if self._unreadable:
            (self._state.path / HISTORY).replace(self._state.path / f"{HISTORY}.unreadable")
            self._unreadable = False
        with self._state.written(HISTORY, _Document(VERSION, gpus)):
            self._adopt(gpus)

    def _adopt(self, gpus: dict[str, _Gpu]) -> None:
        self._gpus = gpus
        self.stuck = {uuid: gpu.stuck for uuid, gpu in gpus.items() if gpu.stuck}
        self.latest = {uuid: gpu.results[-1] for uuid, gpu in gpus.items() if gpu.results}
