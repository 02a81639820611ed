"""The figures and sentences that the terminal and the HTML file share."""

import math
from datetime import UTC, datetime

from gpu_regime.core.quantities import MINUTE, duration, span
from gpu_regime.core.regime.records import Confidence, LatencyCause, Regime
from gpu_regime.fleet.curve.records import LIMITS, Capacity, Ending, Slowdown, SlowReplica
from gpu_regime.fleet.history.records import EARLIEST_DATE, Log
from gpu_regime.fleet.report.records import FleetReport, WorkloadRow

_ENDINGS = {
    Ending.FIXED: "was fixed",
    Ending.REMOVED: "stopped serving",
    Ending.EXPIRED: "came to count as normal",
}
_COVERED = 0.97  # a range with data for less of its time than this says how much it has
_GPU_TIMES = (("hours", "h", 1), ("minutes", "min", 60), ("seconds", "s", 3600))


def amount(value: float) -> str:
    """Hours, money or energy: whole numbers when large, and two significant digits when small."""
    if value <= 0 or value >= 9.95:
        return f"{value:,.0f}"
    return f"{value:.{min(1 - math.floor(math.log10(value)), 5)}f}"


def gpu_time(hours: float, *, short: bool = False) -> str:
    """In a short log, hours would all be zeros."""
    fitting = (each for each in _GPU_TIMES if hours * each[2] >= 1)
    name, symbol, per_hour = next(fitting, _GPU_TIMES[-1 if hours else 0])
    return f"{amount(hours * per_hour)} {symbol if short else f'GPU-{name}'}"


def money(value: float, report: FleetReport, *, exact: bool = False) -> str:
    """A price is shown exactly, as it was given."""
    figure, currency = amount(value), report.currency or ""
    if exact:
        figure = f"{value:,.6f}".rstrip("0").ljust(len(f"{value:,.2f}"), "0")
    return f"{figure} {currency}" if currency.isalpha() else f"{currency}{figure}"


def moment(at: float, pattern: str = "%Y-%m-%d %H:%M") -> str:
    """In UTC, or from the start of a log that has no dates."""
    if at >= EARLIEST_DATE:
        return datetime.fromtimestamp(at, UTC).strftime(pattern)
    minutes, seconds = divmod(round(at), MINUTE)
    return f"+{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def brief_moment(at: float, step_seconds: float = MINUTE) -> str:
    """As exact as a time that is known to this step can be."""
    return moment(at, "%b %d %H:%M" + ":%S" * (step_seconds < MINUTE))


def time_range(of: FleetReport | Log) -> str:
    length, logs = span(of.end - of.start), of.logs if isinstance(of, FleetReport) else [of]
    if logs and all(each.snapshot for each in logs):
        length = "one reading" if len(logs) == 1 else "one reading each"
    elif of.covered_seconds < _COVERED * (of.end - of.start):
        length = f"{span(of.covered_seconds)} of data in {length}"
    if of.start < EARLIEST_DATE:
        return length if len(logs) < 2 else "no dates"
    times = " to ".join(dict.fromkeys(map(moment, (of.start, of.end))))
    undated = sum(not each.dated for each in logs)
    return f"{times} UTC ({length})" + f", and {undated} with no dates" * bool(undated)


def cause_name(cause: LatencyCause) -> str:
    return "few SMs" if cause is LatencyCause.FEW_SMS else str(cause)


def label(row: WorkloadRow) -> str:
    """A question mark stands for low confidence."""
    is_doubted = row.confidence is Confidence.LOW and row.regime is not Regime.UNKNOWN
    cause = f": {cause_name(row.cause)}" if row.cause else ""
    return f"{row.regime}{cause}{'?' * is_doubted}"


def capacity(found: Capacity, *, is_slower: bool) -> str:
    low, high = map(amount, found.requests_per_second_range)
    within = f" ({low} to {high})" * (low != high)
    # What a slowed workload needs is the fix, and not more replicas.
    who = "At its present speed, a replica" if is_slower else "A replica"
    peak = "" if is_slower else f"The peak needs {found.replicas_needed_at_peak}. "
    default = ", twice its median, as none is set" * found.target_is_default
    return (
        f"{who} takes {amount(found.requests_per_second)} requests a second{within}, and then "
        f"{LIMITS[found.limit]}. {peak}The target is "
        f"{duration(found.token_time_target_seconds)} a token{default}."
    )


def slowdown(page: Slowdown) -> str:
    when = f"since {moment(page.since)} UTC"
    if page.until and page.ending:
        ending = _ENDINGS[page.ending]
        when = f"from {moment(page.since)} until it {ending} at {moment(page.until)} UTC"
    who = f"Revision {page.revision}" if page.revision else "Slower"
    return f"{who}, {when}: {page.judgement.reason}"


def slow_replica(replica: SlowReplica) -> str:
    where = f"{replica.name} on {replica.node}" if replica.node else replica.name
    return f"{where}, beside its siblings: {replica.judgement.reason}"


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
