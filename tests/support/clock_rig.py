"""The clock test on a scripted node, in simulated time."""

import asyncio
import contextlib
import os
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime

from msgspec.structs import replace

from gpu_regime.clock_test import tester
from gpu_regime.clock_test.driver.control import GuardReport, GuardState, LockOrder
from gpu_regime.clock_test.records import PermitError
from gpu_regime.core.clock_test_settings import ClockTestSettings, MaintenanceWindow
from gpu_regime.core.engines import EngineStatus
from gpu_regime.core.gpus import Gpu, GpuKey, GpuSample
from gpu_regime.core.regime.records import Confidence, Evidence, Regime, Source, Verdict
from gpu_regime.core.scalars import Duration
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import GpuStatus, Snapshot
from tests.support.clock import FakeClock

SUNDAY_0300 = datetime(2027, 1, 3, 3, tzinfo=UTC).timestamp()
WEEK_SECONDS = 7 * 86400
WEEKLY = (MaintenanceWindow("0 3 * * 0", Duration(3600)),)
MAX_MHZ, LOW_MHZ = 2000, 1500


@dataclass
class Card:
    """Memory-bound decode, unless told otherwise."""

    index: int
    uuid: str = ""
    sensitivity: float = 0.0
    natural_mhz: float | None = MAX_MHZ
    lock_mhz: float | None = None
    busy: float = 1.0
    pipes: float | None = 0.15
    dram: float = 0.75
    source: Source = Source.GPM
    doubtful: bool = False
    regime: Regime = Regime.MEMORY
    throttle_mask: int = 0
    up: bool = True
    mig: bool = False
    engines: tuple = ()
    workloads: tuple = ()
    name: str = "NVIDIA H100 80GB HBM3"
    watts: object = None  # a function of the clock

    def __post_init__(self):
        self.uuid = self.uuid or f"GPU-{self.index}"

    @property
    def clock_mhz(self):
        return self.lock_mhz or self.natural_mhz

    @property
    def pace(self):
        return (self.clock_mhz / self.natural_mhz) ** self.sensitivity if self.clock_mhz else 1

    def status(self):
        clock = self.clock_mhz
        pipes = self.pipes and clock and self.pipes * self.pace * self.natural_mhz / clock
        evidence = Evidence(self.source, self.busy, None, pipes, True, self.dram)
        evidence = replace(evidence, doubtful=self.doubtful)
        sample = GpuSample(self.uuid, self.busy, None, clock, throttle_mask=self.throttle_mask)
        if self.watts:
            sample = replace(sample, power_watts=self.watts(clock), power_limit_watts=700)
        return GpuStatus(
            GpuKey(self.uuid),
            Gpu(self.uuid, self.index, self.name, max_sm_clock_mhz=MAX_MHZ, mig_enabled=self.mig),
            up=self.up,
            sample=sample if self.up else None,
            fresh=self.up,
            evidence=evidence,
            verdict=Verdict(self.regime, Confidence.HIGH, ""),
            state_seconds={self.regime: 60.0},
            engines=tuple(engine.status() for engine in self.engines),
            workloads=self.workloads,
        )


@dataclass(eq=False)
class Engine:
    id: str = "engine"
    steps_per_second: float = 50.0
    running: float = 16
    waiting: float = 0
    up: bool = True
    stalled: bool = False
    steps: float = 0.0
    at: float = 0.0

    def status(self):
        figures = {"running": self.running, "waiting": self.waiting, "stalled": self.stalled}
        return EngineStatus(
            self.id, self.up, sampled_at=self.at, steps_total=int(self.steps), **figures
        )


@dataclass
class Control:
    """A driver and its guards in one. `calls` has every clock-setting call."""

    cards: dict
    calls: list = field(default_factory=list)
    refusal: object = None
    unlock_fault: str | None = None
    ignores_lock: bool = False
    ignores_unlock: bool = False

    def __call__(self, order):
        return self._lock(order) if isinstance(order, LockOrder) else self._restore(order)

    def _lock(self, order):
        assert os.path.samestat(os.fstat(order.journal_fd), os.stat(order.journal_path))  # noqa: PTH116
        if self.refusal:
            return _Guard(self, order.uuids, None, GuardState.UNTOUCHED)
        self.calls.append(("lock", order.uuids, order.low_mhz))
        for uuid in () if self.ignores_lock else order.uuids:
            self.cards[uuid].lock_mhz = order.low_mhz
        return _Guard(self, order.uuids, order.pinned, GuardState.LOCKED)

    def _restore(self, order):
        guard = _Guard(self, order.uuids, order.pinned, GuardState.LOCKED)
        guard.release()
        return guard


