"""The one thing to try first for a workload."""

import math

from gpu_regime.collectors.engines.tips import for_serving, with_flags
from gpu_regime.core.advice.by_regime import ADVICE, advise
from gpu_regime.core.advice.guidance import gains_to_offer
from gpu_regime.core.profile import totals as read
from gpu_regime.core.roofline.gains import advice_with_gains
from gpu_regime.core.roofline.step import decode_floor
from gpu_regime.fleet.curve.baseline import LEAST_BASELINE_SECONDS
from gpu_regime.fleet.curve.records import Ending, Slowdown
from gpu_regime.fleet.report.records import WorkloadRow
from gpu_regime.fleet.report.workload import WorkloadHistory
from gpu_regime.fleet.report.workload_view import Workload

# Holding GPUs idle or spare for less of the time than this is ordinary: restarts, lulls, reserve.
_WORTH_ACTING_SHARE = 0.2


def first_step(work: WorkloadHistory, row: WorkloadRow) -> str | None:
    """What users suffer from comes first, then what is wasted, then what could be faster."""
    action = Workload(row.assessments, row).action
    # The regime's advice says more about gaps than the action does.
    if action and action.kind != "gaps" and action.share > _WORTH_ACTING_SHARE:
        return _for_users(work) or f"{action.text}. {action.why}"
    return _for_users(work) or _for_speed(work, row)


def _for_users(work: WorkloadHistory) -> str | None:
    if unfixed := [each for _, found in work.assessments for each in found.unfixed]:
        slowdown = unfixed[-1]
        if not (slowdown.after_rollout and (good := _last_good_revision(work, slowdown))):
            return slowdown.first_step
        check = slowdown.judgement.first_step
        return f"Revision {slowdown.revision} is slower: roll back to {good}. {check}"
    for _, assessment in work.assessments:
        for replica in assessment.slow_replicas:
            return f"{replica.name}: {replica.first_step}"
        if assessment.saturation:
            return assessment.saturation.first_step
    return None


def _last_good_revision(work: WorkloadHistory, slowdown: Slowdown) -> str | None:
    """One that served only briefly, or never, may be as slow or broken, although it never paged."""
    slowdowns = (each for _, found in work.assessments for each in found.slowdowns)
    slow = {each.revision for each in slowdowns if each.ending is not Ending.FIXED}
    served: dict[str, list[float]] = {}
    for replica in work.replicas:
        load = replica.load.between(-math.inf, slowdown.paged_at)
        ends = load.end[load.tokens_per_second > 0]
        if replica.revision and replica.revision not in slow and len(ends):
            served.setdefault(replica.revision, []).extend((ends[0], ends[-1]))

    def proof(revision: str) -> tuple[float, float]:
        first, last = min(served[revision]), max(served[revision])
        return min(last - first, LEAST_BASELINE_SECONDS), last

    return max(served, key=proof, default=None)


def _for_speed(work: WorkloadHistory, row: WorkloadRow) -> str | None:
    advice = advise(work.verdict, throttled=read.was_held_back(work.sums))
    if advice is None or advice.id == "balanced":
        return None
    if not work.engine:
        # Points that are far apart do not show whether the gaps are long or short.
        if advice.id == "latency_gaps":
            return "Find what its GPUs wait for between kernels: input data, requests or the host."
        return f"{advice.helps[0]}."
    # Moving fewer bytes would lower dram% further, so it is no answer to a low one.
    low = (row.decode_dram_active_ratio or 1) < work.threshold
    advice = for_serving(ADVICE["memory_below_roof"] if advice.id == "memory" and low else advice)
    general = with_flags(advice, work.engine).helps[0]
    if (step := work.mean_step) is None:
        return f"{general}."
    offered = gains_to_offer(row.gains, dram_is_low=low)
    advice = advice_with_gains(advice, offered, decode_floor(step.deployment).regime)
    first = next(iter(with_flags(advice, work.engine).helps), None)
    # That gain says how much there is to win, and the general advice says how.
    if any(gain.id == "overhead" and gain.line == first for gain in offered):
        return f"{general}. {first}."
    return first and f"{first}."
