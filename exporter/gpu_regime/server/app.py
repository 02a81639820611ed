"""`serve`: the tick, the server and the clock test, from start to stop."""

import asyncio
import contextlib
import gc
import signal
from collections.abc import AsyncIterator
from typing import NamedTuple

import structlog
from msgspec import structs

from gpu_regime import __version__
from gpu_regime.clock_test.records import ClockTestStatus
from gpu_regime.clock_test.tester import Tester, live_tester
from gpu_regime.core.pipeline import Pipeline
from gpu_regime.core.scalars import ListenAddress
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import GpuStatus, Observation, Snapshot
from gpu_regime.server.config.reload import Reloader
from gpu_regime.server.logs import configure_logs
from gpu_regime.server.narration import Narrator
from gpu_regime.server.node_report import Mode, NodeReport
from gpu_regime.server.real_node import GpuSource, LiveNode
from gpu_regime.server.trend import Trends
from gpu_regime.server.web.routes import node_routes
from gpu_regime.server.web.server import HttpServer
from gpu_regime.system.clock import Clock, ticks
from gpu_regime.system.supervision import cancel, supervise

log = structlog.get_logger()

# Every wait in a tick has a deadline within its interval, so a longer silence is our own bug. After
# three intervals and these many seconds, its figures are withdrawn, and then liveness fails.
_SILENT_INTERVALS = 3
_STALE_AFTER_SECONDS = 3.0
_WEDGED_AFTER_SECONDS = 60.0
_STOPPED = "the sampling loop has stopped"
# The clock test may take 1 s to unlock. With this, stopping stays within 2 s.
_CLOSE_SOURCES_SECONDS = 0.6


class Feed(NamedTuple):
    """A source of GPU readings, with the clock test that suits it."""

    mode: Mode
    source: GpuSource
    tester: Tester | None = None
    replay_file: str | None = None


def live_feed(reloader: Reloader, clock: Clock) -> Feed:
    node = LiveNode(lambda: reloader.configuration, clock)
    return Feed(Mode.LIVE, node, live_tester(reloader.configuration.settings, clock, node.permit))


def demo_feed(reloader: Reloader, clock: Clock) -> Feed:
    from gpu_regime.clock_test.simulated import DemoTester
    from gpu_regime.demo.simulated_node import SimulatedNode

    class Demo(SimulatedNode, GpuSource):
        async def observations(self) -> AsyncIterator[tuple[Observation, Settings]]:
            async for _ in ticks(clock, lambda: reloader.configuration.settings.interval):
                yield self.observe(clock.monotonic(), clock.wall()), reloader.configuration.settings

    node = Demo()
    tester = DemoTester(reloader.configuration.settings, clock, node.clock_limits_mhz)
    return Feed(Mode.DEMO, node, tester)


class App:
    """Make it on the loop that will run it."""

    def __init__(self, reloader: Reloader, feed: Feed, clock: Clock) -> None:
        self._reloader = reloader
        self._mode, self._source, self._tester, self._replay_file = feed
        self._clock = clock
        self._before_any_tick = Snapshot(clock.monotonic(), clock.wall())
        self._tick: Pipeline | None = None
        self._tick_seconds: float | None = None
        self._overdue_at = clock.monotonic()
        self._narrator = Narrator()
        self._trends = Trends()

    def report(self) -> NodeReport:
        # The snapshot is built when it is first asked for, which is about one tick in fifteen.
        snapshot = self._tick.snapshot() if self._tick else self._before_any_tick
        overdue_seconds = self._clock.monotonic() - self._overdue_at
        wedged = _STOPPED if overdue_seconds > _WEDGED_AFTER_SECONDS else None
        return NodeReport(
            mode=self._mode,
            snapshot=_withdrawn(snapshot) if overdue_seconds > _STALE_AFTER_SECONDS else snapshot,
            clock_test=self._tester.status(snapshot) if self._tester else ClockTestStatus(),
            reload_successful=self._reloader.successful,
            unhealthy=wedged or self._source.needs_new_container(),
            tick_seconds=self._tick_seconds,
            read_seconds=self._source.read_seconds(),
            reloaded_at=self._reloader.loaded_at,
            trends=self._trends.by_gpu,
            replay_file=self._replay_file,
            replay_notes=self._source.notes(),
        )

    async def run(self, listen: ListenAddress | None) -> None:
        """Until a signal. If the tick fails, clocks are restored and its error is raised."""
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGINT, stop.set)
        loop.add_signal_handler(signal.SIGHUP, self._reloader.request)
        web, tester = self._reloader.configuration.settings.web, self._tester
        server = HttpServer(node_routes(self.report))
        testing = supervise("clock test", tester.run, self._clock) if tester else None
        reloading = supervise("reload", lambda: self._reloader.follow(self._apply), self._clock)
        ticking = None
        try:
            url = await server.start(listen or web.listen, web.tls)
            log.info("listening", url=url, version=__version__)
            if self._mode is Mode.DEMO:
                log.warning("every figure is simulated: no GPU is being read")
            # What start-up made lives for good, so the collector need not keep walking it.
            gc.freeze()
            locked = tester.under_test if tester else frozenset
            judging = Pipeline().watch(self._source.observations(), self._publish, locked)
            ticking = asyncio.create_task(judging, name="tick")
            ticking.add_done_callback(lambda _: stop.set())
            await stop.wait()
            if ticking.done():
                ticking.result()
            log.info("stopping")
        finally:
            server.close()
            if tester:
                await tester.close()
            await cancel(ticking, testing, reloading)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._source.close(), _CLOSE_SOURCES_SECONDS)

    def _publish(self, tick: Pipeline) -> None:
        self._tick, tester = tick, self._tester
        self._overdue_at = self._clock.monotonic() + _SILENT_INTERVALS * tick.settings.interval
        self._narrator.tell(tick)
        self._trends.add(tick, tick.observation.at, tick.observation.wall_time)
        if tester and (tester.wants_snapshots() or tick.observation.cluster.restore_pending):
            tester.observe(tick.snapshot())
        if self._mode is not Mode.REPLAY:  # whose times are the file's
            self._tick_seconds = self._clock.monotonic() - tick.observation.at

    def _apply(self) -> None:
        configure_logs(self._reloader.configuration.settings.log)
        if self._tester:
            self._tester.configure(self._reloader.configuration.settings)


def _withdrawn(snapshot: Snapshot) -> Snapshot:
    """The same GPUs and their users, with no figures."""
    gpus = tuple(
        GpuStatus(gpu.key, gpu.gpu, False, gpu.instance, _STOPPED, workloads=gpu.workloads)
        for gpu in snapshot.gpus
    )
    return structs.replace(snapshot, gpus=gpus, engines=())
