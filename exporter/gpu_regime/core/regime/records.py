"""What limits a GPU, and the evidence for saying so."""

from enum import StrEnum

from msgspec import Struct


class Regime(StrEnum):
    COMPUTE = "compute"
    MEMORY = "memory"
    BALANCED = "balanced"
    LATENCY = "latency"
    IDLE = "idle"
    UNKNOWN = "unknown"


# Hues that stay apart under red-green colour blindness, at a lightness that suits both a white
# and a dark background. None is red or yellow, which are kept for faults and warnings.
REGIME_COLOURS = {
    Regime.COMPUTE: "#E8913A",
    Regime.MEMORY: "#4C9BE8",
    Regime.BALANCED: "#2FB596",
    Regime.LATENCY: "#D96BB0",
    Regime.IDLE: "#B4BAC4",
    Regime.UNKNOWN: "#868D99",
}


class Source(StrEnum):
    GPM = "gpm"
    DCGM = "dcgm"
    NVML = "nvml"


class Confidence(StrEnum):
    HIGH = "high"
    LOW = "low"


class LatencyCause(StrEnum):
    GAPS = "gaps"  # between kernels: host or launch overhead
    FEW_SMS = "few_sms"  # small kernels, or waits on other GPUs
    STALLS = "stalls"  # SMs resident but waiting: dependencies, on-chip memory
    COMMUNICATION = "communication"  # the links to other GPUs are busy
    TRANSFERS = "transfers"  # the link to the host is busy


class Evidence(Struct, frozen=True):
    """One interval of one GPU or MIG instance, from its best source, or a mean of several."""

    source: Source
    busy_ratio: float | None = None  # time with a kernel running
    sm_active_ratio: float | None = None
    compute_ratio: float | None = None  # the busiest pipe among those measured
    all_pipes_measured: bool = False
    dram_ratio: float | None = None  # an estimate when the source is NVML
    power_ratio: float | None = None  # draw over limit
    power_watts: float | None = None
    doubtful: bool = False  # contradicted by NVML, or from intervals that work only partly filled
    in_flight: bool = False  # an engine had requests throughout, so gaps are not pauses
    # The draw over the default limit, where another limit is set or none is reported.
    stock_power_ratio: float | None = None
    may_be_blackwell: bool = False  # by its draw or memory clock, if its model is unknown
    may_be_dgemm: bool = False  # a V100 at its stock power limit
    may_be_capped: bool = False  # DCGM's ratios of a MIG instance that has smaller ones beside it
    throttled: bool = False  # by power or heat
    clock_ratio: float | None = None  # the SM clock over its highest
    video_ratio: float | None = None  # the busier of the video encoder and decoder
    # In bytes a second. For NVLink and C2C, the busier direction.
    nvlink_rate: float | None = None
    c2c_rate: float | None = None
    pcie_receive_rate: float | None = None
    pcie_transmit_rate: float | None = None
    # These are set only where busy time shows no work. Each keeps a GPU from being called idle.
    draws_working_power: bool = False
    counters_show_work: bool = False
    copying: bool = False  # the copy engines work over the link to the host, and no kernel runs
    # The rest is only known of a mean.
    # Under 1 where an engine showed pauses between requests. The ratios above are then those of the
    # time with requests, and what was measured is each of them times this.
    fill_ratio: float | None = None
    waiting_ratio: float | None = None  # the time between bursts of work, where such waits recur
    starved: bool = False  # those waits take most of the time, and the means include them


# Every field but the source can be averaged. A flag holds of a mean if it held most of the time.
EVIDENCE_FIGURES = Evidence.__struct_fields__[1:]
EVIDENCE_FLAGS = tuple(name for name, kind in Evidence.__annotations__.items() if kind is bool)


class Verdict(Struct, frozen=True):
    """The ratios are means over the window, and describe the same samples as the label."""

    regime: Regime
    confidence: Confidence
    reason: str  # one sentence
    source: Source | None = None
    cause: LatencyCause | None = None
    below_roof: bool = False
    compute_ratio: float | None = None
    dram_ratio: float | None = None
    sm_active_ratio: float | None = None
    evidence: Evidence | None = None  # the mean that was judged
    doubt: str | None = None  # one sentence: why confidence is low
