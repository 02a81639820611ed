"""A read-only HTTP server, in which aiohttp speaks HTTP within our limits on number, size and time.

We accept connections ourselves. asyncio's server reports one only after its TLS handshake, too late
to count a client that stays silent.
"""

import asyncio
import asyncio.sslproto
import contextlib
import itertools
import math
import os
import resource
import socket
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping

import structlog
from aiohttp.web_protocol import RequestHandler
from aiohttp.web_request import BaseRequest
from aiohttp.web_response import Response, StreamResponse
from aiohttp.web_server import Server

from gpu_regime.core.errors import InputError
from gpu_regime.core.scalars import ListenAddress
from gpu_regime.core.settings import ServerTls
from gpu_regime.server.web.certificate import follow_certificate
from gpu_regime.server.web.responses import Route, text_response
from gpu_regime.system.faults import FaultLog

log = structlog.get_logger()

# Open to the kubelet, which has no client certificate.
_PROBES = ("/healthz", "/readyz")
# A few scrapers, probes and browsers need a dozen. Each can cost 200 KiB in a TLS handshake.
MOST_CONNECTIONS = 128
# Whatever clients do, the rest of the descriptors stay free for sampling and for unlocking clocks.
_SHARE_OF_DESCRIPTORS = 0.25
# When the server is full it pauses, and a client keeps its place for this many pauses. Unlike a
# fixed time, they grow longer when we are slow ourselves.
_GRACE_PAUSES = 12
_PAUSE_SECONDS = 0.003
# Connections that the kernel holds until we accept them. Past it, a client waits a second to retry.
_BACKLOG = 2048
# The kernel's buffers count against a container's memory, and would grow to megabytes each.
_KERNEL_BUFFER_BYTES = {socket.SO_RCVBUF: 16 << 10, socket.SO_SNDBUF: 64 << 10}
_RETRY_SECONDS = 0.1
# Few enough that a round of the event loop stays short, and a tick or an unlock is not held up.
_ACCEPTS_PER_ROUND = 24
_HANDSHAKES_PER_ROUND = 2
# Room for the cookies and tokens that a proxy with single sign-on passes along. aiohttp bounds
# only each header, so 128 of this size would pass.
_LARGEST_REQUEST_BYTES = 32 << 10
_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\n"
    b"Content-Length: 0\r\nConnection: close\r\n\r\n"
)
# Prometheus's default scrape timeout. It covers the TLS handshake too.
_FIRST_REQUEST_SECONDS = 10.0
_NEXT_REQUEST_SECONDS = 120.0

# asyncio sets aside 256 KiB for each TLS connection, even a silent one. This is one TLS record.
asyncio.sslproto.SSLProtocol.max_size = 16 << 10


