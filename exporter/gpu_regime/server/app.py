"""`serve`: the tick, the server and the clock test, from start to stop."""

import asyncio
import contextlib
import gc
import signal
from collections.abc import Callable

import structlog
from msgspec import structs

from gpu_regime import __version__
from gpu_regime.clock_test.records import ClockTestStatus
from gpu_regime.core.loop import Tick, watch
from gpu_regime.core.scalars import ListenAddress
from gpu_regime.core.snapshot import GpuStatus, Snapshot
from gpu_regime.server.config.reload import Reloader
from gpu_regime.server.feeds import Feed
from gpu_regime.server.logs import LogWriter, configure_logs
from gpu_regime.server.narration import Narrator
from gpu_regime.server.node_report import Mode, NodeReport
from gpu_regime.server.trend.keeper import Trends
from gpu_regime.server.web.routes import node_routes
from gpu_regime.server.web.server import HttpServer
from gpu_regime.system.clock import Clock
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


class App:
    """Make it on the loop that will run it."""

    def __init__(
        self,
        reloader: Reloader,
        make_feed: Callable[[Reloader, Clock], Feed],
        clock: Clock,
        writer: LogWriter,
    ) -> None:
        self._reloader = reloader
        self._clock = clock
        self._writer = writer
        configure_logs(reloader.configuration.settings.log, writer)
        self._feed = make_feed(reloader, clock)
        self._before_any_tick = Snapshot(clock.monotonic(), clock.wall())
        self._tick: Tick | None = None
        self._tick_seconds: float | None = None
        self._overdue_at = clock.monotonic()
        self._stop = asyncio.Event()
        self._narrator = Narrator()
        self._trends = Trends()
        self._configure_logs()

    def report(self) -> NodeReport:
        # The snapshot is built when it is first asked for, which is about one tick in fifteen.
        snapshot = self._tick.snapshot if self._tick else self._before_any_tick
        tester = self._feed.tester
        overdue_seconds = self._clock.monotonic() - self._overdue_at
        wedged = _STOPPED if overdue_seconds > _WEDGED_AFTER_SECONDS else None
        return NodeReport(
            mode=self._feed.mode,
            snapshot=_withdrawn(snapshot) if overdue_seconds > _STALE_AFTER_SECONDS else snapshot,
            clock_test=tester.status(snapshot) if tester else ClockTestStatus(),
            reload_successful=self._reloader.successful,
            unhealthy=wedged or self._feed.source.needs_new_container(),
            tick_seconds=self._tick_seconds,
            read_seconds=self._feed.source.read_seconds(),
            reloaded_at=self._reloader.loaded_at,
            trends=self._trends.by_gpu,
            replay_file=self._feed.replay_file,
            replay_notes=self._feed.source.notes(),
        )

    def handle_signals(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.stop)
        loop.add_signal_handler(signal.SIGINT, self.stop)
        loop.add_signal_handler(signal.SIGHUP, self._reloader.request)

    def stop(self) -> None:
        self._stop.set()

    async def run(self, listen: ListenAddress | None) -> None:
        """Until told to stop. If the tick fails, clocks are restored and its error is raised."""
        web, tester = self._reloader.configuration.settings.web, self._feed.tester
        server = HttpServer(node_routes(self.report))
        testing = supervise("clock test", tester.run, self._clock) if tester else None
        reloading = supervise("reload", lambda: self._reloader.follow(self._apply), self._clock)
        ticking = None
        try:
            url = await server.start(listen or web.listen, web.tls)
            log.info("listening", url=url, version=__version__)
            if self._feed.mode is Mode.DEMO:
                log.warning("every figure is simulated: no GPU is being read")
            # What start-up made lives for good, so the collector need not keep walking it.
            gc.freeze()
            ticking = asyncio.create_task(self._tick_for_ever(), name="tick")
            ticking.add_done_callback(lambda _: self.stop())
            await self._stop.wait()
            if ticking.done():
                ticking.result()
            log.info("stopping")
        finally:
            server.close()
            if tester:
                await tester.close()
            await cancel(ticking, testing, reloading)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._feed.source.close(), _CLOSE_SOURCES_SECONDS)

    async def _tick_for_ever(self) -> None:
        tester = self._feed.tester
        locked = tester.under_test if tester else frozenset
        await watch(self._feed.source.observations(), self._publish, locked=locked)

    def _publish(self, tick: Tick) -> None:
        self._tick, tester = tick, self._feed.tester
        self._overdue_at = self._clock.monotonic() + _SILENT_INTERVALS * tick.settings.interval
        self._narrator.tell(tick)
        self._trends.add(tick.pipeline, tick.observation.at, tick.observation.wall_time)
        if tester and (tester.wants_snapshots() or tick.observation.cluster.restore_pending):
            tester.observe(tick.snapshot)
        if self._feed.mode is not Mode.REPLAY:  # whose times are the file's
            self._tick_seconds = self._clock.monotonic() - tick.observation.at

    def _apply(self) -> None:
        self._configure_logs()
        if self._feed.tester:
            self._feed.tester.configure(self._reloader.configuration.settings)

    def _configure_logs(self) -> None:
        mode = self._feed.mode
        context: dict[str, object] = {} if mode is Mode.LIVE else {"mode": mode.value}
        if mode is Mode.DEMO:
            context["simulated"] = True
        configure_logs(self._reloader.configuration.settings.log, self._writer, **context)


def _withdrawn(snapshot: Snapshot) -> Snapshot:
    """The same GPUs and their users, with no figures."""
    gpus = tuple(
        GpuStatus(gpu.key, gpu.gpu, False, gpu.instance, _STOPPED, workloads=gpu.workloads)
        for gpu in snapshot.gpus
    )
    return structs.replace(snapshot, gpus=gpus, engines=())
