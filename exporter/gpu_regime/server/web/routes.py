"""The node's routes. Each reads the latest report, and none touches the driver."""

from collections.abc import Callable
from pathlib import Path

from aiohttp.web_response import Response

from gpu_regime.core.regime.records import REGIME_COLOURS
from gpu_regime.server.metrics.collector import families
from gpu_regime.server.node_report import NodeReport
from gpu_regime.server.web import api
from gpu_regime.server.web.responses import Pages, Route, text_response

_PAGE_FOLDER = Path(__file__).parents[1] / "page"
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    # Trusted types make the browser itself refuse any string that a script would turn into markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'"
}
_PALETTE = "".join(f".{name} {{ --regime: {rgb}; }}\n" for name, rgb in REGIME_COLOURS.items())


def node_routes(report: Callable[[], NodeReport]) -> dict[str, Route]:
    pages = Pages(report)

    def file(path: Path) -> Route:
        """It is read for each request, so that an unvisited daemon holds none."""
        content_type = f"{_TYPES[path.suffix[1:]]}; charset=utf-8"
        return pages.route(lambda _: path.read_bytes(), content_type, **_PAGE_HEADERS)

    parts = [each for kind in ("css", "js", "svg") for each in _PAGE_FOLDER.glob(f"*.{kind}")]
    return {
        "/": file(_PAGE_FOLDER / "index.html"),
        **{f"/page/{each.name}": file(each) for each in parts},
        "/page/palette.css": pages.route(lambda _: _PALETTE.encode(), "text/css", **_PAGE_HEADERS),
        "/metrics": pages.metrics_route(families),
        "/healthz": lambda _: _health(report()),
        "/readyz": lambda _: _readiness(report()),
        "/api/v1/gpus": pages.route(api.render, "application/json"),
    }


def _health(report: NodeReport) -> Response:
    return text_response(503, report.unhealthy) if report.unhealthy else text_response(200, "ok")


def _readiness(report: NodeReport) -> Response:
    snapshot = report.snapshot
    # Planned driver work must not hold up a rollout, nor take the pod out of a Service.
    if snapshot.driver_work or any(gpu.up for gpu in snapshot.gpus):
        return text_response(200, "ready")
    return text_response(503, snapshot.source_faults.get("nvml") or "no GPU has answered")
