"""A whole profile: launches gathered into kernels, ranked by time and weighted by it."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import Struct, structs

from gpu_regime.core.advice.by_regime import Advice
from gpu_regime.core.errors import InputError
from gpu_regime.core.regime.records import Regime
from gpu_regime.kernels.verdict import KernelFigures, KernelVerdict, judge

# A large model launches a few hundred different kernels.
MOST_KERNELS = 20_000
# Advice that bears on less of the time than this is not worth a reader's attention.
LEAST_ADVISED_RATIO = 0.15

NCU_COMMAND = (
    "ncu --section SpeedOfLight --section LaunchStats --section Occupancy "
    "--section MemoryWorkloadAnalysis --section WarpStateStats "
    "--csv --page raw --log-file kernels.csv PROGRAM"
)


class Launch(Struct, frozen=True):
    name: str
    figures: KernelFigures = KernelFigures()
    seconds: float | None = None
    count: int = 1  # above 1 in a summary, whose figures are means
    stall: str | None = None  # the commonest reason, by Nsight Compute's name for it
    failed: bool = False  # a figure that a verdict needs is NaN or impossible


class Kernel(Struct, frozen=True):
    """The launches that have the same name, grid size and regime."""

    name: str
    launches: int
    seconds: float | None  # of all of them
    figures: KernelFigures
    stall: str | None
    verdict: KernelVerdict
    gap: str | None  # why it has no verdict, or no part in the total

    @property
    def findings(self) -> list[str]:
        left_out = [f"Left out of the total: {self.gap}."] if self.gap else []
        return [*left_out, *self.verdict.findings]


class KernelProfile(Struct, frozen=True):
    kernels: tuple[Kernel, ...]  # the longest first
    seconds: float  # of the kernels that have a verdict, as is all that follows
    total: KernelFigures
    verdict: KernelVerdict
    seconds_by_regime: dict[Regime, float]
    advice: tuple[tuple[Advice, float], ...]  # each with the share of the time that it is for

    @property
    def why_no_verdict(self) -> str | None:
        if any(kernel.verdict.regime is not Regime.UNKNOWN for kernel in self.kernels):
            return None
        return self.kernels[0].gap if self.kernels else "the export has no kernels"

    @property
    def lacks_metrics(self) -> bool:
        latent = (each.verdict for each in self.kernels if each.verdict.regime is Regime.LATENCY)
        return any(each.gap for each in self.kernels) or not all(v.cause or v.short for v in latent)


class _Group:
    """Sums up launches. A figure is the mean of those that have it, weighted by their time."""

    def __init__(self) -> None:
        self.launches, self.seconds = 0, 0.0
        self.longest_stall: tuple[float, str | None] = (0.0, None)
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)

    def add(self, launch: Launch) -> None:
        self.launches += launch.count
        self.seconds += (launch.seconds or 0) * launch.count
        if launch.failed:
            return
        weight = (launch.seconds or 1) * launch.count
        if launch.stall and weight > self.longest_stall[0]:
            self.longest_stall = weight, launch.stall
        for name, value in structs.asdict(launch.figures).items():
            if value is not None:
                self._sums[name] += value * weight
                self._weights[name] += weight

    def figures(self) -> KernelFigures:
        # Rounded, so that a figure right on one of the rule's thresholds is not nudged over it.
        means = {name: round(self._sums[name] / each, 9) for name, each in self._weights.items()}
        return KernelFigures(**means)

    def kernel(self, name: str, gap: str | None) -> Kernel:
        figures, stall = self.figures(), self.longest_stall[1]
        verdict = judge(figures, self.seconds / self.launches or None, stall)
        return Kernel(name, self.launches, self.seconds or None, figures, stall, verdict, gap)


def summarise(launches: Iterable[Launch]) -> KernelProfile:
    groups: dict[tuple[str, str | None, float | None, Regime], _Group] = defaultdict(_Group)
    for each in launches:
        # One GEMM kernel serves many shapes, and a mean over regimes would describe none.
        groups[each.name, _gap(each), each.figures.blocks, judge(each.figures).regime].add(each)
        if len(groups) > MOST_KERNELS:
            raise InputError(
                f"over the limit of {MOST_KERNELS:,} different kernels: "
                "export fewer, with ncu's --kernel-name or --launch-count"
            )
    kernels = [group.kernel(name, gap) for (name, gap, *_), group in groups.items()]
    kernels.sort(key=lambda each: -(each.seconds or 0))
    total = _Group()
    by_regime: dict[Regime, float] = defaultdict(float)
    by_advice: dict[Advice | None, float] = defaultdict(float)
    for kernel in kernels:
        if kernel.seconds and not kernel.gap:
            throughputs = KernelFigures(kernel.figures.sm_ratio, kernel.figures.dram_ratio)
            total.add(Launch(kernel.name, throughputs, kernel.seconds))
            by_regime[kernel.verdict.regime] += kernel.seconds
            by_advice[kernel.verdict.advice] += kernel.seconds
    seconds = sum(by_regime.values())
    shares = [(each, time / seconds) for each, time in Counter(by_advice).most_common() if each]
    return KernelProfile(
        kernels=tuple(kernels),
        seconds=seconds,
        total=total.figures(),
        verdict=judge(total.figures()),
        seconds_by_regime=dict(Counter(by_regime).most_common()),
        advice=(*shares[:1], *(each for each in shares[1:] if each[1] >= LEAST_ADVISED_RATIO)),
    )


def _gap(launch: Launch) -> str | None:
    if launch.failed:
        return "the profile failed (its figures are NaN or impossible)"
    needed = {
        "sm__throughput": launch.figures.sm_ratio,
        "dram__throughput": launch.figures.dram_ratio,
        "gpu__time_duration": launch.seconds,
    }
    missing = [name for name, value in needed.items() if value is None]
    return f"the export lacks {' and '.join(missing)}" if missing else None
