"""What `gpu-regime kernels --json` prints."""

import msgspec

from gpu_regime.kernels.ranking import NCU_COMMAND, Kernel, KernelProfile
from gpu_regime.kernels.verdict import KernelFigures, KernelVerdict

JSON_VERSION = 1


def document(profile: KernelProfile) -> dict[str, object]:
    return {
        "version": JSON_VERSION,
        **_verdict_document(profile.total, profile.verdict),
        "duration_seconds": profile.seconds or None,
        "seconds": profile.seconds_by_regime,
        "kernels": [_kernel_document(kernel) for kernel in profile.kernels],
        "advice": [
            {**msgspec.to_builtins(advice), "time_ratio": share} for advice, share in profile.advice
        ],
        "ncu_command": NCU_COMMAND if profile.lacks_metrics else None,
    }


def _verdict_document(figures: KernelFigures, verdict: KernelVerdict) -> dict[str, object]:
    return {
        "regime": verdict.regime,
        "below_roof": verdict.below_roof,
        "sm_throughput_ratio": figures.sm_ratio,
        "dram_throughput_ratio": figures.dram_ratio,
    }


def _kernel_document(kernel: Kernel) -> dict[str, object]:
    figures, verdict = kernel.figures, kernel.verdict
    return {
        "name": kernel.name,
        **_verdict_document(figures, verdict),
        "launches": kernel.launches,
        "duration_seconds": kernel.seconds,
        "blocks": None if figures.blocks is None else round(figures.blocks),
        "memory_throughput_ratio": figures.memory_ratio,
        "occupancy_ratio": figures.occupancy_ratio,
        "short": verdict.short,
        "cache_bound": verdict.cache_bound,
        "cause": verdict.cause,
        "stall": kernel.stall,
        "findings": kernel.findings,
        "advice": verdict.advice and verdict.advice.id,
    }
