"""The daemon's end of one sampling worker: the process, and its replies so far.

Both ends are the same program on the same interpreter, so marshal is safe here. It is built in,
which keeps the worker small. Each request has one reply, and marshal can tell when that is whole.
"""

import asyncio
import marshal
import math
import os
import socket
import subprocess
import sys

import msgspec
from msgspec import Struct

from gpu_regime.core.gpus import Gpu, GpuSample
from gpu_regime.core.regime.evidence import is_gpm_silent

_WORKER = "gpu_regime.collectors.nvml.worker"
_CHUNK_BYTES = 1 << 16


class Failure(Struct, frozen=True):
    """Why a worker cannot be used."""

    cause: str
    code: int | None = None  # NVML's, if it was NVML that would not start


class Description(Struct, frozen=True):
    gpu: Gpu
    bus_id: str | None


class _Reply(Struct, frozen=True):
    """GPUs go by the driver's index. The last three fields are absent until they are known."""

    samples: dict[int, GpuSample]
    stuck: list[int]  # a call has not returned; the oldest comes first
    faults: dict[int, str]
    denied: list[int]  # counted by the driver, and not ours to read
    described: dict[int, Description]  # those that changed
    failure: Failure | None = None
    count: int | None = None
    cards: list[str] = []  # kernel.cards_given


class WorkerProcess:
    """It reads no clock: times are those that the caller passes in."""

    def __init__(self, root: str, skipped: frozenset[int], now: float) -> None:
        """Raises OSError."""
        self.skipped = skipped
        self.spawned_at = now
        self.started_at: float | None = None  # when NVML had listed its GPUs
        self.gpm_failing_since: dict[str, float] = {}  # by UUID
        self.answered_at: dict[int, float] = {}
        self.failure: Failure | None = None
        self.count: int | None = None
        self.cards: list[str] = []
        self.described: dict[int, Description] = {}  # replaced when it changes
        self.faults: dict[int, str] = {}
        self.denied: list[int] = []
        self.stuck: list[int] = []
        self.blocked = False  # it has worked, and now several GPUs are stuck and none answers
        self.idle = asyncio.Event()  # no reply is to come
        self.idle.set()
        self._samples: dict[int, GpuSample] = {}
        self._buffer = bytearray()
        self._loop = asyncio.get_running_loop()
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                self.process = _spawn(theirs, root, skipped)
            except OSError:
                self._socket.close()
                raise
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket, self._receive)

    def ask(self, request: dict[str, float]) -> None:
        """Then wait for `idle`. Nothing is sent while the request before is unanswered."""
        if self.idle.is_set() and not self.failure:
            self.idle.clear()
            try:
                self._socket.send(marshal.dumps(request))
            except OSError:
                self._disconnect()

    def collect(self, now: float) -> dict[int, GpuSample]:
        """The newest sample of each GPU that has not been collected yet."""
        samples, self._samples = self._samples, {}
        if self.started_at is None and self.count is not None:
            self.started_at = now
        self.answered_at.update(dict.fromkeys(samples, now))
        for sample in samples.values():
            if sample.gpm_fault or is_gpm_silent(sample):
                self.gpm_failing_since.setdefault(sample.uuid, now)
            elif self.gpm_failing_since:
                self.gpm_failing_since.pop(sample.uuid, None)
        return samples

    def answering(self, since: float) -> int:
        """How many GPUs have given a sample since then."""
        return sum(at >= since for at in self.answered_at.values())

    def uuids_read(self) -> set[str]:
        return {each.gpu.uuid for at, each in self.described.items() if at in self.answered_at}

    def silent_since(self, index: int) -> float:
        started_at = math.inf if self.started_at is None else self.started_at
        return self.answered_at.get(index, started_at)

    def kill(self) -> None:
        """The process may outlive this for as long as the driver holds it: poll it."""
        self._disconnect()
        self.process.kill()

    def _disconnect(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket)
            self._socket.close()
        self.failure = self.failure or Failure("the process that reads NVML died")
        self.idle.set()

    def _receive(self) -> None:
        try:
            chunk = self._socket.recv(_CHUNK_BYTES)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        if not chunk:
            self._disconnect()
            return
        self._buffer += chunk
        try:
            self._apply(msgspec.convert(marshal.loads(self._buffer), _Reply))
        except EOFError:
            pass  # the rest of it is still to come
        except (TypeError, ValueError, msgspec.ValidationError) as error:
            self.failure = Failure(f"the process that reads NVML sent a bad reply: {error}")
            self._disconnect()

    def _apply(self, reply: _Reply) -> None:
        self._samples.update(reply.samples)
        self.stuck, self.faults, self.denied = reply.stuck, reply.faults, reply.denied
        self.blocked = bool(self.answered_at) and not reply.samples and len(reply.stuck) > 1
        self.failure, self.count, self.cards = reply.failure, reply.count, reply.cards
        if reply.described:
            self.described = self.described | reply.described
        self._buffer.clear()
        self.idle.set()


def _spawn(channel: socket.socket, root: str, skipped: frozenset[int]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        # It gets our import path, with no site hooks and nothing from the working directory.
        [sys.executable, "-P", "-S", "-m", _WORKER, root, *map(str, skipped)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdin=channel.fileno(),
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the daemon, which then ends its worker
    )
