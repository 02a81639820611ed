"""One kernel's regime, and what else its figures show."""

from msgspec import Struct
from msgspec.structs import replace

from gpu_regime.core.advice.by_regime import ADVICE, advice_for
from gpu_regime.core.quantities import counted, percent
from gpu_regime.core.regime.records import LatencyCause, Regime
from gpu_regime.core.regime.rule import LOW_RATIO, ROOF_RATIO, classify

# A launch costs a few microseconds, as does filling and draining the GPU.
SHORT_KERNEL_SECONDS = 10e-6
# The threshold over which Nsight Compute itself takes a unit to be the limit.
BUSY_UNIT_RATIO = 0.60
# A DRAM-bound kernel keeps the caches about as busy as DRAM, since its bytes pass through them.
CACHE_OVER_DRAM_RATIO = 0.20
# Figures that come from one counter differ only by rounding and between replay passes.
SAME_FIGURE_RATIO = 0.005
# The smallest MIG slice has 14 SMs, so a smaller grid fills no GPU at all.
FEWEST_SMS = 14
LOW_OCCUPANCY_RATIO = 0.50

# By a stall's name: the words for it in Nsight Compute's advice, and what the warps wait for.
STALLS = {
    "long_scoreboard": ("dependency on a l1tex", "loads from global memory"),
    "short_scoreboard": ("dependency on a mio", "shared memory or special functions"),
    "membar": ("memory barrier", "a memory fence"),
    "barrier": ("cta barrier", "other warps at a barrier"),
    "lg_throttle": ("(lg)", "room in the queue of global loads and stores"),
    "mio_throttle": ("mio", "room in the queue of shared-memory and special instructions"),
    "math_pipe_throttle": ("execution pipe", "a busy arithmetic pipe"),
    "wait": ("fixed latency", "the result of the instruction before"),
    "imc_miss": ("(imc)", "constants that missed their cache"),
    "no_instruction": ("fetch an instruction", "their next instruction"),
}


class KernelFigures(Struct, frozen=True):
    """Of one launch, or means over several. A figure that the export lacks is None."""

    sm_ratio: float | None = None  # the SM's busiest unit, which may be its load/store pipe
    dram_ratio: float | None = None
    memory_ratio: float | None = None  # the busiest of DRAM, the caches and shared memory
    l1_ratio: float | None = None
    l2_ratio: float | None = None
    load_store_ratio: float | None = None  # the SM's memory pipes
    sm_active_ratio: float | None = None
    occupancy_ratio: float | None = None
    theoretical_occupancy_ratio: float | None = None
    blocks: float | None = None
    sm_count: float | None = None
    waves: float | None = None  # the grid, over the blocks that the GPU can hold at once


class Launch(Struct, frozen=True):
    """One launch, or the mean of several."""

    name: str
    figures: KernelFigures = KernelFigures()
    seconds: float | None = None
    count: int = 1
    stall: str | None = None  # the commonest reason, by Nsight Compute's name for it
    failed: bool = False  # a figure that a verdict needs is NaN or impossible

    @property
    def gap(self) -> str | None:
        """Why it has no verdict, or no part in the total."""
        if self.failed:
            return "the profile failed (its figures are NaN or impossible)"
        needed = {
            "sm__throughput": self.figures.sm_ratio,
            "dram__throughput": self.figures.dram_ratio,
            "gpu__time_duration": self.seconds,
        }
        missing = [name for name, value in needed.items() if value is None]
        return f"the export lacks {' and '.join(missing)}" if missing else None


class Kernel(Struct, frozen=True):
    """The JSON has these keys."""

    name: str
    launches: int
    duration_seconds: float | None  # of all of them
    sm_throughput_ratio: float | None
    dram_throughput_ratio: float | None
    memory_throughput_ratio: float | None
    occupancy_ratio: float | None
    blocks: int | None
    stall: str | None
    short: bool
    findings: tuple[str, ...]  # a sentence each
    regime: Regime = Regime.UNKNOWN
    below_roof: bool = False
    cause: LatencyCause | None = None
    cache_bound: bool = False
    advice: str | None = None  # its id

    @property
    def counted_seconds(self) -> float:
        """Its part of the profile's total."""
        return 0.0 if self.regime is Regime.UNKNOWN else self.duration_seconds or 0.0


