"""One client's connection. aiohttp speaks HTTP on it, within our limits on size and time."""

import asyncio
import asyncio.sslproto
import contextlib
import socket
from collections.abc import Callable

import structlog
from aiohttp import web

from gpu_regime.server.web.responses import text_response
from gpu_regime.server.web.tls import Certificates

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


class Connection(web.RequestHandler):
    def __init__(self, handle: Callable[[web.BaseRequest], web.Response]) -> None:
        super().__init__(
            web.Server(self._answer),
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            max_field_size=_LARGEST_REQUEST_BYTES,
            max_line_size=_LARGEST_REQUEST_BYTES,
            auto_decompress=False,
        )
        self._handle = handle
        self._request_bytes = 0
        self._deadline = asyncio.timeout(_FIRST_REQUEST_SECONDS)
        self._ended = asyncio.Event()

    async def serve(self, link: socket.socket, certificates: Certificates | None) -> None:
        """Answer until the client leaves, errs or runs out of time."""
        # A client's faults are not ours, and must not fill the log.
        with contextlib.suppress(OSError):
            async with self._deadline:
                context = await certificates.newest() if certificates else None
                loop = asyncio.get_running_loop()
                transport, _ = await loop.connect_accepted_socket(lambda: self, link, ssl=context)
                try:
                    await self._ended.wait()
                finally:
                    transport.abort()

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        self._request_bytes = 0
        with contextlib.suppress(RuntimeError):  # The deadline has passed, or `serve` has ended.
            self._deadline.reschedule(asyncio.get_running_loop().time() + _NEXT_REQUEST_SECONDS)
        return self._handle(request)

    def data_received(self, data: bytes) -> None:
        self._request_bytes += len(data)
        if self._request_bytes <= _LARGEST_REQUEST_BYTES:
            super().data_received(data)
        elif self.transport:
            self.transport.write(_TOO_LARGE)
            self.force_close()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._ended.set()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp would log each bad request with a traceback, and quote it in the reply."""
        if status == 400:
            response = text_response(400, "this is not an HTTP request, or has too many headers")
        else:
            log.error("cannot answer a request", path=request.path, exc_info=exc)
            response = text_response(500, "this is a defect in gpu-regime; its log has the details")
        response.force_close()
        return response
