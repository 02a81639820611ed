"""The routes. Each reads the latest report, and none touches the driver or changes anything."""

import gzip
import re
import time
from collections.abc import Callable, Hashable

from prometheus_client import ProcessCollector

from gpu_regime.server import page
from gpu_regime.server.metrics import collector as exposition
from gpu_regime.server.node_report import NodeReport
from gpu_regime.server.web import api
from gpu_regime.server.web.connection import Handler, Request, Response, text_response

# Open to the kubelet, which has no client certificate.
_PROBES = ("/healthz", "/readyz")
# The fastest level already makes a page of metrics a tenth of its size.
_GZIP_LEVEL = 1
_ACCEPTS_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(?:\.0*)?\s*(?:,|$))", re.IGNORECASE)
# The process_* metrics are not part of the report, and get no older than this.
_REUSE_SECONDS = 1.0


class Routes:
    def __init__(self, report: Callable[[], NodeReport], *, needs_client_certificate: bool) -> None:
        self._report = report
        self._needs_client_certificate = needs_client_certificate
        self._process = ProcessCollector(registry=None)
        self._built: dict[Hashable, Response] = {}
        self._built_from: NodeReport | None = None
        self._built_at = 0.0
        self._routes: dict[str, Handler] = {
            "/": self._status_page,
            "/metrics": self._metrics,
            "/healthz": self._healthz,
            "/readyz": self._readyz,
            "/api/v1/gpus": self._gpus,
        }

    def handle(self, request: Request) -> Response:
        guarded = self._needs_client_certificate and request.path not in _PROBES
        if guarded and not request.has_client_certificate:
            return text_response(403, "a client certificate is required")
        route = self._status_page if request.path in page.PATHS else self._routes.get(request.path)
        if route is None:
            return text_response(404, f"not found; the routes are {', '.join(self._routes)}")
        if request.method not in ("GET", "HEAD"):
            return text_response(405, "every route is read-only", Allow="GET, HEAD")
        return route(request)

    def _status_page(self, request: Request) -> Response:
        response = self._build(request, lambda _: page.read(request.path))
        return Response(response.status, response.body, response.headers | page.HEADERS)

    def _metrics(self, request: Request) -> Response:
        accept = request.headers.get("accept", "")
        return self._build(
            request,
            lambda report: exposition.render(report, accept, self._process),
            exposition.is_openmetrics(accept),
        )

    def _gpus(self, request: Request) -> Response:
        return self._build(request, lambda report: (api.render(report), "application/json"))

    def _healthz(self, _request: Request) -> Response:
        cause = self._report().unhealthy
        return text_response(503, cause) if cause else text_response(200, "ok")

    def _readyz(self, _request: Request) -> Response:
        snapshot = self._report().snapshot
        # Planned driver work must not hold up a rollout, nor take the pod out of a Service.
        if snapshot.driver_work or any(gpu.up for gpu in snapshot.gpus):
            return text_response(200, "ready")
        return text_response(503, snapshot.source_faults.get("nvml") or "no GPU has answered")

    def _build(
        self,
        request: Request,
        render: Callable[[NodeReport], tuple[bytes, str]],
        form: Hashable = None,
    ) -> Response:
        """Clients that ask for one page of one report share the work, and the page's memory."""
        report, now = self._report(), time.monotonic()
        if now - self._built_at > _REUSE_SECONDS or report != self._built_from:
            self._built, self._built_from, self._built_at = {}, report, now
        zipped = bool(_ACCEPTS_GZIP.search(request.headers.get("accept-encoding", "")))
        key = (request.path, form, zipped)
        if key not in self._built:
            body, content_type = render(report)
            headers = {"Content-Type": content_type, "Vary": "Accept, Accept-Encoding"}
            if zipped:
                body, headers["Content-Encoding"] = gzip.compress(body, _GZIP_LEVEL), "gzip"
            self._built[key] = Response(200, body, headers)
        return self._built[key]
