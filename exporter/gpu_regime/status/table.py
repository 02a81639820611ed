"""One row for each GPU, with as many columns as the terminal has room for."""

from collections.abc import Callable, Sequence

from rich.table import Table
from rich.text import Text

from gpu_regime.core.quantities import ABSENT, duration, percent
from gpu_regime.status.document import Gpu, Node
from gpu_regime.status.wording import against_threshold, dram_percent, workload_name
from gpu_regime.terminal import drawing
from gpu_regime.terminal.drawing import text
from gpu_regime.terminal.regime_row import COLOURS, LEGEND, timeline

_TIMELINE_CELLS = 20
# A young daemon has little history, so its timeline starts short and grows in these steps.
_TIMELINE_STEPS_SECONDS = (120.0, 300.0)
# A longer name folds before another column is left out for it.
_NAME_CELLS = 24
_GAP_CELLS = 2


def table(node: Node, gpus: Sequence[Gpu], width: int) -> Table:
    oldest = min((gpu.timeline[0].start for gpu in gpus if gpu.timeline), default=node.time)
    steps = (each for each in _TIMELINE_STEPS_SECONDS if node.time - oldest <= each)
    seconds = next(steps, node.timeline_seconds)
    recent = f"LAST {seconds / 60:.0f} MIN"
    cells: dict[str, Callable[[Gpu], Text]] = {
        "GPU": lambda gpu: (
            text(f"{gpu.place} !", "bold") if gpu.needs_attention else text(gpu.place)
        ),
        "WORKLOAD": lambda gpu: text(workload_name(gpu) or ABSENT),
        "REGIME": _regime,
        "CONFIDENCE": lambda gpu: text(gpu.confidence or ABSENT),
        "COMPUTE": lambda gpu: text(percent(gpu.compute_active_ratio)),
        "DRAM": lambda gpu: text(dram_percent(gpu.dram_active_ratio, gpu.source)),
        "TOKEN": lambda gpu: _inter_token(gpu, node),
        "DECODE": _decode,
        recent: lambda gpu: _timeline(gpu, node.time, seconds),
    }
    columns = {title: [*map(cell, gpus)] for title, cell in cells.items()}
    if not node.engines:
        del columns["TOKEN"]
    for title in ("CONFIDENCE", "COMPUTE", recent, "DRAM", "TOKEN", "WORKLOAD"):
        if _least_width(columns) > width:
            columns.pop(title, None)
    drawn = drawing.table([*columns], zip(*columns.values(), strict=True), "<" * len(columns))
    for column, title in zip(drawn.columns, columns, strict=True):
        column.no_wrap = title != "WORKLOAD"
    if recent in columns:
        drawn.caption, drawn.caption_justify, drawn.caption_style = LEGEND, "right", "dim"
    return drawn


def _least_width(columns: dict[str, list[Text]]) -> int:
    widths = {
        title: max(len(title), *(each.cell_len for each in cells))
        for title, cells in columns.items()
    }
    if "WORKLOAD" in widths:
        widths["WORKLOAD"] = min(widths["WORKLOAD"], _NAME_CELLS)
    return sum(widths.values()) + _GAP_CELLS * (len(widths) - 1)


def _regime(gpu: Gpu) -> Text:
    if not gpu.up:
        return text("no answer", "red")
    if gpu.paused:
        return text("paused")
    return text(gpu.regime or "MIG", COLOURS.get(gpu.regime or "", ""))


def _inter_token(gpu: Gpu, node: Node) -> Text:
    seconds = max((each.inter_token_seconds or 0.0 for each in node.engines_on(gpu)), default=0.0)
    return text(duration(seconds) if seconds else ABSENT)


def _decode(gpu: Gpu) -> Text:
    decode = gpu.decode
    if decode and decode.stalled:
        return text("stalled", "red")
    if decode is None or decode.dram_active_ratio is None:
        return text(ABSENT)
    now, threshold = against_threshold(decode)
    if decode.below_threshold:
        return text(f"{now} < {threshold}", "bold red")
    return text(f"{now} >= {threshold}")


def _timeline(gpu: Gpu, now: float, seconds: float) -> Text:
    start = now - seconds
    spans = ((each.start - start, each.end - start, each.regime) for each in gpu.timeline)
    return timeline(spans, _TIMELINE_CELLS, seconds / _TIMELINE_CELLS)
