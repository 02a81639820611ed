"""The node's routes. Each reads the latest report, and none touches the driver."""

from collections.abc import Callable
from functools import partial

from aiohttp.web_response import Response

from gpu_regime.server import page
from gpu_regime.server.metrics.collector import families
from gpu_regime.server.node_report import NodeReport
from gpu_regime.server.web import api
from gpu_regime.server.web.responses import Pages, Route, text_response


def node_routes(report: Callable[[], NodeReport]) -> dict[str, Route]:
    pages = Pages(report)
    return {
        **{path: pages.route(partial(_page_file, path), page.HEADERS) for path in page.PATHS},
        "/metrics": pages.metrics_route(families),
        "/healthz": lambda _: _health(report()),
        "/readyz": lambda _: _readiness(report()),
        "/api/v1/gpus": pages.route(lambda latest: (api.render(latest), "application/json")),
    }


def _page_file(path: str, _report: NodeReport) -> tuple[bytes, str]:
    return page.read(path)


def _health(report: NodeReport) -> Response:
    return text_response(503, report.unhealthy) if report.unhealthy else text_response(200, "ok")


def _readiness(report: NodeReport) -> Response:
    snapshot = report.snapshot
    # Planned driver work must not hold up a rollout, nor take the pod out of a Service.
    if snapshot.driver_work or any(gpu.up for gpu in snapshot.gpus):
        return text_response(200, "ready")
    return text_response(503, snapshot.source_faults.get("nvml") or "no GPU has answered")
