"""The child process that reads the driver. It has no code that changes a GPU.

The main thread never calls NVML, so it always answers in time and notices if the daemon ends.
Requests and replies, which process.py describes, pass over a socket that is its standard input.
"""

import marshal
import os
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import pynvml

from gpu_regime.collectors.nvml import kernel
from gpu_regime.collectors.nvml.calls import cause
from gpu_regime.collectors.nvml.gpu_reader import Device, Fields, UnreadableError
from gpu_regime.collectors.nvml.pool import JobPool

_DAEMON_SOCKET = 0
# The keys of the two jobs that are not a GPU's.
_START = -1
_LIST_CARDS = -2
# After Xid 119 each call blocks for about 45 s and then fails, and may hold up the other GPUs'
# calls meanwhile. Such a GPU is not read for this many times as long as it took.
_PAUSE_FACTOR = 4
_LONGEST_PAUSE_SECONDS = 300.0


class Worker:
    def __init__(self, root: str, skipped: set[int]) -> None:
        self._root = root
        self._skipped = skipped
        self._pool = JobPool()
        self._jobs: dict[int, Callable[[], None]] = {}
        self._devices: dict[int, Device] = {}
        self._request: Fields = {}
        self._described: dict[int, Fields] = {}
        # The pool's threads add to these, and the main thread replies with them.
        self._found_at_start: Fields = {}
        self._samples: deque[tuple[int, float, Fields]] = deque()
        self._faults: dict[int, str] = {}
        self._denied: set[int] = set()
        self._paused_until: dict[int, float] = {}
        self._started = False

    def answer(self, request: Fields) -> Fields:
        self._request = request
        deadline = time.monotonic() + request["wait_seconds"]
        if not self._started:
            self._started = True
            first = {_START: self._start, _LIST_CARDS: self._list_cards}
            self._pool.run(first, request["wait_seconds"])
        running = self._pool.run(self._jobs, deadline - time.monotonic())
        # Samples first: a GPU is described before its first sample is ready.
        samples = self._take_samples(time.monotonic() - request["stale_seconds"])
        return {
            "samples": samples,
            "stuck": [key for key in running if key >= 0],
            "faults": self._faults.copy(),
            "denied": list(self._denied),
            "described": self._take_descriptions(),
            **self._found_at_start,
        }

    def _take_samples(self, oldest: float) -> dict[int, Fields]:
        samples = {}
        while self._samples:
            index, begun, sample = self._samples.popleft()
            # A sample that hung half way holds values from before the hang, so drop it.
            if begun >= oldest:
                samples[index] = sample
        return samples

    def _take_descriptions(self) -> dict[int, Fields]:
        changed = {}
        for index, device in self._devices.items():
            gpu = device.gpu
            if gpu is not None and gpu is not self._described.get(index):
                self._described[index] = gpu
                changed[index] = {"gpu": gpu, "bus_id": device.bus_id}
        return changed

    def _start(self) -> None:
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self._found_at_start["failure"] = {"code": error.value, "cause": cause(error)}
            return
        try:
            driver = pynvml.nvmlSystemGetDriverVersion()
        except pynvml.NVMLError:
            driver = None
        self._found_at_start["count"] = count
        wanted = [index for index in range(count) if index not in self._skipped]
        self._devices = {index: Device(index, driver) for index in wanted}
        self._jobs = {index: partial(self._read, index) for index in wanted}

    def _list_cards(self) -> None:
        self._found_at_start["cards"] = kernel.cards_given(self._root, os.environ)

    def _read(self, index: int) -> None:
        device, request, begun = self._devices[index], self._request, time.monotonic()
        if begun < self._paused_until.get(index, 0.0):
            return
        try:
            sample = device.read(request["gpm"], request["stale_seconds"])
        except pynvml.NVMLError as error:
            self._faults[index] = cause(error)
            if device.gpu is None and error.value == pynvml.NVML_ERROR_NO_PERMISSION:
                self._denied.add(index)
        except UnreadableError as error:
            self._faults[index] = str(error)
        else:
            self._faults.pop(index, None)
            self._denied.discard(index)
            self._samples.append((index, begun, sample))
            return
        now = time.monotonic()
        if now - begun > request["stale_seconds"]:
            pause_seconds = min(_PAUSE_FACTOR * (now - begun), _LONGEST_PAUSE_SECONDS)
            self._paused_until[index] = now + pause_seconds


def _exit_on_error(failure: Any) -> None:
    """End the process, or an exception in a job would look like a hung GPU."""
    threading.__excepthook__(failure)
    os._exit(1)


def main(root: str, *skipped: str) -> None:
    warnings.simplefilter("ignore", DeprecationWarning)  # old drivers have only the old calls
    threading.excepthook = _exit_on_error
    worker = Worker(root, {int(index) for index in skipped})
    requests, replies = os.fdopen(_DAEMON_SOCKET, "rb"), os.fdopen(_DAEMON_SOCKET, "wb")
    with suppress(EOFError, ConnectionError):
        while True:
            marshal.dump(worker.answer(marshal.load(requests)), replies)
            replies.flush()
    # No nvmlShutdown, which can hang too. The kernel lets go of the driver for us.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
