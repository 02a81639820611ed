"""From figures to a label. `classify` is the rule; `decide` applies it to what was measured."""

from gpu_regime.core.regime.links import busy_link
from gpu_regime.core.regime.power import (
    AT_POWER_LIMIT_RATIO,
    looks_like_arithmetic,
    rules_out_arithmetic,
)
from gpu_regime.core.regime.records import Evidence, Regime

# The corners of the classic rule for Nsight Compute's two throughput figures.
ROOF_RATIO = 0.70  # one axis over this and the other low: bound by that axis
BALANCED_RATIO = 0.60  # both over this: balanced
LOW_RATIO = 0.40  # both under this: latency

# Hysteresis: outside the corners, figures must pass a threshold by this much to end a label.
# Ten-second means of steady serving and training move by two or three points.
HOLD_RATIO = 0.03

# Loading a model, a desktop or a health probe keeps a GPU a few percent busy; a loop of tiny
# kernels keeps it 27% busy or more.
WORKING_BUSY_RATIO = 0.10
# Just under one SM of the 192 that the largest GPUs have, for sources with no busy time.
WORKING_SM_RATIO = 0.004
# Work that is queued ahead of the GPU keeps it at least 86% busy, even in decode.
GAPLESS_BUSY_RATIO = 0.80
# Waits that take more of the time than this are what limits the GPU.
STARVED_RATIO = 0.5

# With pipes unmeasured, SMs this active while DRAM is quiet are taken to be doing arithmetic.
FULL_SM_RATIO = 0.80
# SMs that are half active count as arithmetic too, if the GPU is at its power limit.
HALF_SM_RATIO = 0.50
# On plain NVML, an estimate under this does not show that memory is the limit: four such workloads
# of four sped up with the SM clock.
CLEARLY_MEMORY_RATIO = 0.50


def classify(compute_ratio: float, dram_ratio: float) -> Regime:
    """The four corners, and between them the larger axis."""
    if compute_ratio < LOW_RATIO and dram_ratio < LOW_RATIO:
        return Regime.LATENCY
    if compute_ratio > BALANCED_RATIO and dram_ratio > BALANCED_RATIO:
        return Regime.BALANCED
    return Regime.COMPUTE if compute_ratio > dram_ratio else Regime.MEMORY


def in_corner(compute_ratio: float, dram_ratio: float) -> bool:
    """Whether the classic rule has an answer of its own here."""
    low, high = sorted((compute_ratio, dram_ratio))
    return high < LOW_RATIO or low > BALANCED_RATIO or (high > ROOF_RATIO and low < LOW_RATIO)


def decide(evidence: Evidence, held: Regime | None = None) -> Regime:
    """The label for a GPU at work. `held`, the label it has now, wins the near misses."""
    compute, dram = evidence.compute_ratio, evidence.dram_ratio
    if evidence.starved:
        return Regime.LATENCY
    if evidence.may_be_capped or (evidence.video_ratio and is_mostly_video(evidence)):
        return Regime.UNKNOWN
    if (evidence.busy_ratio or 0.0) < GAPLESS_BUSY_RATIO and _mostly_waits(evidence, held):
        return Regime.LATENCY
    if dram is None:
        return _without_dram(evidence)
    regime = classify(compute or 0.0, dram)
    if regime is not held and _near_miss(held, compute or 0.0, dram):
        regime = held or regime
    if evidence.all_pipes_measured or regime in (Regime.COMPUTE, Regime.BALANCED):
        return regime

    slack = HOLD_RATIO if held is Regime.COMPUTE else 0.0
    sm_active = evidence.sm_active_ratio
    if sm_active is not None:
        at_limit = (evidence.power_ratio or 0.0) >= AT_POWER_LIMIT_RATIO - slack
        full = HALF_SM_RATIO if at_limit else FULL_SM_RATIO
        return Regime.COMPUTE if sm_active > full - slack and dram < LOW_RATIO + slack else regime
    if regime is Regime.LATENCY and evidence.busy_ratio is None and evidence.draws_working_power:
        return Regime.UNKNOWN  # a pipe that is not measured may be what draws the power
    highest_dram = CLEARLY_MEMORY_RATIO if compute is None else LOW_RATIO
    if dram < highest_dram + slack and looks_like_arithmetic(evidence, dram, slack):
        return Regime.COMPUTE
    return Regime.UNKNOWN if compute is None and _is_unclear(evidence, regime, held) else regime


