import asyncio
import gc

import pytest

from gpu_regime.core.scalars import ListenAddress
from gpu_regime.core.settings import Settings
from gpu_regime.server.app import App, Feed
from gpu_regime.server.config.reload import Reloader
from gpu_regime.server.node_report import Mode
from gpu_regime.server.real_node import GpuSource
from gpu_regime.server.web import api
from tests.support.clock import FakeClock
from tests.support.daemon import Metrics
from tests.support.demo import demo_observations
from tests.support.metrics_page import render
from tests.support.waiting import eventually


class EndingSource(GpuSource):
    """Gives one observation, and then whatever becomes of `end`."""

    def __init__(self):
        self.end = asyncio.get_running_loop().create_future()
        self.closed = False

    async def observations(self):
        yield demo_observations(1)[0], Settings()
        await self.end

    async def close(self):
        self.closed = True


@pytest.fixture
async def running(monkeypatch):
    # It acts on the whole process, which here is pytest's.
    monkeypatch.setattr(gc, "freeze", lambda: None)
    feed, clock = EndingSource(), FakeClock()
    app = App(Reloader(None), Feed(Mode.DEMO, feed), clock)
    task = asyncio.create_task(app.run(ListenAddress("127.0.0.1:0")))
    await eventually(lambda: app.report().snapshot.gpus, "the first tick")
    yield app, feed, clock, task
    task.cancel()
    await asyncio.wait([task])


async def test_a_tick_that_never_ends_withdraws_the_figures_and_then_fails_liveness(running):
    app, _, clock, _ = running

    def shown():
        metrics = Metrics(render(app.report())[0].decode())
        return metrics.value("gpu_up", gpu=0), metrics.regime(gpu=0), app.report().unhealthy

    await clock.advance(5)
    assert shown() == (1, "memory", None)
    await clock.advance(2)
    assert shown() == (0, None, None)
    assert api.document(app.report())["gpus"][0]["fault"] == "the sampling loop has stopped"
    await clock.advance(60)
    assert shown() == (0, None, "the sampling loop has stopped")


async def test_a_tick_that_fails_ends_the_daemon_after_closing_its_sources(running):
    _, feed, _, task = running
    feed.end.set_exception(RuntimeError("a bug"))
    with pytest.raises(RuntimeError, match="a bug"):
        await task
    assert feed.closed
