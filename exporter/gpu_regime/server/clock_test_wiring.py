"""Wires the clock test to the real driver, or to the demo's simulated node."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gpu_regime.clock_test import journal as journals
from gpu_regime.clock_test.driver.control import NvmlClockControl, missing_privilege
from gpu_regime.clock_test.records import MaintenanceWindow, Permit, PerturbationSettings
from gpu_regime.clock_test.state_dir import StateDir, StateFileError
from gpu_regime.clock_test.tester import Tester
from gpu_regime.clock_test.windows import short_phase
from gpu_regime.core.scalars import Duration
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation, Snapshot
from gpu_regime.server.loop import watch
from gpu_regime.server.supervision import cancel
from gpu_regime.server.ticks import ticks
from gpu_regime.system.clock import Clock

if TYPE_CHECKING:
    from gpu_regime.demo.node import SimulatedNode

__all__ = ["Tester", "demo_tester", "live_tester", "obstacles"]

_DEMO = PerturbationSettings(
    enabled=True,
    phase=Duration(15),
    max_slowdown=2.5,  # a burst of prompts halves the chat server's step rate for a second
    # Windows that overlap never close, and give each GPU a turn once in every 15 minutes.
    maintenance_windows=(MaintenanceWindow("* * * * *", Duration(900)),),
    gpus=(0, 2, 3, 4, 5, 6, 7),  # GPU 1 is left to show its decode regression
)
# Where the demo keeps its state when the root is read-only and there is no /tmp.
_SHARED_MEMORY = "/dev/shm"


def live_tester(settings: Settings, clock: Clock, permit: Permit | None) -> Tester:
    # When a container's first process ends, or the child of its init does, all the rest are killed.
    first = 1 in (os.getpid(), os.getppid())
    return Tester(settings, clock, NvmlClockControl(), permit, guard_dies_with_us=first)


def demo_tester(settings: Settings, clock: Clock, node: "SimulatedNode") -> Tester:
    return _DemoTester(settings, clock, node)


def obstacles(settings: Settings) -> list[str]:
    """Why a test could not run here, whether or not it is enabled. Changes nothing."""
    found = []
    with suppress(OSError):
        own = Path("/proc/self")
        found.append(missing_privilege((own / "status").read_text(), (own / "uid_map").read_text()))
    state = StateDir(settings.state_dir)
    found += [_state_dir_obstacle(state.path), _journal_obstacle(state)]
    if not settings.perturbation.maintenance_windows:
        found.append("perturbation.maintenance_windows is empty, so only `perturb` can test")
    if fault := short_phase(settings.perturbation, settings.interval):
        found.append(f"perturbation.phase {fault}")
    return [each for each in found if each]


def _state_dir_obstacle(path: Path) -> str | None:
    nearest = next(each for each in (path, *path.parents) if os.access(each, os.F_OK))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        return f"state_dir {path} cannot be written, so no journal can be kept"
    space = os.statvfs(nearest)
    return f"state_dir {path} is on a full disk" if space.f_blocks and not space.f_bfree else None


def _journal_obstacle(state: StateDir) -> str | None:
    try:
        boot_id, journal = journals.boot_id(), journals.read(state)
    except StateFileError as error:
        return str(error)
    if journal is None or journal.boot_id != boot_id:
        return None
    if locked := sorted(set(journal.uuids) - journals.finished(state, journal).keys()):
        return (
            f"the journal names {', '.join(locked)} as locked: "
            "unless a test is running, run gpu-regime restore-clocks"
        )
    return None


class _DemoTester(Tester):
    """Takes nothing from the config, so every demo shows a test and none touches real state."""

    def __init__(self, settings: Settings, clock: Clock, node: "SimulatedNode") -> None:
        import tempfile

        from gpu_regime.demo.clocks import SimulatedClocks

        try:
            self._folder = tempfile.TemporaryDirectory(prefix="gpu-regime-demo-")
        except OSError:
            self._folder = tempfile.TemporaryDirectory(prefix="gpu-regime-", dir=_SHARED_MEMORY)
        self._own = Settings(state_dir=self._folder.name, perturbation=_DEMO)
        super().__init__(self._own, clock, SimulatedClocks(node.clock_limits_mhz), None)
        self._node = node
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._ticks_too_slow = settings.interval > self._own.interval

    def observe(self, snapshot: Snapshot) -> None:
        if not self._ticks_too_slow:
            super().observe(snapshot)

    async def run(self) -> None:
        watching = asyncio.create_task(self._watch_between_ticks())
        try:
            await super().run()
        finally:
            await cancel(watching)

    async def close(self) -> None:
        await super().close()
        self._folder.cleanup()

    async def _watch_between_ticks(self) -> None:
        observe = super().observe
        await watch(
            self._own_observations(),
            lambda tick: observe(tick.snapshot),
            locked=self.locks.locked,
        )

    async def _own_observations(self) -> AsyncIterator[tuple[Observation, Settings]]:
        async for _ in ticks(self._clock, lambda: self._own.interval):
            if self._ticks_too_slow:
                yield self._node.observe(self._clock.monotonic(), self._clock.wall()), self._own
