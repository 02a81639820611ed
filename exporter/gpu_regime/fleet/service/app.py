"""The service's loop and its routes."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable

import structlog
from aiohttp import web
from msgspec.structs import replace

from gpu_regime import __version__
from gpu_regime.core.errors import InputError
from gpu_regime.core.scalars import ListenAddress
from gpu_regime.fleet.curve.assess import assess
from gpu_regime.fleet.curve.baseline import GONE_SECONDS
from gpu_regime.fleet.curve.load import WorkloadKey
from gpu_regime.fleet.curve.records import Assessment
from gpu_regime.fleet.pages.live_views import HEADERS, LiveFleet, live_page
from gpu_regime.fleet.prometheus.client import Client
from gpu_regime.fleet.prometheus.target import Server
from gpu_regime.fleet.service.history import History, Reading, read_demo
from gpu_regime.fleet.service.metrics import families
from gpu_regime.fleet.serving.assessing import assess_among, expectations_of
from gpu_regime.fleet.serving.reader import WINDOW_SECONDS
from gpu_regime.server.config.config_file import read_config
from gpu_regime.server.config.reload import Reloader
from gpu_regime.server.logs import command_logs, configure_logs
from gpu_regime.server.web.responses import Pages, Route, text_response
from gpu_regime.server.web.server import HttpServer
from gpu_regime.system.clock import Clock
from gpu_regime.system.supervision import cancel, supervise

log = structlog.get_logger()

# A window is read this long after its end. VictoriaMetrics hides newer samples.
_DELAY_SECONDS = 30
# With no good pass for this long, one has been missed, whether it failed or still hangs.
_OVERDUE_SECONDS = 2.5 * WINDOW_SECONDS
_RETRY_SECONDS = 10.0


class Service:
    def __init__(
        self,
        read: Callable[[int], Awaitable[Reading]],
        fleet: LiveFleet,
        reloader: Reloader,
        clock: Clock,
    ) -> None:
        """`read` gives the history up to a time, and `fleet` is what is shown until it has."""
        self._read = read
        self._fleet = fleet
        self._reloader = reloader
        self._clock = clock
        self._passed_at = clock.monotonic()

    def state(self) -> LiveFleet:
        fleet = self._fleet
        if not fleet.is_stale and self._clock.monotonic() - self._passed_at > _OVERDUE_SECONDS:
            self._set_fault(f"{fleet.source} is too slow: the latest pass has not ended.")
        return replace(self._fleet, config_is_good=self._reloader.successful)

    async def make_a_pass(self) -> bool:
        """Whether Prometheus could be read. If not, the verdicts stay as they were."""
        began, earlier = self._clock.monotonic(), self._fleet.assessments
        end = int(self._clock.wall() - _DELAY_SECONDS) // WINDOW_SECONDS * WINDOW_SECONDS
        try:
            reading = await self._read(end)
        except InputError as error:
            self._set_fault(str(error))
            return False
        found = await asyncio.to_thread(self._assess, reading)
        if not reading.fault and (self._fleet.is_stale or len(found) != len(earlier)):
            log.info("read the fleet", source=self._fleet.source, workloads=len(found))
        self._set_fault(reading.fault)
        self._passed_at = self._clock.monotonic()
        times = {"read_at": self._clock.wall(), "end": end, "pass_seconds": self._passed_at - began}
        self._fleet = replace(self._fleet, assessments=found, **times)
        return True

    def _assess(self, reading: Reading) -> dict[WorkloadKey, Assessment]:
        found, entries = {}, self._reloader.configuration.settings.workloads
        for key, at in sorted(reading.known_until.items(), key=str):
            if (expected := expectations_of(key, entries)) is None:
                continue
            try:
                found[key] = assess_among(key, reading.workloads, at, expected)
            except Exception:
                # One workload's odd series must not stop the others from paging. It shows as stale.
                log.exception("a workload cannot be assessed", workload=key.workload)
                earlier = self._fleet.assessments.get(key)
                found[key] = earlier or assess([], at - GONE_SECONDS, expected)
        return found

    def _set_fault(self, fault: str | None) -> None:
        if fault and fault != self._fleet.fault:
            log.error("the verdicts are stale", cause=fault)
        self._fleet = replace(self._fleet, fault=fault)

    def routes(self) -> dict[str, Route]:
        # A service that cannot read Prometheus is ready all the same, so that it can say so.
        return {
            "/": self._page,
            "/metrics": Pages(self.state).metrics_route(families),
            "/healthz": lambda _: text_response(200, "ok"),
            "/readyz": lambda _: text_response(200, "ready"),
        }

    async def run(self, listen: ListenAddress) -> None:
        """Until SIGTERM or SIGINT. Raises InputError if it cannot listen."""
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGINT, stop.set)
        loop.add_signal_handler(signal.SIGHUP, self._reloader.request)
        with contextlib.closing(HttpServer(self.routes())) as server:
            url = await server.start(listen, self._reloader.configuration.settings.web.tls)
            log.info("listening", url=url, version=__version__)
            passes = supervise("passes", self._make_passes, self._clock)
            watching = supervise("reload", lambda: self._reloader.follow(self._apply), self._clock)
            await stop.wait()
            await cancel(passes, watching)

    def _apply(self) -> None:
        """Each pass reads the other settings for itself."""
        configure_logs(self._reloader.configuration.settings.log)

    def _page(self, request: web.BaseRequest) -> web.Response:
        status, html = live_page(self.state(), request.query, self._clock.wall())
        return web.Response(status=status, text=html, content_type="text/html", headers=HEADERS)

    async def _make_passes(self) -> None:
        while True:
            succeeded = await self.make_a_pass()
            wait = WINDOW_SECONDS - (self._clock.wall() - _DELAY_SECONDS) % WINDOW_SECONDS
            await self._clock.sleep(wait if succeeded else min(wait, _RETRY_SECONDS))


async def serve(server: Server | None, config_path: str | None, listen: ListenAddress) -> None:
    """With no server it judges the simulated fleet. Raises InputError."""
    reloader = Reloader(config_path, read_config)
    fleet = LiveFleet(source=server.url if server else "a simulated fleet", simulated=not server)
    with command_logs(reloader.configuration.settings.log):
        async with Client(server) if server else contextlib.nullcontext() as client:
            read = History(client).read if client else read_demo
            await Service(read, fleet, reloader, Clock()).run(listen)
