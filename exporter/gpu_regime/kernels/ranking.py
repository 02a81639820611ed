"""A whole profile: launches gathered into kernels, ranked by time and weighted by it."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import Struct, structs

from gpu_regime.core.advice.by_regime import ADVICE, Advice
from gpu_regime.core.errors import InputError
from gpu_regime.core.regime.records import Regime
from gpu_regime.kernels.verdict import Kernel, KernelFigures, Launch, judge

JSON_VERSION = 1
# A large model launches a few hundred different kernels.
MOST_KERNELS = 20_000
# Advice that bears on less of the time than this is not worth a reader's attention.
LEAST_ADVISED_RATIO = 0.15

NCU_COMMAND = (
    "ncu --section SpeedOfLight --section LaunchStats --section Occupancy "
    "--section MemoryWorkloadAnalysis --section WarpStateStats "
    "--csv --page raw --log-file kernels.csv PROGRAM"
)


class TimedAdvice(Advice, frozen=True):
    time_ratio: float  # the share of the time that it is for


class KernelProfile(Struct, frozen=True):
    """The JSON has these keys. The total is of the kernels that have a verdict and a duration."""

    version: int
    regime: Regime
    below_roof: bool
    sm_throughput_ratio: float | None
    dram_throughput_ratio: float | None
    duration_seconds: float | None
    seconds: dict[Regime, float]
    kernels: list[Kernel]  # the longest first
    advice: list[TimedAdvice]
    ncu_command: str | None  # if the export lacks metrics


class _Group:
    """Sums up launches. A figure is the mean of those that have it, weighted by their time."""

    def __init__(self) -> None:
        self._count, self._seconds = 0, 0.0
        self._longest = Launch("")  # of those that name a stall, if any does
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)

    def add(self, launch: Launch) -> None:
        self._count += launch.count
        self._seconds += (launch.seconds or 0) * launch.count
        self._longest = max(launch, self._longest, key=lambda x: (bool(x.stall), x.seconds or 0))
        weight = (launch.seconds or 1) * launch.count
        for name, value in structs.asdict(launch.figures).items():
            if value is not None and not launch.failed:
                self._sums[name] += value * weight
                self._weights[name] += weight

    def mean(self) -> Launch:
        # Rounded, so that a figure right on one of the rule's thresholds is not nudged over it.
        means = {name: round(self._sums[name] / each, 9) for name, each in self._weights.items()}
        figures, seconds = KernelFigures(**means), self._seconds / (self._count or 1) or None
        return structs.replace(self._longest, figures=figures, seconds=seconds, count=self._count)


def summarise(launches: Iterable[Launch]) -> KernelProfile:
    """Raises InputError if no kernel has a verdict."""
    groups: dict[object, _Group] = defaultdict(_Group)
    for each in launches:
        # One GEMM kernel serves many shapes, and a mean over regimes would describe none.
        groups[each.name, each.gap, each.figures.blocks, judge(each).regime].add(each)
        if len(groups) > MOST_KERNELS:
            raise InputError(
                f"over the limit of {MOST_KERNELS:,} different kernels: "
                "export fewer, with ncu's --kernel-name or --launch-count"
            )
    means = sorted(map(_Group.mean, groups.values()), key=lambda x: -(x.seconds or 0) * x.count)
    kernels = [*map(judge, means)]
    if all(each.regime is Regime.UNKNOWN for each in kernels):
        why = means[0].gap if means else "the export has no kernels"
        raise InputError(f"no verdict, as {why}. Profile again with: {NCU_COMMAND}")
    whole = _Group()
    by_regime: dict[Regime, float] = defaultdict(float)
    by_advice: dict[str, float] = defaultdict(float)
    for mean, kernel in zip(means, kernels, strict=True):
        if kernel.counted_seconds and kernel.advice:
            whole.add(mean)
            by_regime[kernel.regime] += kernel.counted_seconds
            by_advice[kernel.advice] += kernel.counted_seconds
    total, seconds = judge(whole.mean()), sum(by_regime.values())
    advice = [
        TimedAdvice(**structs.asdict(ADVICE[name]), time_ratio=time / seconds)
        for place, (name, time) in enumerate(Counter(by_advice).most_common())
        if place == 0 or time / seconds >= LEAST_ADVISED_RATIO
    ]
    has_no_cause = any(x.regime is Regime.LATENCY and not (x.cause or x.short) for x in kernels)
    return KernelProfile(
        JSON_VERSION,
        total.regime,
        total.below_roof,
        total.sm_throughput_ratio,
        total.dram_throughput_ratio,
        seconds or None,
        dict(Counter(by_regime).most_common()),
        kernels,
        advice,
        NCU_COMMAND if has_no_cause or any(each.gap for each in means) else None,
    )
