"""Starts guard processes and listens to them."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import msgspec

from gpu_regime.clock_test.records import ClockGuard, GuardReport, LockOrder, RestoreOrder

# -P keeps the working directory, which may be anyone's, off the module path.
_GUARD = (sys.executable, "-P", "-m", "gpu_regime.clock_test.driver.guard")
_PIPE_BYTES = 1 << 16
_CAP_SYS_ADMIN = 21


class NvmlClockControl:
    def lock(self, order: LockOrder) -> ClockGuard:
        return _GuardProcess(order, inherited=(order.journal_fd,))

    def restore(self, order: RestoreOrder) -> ClockGuard:
        return _GuardProcess(order, inherited=())


def guard_argument(order: LockOrder | RestoreOrder) -> str:
    limits = (order.pinned.min_mhz, order.pinned.max_mhz) if order.pinned else None
    return json.dumps(msgspec.structs.asdict(order) | {"pinned": limits})


def missing_privilege(status: str, uid_map: str) -> str | None:
    """Why the driver would refuse a lock, from the text of /proc/self/status and uid_map."""
    fields = dict(line.partition(":")[::2] for line in status.splitlines())
    if not int(fields.get("CapEff", "0"), 16) >> _CAP_SYS_ADMIN & 1:
        return "locking a clock needs CAP_SYS_ADMIN, which this process lacks"
    if uid_map.split() != ["0", "0", str(2**32 - 1)]:
        return "locking a clock needs CAP_SYS_ADMIN on the host, and this is a user namespace"
    return None


class _GuardProcess:
    """Not an asyncio subprocess: those are killed when their transport closes."""

    def __init__(self, order: LockOrder | RestoreOrder, inherited: tuple[int, ...]) -> None:
        self._process = subprocess.Popen(
            [*_GUARD, guard_argument(order)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A guard that lingers must not keep a pipe open that its parent's reader waits on.
            stderr=subprocess.DEVNULL,
            pass_fds=inherited,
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
