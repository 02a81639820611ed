"""The record's retries. What it writes is tested against a real API server, in test_permit.py."""

import asyncio

from gpu_regime.clock_test.cluster.lock_record import LockRecord
from gpu_regime.collectors.kubernetes.api_server import ApiError
from tests.support.clock import FakeClock


class DownApi:
    def __init__(self, clock):
        self._clock, self.asked_at = clock, []

    async def find(self, *_):
        self.asked_at.append(self._clock.monotonic() - 1000)
        raise ApiError("connection refused")


async def test_retries_come_less_and_less_often_while_the_api_server_is_down():
    clock = FakeClock()
    api = DownApi(clock)
    record = LockRecord(api, clock, "namespace", "node", None, "writer", lambda: None)
    record.remove(["GPU-0"])
    await asyncio.sleep(0)
    for _ in range(200):
        await clock.advance(1)
    await record.close()
    assert api.asked_at == [0, 2, 6, 14, 30, 62, 122, 182]
