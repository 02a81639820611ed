"""The record's retries. What it writes is tested against a real API server, in test_permit.py."""

import asyncio

from gpu_regime.clock_test.cluster.lock_record import LockRecord
from gpu_regime.collectors.kubernetes.node_watch import Cluster
from gpu_regime.core.cluster import KubernetesSettings
from gpu_regime.system.http import FetchError
from gpu_regime.system.supervision import cancel
from tests.support.clock import FakeClock


def record_with(find, clock, folder):
    names = {"node_name": "node", "namespace": "namespace", "service_account_dir": str(folder)}
    cluster = Cluster(KubernetesSettings(**names), clock)
    cluster.api.find = find
    return LockRecord(cluster)


async def test_retries_come_less_and_less_often_while_the_api_server_is_down(tmp_path):
    clock, asked_at = FakeClock(), []

    async def refuse(*_):
        asked_at.append(clock.monotonic() - 1000)
        raise FetchError("connection refused")

    record = record_with(refuse, clock, tmp_path)
    retrying = asyncio.create_task(record.run())
    record.record_unlock(["GPU-0"])
    await asyncio.sleep(0)
    for _ in range(200):
        await clock.advance(1)
    await cancel(retrying)
    assert asked_at == [0, 2, 6, 14, 30, 62, 122, 182]


async def test_a_write_that_a_restart_of_the_task_cut_short_is_made_again(tmp_path):
    asked = []

    async def hang(path, _):
        asked.append(path)
        await asyncio.Event().wait()

    record = record_with(hang, FakeClock(), tmp_path)
    record.record_unlock(["GPU-0"])
    for _ in range(2):
        running = asyncio.create_task(record.run())
        await asyncio.sleep(0)
        await cancel(running)
    assert len(asked) == 2
