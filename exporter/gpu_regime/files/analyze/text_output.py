"""What `gpu-regime analyze` prints for a person."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from gpu_regime.core.advice.by_regime import Advice
from gpu_regime.core.profile import totals
from gpu_regime.core.profile.records import Sums
from gpu_regime.core.quantities import counted, listed, percent, scaled, span
from gpu_regime.core.regime.records import Regime
from gpu_regime.files.logs.observations import MADE_UP_UUID_PREFIX
from gpu_regime.files.summary import GpuSummary, Summary, WorkloadSummary
from gpu_regime.terminal.drawing import advice_text, fields, line, text
from gpu_regime.terminal.regime_row import COLOURS, LEGEND, timeline

_TIMELINE_CELLS = 64
_MOST_GPUS_NAMED = 16
_LEAST_LINK_RATE_SHOWN = 1e8  # bytes a second


def text_parts(name: str, summary: Summary, notes: list[str]) -> Iterator[RenderableType]:
    cells = max(min(_TIMELINE_CELLS, round(summary.span_seconds)), 1)
    cell_seconds = summary.span_seconds / cells
    yield line(f"{name}: {span(summary.span_seconds)}")
    yield from (line(f"Note: {note}") for note in notes)
    for gpu in summary.gpus:
        yield from ("", _gpu_heading(gpu), _fields(_gpu_fields(gpu)))
        spans = ((each.start, each.end, each.regime) for each in gpu.timeline)
        yield line("  timeline  |", timeline(spans, cells, cell_seconds), "|")
    yield from ("", line(f"Timeline, {span(cell_seconds)} a mark: {LEGEND}, blank not logged"))
    for workload in summary.workloads:
        yield from ("", _workload_heading(workload), _fields(_workload_fields(workload)))
    yield from _advice(summary.gpus)


def _advice(gpus: Sequence[GpuSummary]) -> Iterator[RenderableType]:
    """The GPUs of one node mostly do the same work, so each advice is given once."""
    several_nodes = len({each.gpu.node for each in gpus}) > 1
    advised: dict[Advice, list[str]] = defaultdict(list)
    for gpu in gpus:
        if gpu.advice is not None:
            advised[gpu.advice].append(_number(gpu, with_node=several_nodes))
    for advice, numbers in advised.items():
        yield from ("", advice_text(advice, f"GPU {listed(numbers, _MOST_GPUS_NAMED)}"))


def _gpu_heading(summary: GpuSummary) -> Text:
    gpu, verdict = summary.gpu, summary.verdict
    identity = gpu.uuid.removeprefix(MADE_UP_UUID_PREFIX).removeprefix(f"{gpu.node}-")
    names = [each for each in (gpu.name, identity) if each and each != str(gpu.index)]
    title = f"GPU {_number(summary, with_node=True)}" + (f" ({', '.join(names)})" if names else "")
    source = f", from {verdict.source}" if verdict.source else ""
    return line(f"{title}: ", _label(verdict.regime), f", {verdict.confidence} confidence{source}")


def _gpu_fields(summary: GpuSummary) -> Iterator[tuple[str, str]]:
    yield "why", summary.verdict.reason
    yield "straggler", summary.straggler or ""
    yield "workload", ", ".join(dict.fromkeys(each.title for each in summary.owners))
    yield from _sums(summary.sums)
    throttled = (
        f"{reason.replace('_', ' ')} {span(seconds)}"
        for reason, seconds in summary.sums.device.throttled_seconds.items()
        if seconds
    )
    yield "throttled", ", ".join(throttled)


def _workload_heading(summary: WorkloadSummary) -> Text:
    key, gpus = summary.key, counted(summary.gpus, "GPU")
    about = filter(None, (key.revision and f"revision {key.revision}", key.model, gpus))
    return line(f"Workload {key.title} ({', '.join(about)}): ", _label(summary.verdict.regime))


def _workload_fields(summary: WorkloadSummary) -> Iterator[tuple[str, str]]:
    yield from _sums(summary.sums)
    tokens = totals.token_totals(summary.sums)
    step, token = totals.step_seconds(tokens), totals.token_seconds(tokens)
    rate = summary.tokens_per_second
    speeds = (
        step and f"{step * 1000:.1f} ms a step",
        token and f"{token * 1000:.1f} ms a token",
        rate and f"{rate:,.0f} tokens a second",
    )
    yield "speed", ", ".join(each for each in speeds if each)


def _sums(sums: Sums) -> Iterator[tuple[str, str]]:
    seconds = totals.regime_seconds(sums)
    if not (total := sum(seconds.values())):
        return
    longest_first = sorted(seconds.items(), key=lambda each: -each[1])
    shares = (f"{key} {span(s)} ({percent(s / total)})" for key, s in longest_first if s)
    yield "time", ", ".join(shares)
    if (dram := totals.decode_dram_ratio(sums)) is not None:
        judged = span(totals.decode_totals(sums).seconds)
        yield "decode", f"DRAM at {percent(dram)} over {judged} judged"
    links = (
        f"{name.replace('_', ' ')} {rate / 1e9:.3g} GB/s"
        for name, measured in sums.device.link_seconds.items()
        if measured and (rate := sums.device.link_bytes[name] / measured) >= _LEAST_LINK_RATE_SHOWN
    )
    yield "links", ", ".join(links)
    if joules := sums.device.joules:
        yield "energy", scaled(joules / 3600, {"kWh": 1e3, "Wh": 1, "mWh": 1e-3})


def _fields(rows: Iterable[tuple[str, str]]) -> RenderableType:
    return fields((row for row in rows if row[1]), label_width=len("throttled"))


def _label(regime: Regime) -> Text:
    return text(regime, f"bold {COLOURS.get(regime, '')}")


def _number(summary: GpuSummary, *, with_node: bool) -> str:
    gpu, instance = summary.gpu, summary.gpu_instance_id
    node = f" on {gpu.node}" if with_node and gpu.node else ""
    return str(gpu.index) + ("" if instance is None else f" MIG {instance}") + node
