"""The views as one HTML file, with no script and nothing to fetch, so that it survives email."""

from urllib.parse import quote

from gpu_regime.fleet.pages.rendering import render
from gpu_regime.fleet.pages.workload_view import Workload
from gpu_regime.fleet.report.records import FleetReport, WorkloadRow

# Charts make up most of the file. Later workloads have only figures, unless they have a problem.
_MOST_CHARTED = 300


def as_html(report: FleetReport) -> str:
    snapshots = [each for each in report.logs if each.snapshot]
    workloads = [
        Workload(
            row.title,
            _link(row),
            row.assessments,
            row,
            is_snapshot=any(log.start <= row.start and row.end <= log.end for log in snapshots),
        )
        for row in report.workloads
    ]
    return render(
        "report.html",
        workloads,
        report=report,
        by_title={each.title: each for each in workloads},
        is_snapshot=0 < len(snapshots) == len(report.logs),
        is_stale=False,
        most_charted=_MOST_CHARTED,
    )


def _link(row: WorkloadRow) -> str:
    """By name, so that it opens the same workload in next week's report."""
    names = filter(None, (row.cluster, row.namespace, row.workload))
    return "#" + "/".join(quote(each, safe="", errors="backslashreplace") for each in names)
