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
from gpu_regime.fleet.pages.live_views import HEADERS, LiveFleet, live_page
from gpu_regime.fleet.service.history import Reading
from gpu_regime.fleet.service.metrics import State, families
from gpu_regime.fleet.service.verdicts import assess_all
from gpu_regime.fleet.serving.reader import WINDOW_SECONDS
from gpu_regime.server.config.reload import Reloader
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
        self._state = State(fleet)
        self._reloader = reloader
        self._clock = clock
        self._passed_at = clock.monotonic()

    def state(self) -> State:
        state = self._state._replace(config_is_good=self._reloader.successful)
        if not state.is_stale and self._clock.monotonic() - self._passed_at > _OVERDUE_SECONDS:
            fault = f"{state.fleet.source} is too slow: the latest pass has not ended."
            return state._replace(fleet=replace(state.fleet, fault=fault))
        return state

    async def make_a_pass(self) -> bool:
        """Whether Prometheus could be read. If not, the verdicts stay as they were."""
        began, fleet = self._clock.monotonic(), self._state.fleet
        end = int(self._clock.wall() - _DELAY_SECONDS) // WINDOW_SECONDS * WINDOW_SECONDS
        try:
            reading = await self._read(end)
        except InputError as error:
            if str(error) != fleet.fault:
                log.error("the verdicts are stale", cause=str(error))
            self._state = self._state._replace(fleet=replace(fleet, fault=str(error)))
            return False
        entries = self._reloader.configuration.settings.workloads
        found = await asyncio.to_thread(assess_all, reading, end, entries, fleet.assessments)
        if reading.fault and reading.fault != fleet.fault:
            log.error("the verdicts are stale", cause=reading.fault)
        elif not reading.fault and (self._state.is_stale or len(found) != len(fleet.assessments)):
            log.info("read the fleet", source=fleet.source, workloads=len(found))
        fleet = replace(fleet, assessments=found, read_at=self._clock.wall(), fault=reading.fault)
        self._passed_at = self._clock.monotonic()
        self._state = State(fleet, end, self._passed_at - began)
        return True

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
            # Each pass reads the settings in force, so a reload has nothing to apply.
            watching = supervise("reload", lambda: self._reloader.follow(lambda: None), self._clock)
            await stop.wait()
            await cancel(passes, watching)

    def _page(self, request: web.BaseRequest) -> web.Response:
        status, html = live_page(self.state().fleet, request.query, self._clock.wall())
        return web.Response(status=status, text=html, content_type="text/html", headers=HEADERS)

    async def _make_passes(self) -> None:
        while True:
            succeeded = await self.make_a_pass()
            wait = WINDOW_SECONDS - (self._clock.wall() - _DELAY_SECONDS) % WINDOW_SECONDS
            await self._clock.sleep(wait if succeeded else min(wait, _RETRY_SECONDS))
