"""The views as `gpu-regime fleet` serves them."""

from collections.abc import Mapping
from http import HTTPStatus

from jinja2 import Environment
from msgspec import Struct

from gpu_regime.fleet.curve.load import WorkloadKey
from gpu_regime.fleet.curve.records import Assessment

HEADERS = {"Content-Security-Policy": "default-src 'none'", "Cache-Control": "no-store"}
_PAGE = Environment(autoescape=True).from_string(
    "<!doctype html><title>gpu-regime fleet</title><p>{{ fleet.fault or '' }}<ul>"
    "{% for key in fleet.assessments %}<li>{{ key.namespace }}/{{ key.workload }}{% endfor %}</ul>"
)


class LiveFleet(Struct, frozen=True, kw_only=True):
    """What the service knows after its latest pass."""

    source: str  # for people, and with no secret
    assessments: Mapping[WorkloadKey, Assessment]
    read_at: float | None  # Unix time of the latest pass that succeeded
    fault: str | None = None  # one sentence, if the latest pass failed or was partial
    simulated: bool = False


def live_page(fleet: LiveFleet, query: Mapping[str, str], now: float) -> tuple[HTTPStatus, str]:
    """The fleet view, or the view of the workload that the query names."""
    return HTTPStatus.OK, _PAGE.render(fleet=fleet, query=query, now=now)
