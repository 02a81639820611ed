"""What `gpu-regime analyze` prints for a person."""

import math
import textwrap
from collections import defaultdict

import click

from gpu_regime.core.advice.by_regime import Advice
from gpu_regime.core.profile.records import ProfileKey, Sums
from gpu_regime.core.profile.summary import GpuSummary, Summary, WorkloadSummary
from gpu_regime.core.profile.totals import (
    decode_dram_ratio,
    decode_totals,
    regime_seconds,
    step_seconds,
    token_seconds,
    token_totals,
)
from gpu_regime.core.regime.records import Regime
from gpu_regime.files.logs.ticks import MADE_UP_UUID_PREFIX
from gpu_regime.terminal.printable import printable

_WIDTH = 96
_TIMELINE_CELLS = 64
_LABEL_WIDTH = 12
_MOST_GPUS_NAMED = 16
_LEAST_LINK_RATE_SHOWN = 1e8  # bytes a second
# Letters carry the meaning, so that a pipe or a pasted report loses nothing with the colours.
_MARKS = {
    Regime.COMPUTE: ("C", "magenta"),
    Regime.MEMORY: ("M", "blue"),
    Regime.BALANCED: ("B", "green"),
    Regime.LATENCY: ("L", "yellow"),
    Regime.IDLE: (".", None),
    Regime.UNKNOWN: ("?", None),
}
_LEGEND = "C compute, M memory, B balanced, L latency, . idle, ? unknown, blank not logged"


def render(name: str, summary: Summary, notes: list[str]) -> str:
    cells = max(min(_TIMELINE_CELLS, round(summary.span_seconds)), 1)
    cell_seconds = summary.span_seconds / cells
    lines = [f"{printable(name)}: {_duration(summary.span_seconds)}"]
    lines += (f"Note: {printable(note)}" for note in notes)
    several_nodes = len({each.gpu.node for each in summary.gpus}) > 1
    for gpu in summary.gpus:
        lines += ["", *_gpu(gpu, cells, cell_seconds)]
    lines += ["", f"Timeline, {_duration(cell_seconds)} a mark: {_LEGEND}"]
    for workload in summary.workloads:
        lines += ["", *_workload(workload)]
    # The GPUs of one node mostly do the same work, so each advice is given once.
    advised: dict[Advice, list[str]] = defaultdict(list)
    for gpu in summary.gpus:
        if gpu.advice is not None:
            advised[gpu.advice].append(_number(gpu, with_node=several_nodes))
    for advice, numbers in advised.items():
        more = len(numbers) - _MOST_GPUS_NAMED
        named = ", ".join(numbers[:_MOST_GPUS_NAMED]) + (f" and {more} more" if more > 0 else "")
        lines += ["", click.style(f"{advice.title} (GPU {named})", bold=True)]
        lines += _points("helps", advice.helps) + _points("will not", advice.will_not_help)
    return "\n".join(lines)


def _gpu(summary: GpuSummary, cells: int, cell_seconds: float) -> list[str]:
    gpu, verdict = summary.gpu, summary.verdict
    identity = gpu.uuid.removeprefix(MADE_UP_UUID_PREFIX).removeprefix(f"{gpu.node}-")
    names = [each for each in (gpu.name, identity) if each and each != str(gpu.index)]
    title = f"GPU {_number(summary, with_node=True)}" + (
        f" ({printable(', '.join(names))})" if names else ""
    )
    label = click.style(verdict.regime, fg=_MARKS[verdict.regime][1], bold=True)
    source = f", from {verdict.source}" if verdict.source else ""
    lines = [f"{title}: {label}, {verdict.confidence} confidence{source}"]
    lines += _field("why", verdict.reason)
    lines += _field("straggler", summary.straggler or "")
    lines += _field("workload", ", ".join(dict.fromkeys(map(_name, summary.owners))))
    lines += _sums(summary.sums)
    throttled = [
        f"{reason.replace('_', ' ')} {_duration(seconds)}"
        for reason, seconds in summary.sums.device.throttled_seconds.items()
        if seconds
    ]
    lines += _field("throttled", ", ".join(throttled))
    return [*lines, f"{'  timeline':<{_LABEL_WIDTH}}|{_timeline(summary, cells, cell_seconds)}|"]


