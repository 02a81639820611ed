"""Chooses what to judge an interval by, and tells work from rest."""

from msgspec.structs import astuple, replace

from gpu_regime.core.gpus import THROTTLE_REASONS, Counters, Gpu, GpuSample, Links
from gpu_regime.core.regime.links import busy_link
from gpu_regime.core.regime.power import (
    A100_LIMIT_WATTS,
    HIGHEST_LIMIT_WATTS,
    is_working_power,
    may_be_blackwell,
    may_be_dgemm,
    stock_limit_watts,
)
from gpu_regime.core.regime.records import Evidence, LatencyCause, Source
from gpu_regime.core.regime.rule import LOW_RATIO, WORKING_BUSY_RATIO, runs_kernels

# DRAM activity over utilization.memory, where both were logged: 0.765 on H100, 0.79 on V100 and
# 0.78-0.80 on A100.
DRAM_PER_MEMORY_BUSY = 0.77
# DCGM and NVML agree within 10 points on steady work. Beyond this they describe different times.
DISAGREEMENT_RATIO = 0.30
# A GPU overshoots its power limit for moments, by up to a fifth. Beyond this the reading is wrong.
HIGHEST_POWER_RATIO = 1.5
# An idle GPU's pipes and DRAM read 0.0% to 0.1%. A launch-bound LSTM reads 0.2% to 0.3%.
TRACE_OF_WORK_RATIO = 0.0015

_POWER_OR_HEAT = sum(
    THROTTLE_REASONS[each] for each in ("power_cap", "thermal", "hardware_slowdown")
)
_NO_SAMPLE = GpuSample("")
_NO_COUNTERS = Counters()
_NO_LINKS = Links()
_NO_GPU = Gpu("", 0)


def estimated_dram_ratio(sample: GpuSample) -> float | None:
    """DRAM activity as plain NVML lets us estimate it."""
    if sample.memory_busy_ratio is None:
        return None
    # An idle card drops its memory clock so far that refresh and scan-out alone can read 23%.
    if sample.gpu_busy_ratio == 0:
        return 0.0
    return DRAM_PER_MEMORY_BUSY * sample.memory_busy_ratio


def plausible_watts(sample: GpuSample, gpu_name: str | None) -> float | None:
    """Some GPUs report ten times their limit now and then."""
    watts, limit = sample.power_watts, sample.power_limit_watts or stock_limit_watts(gpu_name)
    return None if watts and limit and watts > HIGHEST_POWER_RATIO * limit else watts


def draws_working_power(sample: GpuSample, gpu_name: str | None) -> bool:
    """A lowered power limit does not lower what a GPU draws at rest, so the stock one counts."""
    stock = sample.default_power_limit_watts or stock_limit_watts(gpu_name) or 0.0
    limit = max(stock, sample.power_limit_watts or 0.0)
    if not limit:
        # A GPU with no name may be one of the largest, which rest at a draw at which others work.
        # So it takes more to overrule its measured busy time.
        may_be_large = not gpu_name and sample.gpu_busy_ratio is not None
        limit = HIGHEST_LIMIT_WATTS if may_be_large else A100_LIMIT_WATTS
    return is_working_power(plausible_watts(sample, gpu_name), limit)


def is_gpm_silent(sample: GpuSample) -> bool:
    """GPM reads 0 throughout while kernels run, as when another client has switched it off."""
    gpm, busy = sample.gpm, sample.gpu_busy_ratio
    return gpm is not None and (busy or 0.0) >= WORKING_BUSY_RATIO and not any(astuple(gpm))


def best_evidence(
    sample: GpuSample | None,
    gpm: Counters | None,
    dcgm: Counters | None,
    links: Links | None = None,
    gpu: Gpu = _NO_GPU,
) -> Evidence | None:
    """The best source that describes this interval, or None if none says anything of it."""
    sample, links = sample or _NO_SAMPLE, links or _NO_LINKS
    chosen = _choose(sample, gpm, dcgm)
    if chosen is None:
        return None
    source, counters, dram_ratio, doubtful = chosen
    pipes = (counters.tensor, counters.fp64, counters.fp32, counters.fp16, counters.integer)
    compute_ratio = max([each for each in pipes if each is not None], default=None)
    # Hardly any DCGM set-up has the integer pipe; the verdict's confidence allows for that.
    all_pipes = None not in (pipes if source is Source.GPM else pipes[:-1])
    watts, limit = plausible_watts(sample, gpu.name), sample.power_limit_watts
    default = sample.default_power_limit_watts or (None if limit else stock_limit_watts(gpu.name))
    clock, highest = sample.sm_clock_mhz, gpu.max_sm_clock_mhz or sample.max_sm_clock_mhz
    evidence = Evidence(
        source,
        sample.gpu_busy_ratio if counters.graphics is None else counters.graphics,
        counters.sm_active,
        compute_ratio,
        all_pipes,
        dram_ratio,
        watts / limit if watts is not None and limit else None,
        watts,
        doubtful,
        stock_power_ratio=watts / default if watts and default and default != limit else None,
        may_be_blackwell=not (limit or default)
        and may_be_blackwell(watts, sample.memory_clock_mhz),
        may_be_dgemm=may_be_dgemm(gpu.name, watts, default or limit),
        throttled=(sample.throttle_mask or 0) & _POWER_OR_HEAT != 0,
        clock_ratio=min(clock / highest, 1.0) if clock and highest else None,
        video_ratio=_larger(sample.encoder_busy_ratio, sample.decoder_busy_ratio),
        nvlink_rate=_larger(links.nvlink_receive, links.nvlink_transmit),
        c2c_rate=_larger(links.c2c_receive, links.c2c_transmit),
        pcie_receive_rate=links.pcie_receive,
        pcie_transmit_rate=links.pcie_transmit,
    )
    if (evidence.busy_ratio or 0.0) >= WORKING_BUSY_RATIO:
        return evidence
    # NVML's busy time includes the copy engines, and the graphics engine's counter does not.
    link, copies = busy_link(evidence), _disagree(evidence.busy_ratio, sample.gpu_busy_ratio)
    return replace(
        evidence,
        draws_working_power=draws_working_power(sample, gpu.name),
        counters_show_work=_counters_show_work(evidence, gpm or dcgm) or bool(link) or copies,
        copying=copies and link is not None and link.cause is LatencyCause.TRANSFERS,
    )


