"""Replies with safe headers, and pages that are rendered once for all who ask."""

import gzip
import re
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeAlias, TypeVar

from aiohttp.web_request import BaseRequest
from aiohttp.web_response import Response
from prometheus_client import Metric

from gpu_regime.server.metrics import exposition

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


def text_response(status: int, line: str, **headers: str) -> Response:
    body = f"{line}\n".encode(errors="replace")
    headers |= _SAFE_HEADERS | {"Content-Type": "text/plain; charset=utf-8"}
    return Response(status=status, body=body, headers=headers)


class Pages(Generic[_State]):
    """Pages of a state that changes. All who ask for one page share the work and the memory."""

    def __init__(self, current: Callable[[], _State]) -> None:
        self._current = current
        self._built: dict[Hashable, tuple[bytes, dict[str, str]]] = {}
        self._built_from: _State | None = None
        self._built_at = 0.0

    def route(
        self,
        render: Callable[[_State], tuple[bytes, str]],
        headers: Mapping[str, str] | None = None,
    ) -> Route:
        """`render` gives the body and its content type."""
        return lambda request: self._respond(request, render, None, headers or {})

    def metrics_route(self, families: Callable[[_State], Iterable[Metric]]) -> Route:
        """These metrics and the process's own, in the format that the scraper asks for."""

        def respond(request: BaseRequest) -> Response:
            form = exposition.content_type_for(request.headers.get("Accept", ""))

            def render(state: _State) -> tuple[bytes, str]:
                return exposition.write([*families(state), *exposition.process()], form), form

            return self._respond(request, render, form, {})

        return respond

    def _respond(
        self,
        request: BaseRequest,
        render: Callable[[_State], tuple[bytes, str]],
        form: str | None,
        more_headers: Mapping[str, str],
    ) -> Response:
        state, now = self._current(), time.monotonic()
        if now - self._built_at > _REUSE_SECONDS or state != self._built_from:
            self._built, self._built_from, self._built_at = {}, state, now
        zipped = bool(_ACCEPTS_GZIP.search(request.headers.get("Accept-Encoding", "")))
        key = (request.path, form, zipped)
        if key not in self._built:
            body, content_type = render(state)
            headers = {"Content-Type": content_type, "Vary": "Accept, Accept-Encoding"}
            if zipped:
                body, headers["Content-Encoding"] = gzip.compress(body, _GZIP_LEVEL), "gzip"
            self._built[key] = body, {**_SAFE_HEADERS, **headers, **more_headers}
        body, headers = self._built[key]
        return Response(body=body, headers=headers)
