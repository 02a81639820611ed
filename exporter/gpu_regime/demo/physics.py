"""What a GPU's counters read for a given piece of work, from a roofline."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from gpu_regime.core.gpus import Counters
from gpu_regime.core.regime.evidence import DRAM_PER_MEMORY_BUSY
from gpu_regime.core.roofline.peaks import peaks_named

GPU_NAME = "NVIDIA H100 80GB HBM3"
MAX_SM_CLOCK_MHZ = 1980.0
MEMORY_CLOCK_MHZ = 2619.0
POWER_LIMIT_WATTS = 700.0

_PEAKS = peaks_named(GPU_NAME)
_IDLE_WATTS = 110.0
# Of the peaks, as good kernels reach them: copies 83-91%, and a model's GEMMs about as much.
_BANDWIDTH_EFFICIENCY = 0.88
_ARITHMETIC_EFFICIENCY = 0.85
# Kernels overlap arithmetic with memory traffic, but never wholly. 1 would be no overlap at all.
_OVERLAP_EXPONENT = 3
_SMS_ACTIVE_IN_A_KERNEL = 0.93
# Assumed: a busy SM's power follows its clock, and its voltage falls with the clock too.
_SM_POWER_EXPONENT = 2


class Work(Struct, frozen=True):
    """One step, on one GPU."""

    flops: float
    bytes: float
    host_seconds: float = 0.0  # in which the GPU waits for its next kernel
    small_kernel_seconds: float = 0.0  # in kernels that fill a few SMs


class Activity(NamedTuple):
    step_seconds: float
    gpu_busy_ratio: float
    memory_busy_ratio: float
    sm_active: float
    dram: float
    tensor: float
    power_watts: float

    @property
    def counters(self) -> Counters:
        sms = self.sm_active
        others = {"fp64": 0.0, "fp32": 0.04 * sms, "fp16": 0.01 * sms, "integer": 0.03 * sms}
        return Counters(self.gpu_busy_ratio, sms, self.dram, self.tensor, **others)


def run(work: Work, sm_clock_mhz: float, pace: float = 1.0) -> Activity:
    """Arithmetic slows with the SM clock; memory and the host do not. `pace` scales all speed."""
    clock = sm_clock_mhz / MAX_SM_CLOCK_MHZ
    arithmetic = work.flops / ((_PEAKS.flops_per_second() or 0) * clock)
    traffic = work.bytes / _PEAKS.bandwidth_bytes_per_second
    kernels = (
        (arithmetic / _ARITHMETIC_EFFICIENCY) ** _OVERLAP_EXPONENT
        + (traffic / _BANDWIDTH_EFFICIENCY) ** _OVERLAP_EXPONENT
    ) ** (1 / _OVERLAP_EXPONENT)
    small = work.small_kernel_seconds / clock
    step = (kernels + small + work.host_seconds) / pace
    busy = min((kernels + small) / step, 1.0)
    tensor, dram = arithmetic / step, traffic / step
    sm_active = min((kernels * _SMS_ACTIVE_IN_A_KERNEL + small * 0.1) / step, 1.0)
    load = min((0.1 * sm_active + 0.95 * tensor) * clock**_SM_POWER_EXPONENT + 0.4 * dram, 1.0)
    watts = _IDLE_WATTS + (POWER_LIMIT_WATTS - _IDLE_WATTS) * load
    memory_busy = min(dram / DRAM_PER_MEMORY_BUSY, busy)
    return Activity(step, busy, memory_busy, sm_active, dram, tensor, watts)


IDLE = run(Work(0, 0, host_seconds=1), MAX_SM_CLOCK_MHZ)
SPINNING = run(Work(0, 0, small_kernel_seconds=1), MAX_SM_CLOCK_MHZ)


def mean(parts: Sequence[tuple[float, Activity]]) -> Activity:
    """What the GPU reads over several activities, each of which lasted the given seconds."""
    total = sum([seconds for seconds, _ in parts])
    if not total:
        return IDLE
    shares = [seconds / total for seconds, _ in parts]

    def weighted(values: Sequence[float]) -> float:
        return min(sum(map(operator.mul, shares, values)), max(values))

    return Activity(*map(weighted, zip(*[each for _, each in parts], strict=True)))
