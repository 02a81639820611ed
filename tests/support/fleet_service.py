"""The fleet service in this process, making a pass at whichever minute a test chooses."""

import asyncio
import contextlib

from gpu_regime.fleet.pages.live_views import LiveFleet
from gpu_regime.fleet.prometheus.client import Client
from gpu_regime.fleet.prometheus.target import server_at
from gpu_regime.fleet.service.app import Service
from gpu_regime.fleet.service.history import History
from gpu_regime.fleet.service.metrics import families
from gpu_regime.server.config.config_file import read_config
from gpu_regime.server.config.reload import Reloader
from gpu_regime.server.metrics.exposition import write
from tests.support.clock import FakeClock, RacingClock
from tests.support.daemon import Metrics


class Passes:
    def __init__(self, runner, client, config):
        self.client, self.clock, self._runner = client, FakeClock(), runner
        fleet = LiveFleet(source="prometheus", assessments={}, read_at=None)
        reloader = Reloader(config and str(config), read_config)
        self.service = Service(History(client).read, fleet, reloader, self.clock)

    def at(self, end):
        """The metrics after the pass that reads the window that ends then."""
        self.clock.now += end + 30 - self.clock.wall()
        self._runner.run(self.service.make_a_pass())
        return self.metrics()

    def metrics(self):
        return Metrics(write(families(self.service.state())).decode())


@contextlib.contextmanager
def started(url, selector="", config=None):
    with asyncio.Runner() as runner:
        client = runner.run(Client(server_at(url, selector=selector), RacingClock()).__aenter__())
        try:
            yield Passes(runner, client, config)
        finally:
            runner.run(client.__aexit__())