class _Guard:
    def __init__(self, control, uuids, pinned, state):
        self._control, self._uuids, self._pinned, self._state = control, uuids, pinned, state

    def reports(self):
        control = self._control
        if self._state is GuardState.UNKNOWN and not control.unlock_fault:
            self._state = GuardState.RESTORED
            control.calls.append(("restore", self._uuids, self._pinned))
            for uuid in () if control.ignores_unlock else self._uuids:
                control.cards[uuid].lock_mhz = None
        fault = control.unlock_fault if self._state is GuardState.UNKNOWN else None
        return dict.fromkeys(self._uuids, GuardReport(self._state, fault, control.refusal))

    def running(self):
        return self._state in (GuardState.LOCKED, GuardState.UNKNOWN)

    def release(self):
        if self._state is GuardState.LOCKED:
            self._state = GuardState.UNKNOWN
            self.reports()

    def kill(self):
        self._uuids, self._state = (), GuardState.UNTOUCHED


class ScriptedPermit:
    def __init__(self, calls):
        self.calls, self.refuses, self.holds = calls, set(), False

    async def acquire(self):
        self._call("acquire")
        self.holds = True

    def held(self):
        return self.holds

    async def release(self, limit_seconds):
        self.holds = False
        self._call("release")

    async def record_lock(self, uuids, longest_seconds):
        self.longest_seconds = longest_seconds
        self._call("record_lock")

    def record_unlock(self, uuids):
        self.calls.append(("record_unlock", tuple(uuids)))

    async def flush(self, limit_seconds):
        self._call("flush")

    def _call(self, name):
        if name in self.refuses:
            raise PermitError(f"{name} refused")
        self.calls.append((name,))


class Rig:
    """Starts as the weekly window opens. Keyword arguments are keys of `perturbation`."""

    def __init__(self, folder, *cards, permit=False, **options):
        self.cards = list(cards) or [Card(0, engines=(Engine(),))]
        self.card = self.cards[0]
        self.engine = next(iter(self.card.engines), None)
        self.state = folder / "state"
        self.clock = FakeClock(SUNDAY_0300)
        self.control = Control({card.uuid: card for card in self.cards})
        self.permit = ScriptedPermit(self.control.calls) if permit else None
        options = {"enabled": True, "maintenance_windows": WEEKLY} | options
        self.settings = Settings(
            state_dir=str(self.state), perturbation=ClockTestSettings(**options)
        )
        self.node = {}  # fields of the snapshot
        self.stamped = []  # under_test() and the GPUs that were truly locked, for each tick
        self.silent = self.in_container = False

    async def __aenter__(self):
        self.tester = tester.Tester(self.settings, self.clock, self.control, self.permit)
        self.tester.guard_dies_with_us = self.in_container
        self._task = asyncio.create_task(self.tester.run())
        return self

    async def __aexit__(self, *_):
        closing = asyncio.create_task(self.tester.close())
        while self.tester.experiment or not closing.done():
            await self.clock.advance(0.05)
        await closing
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task

    @property
    def status(self):
        """Without the counters that are at 0."""
        status = self.tester.status()
        return replace(status, skips=+Counter(status.skips), aborts=+Counter(status.aborts))

    @property
    def locks(self):
        return [call[1] for call in self.control.calls if call[0] == "lock"]

    def reload(self, **options):
        perturbation = replace(self.settings.perturbation, **options)
        self.settings = replace(self.settings, perturbation=perturbation)
        self.tester.configure(self.settings)

    def snapshot(self):
        statuses = tuple(card.status() for card in self.cards)
        return Snapshot(self.clock.monotonic(), self.clock.wall(), gpus=statuses, **self.node)

    async def tick(self, count=1):
        for _ in range(count):
            await self.clock.advance(1)
            if self._task.done():
                self._task.result()
            paces = {engine: card.pace for card in self.cards for engine in card.engines}
            for engine, pace in paces.items():
                engine.steps += engine.steps_per_second * pace
                engine.at = self.clock.monotonic()
            if not self.silent:
                locked = {card.uuid for card in self.cards if card.lock_mhz}
                self.stamped.append((self.tester.under_test(), locked))
                self.tester.observe(self.snapshot())

    async def until(self, condition, limit=400):
        for _ in range(limit):
            if condition():
                return
            await self.tick()
        raise AssertionError(f"not within {limit} ticks: {self.status}")

    async def until_locked(self):
        await self.until(lambda: self.card.lock_mhz)

    async def result(self):
        await self.until(lambda: self.card.uuid in self.status.results)
        return self.status.results[self.card.uuid]

    async def stopped(self):
        """The skips and the aborts, once there is one."""
        await self.until(lambda: self.status.skips or self.status.aborts)
        return self.status.skips, self.status.aborts