def _counters_show_work(evidence: Evidence, counters: Counters | None) -> bool:
    """Light use of DRAM or a pipe counts only where nothing measures the time that kernels ran."""
    highest = max(filter(None, astuple(counters or _NO_COUNTERS)), default=0.0)
    if evidence.busy_ratio is not None:
        return highest >= WORKING_BUSY_RATIO
    if evidence.sm_active_ratio is not None:
        # No pipe can be busier than the SMs, so SM activity was written as 0 and not measured.
        return highest >= WORKING_BUSY_RATIO or (evidence.compute_ratio or 0) >= TRACE_OF_WORK_RATIO
    return max(highest, evidence.dram_ratio or 0.0) >= TRACE_OF_WORK_RATIO


def _choose(
    sample: GpuSample, gpm: Counters | None, dcgm: Counters | None
) -> tuple[Source, Counters, float | None, bool] | None:
    """The source, its counters, DRAM activity, and whether another source casts doubt on it."""
    if gpm is not None and gpm.dram is not None:
        return Source.GPM, gpm, gpm.dram, False
    estimate = estimated_dram_ratio(sample)
    # DCGM's values are means over a refresh period, 30 s by default, and may be as old again.
    if dcgm is not None and _is_of_another_time(dcgm, sample.gpu_busy_ratio):
        dcgm = None
    if dcgm is not None and dcgm.dram is not None:
        # An estimate of 0 contradicts nothing: GB10 reports it whatever runs.
        contradicted = bool(estimate) and _disagree(dcgm.dram, estimate)
        doubtful = contradicted or (dcgm.graphics is None and _may_hold_rest(dcgm, sample))
        return Source.DCGM, dcgm, dcgm.dram, doubtful
    if estimate is not None:
        return Source.NVML, gpm or dcgm or _NO_COUNTERS, estimate, False
    for source, counters in ((Source.GPM, gpm), (Source.DCGM, dcgm)):
        if counters is not None and counters != _NO_COUNTERS:
            return source, counters, None, False
    return None if sample.gpu_busy_ratio is None else (Source.NVML, _NO_COUNTERS, None, False)


def _larger(one: float | None, other: float | None) -> float | None:
    return other if one is None or (other is not None and other > one) else one


def is_working(evidence: Evidence) -> bool | None:
    """Whether the GPU did work worth judging. None when the evidence cannot tell."""
    works_otherwise = evidence.copying or (evidence.video_ratio or 0.0) >= WORKING_BUSY_RATIO
    return works_otherwise or runs_kernels(evidence)


def with_shares_times(evidence: Evidence, factor: float) -> Evidence:
    """Converts shares of an interval to shares of a part of it, or back."""

    def scaled(ratio: float | None) -> float | None:
        return None if ratio is None else min(ratio * factor, 1.0)

    sm_active = evidence.sm_active_ratio
    return replace(
        evidence,
        busy_ratio=scaled(evidence.busy_ratio),
        # Without busy time the part is guessed from SM activity, which would then read 100%.
        sm_active_ratio=scaled(sm_active) if evidence.busy_ratio else sm_active,
        compute_ratio=scaled(evidence.compute_ratio),
        dram_ratio=scaled(evidence.dram_ratio),
    )


def _is_of_another_time(dcgm: Counters, busy_now: float | None) -> bool:
    """A mean over requests and the pauses between them would make both look latency-bound."""
    if busy_now is None:
        return False
    if busy_now < WORKING_BUSY_RATIO:
        return max(dcgm.graphics or 0.0, dcgm.sm_active or 0.0) >= WORKING_BUSY_RATIO
    if dcgm.graphics is None:
        return dcgm.sm_active == 0
    return dcgm.graphics < WORKING_BUSY_RATIO or _disagree(dcgm.graphics, busy_now)


def _may_hold_rest(dcgm: Counters, sample: GpuSample) -> bool:
    """With no busy time of their own, low means may be of a period that was mostly idle."""
    if dcgm.sm_active is None:
        return False
    return dcgm.sm_active < LOW_RATIO and (sample.gpu_busy_ratio or 0.0) >= WORKING_BUSY_RATIO


def _disagree(mean: float | None, now: float | None) -> bool:
    return mean is not None and now is not None and abs(mean - now) > DISAGREEMENT_RATIO
