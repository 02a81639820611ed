"""The one sentence that says why a label was given. It quotes only what was measured."""

from gpu_regime.core.profile.records import Label
from gpu_regime.core.quantities import percent
from gpu_regime.core.regime.evidence import with_shares_times
from gpu_regime.core.regime.links import BusyLink, busy_link
from gpu_regime.core.regime.power import FULL_CLOCK_RATIO
from gpu_regime.core.regime.records import Evidence, LatencyCause, Regime, Source
from gpu_regime.core.regime.rule import (
    GAPLESS_BUSY_RATIO,
    LOW_RATIO,
    WORKING_BUSY_RATIO,
    gap_ratio,
    is_inferred,
    is_mostly_video,
    is_rest_in_doubt,
)

# Smaller shares of pauses or waits are not worth a clause.
_LEAST_SHARE_TOLD = 0.02


def reason_for(label: Label, judged: Evidence) -> str:
    fill = judged.fill_ratio or 1.0
    measured = judged if fill == 1 else with_shares_times(judged, fill)
    video = judged.video_ratio or 0.0
    if label.regime is Regime.UNKNOWN and is_mostly_video(judged):
        seen = f"The video engines are {video:.0%} busy while {_activity(measured)}"
        return f"{seen}, and video work is not judged."
    clauses = [_main_clause(label, judged, measured)]
    if fill < 1 - _LEAST_SHARE_TOLD:
        clauses.append("the figures include pauses between requests, and the label does not")
    waiting = judged.waiting_ratio or 0.0
    if waiting >= _LEAST_SHARE_TOLD and not judged.starved:
        clauses.append(f"it works in bursts, with {waiting:.0%} spent waiting between them")
    elif label.below_roof and gap_ratio(judged):
        clauses.append(_activity(measured))
    if label.cause is LatencyCause.GAPS and (link := busy_link(judged)):
        clauses.append(_carries(link))
    if video >= WORKING_BUSY_RATIO:
        clauses.append(f"the video engines are {video:.0%} busy")
    return "; ".join(clauses) + "."


def _main_clause(label: Label, judged: Evidence, measured: Evidence) -> str:
    regime = label.regime
    if label.cause is not None:
        seen, likely = _CAUSES[label.cause]
        if judged.starved:
            likely = "waits for input data or other host work"
        if label.cause in (LatencyCause.GAPS, LatencyCause.FEW_SMS):
            likely += ", or light traffic" * _may_be_pauses(judged)
        elif label.cause is LatencyCause.COMMUNICATION and not judged.nvlink_rate:
            likely += ", unless it copies both to and from the host"
        return f"{seen(measured)}, with {_axes(measured)}: likely {likely}"
    if regime is Regime.COMPUTE and is_inferred(judged):
        return _inferred_compute(measured)
    if regime in (Regime.COMPUTE, Regime.MEMORY):
        return _bound(regime, measured, label.below_roof)
    if regime is Regime.BALANCED:
        return f"Arithmetic and memory are both well used, with {_axes(measured)}"
    if regime is Regime.IDLE:
        return f"No work to judge: {_activity(measured)}"
    return _unknown(measured)


def _may_be_pauses(evidence: Evidence) -> bool:
    """Whether the work would be at a limit if it filled the time, and nothing says it should."""
    running = evidence.busy_ratio or evidence.sm_active_ratio
    if evidence.in_flight or not running or running >= GAPLESS_BUSY_RATIO:
        return False
    dram = evidence.dram_ratio
    return dram is None or max(evidence.compute_ratio or 0.0, dram) >= LOW_RATIO * running


def _gaps(evidence: Evidence) -> str:
    if evidence.busy_ratio is None:
        return "The GPU mostly waits between bursts of work"
    waiting = " although requests are in flight" if evidence.in_flight else ""
    return (
        f"Kernels run only {evidence.busy_ratio:.0%} of the time{waiting}"
        + ", in bursts" * evidence.starved
    )


def _few_sms(evidence: Evidence) -> str:
    if evidence.sm_active_ratio is not None:
        return f"SMs are only {percent(evidence.sm_active_ratio)} active"
    if evidence.busy_ratio is None:
        return "Neither roof is near"
    return _kernels(evidence)


def _stalls(evidence: Evidence) -> str:
    return f"SMs are {evidence.sm_active_ratio:.0%} active but mostly waiting"


