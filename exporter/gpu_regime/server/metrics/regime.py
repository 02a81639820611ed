"""The label, and what it rests on."""

from gpu_regime.core.advice.guidance import current_advice
from gpu_regime.core.metric_specs import by_label, joinable, of_gpu
from gpu_regime.core.regime.records import Regime, Verdict
from gpu_regime.core.snapshot import GpuStatus


def _verdict(gpu: GpuStatus) -> Verdict | None:
    return gpu.verdict


METRICS = (
    of_gpu(
        "state",
        "1 for the regime that holds now: compute, memory, balanced, latency, idle or unknown.",
        _verdict,
        lambda verdict: {(regime,): regime is verdict.regime for regime in Regime},
        ("regime",),
    ),
    of_gpu(
        "state_seconds_total",
        "Time in each regime, without time under a clock lock or with the GPU not answering.",
        joinable,
        lambda gpu: by_label(gpu.state_seconds),
        ("regime",),
    ),
    of_gpu(
        "evidence_info",
        "What the label rests on: gpm, dcgm, nvml or none, at high or low confidence.",
        _verdict,
        lambda verdict: {(verdict.source or "none", verdict.confidence): 1},
        ("source", "confidence"),
    ),
    of_gpu(
        "advice_info",
        "The row of the advice table that applies now. For latency it names the likely cause.",
        current_advice,
        lambda advice: {(advice.id,): 1},
        ("advice",),
    ),
    of_gpu(
        "compute_active_ratio",
        "Activity of the busiest arithmetic pipe, over the same samples as the label.",
        _verdict,
        lambda verdict: verdict.compute_ratio,
    ),
    of_gpu(
        "dram_active_ratio",
        "DRAM activity against the theoretical peak, over the same samples as the label.",
        _verdict,
        lambda verdict: verdict.dram_ratio,
    ),
    of_gpu(
        "sm_active_ratio",
        "Share of SMs with work resident. It is near 1 for memory-bound work too.",
        _verdict,
        lambda verdict: verdict.sm_active_ratio,
    ),
)
