"""One client's connection. aiohttp speaks HTTP on it, within our limits on size and time."""

import asyncio
import asyncio.sslproto
import contextlib
import socket
import ssl
from collections.abc import Awaitable, Callable

import structlog
from aiohttp.web_protocol import RequestHandler
from aiohttp.web_request import BaseRequest
from aiohttp.web_response import Response, StreamResponse
from aiohttp.web_server import Server

from gpu_regime.server.web.responses import Route, text_response

log = structlog.get_logger()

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


async def serve(
    link: socket.socket, tls: Callable[[], Awaitable[ssl.SSLContext | None]], handle: Route
) -> None:
    """Answer until the client leaves, errs or runs out of time."""
    # A client's faults are not ours, and must not fill the log.
    with contextlib.suppress(OSError):
        async with asyncio.timeout(_FIRST_REQUEST_SECONDS) as deadline:
            await _first_byte(link)
            transport, protocol = await asyncio.get_running_loop().connect_accepted_socket(
                lambda: _Protocol(handle, deadline), link, ssl=await tls()
            )
            try:
                await protocol.ended.wait()
            finally:
                transport.abort()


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
        with contextlib.suppress(RuntimeError):  # The deadline has passed, or `serve` has ended.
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
