"""The daemon's end of the socket, with the test in place of the worker."""

import asyncio
import marshal
import socket
from unittest.mock import Mock

import pytest

from gpu_regime.collectors.nvml import process
from gpu_regime.core.gpus import Counters, GpuSample
from tests.support.waiting import LIMIT_SECONDS

REQUEST = {"gpm": True}


@pytest.fixture
async def ends(monkeypatch):
    channels = []
    monkeypatch.setattr(process, "_spawn", lambda own, *_: channels.append(own.dup()) or Mock())
    worker = process.WorkerProcess("/", frozenset(), 0.0)
    with channels[0] as channel:
        yield worker, channel
    worker.kill()


def reply(watts):
    sample = {"uuid": "GPU-é", "power_watts": watts, "throttle_mask": 1 << 31, "gpm": {"dram": 0.5}}
    described = {0: {"gpu": {"uuid": sample["uuid"], "index": 0}, "bus_id": None}}
    state = {"stuck": [1], "faults": {2: "x" * 300}, "denied": [], "count": 3}
    return marshal.dumps({"samples": {0: sample}, "described": described, **state})


@pytest.mark.parametrize("size", [1, 7, 50, 10_000])
async def test_replies_arrive_whole_however_the_stream_is_cut(ends, size):
    worker, channel = ends
    for watts in (100.0, 200.0):
        worker.ask(REQUEST)
        stream = reply(watts)
        for start in range(0, len(stream), size):
            assert not worker.idle.is_set()
            channel.sendall(stream[start : start + size])
            await asyncio.sleep(0)
        await asyncio.wait_for(worker.idle.wait(), LIMIT_SECONDS)
        sample = GpuSample(
            "GPU-é", power_watts=watts, throttle_mask=1 << 31, gpm=Counters(dram=0.5)
        )
        assert (worker.collect(0.0), worker.count, worker.failure) == ({0: sample}, 3, None)


async def test_no_request_follows_one_that_is_unanswered(ends):
    worker, channel = ends
    worker.ask(REQUEST)
    worker.ask(REQUEST)
    assert marshal.loads(channel.recv(len(marshal.dumps(REQUEST)))) == REQUEST
    with pytest.raises(BlockingIOError):
        channel.recv(1, socket.MSG_DONTWAIT)


@pytest.mark.parametrize("garbage", [b"\x01\x02", marshal.dumps({"samples": 1})])
async def test_a_bad_reply_is_a_failure(ends, garbage):
    worker, channel = ends
    worker.ask(REQUEST)
    channel.sendall(garbage)
    await asyncio.wait_for(worker.idle.wait(), LIMIT_SECONDS)
    assert "sent a bad reply" in worker.failure.cause