def _workload(summary: WorkloadSummary) -> list[str]:
    key, regime = summary.key, summary.verdict.regime
    gpus = f"{summary.gpus} GPU{'s' * (summary.gpus > 1)}"
    about = filter(None, (key.revision and f"revision {key.revision}", key.model, gpus))
    label = click.style(regime, fg=_MARKS[regime][1], bold=True)
    lines = [
        f"Workload {_name(key)} ({printable(', '.join(about))}): {label}",
        *_sums(summary.sums),
    ]
    tokens = token_totals(summary.sums)
    step, token, rate = step_seconds(tokens), token_seconds(tokens), summary.tokens_per_second
    speeds = (
        step and f"{step * 1000:.1f} ms a step",
        token and f"{token * 1000:.1f} ms a token",
        rate and f"{rate:,.0f} tokens a second",
    )
    return lines + _field("speed", ", ".join(each for each in speeds if each))


def _sums(sums: Sums) -> list[str]:
    seconds = regime_seconds(sums)
    if not (total := sum(seconds.values())):
        return []
    longest_first = sorted(seconds.items(), key=lambda each: -each[1])
    shares = (f"{key} {_duration(s)} ({s / total:.0%})" for key, s in longest_first if s)
    lines = _field("time", ", ".join(shares))
    if (dram := decode_dram_ratio(sums)) is not None:
        judged = _duration(decode_totals(sums).seconds)
        lines += _field("decode", f"DRAM at {dram:.0%} over {judged} judged")
    links = [
        f"{name.replace('_', ' ')} {each / total / 1e9:.3g} GB/s"
        for name, each in sums.device.link_bytes.items()
        if each / total >= _LEAST_LINK_RATE_SHOWN
    ]
    lines += _field("links", ", ".join(links))
    if joules := sums.device.joules:
        energy = f"{joules / 3.6e6:,.1f} kWh" if joules >= 3.6e6 else f"{joules / 3600:.3g} Wh"
        lines += _field("energy", energy)
    return lines


def _name(key: ProfileKey) -> str:
    return printable("/".join(filter(None, (key.namespace, key.workload))))


def _timeline(summary: GpuSummary, cells: int, cell_seconds: float) -> str:
    seconds: list[dict[Regime, float]] = [defaultdict(float) for _ in range(cells)]
    for span in summary.timeline:
        start, end, regime = span.start, span.end, span.regime
        for cell in range(int(start / cell_seconds), min(math.ceil(end / cell_seconds), cells)):
            overlap = min(end, (cell + 1) * cell_seconds) - max(start, cell * cell_seconds)
            seconds[cell][regime] += overlap
    marks = (_MARKS[max(each, key=each.__getitem__)] if each else (" ", None) for each in seconds)
    return "".join(click.style(mark, fg=colour) if colour else mark for mark, colour in marks)


def _number(summary: GpuSummary, *, with_node: bool) -> str:
    gpu, instance = summary.gpu, summary.gpu_instance_id
    node = f" on {printable(gpu.node)}" if with_node and gpu.node else ""
    return str(gpu.index) + ("" if instance is None else f" MIG {instance}") + node


def _field(label: str, text: str, bullet: str = "") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        break_on_hyphens=False,
        initial_indent=f"  {label}".ljust(_LABEL_WIDTH) + bullet,
        subsequent_indent=" " * (_LABEL_WIDTH + len(bullet)),
    )


def _points(label: str, points: tuple[str, ...]) -> list[str]:
    return [
        line
        for place, point in enumerate(points)
        for line in _field("" if place else label, point, "- ")
    ]


def _duration(seconds: float) -> str:
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
