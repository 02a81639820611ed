"""The clock test on the demo's simulated node."""

import tempfile
from functools import partial

from msgspec.structs import replace

from gpu_regime.clock_test.driver.control import GuardReport, GuardState, LockOrder, Order
from gpu_regime.clock_test.tester import Tester
from gpu_regime.core.clock_test_settings import (
    FEWEST_INTERVALS,
    ClockTestSettings,
    MaintenanceWindow,
)
from gpu_regime.core.scalars import Duration
from gpu_regime.core.settings import Settings
from gpu_regime.system.clock import Clock

_DEMO = ClockTestSettings(
    enabled=True,
    phase=Duration(15),
    max_slowdown=2.5,  # a burst of prompts halves the chat server's step rate for a second
    # Windows that overlap never close, and give each GPU a turn once in every 15 minutes.
    maintenance_windows=(MaintenanceWindow("* * * * *", Duration(900)),),
    gpus=(0, 2, 3, 4, 5, 6, 7),  # GPU 1 is left to show its decode regression
)
# Where the demo keeps its state when the root is read-only and there is no /tmp.
_SHARED_MEMORY = "/dev/shm"


class DemoTester(Tester):
    """Takes only its pace from the config, so every demo shows a test and touches no real state."""

    def __init__(self, settings: Settings, clock: Clock, limits_mhz: dict[str, float]) -> None:
        try:
            self._folder = tempfile.TemporaryDirectory(prefix="gpu-regime-demo-")
        except OSError:
            self._folder = tempfile.TemporaryDirectory(prefix="gpu-regime-", dir=_SHARED_MEMORY)
        super().__init__(self._own(settings), clock, partial(_Guard, limits_mhz), None)

    def configure(self, settings: Settings) -> None:
        super().configure(self._own(settings))

    async def close(self) -> None:
        await super().close()
        self._folder.cleanup()

    def _own(self, settings: Settings) -> Settings:
        phase = Duration(max(_DEMO.phase, FEWEST_INTERVALS * settings.interval))
        options = replace(_DEMO, phase=phase)
        return Settings(settings.interval, settings.window, self._folder.name, perturbation=options)


class _Guard:
    """Needs no deadline: these GPUs end with the process."""

    def __init__(self, limits_mhz: dict[str, float], order: Order) -> None:
        self._limits_mhz, self._uuids = limits_mhz, order.uuids
        self._state = GuardState.LOCKED
        if isinstance(order, LockOrder):
            limits_mhz.update(dict.fromkeys(order.uuids, order.low_mhz))
        else:
            self.release()

    def reports(self) -> dict[str, GuardReport]:
        return dict.fromkeys(self._uuids, GuardReport(self._state))

    def running(self) -> bool:
        return self._state is GuardState.LOCKED

    def release(self) -> None:
        if self.running():
            self._state = GuardState.RESTORED
            for uuid in self._uuids:
                self._limits_mhz.pop(uuid, None)

    kill = release
