"""What a guard is told and what it reports, and its process as the parent sees it."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from typing import Protocol, TypeAlias

import msgspec

from gpu_regime.clock_test.records import Reason

# -P keeps the working directory, which may be anyone's, off the module path.
_GUARD = (sys.executable, "-P", "-m", "gpu_regime.clock_test.driver.guard")
_PIPE_BYTES = 1 << 16


class Order(msgspec.Struct, frozen=True):
    """To restore these GPUs."""

    uuids: tuple[str, ...]
    pinned: tuple[int, int] | None  # the range to restore; None is the driver's default
    journal_id: str
    receipts_path: str
    final: bool  # no other guard's lock can still land, so this one may leave a receipt


class LockOrder(Order, frozen=True):
    """To lock them first."""

    low_mhz: int
    base_mhz: dict[str, float]  # by UUID: a GPU now held under this has been pinned since
    hold_seconds: float  # the guard restores by itself after this long
    journal_path: str
    journal_fd: int  # has a flock, which the guard keeps for as long as a lock may still land


class GuardState(StrEnum):
    UNKNOWN = "unknown"  # no report yet, or a call has failed: the GPU may be slow
    LOCKED = "locked"
    RESTORED = "restored"
    REPLACED = "replaced"  # someone else has set or reset the clock, so it was left alone
    UNTOUCHED = "untouched"  # the lock was never set, so there is nothing to restore


class GuardReport(msgspec.Struct, frozen=True):
    """A guard's latest report on one GPU."""

    state: GuardState = GuardState.UNKNOWN
    fault: str | None = None  # once the GPU is restored or replaced, a note for the log
    refusal: Reason | None = None  # why the lock was not set


class Guard(Protocol):
    """Looks after some GPUs' clocks until they are restored, even if its caller dies."""

    def reports(self) -> dict[str, GuardReport]:
        """By UUID, for each of its GPUs. Never blocks."""

    def running(self) -> bool:
        """Once this is False, the next reports() are final."""

    def release(self) -> None:
        """Restore now. Never blocks, and may be called again."""

    def kill(self) -> None:
        """End it without waiting for the driver."""


# The only way to a GPU's clock. It returns at once, or raises OSError.
StartGuard: TypeAlias = Callable[[Order], Guard]


class GuardProcess:
    """Not an asyncio subprocess: those are killed when their transport closes."""

    def __init__(self, order: Order) -> None:
        self._process = subprocess.Popen(
            [*_GUARD, json.dumps(msgspec.structs.asdict(order))],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A guard that lingers must not keep a pipe open that its parent's reader waits on.
            stderr=subprocess.DEVNULL,
            pass_fds=[order.journal_fd] if isinstance(order, LockOrder) else [],
            # Ctrl-Z, and a SIGKILL to the parent's process group, must not reach it.
            start_new_session=True,
        )
        assert self._process.stdin
        assert self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._output.fileno(), False)
        self._unread = b""
        self._reports = dict.fromkeys(order.uuids, GuardReport())

    def reports(self) -> dict[str, GuardReport]:
        while not self._output.closed and (data := self._output.read(_PIPE_BYTES)) is not None:
            if not data:
                self._output.close()
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                with suppress(msgspec.DecodeError):  # the driver's library may print too
                    uuid, report = msgspec.json.decode(line, type=tuple[str, GuardReport])
                    self._reports[uuid] = report
        return dict(self._reports)

    def running(self) -> bool:
        return self._process.poll() is None

    def release(self) -> None:
        self._input.close()
        self._process.send_signal(signal.SIGCONT)  # in case it was stopped

    def kill(self) -> None:
        self._input.close()
        self._process.kill()
