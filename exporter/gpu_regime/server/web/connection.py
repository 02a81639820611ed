"""One client's connection: HTTP/1.1 requests without bodies, in plain or inside TLS.

It reads only while it needs more of a request, and writes a piece at a time. So whatever the client
does, it holds one request's head and one TLS record in each direction.
"""

import asyncio
import contextlib
import re
import socket
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeAlias
from urllib.parse import unquote, urlsplit
from wsgiref.handlers import format_date_time

import h11
import structlog
from msgspec import Struct

from gpu_regime.server.web.streams import PIECE_BYTES, Stream, TlsServer, TlsStream

log = structlog.get_logger()

# Room for the cookies and tokens that a proxy with single sign-on passes along.
LARGEST_HEAD_BYTES = 32 << 10
MOST_HEADERS = 128
# Prometheus's default scrape timeout. It covers the TLS handshake too.
_FIRST_REQUEST_SECONDS = 10.0
_KEEPALIVE_SECONDS = 120.0
_SEND_SECONDS = 30.0
_LINGER_SECONDS = 1.0
# No scraper or browser sends a request before it has the last reply. A client that does could keep
# the event loop busy at no cost to itself.
_PIPELINED_PAUSE_SECONDS = 0.25
_BLANK_LINE = re.compile(rb"\n\r?\n")


class Request(Struct, frozen=True):
    method: str
    path: str
    headers: dict[str, str]  # by name in lower case
    has_client_certificate: bool = False


class Response(Struct, frozen=True):
    status: int
    body: bytes
    headers: dict[str, str]


Handler: TypeAlias = Callable[[Request], Response]


def text_response(status: int, line: str, **headers: str) -> Response:
    body = f"{line}\n".encode(errors="replace")
    return Response(status, body, {"Content-Type": "text/plain; charset=utf-8", **headers})


class Connection:
    def __init__(self, link: socket.socket, tls: TlsServer | None, handle: Handler) -> None:
        self.answered = False  # a whole reply has gone out
        self.grace_steps_used = 0  # the server counts them while it is full
        self._stream = TlsStream(link, tls) if tls else Stream(link)
        self._handle = handle
        self._received = bytearray()

    def use_grace_step(self) -> None:
        """Time in our own queue is not held against the client."""
        if not self._stream.is_queued:
            self.grace_steps_used += 1

    async def serve(self) -> None:
        """Answer until the client leaves, errs or runs out of time. It closes no socket."""
        # A client's faults are not ours, and must not fill the log.
        with contextlib.suppress(OSError):
            while await self._exchange():
                continue
            async with asyncio.timeout(_LINGER_SECONDS):
                await self._stream.finish()

    async def _exchange(self) -> bool:
        """One request and its reply. False if it was the last."""
        async with asyncio.timeout(_KEEPALIVE_SECONDS if self.answered else _FIRST_REQUEST_SECONDS):
            head = await self._receive_head()
        reply_head, body, more = self._answer(head)
        self.grace_steps_used = 0
        async with asyncio.timeout(_SEND_SECONDS):
            await self._stream.send(reply_head + body[:PIECE_BYTES])
            for start in range(PIECE_BYTES, len(body), PIECE_BYTES):
                await self._stream.send(body[start : start + PIECE_BYTES])
        self.answered = True
        await asyncio.sleep(_PIPELINED_PAUSE_SECONDS if more and self._received else 0)
        return more

    async def _receive_head(self) -> bytes:
        """A request's line and headers, or enough to refuse it. Raises OSError."""
        received, searched = self._received, 0
        while not (end := _BLANK_LINE.search(received, max(searched - 2, 0))):
            searched = len(received)
            if searched > LARGEST_HEAD_BYTES or (received and not received[:1].isalpha()):
                break
            if not (data := await self._stream.receive()):
                raise ConnectionResetError
            received += data
            if searched:
                # A client that sends a byte at a time must not keep the event loop here.
                await asyncio.sleep(0)
        head = bytes(received[: end.end()] if end else received)
        del received[: len(head)]
        return head

    def _answer(self, head: bytes) -> tuple[bytes, bytes, bool]:
        """The head and the body of the reply, and whether another request may follow."""
        request, more = _parse(head, self._stream.has_client_certificate())
        response = request if isinstance(request, Response) else self._response_to(request)
        wants_body = isinstance(request, Response) or request.method != "HEAD"
        return _reply_head(response, more), response.body if wants_body else b"", more

    def _response_to(self, request: Request) -> Response:
        try:
            return self._handle(request)
        except Exception:
            log.exception("cannot answer a request", path=request.path)
            return text_response(500, "this is a defect in gpu-regime; its log has the details")


def _parse(head: bytes, has_client_certificate: bool) -> tuple[Request | Response, bool]:
    """The request or its refusal, and whether another may follow. None may follow a body."""
    if _is_too_large(head):
        limits = f"{MOST_HEADERS} headers or {LARGEST_HEAD_BYTES >> 10} KiB"
        return text_response(431, f"the request has over {limits}"), False
    http = h11.Connection(h11.SERVER)
    http.receive_data(head)
    event = None
    with contextlib.suppress(h11.RemoteProtocolError):
        event = http.next_event()
        http.next_event()  # the request's end, if it has no body
    if not isinstance(event, h11.Request):
        return text_response(400, "this is not an HTTP request"), False
    headers = {name.decode(): value.decode("latin-1") for name, value in event.headers}
    path = _path(event.target.decode())
    request = Request(event.method.decode(), path, headers, has_client_certificate)
    return request, http.their_state is h11.DONE


def _reply_head(response: Response, more: bool) -> bytes:
    """No part of it comes from the client."""
    headers = response.headers | {
        "Content-Length": str(len(response.body)),
        "Date": format_date_time(time.time()),
        "Cache-Control": "no-store",
        "X-Content-Type-Options": "nosniff",
    }
    if not more:
        headers["Connection"] = "close"
    lines = [f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode()


def _is_too_large(head: bytes) -> bool:
    # The request's own line and the blank one are not headers.
    return len(head) > LARGEST_HEAD_BYTES or head.count(b"\n") > MOST_HEADERS + 2


def _path(target: str) -> str:
    if not target.startswith("/"):  # the absolute form, as sent to a proxy
        with contextlib.suppress(ValueError):
            target = urlsplit(target).path
    return unquote(target.partition("?")[0])
