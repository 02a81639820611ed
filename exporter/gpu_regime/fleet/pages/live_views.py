"""The views as `gpu-regime fleet` serves them.

A page is one reply, and its links hold only a query, so it works behind any path prefix.
"""

import base64
import hashlib
from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import urlencode

from msgspec import Struct

from gpu_regime.core.quantities import title_of
from gpu_regime.fleet.arrays import grouped
from gpu_regime.fleet.curve.load import WorkloadKey
from gpu_regime.fleet.curve.records import Assessment
from gpu_regime.fleet.pages.rendering import SCRIPT, render
from gpu_regime.fleet.report.workload_view import Workload

# The service makes a pass each minute, so by this time two have been missed.
_STALE_AFTER_SECONDS = 180.0
_QUERY_KEYS = ("cluster", "namespace", "workload")
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()

HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'sha256-{_SCRIPT_HASH}'; style-src 'unsafe-inline'; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
}


class LiveFleet(Struct, frozen=True, kw_only=True):
    """What the service knows after its latest pass."""

    source: str  # for people, and with no secret
    assessments: Mapping[WorkloadKey, Assessment] = {}
    read_at: float | None = None  # Unix time of the latest pass that succeeded
    fault: str | None = None  # one sentence, if the latest pass failed or was partial
    simulated: bool = False
    end: float = 0  # of the newest window that it read
    pass_seconds: float | None = None
    config_is_good: bool = True

    @property
    def is_stale(self) -> bool:
        return self.fault is not None or self.read_at is None


def live_page(fleet: LiveFleet, query: Mapping[str, str], now: float) -> tuple[HTTPStatus, str]:
    """The fleet view, or the view of the workload that the query names."""
    is_stale = fleet.is_stale or now - (fleet.read_at or 0) > _STALE_AFTER_SECONDS
    wanted = tuple(query.get(key, "") for key in _QUERY_KEYS)
    curves = grouped(fleet.assessments.items(), lambda pair: tuple(x or "" for x in pair[0][:3]))
    # An alert's link may lack the cluster or the namespace.
    names = [wanted] if wanted in curves else [x for x in curves if _fits(x, wanted)]
    shown = [
        Workload(own, is_stale=is_stale or any(now - x.at > _STALE_AFTER_SECONDS for _, x in own))
        for own in map(curves.__getitem__, names)
    ]
    title = title_of(*wanted) if wanted[-1] else None  # None for the fleet view
    values = {"fleet": fleet, "now": now, "wanted": title, "is_stale": is_stale, "href": _query}
    page = render("live.html", sorted(shown, key=_by_saving), None, **values)
    return HTTPStatus.OK if shown or not title else HTTPStatus.NOT_FOUND, page


def _query(workload: Workload) -> str:
    return "?" + urlencode([x for x in zip(_QUERY_KEYS, workload.name, strict=True) if x[1]])


def _by_saving(workload: Workload) -> tuple[float, int, str]:
    """Replicas decide where the number of GPUs is unknown."""
    surplus = workload.replicas - (workload.replicas_needed_at_peak or workload.replicas)
    return -(workload.spare_gpu_hours or 0.0), -surplus, workload.title


def _fits(name: tuple[str, ...], wanted: tuple[str, ...]) -> bool:
    return all(part in ("", own) for own, part in zip(name, wanted, strict=True))
