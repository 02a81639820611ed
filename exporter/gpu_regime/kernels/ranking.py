"""A whole profile: launches gathered into kernels, ranked by time and weighted by it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct, structs

from gpu_regime.core.advice.by_regime import Advice
from gpu_regime.core.errors import InputError
from gpu_regime.core.regime.records import Regime
from gpu_regime.kernels.records import KernelFigures, Launch
from gpu_regime.kernels.verdict import KernelVerdict, judge, regime_of

# A large model launches a few hundred different kernels.
MOST_KERNELS = 20_000
# Advice that bears on less of the time than this is not worth a reader's attention.
LEAST_ADVISED_RATIO = 0.15

NCU_COMMAND = (
    "ncu --section SpeedOfLight --section LaunchStats --section Occupancy "
    "--section MemoryWorkloadAnalysis --section WarpStateStats "
    "--csv --page raw --log-file kernels.csv PROGRAM"
)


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
        return any(each.gap or _lacks_cause(each) for each in self.kernels)


class _Means:
    """Weighted means of the figures that are present."""

    def __init__(self) -> None:
        self._sums = [0.0] * len(KernelFigures.__struct_fields__)
        self._weights = self._sums.copy()

    def add(self, figures: KernelFigures, weight: float) -> None:
        for at, value in enumerate(structs.astuple(figures)):
            if value is not None:
                self._sums[at] += value * weight
                self._weights[at] += weight

    def figures(self) -> KernelFigures:
        # Rounded, so that a figure right on one of the rule's thresholds is not nudged over it.
        pairs = zip(self._sums, self._weights, strict=True)
        return KernelFigures(
            *(round(total / weight, 9) if weight else None for total, weight in pairs)
        )


class _Group:
    def __init__(self) -> None:
        self.launches = 0
        self.seconds = 0.0
        self.means = _Means()
        self.stall: str | None = None
        self._longest_stalled = 0.0

    def add(self, launch: Launch) -> None:
        weight = (launch.seconds or 1) * launch.count
        self.launches += launch.count
        self.seconds += (launch.seconds or 0) * launch.count
        if not launch.failed:
            self.means.add(launch.figures, weight)
            if launch.stall and weight > self._longest_stalled:
                self.stall, self._longest_stalled = launch.stall, weight

    def kernel(self, name: str, gap: str | None) -> Kernel:
        figures = self.means.figures()
        verdict = judge(figures, self.seconds / self.launches or None, self.stall)
        return Kernel(name, self.launches, self.seconds or None, figures, self.stall, verdict, gap)


def summarise(launches: Iterable[Launch]) -> KernelProfile:
    groups: dict[tuple[str, str | None, float | None, Regime], _Group] = {}
    for launch in launches:
        # One GEMM kernel serves many shapes, and a mean over regimes would describe none.
        key = (launch.name, _gap(launch), launch.figures.blocks, regime_of(launch.figures))
        if key not in groups:
            if len(groups) == MOST_KERNELS:
                raise InputError(
                    f"over the limit of {MOST_KERNELS:,} different kernels: "
                    "export fewer, with ncu's --kernel-name or --launch-count"
                )
            groups[key] = _Group()
        groups[key].add(launch)
    kernels = [group.kernel(name, gap) for (name, gap, *_), group in groups.items()]
    kernels.sort(key=lambda each: -(each.seconds or 0))
    return _profile(kernels)


def _profile(kernels: Sequence[Kernel]) -> KernelProfile:
    means = _Means()
    by_regime: dict[Regime, float] = defaultdict(float)
    by_advice: dict[Advice, float] = defaultdict(float)
    for kernel in kernels:
        if kernel.seconds and not kernel.gap:
            means.add(
                KernelFigures(kernel.figures.sm_ratio, kernel.figures.dram_ratio), kernel.seconds
            )
            by_regime[kernel.verdict.regime] += kernel.seconds
            if kernel.verdict.advice:
                by_advice[kernel.verdict.advice] += kernel.seconds
    seconds = sum(by_regime.values())
    shares = sorted(((each, time / seconds) for each, time in by_advice.items()), key=_largest)
    total = means.figures()
    return KernelProfile(
        kernels=tuple(kernels),
        seconds=seconds,
        total=total,
        verdict=judge(total, None, None),
        seconds_by_regime=dict(sorted(by_regime.items(), key=_largest)),
        advice=(*shares[:1], *(each for each in shares[1:] if each[1] >= LEAST_ADVISED_RATIO)),
    )


def _largest(item: tuple[object, float]) -> float:
    return -item[1]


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


def _lacks_cause(kernel: Kernel) -> bool:
    verdict = kernel.verdict
    return verdict.regime is Regime.LATENCY and verdict.cause is None and not verdict.short
