"""gpu-regime kernels: a verdict on each kernel of an Nsight Compute export."""

import json
import re

import click
import msgspec

from gpu_regime.core.errors import InputError
from gpu_regime.core.regime.records import Regime
from gpu_regime.kernels.ncu import read_export
from gpu_regime.kernels.ranking import NCU_COMMAND, Kernel, KernelProfile, summarise
from gpu_regime.kernels.records import KernelFigures
from gpu_regime.kernels.verdict import SHORT_KERNEL_SECONDS, KernelVerdict
from gpu_regime.system.textfiles import display_name
from gpu_regime.terminal.layout import WIDTH, advice_lines, duration, paragraph, table
from gpu_regime.terminal.printable import printable
from gpu_regime.terminal.progress import reading_progress

JSON_VERSION = 1
_MOST_ROWS = 30
_SHORTEST_NAME = 30
# What every C++ kernel's name starts with, and says nothing.
_BOILERPLATE = re.compile(r"^void |^(?:std::)?enable_if<.{0,200}?>::type |at::native::|<unnamed>::")


@click.command("kernels")
@click.argument("path", metavar="NCU_EXPORT")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every kernel in full.")
def command(path: str, as_json: bool) -> None:
    """Classify each kernel of an Nsight Compute export (CSV or text; - for standard input)."""
    name = display_name(path)
    warnings: list[str] = []
    with reading_progress() as progress:
        profile = summarise(read_export(path, warnings.append, progress))
    for warning in warnings:
        click.echo(f"gpu-regime: {printable(name)}: {warning}", err=True)
    if all(kernel.verdict.regime is Regime.UNKNOWN for kernel in profile.kernels):
        gap = profile.kernels[0].gap if profile.kernels else "the export has no kernels"
        raise InputError(f"{name}: no verdict, as {gap}. Profile again with: {NCU_COMMAND}")
    click.echo(json.dumps(_document(profile), indent=2) if as_json else "\n".join(_lines(profile)))


def _document(profile: KernelProfile) -> dict[str, object]:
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
        "findings": _findings(kernel),
        "advice": verdict.advice and verdict.advice.id,
    }


def _findings(kernel: Kernel) -> list[str]:
    left_out = [f"Left out of the total: {kernel.gap}."] if kernel.gap else []
    return [*left_out, *kernel.verdict.findings]


def _lines(profile: KernelProfile) -> list[str]:
    lines = [*_total(profile), "", *_table(profile)]
    if any(each.verdict.short for each in profile.kernels[:_MOST_ROWS]):
        lines.append(f"short: under {SHORT_KERNEL_SECONDS * 1e6:.0f} us for each run")
    for advice, share in profile.advice:
        title, *rest = advice_lines(advice)
        lines += ["", f"{title} ({share:.0%} of the time)", *rest]
    if profile.lacks_metrics:
        lines += ["", "For the metrics that this export lacks, profile with:", f"  {NCU_COMMAND}"]
    return lines


def _total(profile: KernelProfile) -> list[str]:
    if not profile.seconds:
        return ["No total, as the export has no durations to weight the kernels by."]
    verdict = profile.verdict
    label = "balanced" if verdict.regime is Regime.BALANCED else f"{verdict.regime}-bound"
    launches = sum(each.launches for each in profile.kernels if not each.gap)
    left_out = sum(each.launches for each in profile.kernels) - launches
    shares = ", ".join(
        f"{regime} {seconds / profile.seconds:.0%}"
        for regime, seconds in profile.seconds_by_regime.items()
    )
    return [
        (
            f"Overall: {label}{', below the roof' if verdict.below_roof else ''} "
            f"(sm {profile.total.sm_ratio:.1%}, dram {profile.total.dram_ratio:.1%}, "
            "weighted by duration)"
        ),
        (
            f"Time:    {duration(profile.seconds)} in {launches:,} launch{'es' * (launches > 1)}: "
            f"{shares}{f' ({left_out:,} more left out)' if left_out else ''}"
        ),
    ]


def _table(profile: KernelProfile) -> list[str]:
    shown = profile.kernels[:_MOST_ROWS]
    rows = [("time", "share", "runs", "sm", "dram", "regime")]
    rows += [_row(kernel, profile.seconds) for kernel in shown]
    heading, *figures = table(rows, ">>>>><")
    start = max(map(len, [heading, *figures])) + 2
    room = max(WIDTH - start, _SHORTEST_NAME)
    lines = [f"{heading:{start}}kernel"]
    for kernel, line in zip(shown, figures, strict=True):
        name = printable(_BOILERPLATE.sub("", kernel.name))
        lines.append(f"{line:{start}}{name if len(name) <= room else name[: room - 3] + '...'}")
        lines += paragraph(printable(" ".join(_findings(kernel))), " " * 9)
    if rest := profile.kernels[_MOST_ROWS:]:
        seconds = sum(each.seconds or 0 for each in rest)
        lines.append(f"and {len(rest):,} more, {duration(seconds)} in all: --json lists them")
    return lines


def _row(kernel: Kernel, total_seconds: float) -> tuple[str, str, str, str, str, str]:
    verdict = kernel.verdict
    flags = [*["short"] * verdict.short, *["cache-bound"] * verdict.cache_bound]
    return (
        duration(kernel.seconds) if kernel.seconds else "-",
        _percent(kernel.seconds / total_seconds if kernel.seconds and not kernel.gap else None),
        f"{kernel.launches:,}",
        _percent(kernel.figures.sm_ratio),
        _percent(kernel.figures.dram_ratio),
        ", ".join([verdict.regime, *flags]),
    )


def _percent(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.1%}"
