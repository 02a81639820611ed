"""One line for each GPU, with as many columns as the terminal has room for."""

import math
from collections.abc import Callable, Sequence

from gpu_regime.status.document import Decode, Gpu, Node
from gpu_regime.terminal.screen import Line, Text, cells, fitted

# The terminal's own colours, which suit its background, nearest to those of the page.
COLOURS = {"compute": "yellow", "memory": "blue", "balanced": "green", "latency": "magenta"}
_LETTERS = {"compute": "C", "memory": "M", "balanced": "B", "latency": "L", "idle": "."}
_LEGEND = "C compute, M memory, B balanced, L latency, . idle, ? unknown"
_TIMELINE_CELLS = 20
# A young daemon has little history, so its timeline starts short and grows in these steps.
_TIMELINE_STEPS_SECONDS = (120.0, 300.0)
_WORKLOAD_CELLS = (12, 32)
_GAP = "  "


def percent(ratio: float | None, source: str | None = None) -> str:
    return "-" if ratio is None else f"{'~' if source == 'nvml' else ''}{ratio:.0%}"


def against_threshold(decode: Decode) -> tuple[str, str]:
    """Decode dram% and its threshold, rounded so that the two do not seem equal unless they are."""
    ratio, threshold = decode.dram_active_ratio or 0.0, decode.threshold_ratio
    now = percent(ratio, decode.source)
    if threshold is None:
        return now, "-"
    line = round(threshold * 100, 1)
    if 0 <= ratio <= 1 and (round(ratio * 100) - line) * (ratio - threshold) <= 0:
        tenths = (math.floor if ratio < threshold else math.ceil)(ratio * 1000)
        now = f"{'~' * (decode.source == 'nvml')}{tenths / 10:g}%"
    return now, f"{line:g}%"


def workload_name(gpu: Gpu) -> str | None:
    workload = gpu.workload
    name = workload.name or (workload.pods[0].name if workload.pods else None)
    return (
        f"{workload.namespace}/{name}" if name and workload.namespace not in (None, name) else name
    )


def _regime(gpu: Gpu) -> Text:
    if not gpu.up:
        return Text("no answer", "red")
    if gpu.paused:
        return Text("paused")
    return Text(gpu.regime or "MIG", COLOURS.get(gpu.regime or ""))


def _decode(gpu: Gpu) -> Text:
    decode = gpu.decode
    if decode and decode.stalled:
        return Text("stalled", "red")
    if decode is None or decode.dram_active_ratio is None:
        return Text("-")
    now, threshold = against_threshold(decode)
    if decode.below_threshold:
        return Text(f"{now} < {threshold}", "red", bold=True)
    return Text(f"{now} >= {threshold}")


_COLUMNS: dict[str, Callable[[Gpu], Text]] = {
    "GPU": lambda gpu: Text(gpu.place + " !" * gpu.needs_attention, bold=gpu.needs_attention),
    "WORKLOAD": lambda gpu: Text(workload_name(gpu) or "-"),
    "REGIME": _regime,
    "CONFIDENCE": lambda gpu: Text(gpu.confidence or "-"),
    "COMPUTE": lambda gpu: Text(percent(gpu.compute_active_ratio)),
    "DRAM": lambda gpu: Text(percent(gpu.dram_active_ratio, gpu.source)),
    "DECODE": _decode,
}
_TIMELINE = "timeline"
_FIRST_TO_GO = ("CONFIDENCE", "COMPUTE", _TIMELINE, "DRAM", "WORKLOAD")


def table(node: Node, gpus: Sequence[Gpu], width: int) -> list[Line]:
    columns = {name: [Text(name, bold=True), *map(cell, gpus)] for name, cell in _COLUMNS.items()}
    widths = _widths(
        {name: max(cells(each.text) for each in column) for name, column in columns.items()}, width
    )
    lines = [
        [
            column[row]._replace(text=fitted(column[row].text, widths[name]) + _GAP)
            for name, column in columns.items()
            if name in widths
        ]
        for row in range(len(gpus) + 1)
    ]
    if _TIMELINE in widths:
        oldest = min((gpu.timeline[0].start for gpu in gpus if gpu.timeline), default=node.time)
        steps = (each for each in _TIMELINE_STEPS_SECONDS if node.time - oldest <= each)
        seconds = next(steps, node.timeline_seconds)
        lines[0].append(Text(f"LAST {seconds / 60:.0f} MIN", bold=True))
        for line, gpu in zip(lines[1:], gpus, strict=True):
            line.extend(_timeline(gpu, node.time, seconds))
        if len(_LEGEND) <= width:
            used = sum(widths.values()) + len(_GAP) * (len(widths) - 1)
            lines.append([Text(_LEGEND.rjust(used))])
    return lines


def _widths(wanted: dict[str, int], width: int) -> dict[str, int]:
    least, most = (min(wanted["WORKLOAD"], each) for each in _WORKLOAD_CELLS)
    widths = wanted | {"WORKLOAD": least, _TIMELINE: _TIMELINE_CELLS}

    def spare() -> int:
        return width - sum(widths.values()) - len(_GAP) * (len(widths) - 1)

    for name in _FIRST_TO_GO:
        if spare() < 0:
            del widths[name]
    if "WORKLOAD" in widths:
        widths["WORKLOAD"] = min(least + spare(), most)
    return widths


def _timeline(gpu: Gpu, now: float, seconds: float) -> Line:
    """Each letter is the regime that took most of its stretch of time."""
    line, step = [], seconds / _TIMELINE_CELLS
    for cell in range(_TIMELINE_CELLS):
        start = now - seconds + cell * step
        shares: dict[str, float] = {}
        for span in gpu.timeline:
            if (overlap := min(span.end, start + step) - max(span.start, start)) > 0:
                shares[span.regime] = shares.get(span.regime, 0.0) + overlap
        regime = max(shares, key=lambda each: shares[each], default="")
        line.append(Text(_LETTERS.get(regime, "?") if regime else " ", COLOURS.get(regime)))
    return line