def runs_kernels(evidence: Evidence) -> bool | None:
    """Whether kernels ran for long enough to judge. None when the evidence cannot tell."""
    busy, sm_active = evidence.busy_ratio, evidence.sm_active_ratio
    if busy is not None:
        # On the parent of MIG instances DCGM's busy time stays 0 while SMs are active.
        return busy >= WORKING_BUSY_RATIO or (sm_active or 0.0) >= WORKING_BUSY_RATIO
    if sm_active is not None:
        return sm_active >= WORKING_SM_RATIO
    if max(evidence.dram_ratio or 0.0, evidence.compute_ratio or 0.0) >= WORKING_BUSY_RATIO:
        return True
    # All work uses DRAM, but one quiet pipe says nothing of the others.
    return None if evidence.dram_ratio is None else False


def is_rest_in_doubt(evidence: Evidence) -> bool:
    """Whether no kernels show, although power or another counter says that the GPU works."""
    says_otherwise = evidence.draws_working_power or evidence.counters_show_work
    return (says_otherwise or evidence.may_be_capped) and not runs_kernels(evidence)


def gap_ratio(evidence: Evidence) -> float | None:
    """The time with no kernel running, where it is more than queued work would leave."""
    busy = evidence.busy_ratio
    if busy is None or busy >= GAPLESS_BUSY_RATIO:
        return None
    # Nothing is active for longer than kernels run, unless the figures are of different times.
    shares = (evidence.sm_active_ratio, evidence.compute_ratio, evidence.dram_ratio)
    return None if max(each or 0.0 for each in shares) > busy + HOLD_RATIO else 1 - busy


def is_inferred(evidence: Evidence) -> bool:
    """Whether a compute label comes from something other than a pipe's own figure."""
    return (evidence.compute_ratio or 0.0) < LOW_RATIO - 2 * HOLD_RATIO


def is_mostly_video(evidence: Evidence) -> bool:
    """A transcoder runs a few kernels too, to scale and convert, and they wait for its frames."""
    video = evidence.video_ratio or 0.0
    if video < WORKING_BUSY_RATIO or evidence.in_flight:
        return False
    if max(evidence.compute_ratio or 0.0, evidence.dram_ratio or 0.0) < LOW_RATIO:
        busy = evidence.busy_ratio
        if busy is not None and busy < min(video, GAPLESS_BUSY_RATIO):
            return True
    return not runs_kernels(evidence)


def _mostly_waits(evidence: Evidence, held: Regime | None) -> bool:
    """A mean over bursts and waits, such as DCGM's over 30 s, can leave an axis just over 40%."""
    slack = HOLD_RATIO if held is Regime.LATENCY else 0.0
    return (gap_ratio(evidence) or 0.0) > STARVED_RATIO - slack


def _is_unclear(evidence: Evidence, regime: Regime, held: Regime | None) -> bool:
    """With nothing known of the SMs, whether arithmetic could be the limit all the same."""
    slack = 0.0  # in favour of the label that is held
    if held in (regime, Regime.UNKNOWN):
        slack = HOLD_RATIO if held is regime else -HOLD_RATIO
    busy = evidence.busy_ratio
    if busy is not None and busy < GAPLESS_BUSY_RATIO + slack:
        return False
    if regime is Regime.MEMORY:
        # An engine's steps do read their weights from memory, however small the model.
        below_roof = (evidence.dram_ratio or 0.0) < CLEARLY_MEMORY_RATIO - slack
        return (below_roof or evidence.may_be_dgemm) and not evidence.in_flight
    return busy_link(evidence) is None and not rules_out_arithmetic(evidence, slack)


def _near_miss(held: Regime | None, compute: float, dram: float) -> bool:
    if held is Regime.LATENCY:
        near = max(compute, dram) < LOW_RATIO + HOLD_RATIO
    elif held is Regime.BALANCED:
        near = min(compute, dram) > BALANCED_RATIO - HOLD_RATIO
    else:
        near = held in (Regime.COMPUTE, Regime.MEMORY) and abs(compute - dram) < 2 * HOLD_RATIO
    return near and not in_corner(compute, dram)


def _without_dram(evidence: Evidence) -> Regime:
    if (evidence.compute_ratio or 0.0) > LOW_RATIO:
        return Regime.COMPUTE
    # Neither axis can be high while the SMs mostly have nothing to run.
    active = evidence.busy_ratio if evidence.sm_active_ratio is None else evidence.sm_active_ratio
    return Regime.LATENCY if active is not None and active < LOW_RATIO else Regime.UNKNOWN
