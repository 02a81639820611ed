"""The real tester, journal and guard, as simulated processes on the simulated driver."""

import contextlib
import os
from functools import partial
from types import SimpleNamespace
from unittest import mock

import msgspec
from greenlet import getcurrent

from benchmarks.clock_faults.driver import TOP_MHZ, Driver, Gpu
from benchmarks.clock_faults.processes import Event, Process, Scheduler, Thread
from gpu_regime.clock_test.driver import guard as clock_guard
from gpu_regime.clock_test.driver.control import GuardReport
from gpu_regime.clock_test.locks import ClockLocks
from gpu_regime.clock_test.records import Permit, Reason, StopError
from gpu_regime.clock_test.recovery import wait_for_restore
from gpu_regime.clock_test.state_dir import StateDir
from gpu_regime.clock_test.tester import Tester
from gpu_regime.core import gpus as records
from gpu_regime.core.clock_test_settings import ClockTestSettings
from gpu_regime.core.regime.records import Evidence, Source
from gpu_regime.core.scalars import Duration
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import GpuStatus, Snapshot

PHASE_SECONDS = 5
_PYTHON_START_SECONDS = 0.2
_EVIDENCE = Evidence(Source.GPM, compute_ratio=0.9, all_pipes_measured=True, dram_ratio=0.2)


class Node:
    """It is also the product's Clock, and starts its guards."""

    def __init__(self, state_dir, gpu_count, *, idles_at_its_lock):
        self.scheduler = Scheduler()
        self.gpus = [
            Gpu(self.scheduler, f"GPU-{index}", idles_at_its_lock=idles_at_its_lock)
            for index in range(gpu_count)
        ]
        self.driver = Driver(self.scheduler, self.gpus)
        self.state = StateDir(state_dir)
        options = ClockTestSettings(phase=Duration(PHASE_SECONDS))
        self._settings = Settings(state_dir=state_dir, perturbation=options)
        self.processes, self.guards = [], []
        self.daemon = self.tester = None

    @contextlib.contextmanager
    def running(self):
        """Puts the simulation in place of what the guard imports."""
        threading = SimpleNamespace(Thread=Thread, Event=partial(Event, self.scheduler))
        time = SimpleNamespace(sleep=self.scheduler.block)
        shared = {"pynvml": self.driver.library(), "threading": threading, "time": time}
        pipes = SimpleNamespace(
            read=lambda *_: getcurrent().process.input_closed.wait(),
            write=lambda _, line: getcurrent().process.hear(line),
        )
        signal = SimpleNamespace(sigwait=lambda _: self.scheduler.block(None))
        in_time = clock_guard._in_time

        def look(ask):
            getcurrent().looked_at = self.scheduler.now
            return in_time(ask)

        with (
            mock.patch.multiple(clock_guard, os=pipes, signal=signal, _in_time=look, **shared),
            mock.patch.object(os, "fsync"),
        ):
            try:
                yield self
            finally:
                for process in self.processes + self.guards:
                    process.kill()
                self.scheduler.run(0)

    def monotonic(self):
        return self.scheduler.now

    wall = monotonic

    async def sleep(self, seconds):
        self.scheduler.block(seconds)

    def start_guard(self, order):
        self.guards.append(guard := _Guard(getcurrent().process, order))
        return guard

    def start_daemon(self, *, tests):
        self.tester = tester = Tester(self._settings, self, self.start_guard, None)
        self.daemon = self._start(tester.locks)

        def tick():
            while True:
                tester.under_test()
                tester.observe(self._snapshot(tester))
                self.scheduler.block(1)

        async def test():
            for gpu in self.gpus:
                gpu.baseline_began_at = self.scheduler.now
            with contextlib.suppress(StopError):
                await tester.test([gpu.uuid for gpu in self.gpus])

        self.daemon.spawn(tick)
        if tests:
            self.daemon.spawn(lambda: _finish(test()))

    def stop_daemon(self):
        """As on SIGTERM."""
        if self.daemon.alive and self.tester.experiment:
            self.daemon.spawn(partial(self.tester.experiment.stop, Reason.SHUTDOWN, "stopping"))
        self.scheduler.after(0.6, self.daemon.kill)

    def restore_clocks(self):
        locks = ClockLocks(StateDir(self._settings.state_dir), self.start_guard, Permit(), self)
        process = self._start(locks)

        def run():
            _finish(wait_for_restore(locks, interrupt=True))
            locks.abandon()
            process.kill()

        process.spawn(run)

    def _start(self, locks):
        def disable():
            """A killed process runs no `finally`, and ours do as their threads are unwound."""
            locks.step = locks.release = lambda **_: None

        self.processes.append(process := Process(self.scheduler))
        process.on_exit.append(disable)
        return process

    def _snapshot(self, tester):
        statuses = []
        for index, gpu in enumerate(self.gpus):
            mhz, mask, up = gpu.clock_mhz(), gpu.throttle_mask(), not gpu.has("hang")
            in_baseline = tester.experiment and tester.experiment.phase == "baseline"
            if in_baseline and up and not mask and gpu.lock and gpu.lock.mhz == mhz:
                gpu.lock.in_baseline = True
            busy = 0.0 if gpu.has("idle") else 1.0
            sample = records.GpuSample(gpu.uuid, busy, None, mhz, throttle_mask=mask)
            card = records.Gpu(gpu.uuid, index, max_sm_clock_mhz=TOP_MHZ)
            figures = {"sample": sample, "fresh": True, "evidence": _EVIDENCE} if up else {}
            statuses.append(GpuStatus(records.GpuKey(gpu.uuid), card, up, **figures))
        return Snapshot(self.scheduler.now, self.scheduler.now, gpus=tuple(statuses))


class _Guard(Process):
    """Runs the guard, and is what its parent would see of its process."""

    def __init__(self, parent, order):
        super().__init__(parent.scheduler)
        self.order = msgspec.to_builtins(order)
        self.input_closed = Event(self.scheduler)
        self._reports = dict.fromkeys(order.uuids, GuardReport())
        parent.on_exit.append(self.input_closed.set)
        if "journal_fd" in self.order:
            self.order["journal_fd"] = inherited = os.dup(order.journal_fd)
            self.on_exit.append(partial(os.close, inherited))
        self.spawn(self._run)

    def _run(self):
        self.scheduler.block(_PYTHON_START_SECONDS)
        clock_guard._Guard(self.order).run()
        self.kill()

    def hear(self, line):
        uuid, self._reports[uuid] = msgspec.json.decode(line, type=tuple[str, GuardReport])

    def reports(self):
        return dict(self._reports)

    def running(self):
        return self.alive

    def release(self):
        self.input_closed.set()
        self.end_stall()


def _finish(coroutine):
    """Its sleeps block the simulated thread, so it never yields."""
    with contextlib.suppress(StopIteration):
        coroutine.send(None)
        raise AssertionError("it waited for an event loop")
