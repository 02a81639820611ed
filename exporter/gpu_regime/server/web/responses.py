"""Replies with safe headers, and pages that are rendered once for all who ask."""

import gzip
import re
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeAlias, TypeVar

from aiohttp.web_request import BaseRequest
from aiohttp.web_response import Response
from prometheus_client import ProcessCollector

from gpu_regime.server.metrics.exposition import (
    OPENMETRICS,
    PLAIN_TEXT,
    Family,
    content_type_for,
    write,
)

Route: TypeAlias = Callable[[BaseRequest], Response]
_State = TypeVar("_State")

_SAFE_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Server": "gpu-regime",
}
# The fastest level already makes a page of metrics a tenth of its size.
_GZIP_LEVEL = 1
_ACCEPTS_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(?:\.0*)?\s*(?:,|$))", re.IGNORECASE)
# The process_* metrics are not part of the state, and get no older than this.
_REUSE_SECONDS = 1.0
_process = ProcessCollector(registry=None)


def text_response(status: int, line: str, **headers: str) -> Response:
    body = f"{line}\n".encode(errors="replace")
    headers |= _SAFE_HEADERS | {"Content-Type": "text/plain; charset=utf-8"}
    return Response(status=status, body=body, headers=headers)


class Pages(Generic[_State]):
    """Pages of a state that changes. All who ask for one page share the work and the memory."""

    def __init__(self, current: Callable[[], _State]) -> None:
        self._current = current
        self._built: dict[Hashable, bytes] = {}
        self._built_from: _State | None = None
        self._built_at = 0.0

    def route(self, render: Callable[[_State], bytes], content_type: str, **headers: str) -> Route:
        headers |= _SAFE_HEADERS | {"Content-Type": content_type, "Vary": "Accept, Accept-Encoding"}

        def respond(request: BaseRequest) -> Response:
            state, now = self._current(), time.monotonic()
            if now - self._built_at > _REUSE_SECONDS or state != self._built_from:
                self._built, self._built_from, self._built_at = {}, state, now
            zipped = bool(_ACCEPTS_GZIP.search(request.headers.get("Accept-Encoding", "")))
            if (render, zipped) not in self._built:
                body = render(state)
                self._built[render, zipped] = gzip.compress(body, _GZIP_LEVEL) if zipped else body
            encoding = {"Content-Encoding": "gzip"} if zipped else {}
            return Response(body=self._built[render, zipped], headers=headers | encoding)

        return respond

    def metrics_route(self, families: Callable[[_State], Iterable[Family]]) -> Route:
        """These metrics and the process's own, in the format that the scraper asks for."""

        def written_as(form: str) -> Route:
            return self.route(lambda state: write(families(state), form, _process), form)

        routes = {form: written_as(form) for form in (OPENMETRICS, PLAIN_TEXT)}
        return lambda request: routes[content_type_for(request.headers.get("Accept", ""))](request)
