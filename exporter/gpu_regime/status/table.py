"""One row for each GPU, with as many columns as the terminal has room for."""

from collections.abc import Callable, Sequence

from rich.table import Table
from rich.text import Text

from gpu_regime.core.quantities import ABSENT, percent
from gpu_regime.status.document import Gpu, Node
from gpu_regime.terminal import drawing
from gpu_regime.terminal.drawing import Cell, text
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
    cells: dict[str, Callable[[Gpu], Cell]] = {
        "GPU": lambda gpu: text(f"{gpu.place} !", "bold") if gpu.needs_attention else gpu.place,
        "WORKLOAD": lambda gpu: gpu.words.workload or ABSENT,
        "REGIME": _regime,
        "CONFIDENCE": lambda gpu: gpu.confidence or ABSENT,
        "COMPUTE": lambda gpu: percent(gpu.compute_active_ratio),
        "DRAM": lambda gpu: _marked(percent(gpu.dram_active_ratio), gpu.source),
        "TOKEN": lambda gpu: gpu.words.inter_token or ABSENT,
        "DECODE": _decode,
        recent: lambda gpu: _timeline(gpu, node.time, seconds),
    }
    columns = {title: [text(cell(gpu)) for gpu in gpus] for title, cell in cells.items()}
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
    def cells(title: str) -> int:
        widest = max(len(title), *(each.cell_len for each in columns[title]))
        return min(widest, _NAME_CELLS) if title == "WORKLOAD" else widest

    return sum(map(cells, columns)) + _GAP_CELLS * (len(columns) - 1)


def _regime(gpu: Gpu) -> Text:
    if not gpu.up:
        return text("no answer", "red")
    if gpu.paused:
        return text("paused")
    return text(gpu.regime or "MIG", COLOURS.get(gpu.regime or "", ""))


def _marked(figure: str, source: str | None) -> str:
    """A tilde marks an estimate."""
    return f"~{figure}" if source == "nvml" and figure != ABSENT else figure


def _decode(gpu: Gpu) -> Cell:
    if gpu.decode and gpu.decode.stalled:
        return text("stalled", "red")
    if not (gpu.decode and gpu.words.decode_dram):
        return ABSENT
    now, threshold = gpu.words.decode_dram
    sign, style = ("<", "bold red") if gpu.decode.below_threshold else (">=", "")
    return text(f"{_marked(now, gpu.decode.source)} {sign} {threshold}", style)


def _timeline(gpu: Gpu, now: float, seconds: float) -> Text:
    start = now - seconds
    spans = ((each.start - start, each.end - start, each.regime) for each in gpu.timeline)
    return timeline(spans, _TIMELINE_CELLS, seconds / _TIMELINE_CELLS)
