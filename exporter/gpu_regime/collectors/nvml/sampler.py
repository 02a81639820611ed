"""Samples every GPU once a tick through a worker process, whatever state the driver is in.

A hung GPU blocks one of the worker's threads, and the other GPUs are read as before. Some faults
last as long as the process: a library that blocks every thread, handles from before a GPU reset, a
replaced driver, GPM counters that have stopped. So while any GPU or its GPM is missing, a second
worker (the candidate) runs beside the first for a trial, and takes over only if it reads more. A
living worker is never simply killed, since it may be reading seven GPUs of eight, and the eighth
could hang its successor's start. If a hung call holds a lock of the library, the GPU that has been
stuck longest is the suspect, and the candidate skips it.

These must stay true, and tests/collectors/nvml/test_sampler.py has a test for each fault:

- `sample` never raises, and returns within half an interval.
- A GPU has at most one read under way in a worker, which bounds the threads.
- There are at most three workers, counting killed ones that are still blocked inside the driver.
- A worker changes no GPU, imports none of the daemon's libraries, and exits when its socket closes.
"""

import asyncio
import contextlib
import math
import subprocess
from collections.abc import Set

from gpu_regime.collectors.nvml.diagnosis import DEMO_HINT, Container, explain
from gpu_regime.collectors.nvml.inventory import GpuInventory
from gpu_regime.collectors.nvml.process import Failure, WorkerProcess
from gpu_regime.core.gpus import GpuSample, NvmlReport
from gpu_regime.system.backoff import Backoff
from gpu_regime.system.clock import Clock

# Of an interval: how long the worker waits for its GPUs, and how long we wait for the worker.
_WORKER_WAIT_RATIO = 0.4
_REPLY_WAIT_RATIO = 0.5
# While it waits the worker cannot see that we have died.
_LONGEST_WORKER_WAIT_SECONDS = 2.0
# Silence for this long is a hang. It is also when the pipeline takes gpu_up to 0.
_HANG_INTERVALS = 3
_SHORTEST_HANG_SECONDS = 3.0
# With persistence mode off, starting NVML can take a few seconds for each GPU.
_SLOW_START_SECONDS = 10.0
_LONGEST_START_SECONDS = 60.0
# A start costs about 0.1 s of CPU. With no GPU read there is more reason to hurry.
_FIRST_RESTART_SECONDS = 0.5
_FIRST_TRIAL_PAUSE_SECONDS = 5.0
_LONGEST_RESTART_SECONDS = 30.0
_LONGEST_TRIAL_PAUSE_SECONDS = 300.0
# A worker that has lasted this long is not in a loop of crashes.
_SETTLED_SECONDS = 60.0
# Counting those that were killed and are still blocked inside the driver.
MOST_PROCESSES = 3
# A driver container loads the module before it has put the libraries in place.
_OUTDATED_AFTER_SECONDS = 120.0
_EXIT_WAIT_SECONDS = 0.3
_EXIT_POLL_SECONDS = 0.005


class _Schedule:
    """When the next attempt may be made."""

    def __init__(self, backoff: Backoff) -> None:
        self.due_at = -math.inf
        self._backoff = backoff

    def reset(self) -> None:
        self.due_at = -math.inf
        self._backoff.reset()

    def postpone(self, now: float, at_most_seconds: float = math.inf) -> None:
        self.due_at = now + min(self._backoff.next_seconds(), at_most_seconds)


