"""What `gpu-regime kernels` prints for a person."""

import re
from collections.abc import Iterator

from rich.console import RenderableType

from gpu_regime.core.quantities import ABSENT, duration, percent
from gpu_regime.core.regime.records import Regime
from gpu_regime.kernels.ranking import KernelProfile
from gpu_regime.kernels.verdict import SHORT_KERNEL_SECONDS, Kernel
from gpu_regime.terminal.drawing import Cell, advice_text, line, stacked, table, text

_MOST_ROWS = 30
_LONGEST_NAME = 56
# What every C++ kernel's name starts with, and says nothing.
_BOILERPLATE = re.compile(r"^void |^(?:std::)?enable_if<.{0,200}?>::type |at::native::|<unnamed>::")


def text_parts(profile: KernelProfile) -> Iterator[RenderableType]:
    shown, rest = profile.kernels[:_MOST_ROWS], profile.kernels[_MOST_ROWS:]
    titles = ("time", "share", "runs", "sm", "dram", "regime", "kernel")
    yield from _total(profile)
    yield from ("", table(titles, (_row(each, profile) for each in shown), ">>>>><<"))
    if rest:
        seconds = sum(each.duration_seconds or 0 for each in rest)
        yield f"and {len(rest):,} more, {duration(seconds)} in all: --json lists them"
    if any(each.short for each in shown):
        yield f"short: under {SHORT_KERNEL_SECONDS * 1e6:.0f} us for each run"
    for advice in profile.advice:
        yield from ("", advice_text(advice, f"{percent(advice.time_ratio)} of the time"))
    if profile.ncu_command:
        yield from ("", "For the metrics that this export lacks, profile with:")
        yield line(f"  {profile.ncu_command}")


def _total(profile: KernelProfile) -> Iterator[str]:
    if not (total := profile.duration_seconds):
        yield "No total, as the export has no durations to weight the kernels by."
        return
    label = "balanced" if profile.regime is Regime.BALANCED else f"{profile.regime}-bound"
    launches = sum(each.launches for each in profile.kernels if each.counted_seconds)
    left_out = sum(each.launches for each in profile.kernels) - launches
    shares = ", ".join(f"{name} {percent(each / total)}" for name, each in profile.seconds.items())
    sm, dram = percent(profile.sm_throughput_ratio, 1), percent(profile.dram_throughput_ratio, 1)
    roof = ", below the roof" if profile.below_roof else ""
    yield f"Overall: {label}{roof} (sm {sm}, dram {dram}, weighted by duration)"
    yield (
        f"Time:    {duration(total)} in {launches:,} launch{'es' * (launches > 1)}: "
        f"{shares}{f' ({left_out:,} more left out)' if left_out else ''}"
    )


def _row(kernel: Kernel, profile: KernelProfile) -> tuple[Cell, ...]:
    name, total = _BOILERPLATE.sub("", kernel.name), profile.duration_seconds
    flags = [*["short"] * kernel.short, *["cache-bound"] * kernel.cache_bound]
    name = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."
    return (
        duration(kernel.duration_seconds) if kernel.duration_seconds else ABSENT,
        percent(kernel.counted_seconds / total if total and kernel.counted_seconds else None, 1),
        f"{kernel.launches:,}",
        percent(kernel.sm_throughput_ratio, 1),
        percent(kernel.dram_throughput_ratio, 1),
        ", ".join([kernel.regime, *flags]),
        stacked([name, *(text(each, "dim") for each in kernel.findings)]),
    )
