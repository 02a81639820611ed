"""Capacity and saturation on the real vLLM of `make test-vllm`, under random arrivals.

python -m benchmarks.capacity_vllm [predict] [kv_cache] [batch_limit]

`predict` takes 50 minutes, and the others 10 each. Its executor sleeps instead of running a model.
"""

import asyncio
import contextlib
import os
import random
import sys
import tempfile
import time

import aiohttp
import numpy as np

from gpu_regime.fleet.curve.assess import assess
from gpu_regime.fleet.curve.load import Expectations, Replica
from tests.support.serving_recordings import vllm_counters
from tests.vllm.real import RealVllm

COSTS = {"step": 0.03, "per_request": 0.0008, "per_prompt_token": 0.00016}
PROMPT_TOKENS, OUTPUT_TOKENS = 600, 100
TARGET_SECONDS = 0.09
SCRAPE_SECONDS = 15


class Driver:
    """Sends requests and scrapes the server, and keeps what each of the two has seen."""

    def __init__(self, server, session):
        self._server, self._session = server, session
        self._random = random.Random(0)
        self._requests = set()
        self.samples, self.streams = [], []

    async def offer(self, rate, seconds):
        end = time.monotonic() + seconds
        at = time.monotonic()
        while (at := at + self._random.expovariate(rate)) < end:
            await asyncio.sleep(at - time.monotonic())
            task = asyncio.create_task(self._request())
            self._requests.add(task)
            task.add_done_callback(self._requests.discard)

    async def _request(self):
        prompt, output = (
            round(mean * self._random.uniform(0.5, 1.5)) for mean in (PROMPT_TOKENS, OUTPUT_TOKENS)
        )
        tokens = [self._random.randrange(100, 40_000) for _ in range(2)]
        body = {"model": "smol", "prompt": tokens + tokens[:1] * prompt, "max_tokens": output}
        url = self._server.url.replace("/metrics", "/v1/completions")
        async with self._session.post(url, json=body | {"ignore_eos": True, "stream": True}) as got:
            times = [time.time() async for _ in got.content.iter_any()]
        self.streams.append((times[0], times[-1] - times[0], output - 1))

    async def scrape(self):
        while True:
            await asyncio.sleep(SCRAPE_SECONDS - (time.time() + 1) % SCRAPE_SECONDS)
            at = time.time()
            async with self._session.get(self._server.url) as reply:
                lines = (await reply.text()).splitlines()
            for line in lines:
                if line.startswith("vllm:") and "_bucket{" not in line:
                    name, _, rest = line.partition("{")
                    self.samples.append((name, rest, at, float(line.rpartition(" ")[2])))

    def load(self):
        load = vllm_counters(self.samples).load()
        return load[1:].between(0, time.time())

    def assess(self):
        load = self.load()
        replica = Replica("vllm", load, engine="vllm")
        return assess([replica], load.end[-1], Expectations(TARGET_SECONDS))

    async def stop(self):
        for task in list(self._requests):
            task.cancel()
        await asyncio.gather(*self._requests, return_exceptions=True)


@contextlib.asynccontextmanager
async def driving(*flags, blocks=25_000):
    os.environ["SLEEPER_BLOCKS"] = str(blocks)
    with tempfile.TemporaryDirectory() as folder, RealVllm(folder, flags) as server:
        server.set_costs(COSTS)
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            driver = Driver(server, session)
            scraping = asyncio.create_task(driver.scrape())
            try:
                yield driver
            finally:
                scraping.cancel()
                await driver.stop()


def show(title, found):
    saturation = found.saturation and f"{found.saturation.reason} {found.saturation.first_step}"
    print(f"{title}: {len(found.slowdowns)} pages, saturation: {saturation}", flush=True)


async def predict():
    async with driving() as driver:
        for rate in (0.6, 1.2, 1.7, 0.9, 1.5, 1.7):
            await driver.offer(rate, 300)
        found = driver.assess()
        capacity, (low, high) = found.capacity, found.capacity.requests_per_second_range
        print(
            f"learnt at up to 1.7 requests a second: {capacity.requests_per_second:.2f} "
            f"({low:.2f} to {high:.2f}) for {TARGET_SECONDS * 1000:.0f} ms, limit {capacity.limit}",
            flush=True,
        )
        await driver.offer(capacity.requests_per_second, 60)
        start = time.time()
        await driver.offer(capacity.requests_per_second, 540)
        _, seconds, gaps = np.sum([each for each in driver.streams if each[0] > start], axis=0)
        print(f"at that rate the clients had {1000 * seconds / gaps:.1f} ms a token")
        show("at over twice the rate", driver.assess())
        await driver.offer(9, 420)
        show("at 9 requests a second", driver.assess())


async def kv_cache():
    async with driving("--max-model-len", "2048", blocks=400) as driver:
        await driver.offer(2.6, 420)
        show("with a KV cache of 6,400 tokens", driver.assess())


async def batch_limit():
    async with driving("--max-num-seqs", "8") as driver:
        await driver.offer(2.4, 420)
        show("with --max-num-seqs 8", driver.assess())


if __name__ == "__main__":
    parts = {each.__name__: each for each in (predict, kv_cache, batch_limit)}
    for name in sys.argv[1:] or parts:
        asyncio.run(parts[name]())
