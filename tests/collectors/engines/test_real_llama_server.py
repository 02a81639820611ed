import asyncio

import pytest

from gpu_regime.collectors.engines.poller import EnginePoller
from gpu_regime.core.engines import EngineTarget
from gpu_regime.core.scalars import Duration
from gpu_regime.core.settings import Settings
from gpu_regime.system.clock import Clock
from gpu_regime.system.http import Fetcher
from tests.support.decode import TrackedGpu
from tests.support.llama_server import complete, llama_server

INTERVAL_SECONDS = 0.2
# A request is doubled until it lasts this long, so that no machine is too fast or too slow.
LEAST_PHASE_SECONDS = 2.0


@pytest.fixture
def url(tmp_path):
    with llama_server(tmp_path) as url:
        yield url


class Watcher:
    def __init__(self, url, poller):
        self.url, self.poller = url, poller
        self.tracked = TrackedGpu("engine", settings=Settings(interval=Duration(INTERVAL_SECONDS)))
        self.tracked.targets = [EngineTarget("engine", (url,), (0,))]

    async def until(self, condition):
        while True:
            now = Clock().monotonic()
            samples = await self.poller.poll(self.tracked.targets, INTERVAL_SECONDS / 2)
            self.tracked.tick(now, samples, gpm_dram_ratio=0.6)
            if self.tracked.health.phase_seconds and condition():
                return
            await asyncio.sleep(now + INTERVAL_SECONDS - Clock().monotonic())

    async def phase(self, request, timing):
        """The server's own seconds for this work, and ours for each phase in the same time."""
        before, seconds, tokens, last = self.tracked.health.phase_seconds, 0.0, 256, 0.0
        while last < LEAST_PHASE_SECONDS:
            reply = asyncio.create_task(asyncio.to_thread(complete, self.url, *request(tokens)))
            await self.until(reply.done)
            last = reply.result()[timing] / 1000
            seconds, tokens = seconds + last, 2 * tokens
        await self.until_idle()
        after = self.tracked.health.phase_seconds
        return seconds, {name: after[name] - before[name] for name in after}

    async def until_idle(self):
        """Until the latest seconds to be settled are idle ones from after this moment."""
        began = self.tracked.now
        await self.until(lambda: self.tracked.now > began + 3.5)
        idle = self.tracked.health.phase_seconds["idle"]
        await self.until(lambda: self.tracked.health.phase_seconds["idle"] > idle)


async def test_a_real_llama_server_is_seen_to_be_idle_then_in_prefill_then_decoding(url):
    fetcher = Fetcher()
    watcher = Watcher(url, EnginePoller(fetcher, Clock()))
    tracked = watcher.tracked
    try:
        await watcher.until(lambda: tracked.health.phase_seconds["idle"] > 0)
        assert (tracked.status.kind, tracked.health.busy_seconds) == ("llamacpp", 0)

        seconds, phases = await watcher.phase(lambda tokens: (tokens, 1), "prompt_ms")
        assert phases["prefill"] > 0.7 * seconds
        assert phases["decode"] < 0.15 * seconds
        assert tracked.judged_seconds == 0

        seconds, phases = await watcher.phase(lambda tokens: (4, tokens), "predicted_ms")
        assert phases["decode"] > 0.7 * seconds
        assert phases["prefill"] < 0.15 * seconds
        assert tracked.health.by_batch["1-2"].seconds > 0.4 * seconds
    finally:
        await watcher.poller.close()
        await fetcher.close()