def _traffic(evidence: Evidence) -> str:
    link = busy_link(evidence)
    assert link is not None
    return f"{_few_sms(evidence)} while {_carries(link)}"


def _carries(link: BusyLink) -> str:
    return f"{link.link} carries {link.rate / 1e9:.3g} GB/s"


_CAUSES = {
    LatencyCause.GAPS: (_gaps, "host or launch overhead"),
    LatencyCause.FEW_SMS: (_few_sms, "small kernels or waits on the host or other GPUs"),
    LatencyCause.STALLS: (_stalls, "dependencies or on-chip memory"),
    LatencyCause.COMMUNICATION: (_traffic, "communication with other GPUs"),
    LatencyCause.TRANSFERS: (_traffic, "transfers to or from the host or the network"),
}


def _unknown(evidence: Evidence) -> str:
    if evidence.may_be_capped:
        return (
            f"DCGM says that {_activity(evidence)}, but it can understate every figure of a MIG "
            "instance that has a smaller one beside it"
        )
    if is_rest_in_doubt(evidence):
        link = busy_link(evidence)
        sign = _carries(link) if link else "its counters show activity"
        if evidence.draws_working_power:
            watts = evidence.power_watts
            sign = f"it draws {watts:.0f} W" if watts else "its GPU draws the power of one at work"
        return f"It is not idle, since {sign}, but no label fits while {_activity(evidence)}"
    if evidence.dram_ratio is None:
        return f"DRAM activity is not reported, and it is not enough that {_activity(evidence)}"
    other = "latency" if evidence.dram_ratio < LOW_RATIO else "memory"
    return (
        f"{_kernels(evidence)}, with {_axes(evidence)}: either compute or "
        f"{other} is the limit, and "
        "dcgm-exporter's SM and pipe activity or a profiler would tell which"
    )


def _kernels(evidence: Evidence) -> str:
    if evidence.busy_ratio is None:
        return f"Busy time is not reported{_power(evidence) * evidence.draws_working_power}"
    return f"Kernels run {evidence.busy_ratio:.0%} of the time{_power(evidence)}"


def _bound(regime: Regime, evidence: Evidence, below_roof: bool) -> str:
    limit = "Arithmetic" if regime is Regime.COMPUTE else "Memory bandwidth"
    strength = "the nearer limit, but below the roof" if below_roof else "the limit"
    return f"{limit} is {strength}, with {_axes(evidence)}"


def _inferred_compute(evidence: Evidence) -> str:
    if evidence.sm_active_ratio is not None:
        seen = f"SMs are {evidence.sm_active_ratio:.0%} active"
    else:
        seen = _kernels(evidence)
    pipe = "" if evidence.compute_ratio is None else " in a pipe that is not measured"
    return f"{seen}, with {_axes(evidence)}: likely arithmetic{pipe}"


def _axes(evidence: Evidence) -> str:
    if evidence.dram_ratio is None:
        dram = "DRAM not measured"
    else:
        about = "about " if evidence.source is Source.NVML else ""
        dram = f"DRAM at {about}{evidence.dram_ratio:.0%} of peak"
    if evidence.compute_ratio is None:
        return f"{dram} and no pipe measured"
    pipe = "the busiest pipe" if evidence.all_pipes_measured else "the busiest measured pipe"
    return f"{dram} and {pipe} at {evidence.compute_ratio:.0%}"


def _activity(evidence: Evidence) -> str:
    if evidence.busy_ratio is not None:
        return f"kernels run {evidence.busy_ratio:.0%} of the time"
    if evidence.sm_active_ratio is not None:
        return f"SMs are {percent(evidence.sm_active_ratio)} active"
    highest = max(evidence.dram_ratio or 0.0, evidence.compute_ratio or 0.0)
    return f"the busiest counter reads {percent(highest)}"


def _power(evidence: Evidence) -> str:
    clock = " and a throttled clock" if evidence.throttled else ""
    if (ratio := evidence.clock_ratio) and ratio < FULL_CLOCK_RATIO:
        clock = f" and {ratio:.0%} of the highest clock"
    if evidence.power_ratio is not None:
        return f" at {evidence.power_ratio:.0%} of the power limit{clock}"
    if evidence.power_watts is not None:
        return f" at {evidence.power_watts:.0f} W (limit unknown){clock}"
    return f" at an unknown power{clock}"
