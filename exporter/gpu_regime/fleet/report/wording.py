"""The figures and sentences that the terminal and the HTML file share."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime

from gpu_regime.core.quantities import ABSENT, percent
from gpu_regime.core.regime.records import Confidence, LatencyCause, Regime
from gpu_regime.core.time_units import DAY, HOUR, MINUTE
from gpu_regime.fleet.history.records import EARLIEST_DATE
from gpu_regime.fleet.report.records import FleetReport, LogRow, WorkloadRow

RECLAIMABLE = (
    "Reclaimable hours are those held and idle, plus the time with no kernel running in hours that "
    "have gaps or recurring waits. Spare hours are those of replicas that the traffic did not "
    "need. No hour is both, and both are upper bounds."
)
_MOSTLY_COVERED = 0.97
_SPANS = {"d": DAY, "h": HOUR, "min": MINUTE, "s": 1}
_COUNTS = {"G": 1e9, "M": 1e6, "k": 1e3, "": 1}


def amount(value: float | None) -> str:
    """Hours, money or energy: whole numbers when large, and two significant digits when small."""
    if value is None:
        return ABSENT
    if value <= 0 or value >= 9.95:
        return f"{value:,.0f}"
    return f"{value:.{min(1 - math.floor(math.log10(value)), 5)}f}"


def money(value: float | None, report: FleetReport) -> str:
    return ABSENT if value is None else _in_currency(amount(value), report)


def price(per_hour: float, report: FleetReport) -> str:
    """As it was given, and not rounded."""
    return _in_currency(f"{per_hour:,.6f}".rstrip("0").ljust(len(f"{per_hour:,.2f}"), "0"), report)


def _in_currency(figure: str, report: FleetReport) -> str:
    currency = report.currency or ""
    return f"{figure} {currency}" if currency.isalpha() else f"{currency}{figure}"


def count(value: float | None) -> str:
    if value is None:
        return ABSENT
    unit = next((unit for unit, size in _COUNTS.items() if value >= size), "")
    return amount(value / _COUNTS[unit]) + unit


def milliseconds(seconds: float | None) -> str:
    return ABSENT if seconds is None else f"{seconds * 1000:,.1f}"


def span(seconds: float) -> str:
    unit = next((unit for unit, size in _SPANS.items() if seconds >= 1.99 * size), "s")
    return f"{round(seconds / _SPANS[unit], 1):g} {unit}"


def moment(at: float, pattern: str = "%Y-%m-%d %H:%M") -> str:
    return datetime.fromtimestamp(at, UTC).strftime(pattern) if at >= EARLIEST_DATE else span(at)


def time_range(report: FleetReport | LogRow) -> str:
    seconds = report.end - report.start
    length = span(seconds)
    if isinstance(report, LogRow):
        logs: Sequence[LogRow] = [report]
    else:
        logs = report.logs
        if report.covered_seconds < _MOSTLY_COVERED * seconds:
            length = f"{span(report.covered_seconds)} of data in {length}"
    if logs and all(each.snapshot for each in logs):
        length = "one reading" if len(logs) == 1 else "one reading each"
        if report.start >= EARLIEST_DATE and moment(report.start) == moment(logs[-1].start):
            return f"{moment(report.start)} UTC ({length})"
    if report.start < EARLIEST_DATE:
        return length if len(logs) < 2 else "no dates"
    undated = sum(not each.dated for each in logs)
    others = f", and {undated} with no dates" if undated else ""
    return f"{moment(report.start)} to {moment(report.end)} UTC ({length}){others}"


def cause_name(cause: LatencyCause) -> str:
    return "few SMs" if cause is LatencyCause.FEW_SMS else str(cause)


def label(row: WorkloadRow) -> str:
    """A question mark stands for low confidence."""
    is_doubted = row.confidence is Confidence.LOW and row.regime is not Regime.UNKNOWN
    cause = f": {cause_name(row.cause)}" if row.cause else ""
    return f"{row.regime}{cause}{'?' * is_doubted}"


def share(hours: float | None, report: FleetReport) -> str:
    return percent(hours / report.gpu_hours if report.gpu_hours and hours is not None else None)


def sampling(report: FleetReport) -> str | None:
    errors = [row.sampling_error_ratio for row in report.workloads if row.sampling_error_ratio]
    if report.step_seconds is None or not errors:
        return None
    least, most = (f"{100 * each:.0f}" for each in (max(min(errors), 0.01), max(*errors, 0.01)))
    brief = "" if most == least else f", or {most} for the briefest workload"
    return (
        f"One point was read every {span(report.step_seconds)}, so a regime's share may be off by "
        f"{least} points{brief}."
    )
