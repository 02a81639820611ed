"""Runs calls that may never return, so that one which hangs holds up no other."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping

# How many times `run` checks whether jobs are still queued. Each check doubles the busy threads.
_CHECKS = 8


class JobPool:
    """One thread runs the jobs in turn, which costs least. More start only when a job is slow.

    A key has at most one job under way, which bounds the number of threads.
    """

    def __init__(self) -> None:
        # Simple queues carry the two wake-ups of a round for less CPU than a Condition does.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._round_ends: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # for all below
        self._waiting: deque[tuple[int, Callable[[], None]]] = deque()
        self._unfinished: set[int] = set()
        self._awaited: set[int] = set()
        self._running: list[int] = []
        self._idle = 0

    def run(self, jobs: Mapping[int, Callable[[], None]], seconds: float) -> list[int]:
        """Start each job whose key is free, and wait for those at most this long.

        Returns the keys of the jobs that are still running, of any round, oldest first.
        """
        deadline = time.monotonic() + seconds
        with self._lock:
            self._awaited = jobs.keys() - self._unfinished
            self._unfinished |= self._awaited
            self._waiting += [job for job in jobs.items() if job[0] in self._awaited]
            self._wake_threads(1)
        while self._awaited and (left := deadline - time.monotonic()) > 0:
            try:
                self._round_ends.get(timeout=min(left, seconds / _CHECKS))
            except queue.Empty:
                with self._lock:
                    self._wake_threads(max(len(self._running), 1))
        with self._lock:
            while not self._round_ends.empty():
                self._round_ends.get()
            return list(self._running)

    def _wake_threads(self, most: int) -> None:
        for _ in range(min(most, len(self._waiting)) - self._wakeups.qsize()):
            if self._idle:
                self._idle -= 1
            else:
                threading.Thread(target=self._work, daemon=True).start()
            self._wakeups.put(None)

    def _work(self) -> None:
        while True:
            self._wakeups.get()
            finished = None
            while job := self._next(finished):
                finished, call = job
                call()

    def _next(self, finished: int | None) -> tuple[int, Callable[[], None]] | None:
        with self._lock:
            if finished is not None:
                self._running.remove(finished)
                self._unfinished.remove(finished)
                self._awaited.discard(finished)
                if not self._awaited:
                    self._round_ends.put(None)
            if not self._waiting:
                self._idle += 1
                return None
            job = self._waiting.popleft()
            self._running.append(job[0])
            return job