class NvmlSampler:
    def __init__(self, clock: Clock, root: str = "/") -> None:
        self.needs_new_container: str | None = None
        self._clock = clock
        self._root = root
        self._inventory = GpuInventory(root)
        self._container = Container(root)
        self._worker: WorkerProcess | None = None
        self._candidate: WorkerProcess | None = None
        self._killed: list[subprocess.Popen[bytes]] = []
        self._blockers: set[int] = set()  # GPUs suspected of blocking a whole process
        self._failure: Failure | None = None
        self._outdated_since: float | None = None
        self._restart = _Schedule(Backoff(_FIRST_RESTART_SECONDS, _LONGEST_RESTART_SECONDS))
        self._trial = _Schedule(Backoff(_FIRST_TRIAL_PAUSE_SECONDS, _LONGEST_TRIAL_PAUSE_SECONDS))
        self._tried_for: set[str] = set()  # GPUs that were missing, and that no trial brought back
        # Advances by at most two intervals a call, so a suspended daemon sees no false hang.
        self._now = 0.0
        self._called_at: float | None = None
        self._hang_seconds = _SHORTEST_HANG_SECONDS

    async def sample(self, *, gpm: bool, interval_seconds: float) -> NvmlReport:
        """Never raises, and returns within half an interval. Late samples come in a later call."""
        self._advance(interval_seconds)
        if self._worker is None and self._now >= self._restart.due_at:
            self._worker = self._spawn(frozenset())
        await self._ask(gpm, interval_seconds)

        samples: dict[str, GpuSample] = {}
        for process in filter(None, (self._candidate, self._worker)):
            for sample in process.collect(self._now).values():
                samples[sample.uuid] = sample
        self._finish_trial(interval_seconds)
        self._check_worker()
        faults = {}
        if worker := self._worker:
            self._inventory.update(worker)
            if len(samples) != self._inventory.expected or self._candidate:
                faults = self._inventory.faults(worker, self._now - self._hang_seconds)
            self._inventory.log_unidentified(faults)
            # A GPU that failed for one tick is no reason for a second process.
            lacking = bool(faults) and self._answering(worker) < (self._inventory.expected or 1)
            missing = faults.keys() - samples.keys() if lacking else set()
            self._consider_trial(worker, missing | self._without_gpm(worker))
        listed = tuple([samples[gpu.uuid] for gpu in self._inventory.gpus if gpu.uuid in samples])
        return NvmlReport(
            gpus=self._inventory.gpus,
            samples=listed,
            gpu_faults={name: fault for name, fault in faults.items() if name not in samples},
            fault=None if listed else self._driver_fault(),
            gpus_expected=self._inventory.expected,
        )

    async def release(self) -> None:
        """Let go of the driver until the next `sample`."""
        self._end(self._worker)
        self._end(self._candidate)
        self._worker = self._candidate = None
        self._note_failure(None)
        self._blockers.clear()
        self._tried_for.clear()
        self._restart.reset()
        self._trial.reset()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_WAIT_SECONDS):
                while self._reap():  # noqa: ASYNC110 - no event tells of a child's end
                    await asyncio.sleep(_EXIT_POLL_SECONDS)

    async def close(self) -> None:
        await self.release()

    def _advance(self, interval_seconds: float) -> None:
        now = self._clock.monotonic()
        if self._called_at is not None:
            self._now += min(now - self._called_at, 2 * interval_seconds)
        self._called_at = now
        self._hang_seconds = max(_HANG_INTERVALS * interval_seconds, _SHORTEST_HANG_SECONDS)
        self._reap()

    async def _ask(self, gpm: bool, interval_seconds: float) -> None:
        wait_seconds = min(_WORKER_WAIT_RATIO * interval_seconds, _LONGEST_WORKER_WAIT_SECONDS)
        request = {"gpm": gpm, "wait_seconds": wait_seconds, "stale_seconds": self._hang_seconds}
        workers = list(filter(None, (self._worker, self._candidate)))
        for worker in workers:
            worker.ask(request)
        # Real time, since it is a real process that we wait for.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REPLY_WAIT_RATIO * interval_seconds):
                for worker in workers:
                    await worker.idle.wait()

    def _check_worker(self) -> None:
        worker = self._worker
        if worker is None:
            return
        if worker.count is not None and worker.count == len(worker.denied):
            worker.failure = Failure(f"the driver shows no GPU that we may read. {DEMO_HINT}")
        if worker.failure:
            self._note_failure(worker.failure)
            self._end(worker)
            self._worker, self._candidate = self._candidate, None
            self._restart.postpone(self._now)
        elif worker.count is not None:
            if worker.answered_at or worker.faults:
                self._note_failure(None)
            if self._now - worker.spawned_at > _SETTLED_SECONDS:
                self._restart.reset()

    def _consider_trial(self, worker: WorkerProcess, missing: Set[str]) -> None:
        """Start a candidate, if the worker has a fault that a new process might not have."""
        if self._candidate:
            return
        starting = worker.count is None and self._now - worker.spawned_at > _LONGEST_START_SECONDS
        if not (missing or starting or worker.blocked):
            if self._now > self._trial.due_at + _SETTLED_SECONDS:
                self._tried_for.clear()
                self._trial.reset()
            return
        reads_nothing = worker.blocked or not self._answering(worker)
        far_off = self._trial.due_at - self._now > _LONGEST_RESTART_SECONDS
        # A new fault does not wait for the back-off that an older one caused.
        if missing - self._tried_for or (reads_nothing and far_off):
            self._trial.reset()
        # While killed workers remain, the other processes are kept for when no GPU is read.
        if self._now < self._trial.due_at or (self._killed and not reads_nothing):
            return
        if reads_nothing and worker.stuck:
            self._blockers |= worker.skipped | {worker.stuck[0]}
        if not reads_nothing or len(self._blockers) >= (worker.count or 0):
            self._blockers.clear()
        self._tried_for |= missing
        self._candidate = self._spawn(frozenset(self._blockers))

    def _finish_trial(self, interval_seconds: float) -> None:
        """Once the candidate has had its time, keep the better of the two and end the other."""
        candidate, worker = self._candidate, self._worker
        if candidate is None or worker is None:
            return
        if candidate.started_at is None:
            over = self._now - candidate.spawned_at > _LONGEST_START_SECONDS
        else:
            # A GPU that it read once and then hung on no longer counts after this long.
            over = self._now - candidate.started_at > self._hang_seconds + interval_seconds
        if not (over or candidate.failure):
            return
        reads_nothing = not self._answering(worker)
        if candidate.failure:
            # When NVML no longer starts, a worker that reads no GPU only keeps the driver loaded.
            better = reads_nothing and candidate.failure.code is not None
        else:
            better = self._answering(candidate) > self._answering(worker)
            if self._answering(candidate) == self._answering(worker):
                better = len(candidate.gpm_failing_since) < len(worker.gpm_failing_since)
            better |= worker.count is None and candidate.count is not None
        if better:
            self._tried_for -= candidate.uuids_read() - candidate.gpm_failing_since.keys()
        self._blockers.update(candidate.stuck[:1])
        self._end(worker if better else candidate)
        self._worker, self._candidate = candidate if better else worker, None
        self._trial.postpone(self._now, _LONGEST_RESTART_SECONDS if reads_nothing else math.inf)

    def _answering(self, worker: WorkerProcess) -> int:
        return worker.answering(self._now - self._hang_seconds)

    def _without_gpm(self, worker: WorkerProcess) -> set[str]:
        long_ago = self._now - self._hang_seconds
        return {uuid for uuid, since in worker.gpm_failing_since.items() if since < long_ago}

    def _driver_fault(self) -> str | None:
        worker = self._worker
        if worker and worker.count is None and self._now - worker.spawned_at > _SLOW_START_SECONDS:
            return "NVML is taking too long to start"
        if self._failure:
            return explain(self._failure)
        if worker is None or worker.count is None:
            return None
        # A GPU that answers with an error shows that the driver can be reached.
        if worker.faults and self._inventory.gpus:
            return None
        since = max(worker.silent_since(index) for index in range(worker.count))
        return "no GPU answers" if self._now - since > self._hang_seconds else None

    def _note_failure(self, failure: Failure | None) -> None:
        self._failure = failure
        cause = self._container.outdated_by(failure) if failure else None
        if cause is None:
            self._outdated_since = self.needs_new_container = None
        elif self._outdated_since is None:
            self._outdated_since = self._now
        elif self._now - self._outdated_since >= _OUTDATED_AFTER_SECONDS:
            self.needs_new_container = cause

    def _spawn(self, skipped: frozenset[int]) -> WorkerProcess | None:
        if len(self._killed) + bool(self._worker) >= MOST_PROCESSES:
            cause = "the driver holds on to earlier processes that read it; reboot the node"
        else:
            try:
                return WorkerProcess(self._root, skipped, self._now)
            except OSError as error:
                cause = f"cannot start a process to read NVML: {error.strerror}"
        if self._worker is None:
            self._failure = Failure(cause)
        schedule = self._trial if self._worker else self._restart
        schedule.postpone(self._now, _LONGEST_RESTART_SECONDS)
        return None

    def _end(self, worker: WorkerProcess | None) -> None:
        if worker:
            worker.kill()
            self._killed.append(worker.process)

    def _reap(self) -> bool:
        """Whether any killed worker has yet to exit."""
        self._killed = [process for process in self._killed if process.poll() is None]
        return bool(self._killed)
