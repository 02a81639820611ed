"""The one thing to try first for a workload."""

from gpu_regime.core.advice.by_regime import ADVICE, advise
from gpu_regime.core.advice.for_engines import for_serving, with_flags
from gpu_regime.core.advice.guidance import gains_to_offer
from gpu_regime.core.profile import totals as read
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.roofline.gains import advice_with_gains, gains
from gpu_regime.core.roofline.step import decode_floor
from gpu_regime.fleet.report.alerts import THRESHOLD_RATIO, Slower
from gpu_regime.fleet.report.known_models import MeanStep
from gpu_regime.fleet.report.workload import WorkloadHistory

# Holding GPUs idle for less of the time than this is ordinary: restarts, checkpoints, lulls.
_IDLE_WORTH_ACTING_SHARE = 0.2


def first_step(work: WorkloadHistory, slower: list[Slower], step: MeanStep | None) -> str | None:
    if current := [each for each in slower if each.is_current]:
        return f"Find what changed since revision {current[-1].before}, or roll back to it."
    idle, gaps = work.seconds[Regime.IDLE], read.gap_seconds(work.sums)
    if idle > max(_IDLE_WORTH_ACTING_SHARE * work.gpu_seconds, gaps):
        action = "Scale it down when there is no traffic" if work.engine else "Release idle GPUs"
        return f"{action}: they do nothing {idle / work.gpu_seconds:.0%} of the time."

    advice = advise(work.verdict, throttled=read.was_held_back(work.sums))
    if advice is None or advice.id == "balanced":
        return None
    if not work.engine:
        # Points that are far apart do not show whether the gaps are long or short.
        if advice.id == "latency_gaps":
            return "Find what its GPUs wait for between kernels: input data, requests or the host."
        return f"{advice.helps[0]}."
    # Moving fewer bytes would lower dram% further, so it is no answer to a low one.
    low = (read.decode_dram_ratio(work.sums) or 1) < THRESHOLD_RATIO
    advice = for_serving(ADVICE["memory_below_roof"] if advice.id == "memory" and low else advice)
    general = with_flags(advice, work.engine).helps[0]
    if step is None:
        return f"{general}."
    offered = gains_to_offer(gains(*step), dram_is_low=low)
    advice = advice_with_gains(advice, offered, decode_floor(step.deployment).regime)
    first = next(iter(with_flags(advice, work.engine).helps), None)
    # That gain says how much there is to win, and the general advice says how.
    if any(gain.id == "overhead" and gain.line == first for gain in offered):
        return f"{general}. {first}."
    return first and f"{first}."
