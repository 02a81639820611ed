"""The listening socket, and the bound on how many connections clients can hold.

We accept connections ourselves. asyncio's server reports one only after its TLS handshake, too late
to count a client that stays silent.
"""

import asyncio
import itertools
import os
import resource
import socket
from typing import NamedTuple

import structlog

from gpu_regime.core.errors import InputError
from gpu_regime.core.scalars import ListenAddress
from gpu_regime.core.settings import ServerTls
from gpu_regime.server.web.connection import Connection, Handler
from gpu_regime.server.web.streams import TlsServer
from gpu_regime.server.web.tls import Certificates
from gpu_regime.system.backoff import Backoff
from gpu_regime.system.faults import FaultLog

log = structlog.get_logger()

# A few scrapers, probes and browsers need a dozen. Each can cost 200 KiB in a TLS handshake.
MOST_CONNECTIONS = 128
# Whatever clients do, the rest of the descriptors stay free for sampling and for unlocking clocks.
_SHARE_OF_DESCRIPTORS = 0.25
# When the server is full, a client has 12 steps to send its first request, and again to read the
# reply, before a newer one takes its place. Steps grow longer when we are slow ourselves. They set
# the pace of a flood: 1,000 waiting connections pass in about 0.4 s.
_GRACE_STEPS = 12
_GRACE_STEP_SECONDS = 0.004
# Connections that the kernel holds until we accept them. Past it, a client waits a second to retry.
_BACKLOG = 2048
# Few enough that a round of the event loop stays short, and a tick is not held up.
_ACCEPTS_PER_ROUND = 24
# The kernel's buffers count against a container's memory, and would grow to megabytes each.
_KERNEL_BUFFER_BYTES = {socket.SO_RCVBUF: 16 << 10, socket.SO_SNDBUF: 64 << 10}
_FIRST_RETRY_SECONDS = 0.05
_LONGEST_RETRY_SECONDS = 1.0


class _Client(NamedTuple):
    task: asyncio.Task[None]
    connection: Connection


class HttpServer:
    def __init__(self, handle: Handler) -> None:
        self._handle = handle
        self._tls: TlsServer | None = None
        self._accepting: asyncio.Task[None] | None = None
        self._clients: dict[str, list[_Client]] = {}  # by address, oldest first

    async def start(self, address: ListenAddress, tls: ServerTls | None) -> str:
        """The URL at which it now listens. Raises InputError."""
        self._tls = TlsServer(await Certificates.load(tls)) if tls else None
        listening = _bind(address)
        listening.setblocking(False)
        # Connections inherit these options.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for option, size in _KERNEL_BUFFER_BYTES.items():
            listening.setsockopt(socket.SOL_SOCKET, option, size)
        listening.listen(_BACKLOG)
        self._accepting = asyncio.create_task(self._accept(listening), name="listener")
        self._accepting.add_done_callback(lambda _: listening.close())
        host = address.rpartition(":")[0] or "localhost"
        return f"{'https' if tls else 'http'}://{host}:{listening.getsockname()[1]}"

    def close(self) -> None:
        if self._accepting:
            self._accepting.cancel()
        for clients in self._clients.values():
            for client in clients:
                client.task.cancel()

    async def _accept(self, listening: socket.socket) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = min(MOST_CONNECTIONS, int(_SHARE_OF_DESCRIPTORS * descriptors))
        faults = FaultLog("listener")
        backoff = Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
        while True:
            for _ in range(_ACCEPTS_PER_ROUND):
                try:
                    link, address = await asyncio.get_running_loop().sock_accept(listening)
                except ConnectionError:
                    continue
                except OSError as error:
                    faults.report("accept", error.strerror)
                    await asyncio.sleep(backoff.next_seconds())
                    continue
                faults.report("accept", None)
                backoff.reset()
                self._admit(link, address[0])
                await self._shrink_to(most)
            await asyncio.sleep(0)

    def _admit(self, link: socket.socket, address: str) -> None:
        connection = Connection(link, self._tls, self._handle)
        client = _Client(asyncio.create_task(connection.serve(), name="connection"), connection)
        self._clients.setdefault(address, []).append(client)

        def ended(task: asyncio.Task[None]) -> None:
            link.close()
            self._forget(address, client)
            if not task.cancelled() and task.exception():
                log.error("a connection failed", exc_info=task.exception())

        client.task.add_done_callback(ended)

    async def _shrink_to(self, most: int) -> None:
        """Close connections of the address that has most, so that a flood displaces itself."""
        while sum(map(len, self._clients.values())) > most:
            address = max(self._clients, key=lambda each: len(self._clients[each]))
            for client in self._clients[address]:
                if client.connection.answered or client.connection.grace_steps_used >= _GRACE_STEPS:
                    client.task.cancel()
                    self._forget(address, client)
                    break
            else:
                await asyncio.sleep(_GRACE_STEP_SECONDS)
                for client in itertools.chain(*self._clients.values()):
                    client.connection.use_grace_step()

    def _forget(self, address: str, client: _Client) -> None:
        if client in (clients := self._clients.get(address, [])):
            clients.remove(client)
            if not clients:
                del self._clients[address]


def _bind(address: ListenAddress) -> socket.socket:
    try:
        if address.host in ("", "::") and socket.has_dualstack_ipv6():
            return socket.create_server(
                ("::", address.port), family=socket.AF_INET6, dualstack_ipv6=True
            )
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise InputError(f"cannot listen on {address}: {cause}; change --listen") from None
