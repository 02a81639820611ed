"""What `serve` runs on: a source of GPU readings, with the clock test that suits it."""

import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gpu_regime.clock_test.tester import Tester, live_tester
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation
from gpu_regime.server.config.reload import Reloader
from gpu_regime.server.node_report import Mode
from gpu_regime.server.protocols import GpuSource
from gpu_regime.system.clock import Clock
from gpu_regime.system.ticks import ticks

if TYPE_CHECKING:
    from gpu_regime.demo.simulated_node import SimulatedNode


class Feed(NamedTuple):
    mode: Mode
    source: GpuSource
    tester: Tester | None = None
    replay_file: str | None = None


def live_feed(reloader: Reloader, clock: Clock) -> Feed:
    from gpu_regime.server.real_node import LiveNode

    node = LiveNode(lambda: reloader.configuration, clock)
    return Feed(Mode.LIVE, node, live_tester(reloader.configuration.settings, clock, node.permit))


def demo_feed(reloader: Reloader, clock: Clock) -> Feed:
    from gpu_regime.clock_test.simulated import DemoTester
    from gpu_regime.demo.simulated_node import SimulatedNode

    node = SimulatedNode()
    source = _DemoSource(node, lambda: reloader.configuration.settings, clock)
    return Feed(Mode.DEMO, source, DemoTester(reloader.configuration.settings, clock, node))


def replay_feed(path: str, source: GpuSource) -> Feed:
    # A name may hold bytes that are not UTF-8, which JSON cannot carry.
    name = os.fsencode(Path(path).name).decode(errors="replace")
    return Feed(Mode.REPLAY, source, replay_file=name)


class _DemoSource(GpuSource):
    def __init__(
        self, node: "SimulatedNode", settings: Callable[[], Settings], clock: Clock
    ) -> None:
        self._node = node
        self._settings = settings
        self._clock = clock

    async def observations(self) -> AsyncIterator[tuple[Observation, Settings]]:
        async for _ in ticks(self._clock, lambda: self._settings().interval):
            yield self._node.observe(self._clock.monotonic(), self._clock.wall()), self._settings()