def judge(launch: Launch) -> Kernel:
    """The label is the rule's alone. The other figures change only the findings and advice."""
    figures, seconds, gap = launch.figures, launch.seconds, launch.gap
    sm, dram = figures.sm_ratio, figures.dram_ratio
    kernel = Kernel(
        launch.name,
        launch.count,
        seconds and seconds * launch.count,
        sm,
        dram,
        figures.memory_ratio,
        figures.occupancy_ratio,
        None if figures.blocks is None else round(figures.blocks),
        launch.stall,
        short=seconds is not None and seconds < SHORT_KERNEL_SECONDS,
        findings=(f"Left out of the total: {gap}.",) if gap else (),
    )
    if sm is None or dram is None:
        return kernel
    regime = classify(sm, dram)
    below_roof = regime in (Regime.COMPUTE, Regime.MEMORY) and max(sm, dram) <= ROOF_RATIO
    load_store = (
        regime in (Regime.COMPUTE, Regime.BALANCED)
        and (figures.load_store_ratio or 0) >= sm - SAME_FIGURE_RATIO
    )
    cache = _busy_cache(figures, sm, dram)
    cache_bound = cache is not None or (load_store and sm > max(BUSY_UNIT_RATIO, dram))
    findings = [cache] if cache else []
    if load_store:
        findings.append("Its SM figure comes from load and store instructions, not arithmetic.")
    cause = None
    if regime is Regime.LATENCY:
        cause, reasons = (LatencyCause.STALLS, []) if cache_bound else _latency(launch)
        findings += reasons
    advice = advice_for(Regime.MEMORY if load_store else regime, below_roof=below_roof, cause=cause)
    if cache_bound or (kernel.short and (below_roof or regime is Regime.LATENCY)):
        advice = ADVICE["cache" if cache_bound else "short"]
    return replace(
        kernel,
        findings=(*kernel.findings, *findings),
        regime=regime,
        below_roof=below_roof,
        cause=cause,
        cache_bound=cache_bound,
        advice=advice and advice.id,
    )


def _busy_cache(figures: KernelFigures, sm: float, dram: float) -> str | None:
    """A finding, if on-chip memory is the busiest thing that the kernel uses."""
    l1, l2 = figures.l1_ratio or 0, figures.l2_ratio or 0
    # L1's own figure is over active cycles only, so the figure for all of memory comes first.
    busiest = max(l1, l2) if figures.memory_ratio is None else figures.memory_ratio
    if busiest < max(BUSY_UNIT_RATIO, dram + CACHE_OVER_DRAM_RATIO, sm - SAME_FIGURE_RATIO):
        return None
    unit = "L2" if l2 > l1 else "L1 or shared memory" if l1 else "On-chip memory"
    return f"{unit} is at {percent(busiest)} of its peak while DRAM is at {percent(dram)}."


def _latency(launch: Launch) -> tuple[LatencyCause | None, list[str]]:
    figures, stall = launch.figures, launch.stall
    if too_few := _too_few_blocks(figures):
        return LatencyCause.FEW_SMS, [too_few]
    findings = []
    occupancy, most = figures.occupancy_ratio, figures.theoretical_occupancy_ratio
    if occupancy is not None and occupancy < LOW_OCCUPANCY_RATIO:
        cap = f": registers, shared memory or block size cap it at {percent(most)}"
        limit = cap if most and most < LOW_OCCUPANCY_RATIO else ""
        findings.append(f"Occupancy is {percent(occupancy)}{limit}.")
    if stall in STALLS:
        findings.append(f"Warps most often wait for {STALLS[stall][1]} ({stall}).")
    elif stall:
        findings.append(f"The commonest stall is: {stall}.")
    return (LatencyCause.STALLS if findings else None), findings


def _too_few_blocks(figures: KernelFigures) -> str | None:
    blocks, sm_count = figures.blocks, figures.sm_count
    if blocks and blocks < (sm_count or FEWEST_SMS):
        grid = f"Its grid has {counted(round(blocks), 'block')}"
        return f"{grid} for {sm_count:,.0f} SMs." if sm_count else f"{grid}."
    # Some exports have 0 waves for every kernel whose occupancy ncu could not work out.
    if figures.waves and figures.waves < 1:
        return f"Its grid fills {percent(figures.waves)} of what the GPU can run at once."
    if figures.sm_active_ratio is not None and figures.sm_active_ratio < LOW_RATIO:
        return f"SMs have work for {percent(figures.sm_active_ratio)} of its time."
    return None
