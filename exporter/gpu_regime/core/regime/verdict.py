"""Gives a label its cause, and says how far to trust it."""

from gpu_regime.core.profile.records import Label
from gpu_regime.core.regime.links import busy_link
from gpu_regime.core.regime.reason import reason_for
from gpu_regime.core.regime.records import (
    Confidence,
    Evidence,
    LatencyCause,
    Regime,
    Source,
    Verdict,
)
from gpu_regime.core.regime.rule import (
    BALANCED_RATIO,
    FULL_SM_RATIO,
    GAPLESS_BUSY_RATIO,
    HOLD_RATIO,
    LOW_RATIO,
    ROOF_RATIO,
    classify,
    is_inferred,
)

# In bytes a second: a fifth of what PCIe 4.0 carries. Lighter copies do not explain gaps.
GAP_FILLING_RATE = 5e9
# Below the roof, the larger axis is a clear winner when it leads by this much.
CLEAR_LEAD_RATIO = 0.10

_NO_FIGURES = "No utilisation or counters are reported, so there is nothing to judge."
# Why confidence is low.
_NOTHING = "Nothing is measured."
_UNSETTLED = "The work has just begun or changed, and the window does not show it yet."
_ESTIMATED = "The label rests on an estimate, since NVML gives only busy times and power."
_DOUBTFUL = "The sources disagree, or the samples hold pauses as well as work."
_UNMEASURED = "A counter that could change the label is not measured."
_CLOSE = "The figures lie close to the threshold between two regimes."
_PAUSES = "The time between kernels may be light traffic, and only an engine could say."


def label_of(regime: Regime, evidence: Evidence | None, *, settled: bool = True) -> Label:
    """A verdict without its figures and its reason. An unsettled one has low confidence."""
    if evidence is None:
        return Label(Regime.UNKNOWN)
    below_roof = False
    if regime is Regime.MEMORY:
        below_roof = (evidence.dram_ratio or 0.0) <= ROOF_RATIO
    elif regime is Regime.COMPUTE and not is_inferred(evidence):
        below_roof = (evidence.compute_ratio or 0.0) <= ROOF_RATIO
    cause = _cause(evidence) if regime is Regime.LATENCY else None
    sure = settled and _doubt(regime, evidence) is None
    return Label(regime, cause, below_roof, evidence.source, sure)


def explain(regime: Regime, evidence: Evidence | None, *, settled: bool = True) -> Verdict:
    if evidence is None:
        return Verdict(Regime.UNKNOWN, Confidence.LOW, _NO_FIGURES, doubt=_NOTHING)
    label = label_of(regime, evidence, settled=settled)
    return Verdict(
        regime=regime,
        confidence=Confidence.HIGH if label.high_confidence else Confidence.LOW,
        reason=reason_for(label, evidence),
        source=evidence.source,
        cause=label.cause,
        below_roof=label.below_roof,
        compute_ratio=evidence.compute_ratio,
        dram_ratio=evidence.dram_ratio,
        sm_active_ratio=evidence.sm_active_ratio,
        evidence=evidence,
        doubt=None if label.high_confidence else _doubt(regime, evidence) or _UNSETTLED,
    )


def _doubt(regime: Regime, evidence: Evidence) -> str | None:
    """Why the figures do not make the label sure, if they do not."""
    if evidence.source is Source.NVML:
        return _ESTIMATED
    if evidence.doubtful:
        return _DOUBTFUL
    if regime is Regime.IDLE:
        measured = evidence.busy_ratio is not None or evidence.sm_active_ratio is not None
        return None if measured else _UNMEASURED
    compute, dram = evidence.compute_ratio, evidence.dram_ratio
    if compute is None or dram is None:
        return _UNMEASURED
    if classify(compute, dram) is not regime:
        return _CLOSE if evidence.all_pipes_measured else _UNMEASURED
    if regime is Regime.BALANCED:
        return None
    if regime is Regime.COMPUTE:
        return None if compute - dram >= CLEAR_LEAD_RATIO else _CLOSE
    if regime is Regime.MEMORY:
        # At the memory roof, no unmeasured pipe could make memory any less of a limit.
        if dram > ROOF_RATIO and compute < BALANCED_RATIO:
            return None
        if not evidence.all_pipes_measured:
            return _UNMEASURED
        return None if dram - compute >= CLEAR_LEAD_RATIO else _CLOSE
    return _doubt_of_latency(evidence, max(compute, dram))


def _doubt_of_latency(evidence: Evidence, ceiling: float) -> str | None:
    if not (evidence.all_pipes_measured and evidence.source is Source.GPM):
        # No pipe can be busier than the SMs that it is part of.
        if evidence.sm_active_ratio is None or evidence.sm_active_ratio >= LOW_RATIO:
            return _UNMEASURED
        ceiling = max(ceiling, evidence.sm_active_ratio)
    # Efficient kernels with time between them may be light traffic; only the engine can say.
    running = 1.0 if evidence.in_flight or evidence.copying else evidence.busy_ratio
    if running is None:
        return _UNMEASURED
    return None if ceiling < LOW_RATIO * running else _PAUSES


def _cause(evidence: Evidence) -> LatencyCause:
    busy, sm_active, link = evidence.busy_ratio, evidence.sm_active_ratio, busy_link(evidence)
    if evidence.starved:
        return LatencyCause.GAPS
    if evidence.copying:
        return LatencyCause.TRANSFERS
    if busy is not None and busy < GAPLESS_BUSY_RATIO and (sm_active or 0.0) <= busy + HOLD_RATIO:
        # A collective is a kernel and leaves no gap. A copy is not a kernel, and does.
        copying = link and link.cause is LatencyCause.TRANSFERS and link.rate >= GAP_FILLING_RATE
        return LatencyCause.TRANSFERS if copying else LatencyCause.GAPS
    if sm_active is not None and sm_active > FULL_SM_RATIO:
        return LatencyCause.STALLS
    return link.cause if link else LatencyCause.FEW_SMS
