"""The kubelet's pod-resources socket.

with FakeKubelet() as kubelet:
    kubelet.hold("ml", "llm-0", {"main": ["GPU-...", Claim("node-1", "gpu-0")]})
    ...  # give kubelet.socket to the code under test
"""

import asyncio
import shutil
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

from grpclib.const import Cardinality, Handler
from grpclib.exceptions import GRPCError
from grpclib.server import Server

from gpu_regime.collectors.kubernetes.kubelet import RawCodec


class Claim(NamedTuple):
    pool: str
    device: str
    driver: str = "gpu.nvidia.com"


def varint(number):
    low, rest = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + varint(rest) if rest else bytes([low])


def field(number, *parts):
    content = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    return varint(number << 3 | 2) + varint(len(content)) + content


def list_reply(pods):
    """From {(namespace, name): {container: [device id or Claim]}}."""
    return b"".join(
        field(
            1,
            field(1, name),
            field(2, namespace),
            *(field(3, field(1, each), *map(_device, held)) for each, held in containers.items()),
        )
        for (namespace, name), containers in pods.items()
    )


def _device(device):
    if isinstance(device, Claim):
        resource = field(2, device.driver), field(3, device.pool), field(4, device.device)
        return field(5, field(2, "claim"), field(4, *resource))
    return field(2, field(1, "nvidia.com/gpu"), field(2, device))


class FakeKubelet:
    """Every attribute may be set while it runs."""

    def __init__(self):
        self.pods = {}
        self.reply = None  # bytes to answer with instead
        self.refusal = None  # a grpclib Status
        self.silent = False
        self.calls = 0
        # Not pytest's folder: a socket's path may have only 107 bytes.
        self._folder = Path(tempfile.mkdtemp(prefix="kubelet-"))
        self.socket = str(self._folder / "kubelet.sock")
        self._server = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        shutil.rmtree(self._folder)

    def __mapping__(self):
        handler = Handler(self._list, Cardinality.UNARY_UNARY, bytes, bytes)
        return {"/v1.PodResourcesLister/List": handler}

    def hold(self, namespace, name, containers):
        self.pods = self.pods | {(namespace, name): containers}

    def drop(self, namespace, name):
        self.pods = {key: held for key, held in self.pods.items() if key != (namespace, name)}

    def start(self):
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    def stop(self):
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()

    async def _start(self):
        self._server = Server([self], codec=RawCodec())
        await self._server.start(path=self.socket)

    async def _stop(self):
        if self._server:
            self._server.close()
            await self._server.wait_closed()
            self._server = None

    async def _list(self, stream):
        await stream.recv_message()
        self.calls += 1
        if self.silent:
            await asyncio.Event().wait()
        if self.refusal:
            raise GRPCError(self.refusal)
        await stream.send_message(list_reply(self.pods) if self.reply is None else self.reply)