class HttpServer:
    def __init__(self, routes: Mapping[str, Route]) -> None:
        self._routes = routes
        self._needs_client_certificate = False
        self._certificate: Callable[[], Awaitable[ssl.SSLContext]] | None = None
        self._accepting: asyncio.Task[None] | None = None
        self._pauses = 0
        self._handshake_turns = asyncio.Semaphore(_HANDSHAKES_PER_ROUND)
        # Each client's address and task, oldest first, and the pause at which its grace ends.
        self._graces: dict[tuple[str, asyncio.Task[None]], float] = {}

    async def start(self, address: ListenAddress, tls: ServerTls | None) -> str:
        """The URL at which it now listens. Raises InputError."""
        self._certificate = await follow_certificate(tls) if tls else None
        self._needs_client_certificate = bool(tls and tls.client_ca_file)
        listening = _bind(address)
        listening.setblocking(False)
        # Connections inherit these options.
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
        for _, client in self._graces:
            client.cancel()

    def _handle(self, request: BaseRequest) -> Response:
        guarded = self._needs_client_certificate and request.path not in _PROBES
        if guarded and not request.get_extra_info("peercert"):
            return text_response(403, "a client certificate is required")
        if request.path not in self._routes:
            listed = ", ".join(path for path in self._routes if "." not in path)
            return text_response(404, f"not found; the routes are {listed}")
        if request.method not in ("GET", "HEAD"):
            return text_response(405, "every route is read-only", Allow="GET, HEAD")
        return self._routes[request.path](request)

    async def _accept(self, listening: socket.socket) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = min(MOST_CONNECTIONS, int(_SHARE_OF_DESCRIPTORS * descriptors))
        faults = FaultLog("listener")
        for attempt in itertools.count():
            try:
                link, address = await asyncio.get_running_loop().sock_accept(listening)
            except ConnectionError:
                continue
            except OSError as error:
                faults.report("accept", error.strerror)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            faults.report("accept", None)
            self._admit(link, address[0])
            await self._make_room(most)
            if attempt % _ACCEPTS_PER_ROUND == 0:
                await asyncio.sleep(0)

    def _admit(self, link: socket.socket, address: str) -> None:
        client = asyncio.create_task(self._serve(link, address), name="connection")
        self._graces[address, client] = self._pauses + _GRACE_PAUSES

        def ended(_: object) -> None:
            link.close()
            self._graces.pop((address, client), None)
            # Asking also makes the task drop its cancellation, whose frames hold the TLS state.
            with contextlib.suppress(asyncio.CancelledError):
                if error := client.exception():
                    log.error("a connection failed", exc_info=error)

        client.add_done_callback(ended)

    async def _serve(self, link: socket.socket, address: str) -> None:
        """Answer until the client leaves, errs or runs out of time."""
        # A client's faults are not ours, and must not fill the log.
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_FIRST_REQUEST_SECONDS) as deadline:
                await _first_byte(link)
                context = None
                if self._certificate and (client := asyncio.current_task()):
                    # Time in our own queue is not held against the client.
                    self._graces[address, client] = math.inf
                    context = await self._certificate()
                    async with self._handshake_turns:
                        await asyncio.sleep(0)
                    self._graces[address, client] = self._pauses + _GRACE_PAUSES
                transport, protocol = await asyncio.get_running_loop().connect_accepted_socket(
                    lambda: _Protocol(self._handle, deadline), link, ssl=context
                )
                try:
                    await protocol.ended.wait()
                finally:
                    transport.abort()

    async def _make_room(self, most: int) -> None:
        """Close the oldest of the address that has most, so that a flood displaces itself."""
        while len(self._graces) > most:
            [(busiest, _)] = Counter(address for address, _ in self._graces).most_common(1)
            for (address, client), grace_end in self._graces.items():
                if address == busiest and grace_end <= self._pauses:
                    client.cancel()
                    del self._graces[address, client]
                    return
            await asyncio.sleep(_PAUSE_SECONDS)
            self._pauses += 1


async def _first_byte(link: socket.socket) -> None:
    """Until then a client costs no parser and no TLS state."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(link, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(link)


async def _answer(request: BaseRequest) -> Response:
    """A bound method here would be a cycle, and keep each closed connection's TLS state alive."""
    assert isinstance(request.protocol, _Protocol)
    return request.protocol.answer(request)


class _Protocol(RequestHandler):
    def __init__(self, handle: Route, deadline: asyncio.Timeout) -> None:
        super().__init__(
            Server(_answer),
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            max_field_size=_LARGEST_REQUEST_BYTES,
            max_line_size=_LARGEST_REQUEST_BYTES,
            auto_decompress=False,
        )
        self.ended = asyncio.Event()
        self._handle = handle
        self._deadline = deadline
        self._request_bytes = 0

    def answer(self, request: BaseRequest) -> Response:
        self._request_bytes = 0
        with contextlib.suppress(RuntimeError):  # The deadline has passed, or `_serve` has ended.
            self._deadline.reschedule(asyncio.get_running_loop().time() + _NEXT_REQUEST_SECONDS)
        response = self._handle(request)
        # No scraper or browser sends a request before it has the last reply. A client that does
        # could have us hold many replies at no cost to itself.
        if self._messages:
            response.force_close()
        return response

    def data_received(self, data: bytes) -> None:
        self._request_bytes += len(data)
        if self._request_bytes <= _LARGEST_REQUEST_BYTES:
            super().data_received(data)
        elif self.transport:
            self.transport.write(_TOO_LARGE)
            self.force_close()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.ended.set()

    def handle_error(
        self,
        request: BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> StreamResponse:
        """aiohttp would log each bad request with a traceback, and quote it in the reply."""
        if status == 400:
            response = text_response(400, "this is not an HTTP request, or has too many headers")
        else:
            log.error("cannot answer a request", path=request.path, exc_info=exc)
            response = text_response(500, "this is a defect in gpu-regime; its log has the details")
        response.force_close()
        return response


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
