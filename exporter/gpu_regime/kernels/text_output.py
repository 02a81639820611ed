"""What `gpu-regime kernels` prints for a person."""

import re
from collections.abc import Iterator

from rich.console import RenderableType

from gpu_regime.core.quantities import ABSENT, duration, percent
from gpu_regime.core.regime.records import Regime
from gpu_regime.kernels.ranking import NCU_COMMAND, Kernel, KernelProfile
from gpu_regime.kernels.verdict import SHORT_KERNEL_SECONDS
from gpu_regime.terminal.drawing import Cell, advice_text, line, stacked, table, text

_MOST_ROWS = 30
_LONGEST_NAME = 56
# What every C++ kernel's name starts with, and says nothing.
_BOILERPLATE = re.compile(r"^void |^(?:std::)?enable_if<.{0,200}?>::type |at::native::|<unnamed>::")


def text_parts(profile: KernelProfile) -> Iterator[RenderableType]:
    shown, rest = profile.kernels[:_MOST_ROWS], profile.kernels[_MOST_ROWS:]
    titles = ("time", "share", "runs", "sm", "dram", "regime", "kernel")
    yield from _total(profile)
    yield from ("", table(titles, (_row(each, profile.seconds) for each in shown), ">>>>><<"))
    if rest:
        seconds = sum(each.seconds or 0 for each in rest)
        yield f"and {len(rest):,} more, {duration(seconds)} in all: --json lists them"
    if any(each.verdict.short for each in shown):
        yield f"short: under {SHORT_KERNEL_SECONDS * 1e6:.0f} us for each run"
    for advice, share in profile.advice:
        yield from ("", advice_text(advice, f"{percent(share)} of the time"))
    if profile.lacks_metrics:
        yield from ("", "For the metrics that this export lacks, profile with:")
        yield line(f"  {NCU_COMMAND}")


def _total(profile: KernelProfile) -> Iterator[str]:
    if not profile.seconds:
        yield "No total, as the export has no durations to weight the kernels by."
        return
    verdict, total = profile.verdict, profile.total
    label = "balanced" if verdict.regime is Regime.BALANCED else f"{verdict.regime}-bound"
    launches = sum(each.launches for each in profile.kernels if not each.gap)
    left_out = sum(each.launches for each in profile.kernels) - launches
    shares = ", ".join(
        f"{regime} {percent(seconds / profile.seconds)}"
        for regime, seconds in profile.seconds_by_regime.items()
    )
    yield (
        f"Overall: {label}{', below the roof' if verdict.below_roof else ''} (sm "
        f"{percent(total.sm_ratio, 1)}, dram {percent(total.dram_ratio, 1)}, weighted by duration)"
    )
    yield (
        f"Time:    {duration(profile.seconds)} in {launches:,} launch{'es' * (launches > 1)}: "
        f"{shares}{f' ({left_out:,} more left out)' if left_out else ''}"
    )


def _row(kernel: Kernel, total_seconds: float) -> tuple[Cell, ...]:
    verdict, name = kernel.verdict, _BOILERPLATE.sub("", kernel.name)
    flags = [*["short"] * verdict.short, *["cache-bound"] * verdict.cache_bound]
    name = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."
    return (
        duration(kernel.seconds) if kernel.seconds else ABSENT,
        percent(kernel.seconds / total_seconds if kernel.seconds and not kernel.gap else None, 1),
        f"{kernel.launches:,}",
        percent(kernel.figures.sm_ratio, 1),
        percent(kernel.figures.dram_ratio, 1),
        ", ".join([verdict.regime, *flags]),
        stacked([name, *(text(each, "dim") for each in kernel.findings)]),
    )
