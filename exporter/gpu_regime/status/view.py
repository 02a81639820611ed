"""What `status` prints: the notices, a table, and then a paragraph for each GPU."""

from collections.abc import Callable, Iterator
from datetime import datetime
from types import SimpleNamespace
from typing import TypeAlias

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from gpu_regime.core.quantities import ABSENT, percent, span
from gpu_regime.terminal import drawing
from gpu_regime.terminal.drawing import Cell, fields, text
from gpu_regime.terminal.regime_row import COLOURS, LEGEND, timeline

# The document of docs/reference/api.md, and one entry of its `gpus`, with keys as attributes.
Node: TypeAlias = SimpleNamespace
Gpu: TypeAlias = SimpleNamespace

_MARKS = {"critical": ("FAULT", "bold red"), "warning": ("WARNING", "bold yellow")}
_MARK_CELLS, _LABEL_CELLS, _TIMELINE_CELLS, _GAP_CELLS = 7, 14, 20, 2
# A longer name folds before another column is left out for it.
_NAME_CELLS = 24
# A young daemon has little history, so its timeline starts short and grows in these steps.
_TIMELINE_STEPS_SECONDS = (120.0, 300.0)


def view(node: Node, width: int, *, all_in_full: bool) -> Iterator[RenderableType]:
    """A GPU that needs attention is always told in full."""
    urgent = sorted(filter(_needs_attention, node.gpus), key=_worst_first)
    title = f"gpu-regime {node.exporter_version}, {node.mode}, {_moment(node.time, ':%S')}"
    yield from (text(title, "bold"), text(node.clock_test.summary))
    notices = [(_mark(each.severity), each.text) for each in node.notices]
    if notices := notices + [row for gpu in urgent for row in _attention(gpu, node)]:
        yield fields(notices, indent=0, label_width=_MARK_CELLS)
    if not node.gpus:
        return
    yield from ("", _table(node, width))
    for gpu in (*urgent, *(gpu for gpu in node.gpus if gpu not in urgent)):
        full = all_in_full or gpu in urgent
        if full or gpu.regime not in (None, "idle"):
            rows = [*_brief(gpu, node, full), *(_rest(gpu, node) if full else ())]
            known = [(label, words) for label, words in rows if words]
            yield from ("", _title(gpu), fields(known, label_width=_LABEL_CELLS))
    yield from ("", _schedule(node))
    # The table may have scrolled away by now.
    if urgent:
        yield text(f"Needs attention: GPU {', '.join(map(place, urgent))}.", "bold")


def place(gpu: Gpu) -> str:
    """3 for a GPU, and 3/1 for one of its MIG instances."""
    return f"{gpu.gpu}" + ("" if gpu.gpu_instance_id is None else f"/{gpu.gpu_instance_id}")


def _needs_attention(gpu: Gpu) -> bool:
    return any(notice.severity != "info" for notice in gpu.notices)


def _worst_first(gpu: Gpu) -> tuple[bool, float]:
    return gpu.notices[0].severity != "critical", -gpu.notices[0].weight


def _mark(severity: str) -> Cell:
    return text(*_MARKS.get(severity, ("NOTE", "bold")))


def _attention(gpu: Gpu, node: Node) -> Iterator[tuple[Cell, Cell]]:
    yield from ((_mark(each.severity), f"GPU {place(gpu)}: {each.text}") for each in gpu.notices)
    if action := next((each.action for each in gpu.notices if each.action), None):
        yield "", f"Try first: {action}"
    if gpu.words.pods:
        yield "", ": ".join(gpu.words.pods)
    for each in gpu.notices:
        if each.since:
            yield "", f"{_since(each.since, node)} {each.detail or ''}"


def _table(node: Node, width: int) -> Table:
    """One row for each GPU, with as many columns as there is room for."""
    oldest = min((gpu.timeline[0].start for gpu in node.gpus if gpu.timeline), default=node.time)
    steps = (each for each in _TIMELINE_STEPS_SECONDS if node.time - oldest <= each)
    seconds = next(steps, node.timeline_seconds)
    recent = f"LAST {seconds / 60:.0f} MIN"
    cells: dict[str, Callable[[Gpu], Cell | None]] = {
        "GPU": lambda gpu: text(f"{place(gpu)} !", "bold") if _needs_attention(gpu) else place(gpu),
        "WORKLOAD": lambda gpu: gpu.words.workload,
        "REGIME": _regime,
        "CONFIDENCE": lambda gpu: gpu.confidence,
        "COMPUTE": lambda gpu: percent(gpu.compute_active_ratio),
        "DRAM": lambda gpu: _marked(percent(gpu.dram_active_ratio), gpu.source),
        "TOKEN": lambda gpu: gpu.words.inter_token,
        "DECODE": _decode,
        recent: lambda gpu: _timeline(gpu, node.time - seconds, seconds),
    }
    if not node.engines:
        del cells["TOKEN"]
    columns = {title: [text(cells[title](gpu) or ABSENT) for gpu in node.gpus] for title in cells}
    widths = {title: max(len(title), *(x.cell_len for x in columns[title])) for title in columns}
    widths["WORKLOAD"] = min(widths["WORKLOAD"], _NAME_CELLS)
    for title in ("CONFIDENCE", "COMPUTE", recent, "DRAM", "TOKEN", "WORKLOAD"):
        if sum(widths[each] + _GAP_CELLS for each in columns) - _GAP_CELLS > width:
            columns.pop(title, None)
    drawn = drawing.table([*columns], zip(*columns.values(), strict=True), "<" * len(columns))
    for column, title in zip(drawn.columns, columns, strict=True):
        column.no_wrap = title != "WORKLOAD"
    if recent in columns:
        drawn.caption, drawn.caption_justify, drawn.caption_style = LEGEND, "right", "dim"
    return drawn


def _regime(gpu: Gpu) -> Cell:
    if not gpu.up:
        return text("no answer", "red")
    return "paused" if gpu.paused else text(gpu.regime or "MIG", COLOURS.get(gpu.regime, ""))


def _marked(figure: str, source: str | None) -> str:
    """A tilde marks an estimate."""
    return f"~{figure}" if source == "nvml" and figure != ABSENT else figure


def _decode(gpu: Gpu) -> Cell | None:
    if gpu.decode and gpu.decode.stalled:
        return text("stalled", "red")
    if not gpu.words.decode_dram:
        return None
    now, threshold = gpu.words.decode_dram
    sign, style = ("<", "bold red") if gpu.decode.below_threshold else (">=", "")
    return text(f"{_marked(now, gpu.decode.source)} {sign} {threshold}", style)


def _timeline(gpu: Gpu, start: float, seconds: float) -> Text:
    spans = ((each.start - start, each.end - start, each.regime) for each in gpu.timeline)
    return timeline(spans, _TIMELINE_CELLS, seconds / _TIMELINE_CELLS)


def _title(gpu: Gpu) -> Cell:
    name = " ".join(filter(None, (f"GPU {place(gpu)}", gpu.words.workload, gpu.workload.revision)))
    says = gpu.advice.title if gpu.advice else gpu.regime
    return text(f"{name}: {says}" if says else name, f"bold {COLOURS.get(gpu.regime, '')}")


def _brief(gpu: Gpu, node: Node, full: bool) -> Iterator[tuple[str, str | None]]:
    test = gpu.clock_test
    yield "Fault", gpu.fault
    yield from (each for each in gpu.words.facts if each[0] == "Serving")
    if gpu.reason:
        basis = ", ".join(filter(None, (gpu.source, f"{gpu.confidence} confidence")))
        yield "Counters", f"{'Before the lock: ' if gpu.paused else ''}{gpu.reason} ({basis})"
    yield "Estimate", gpu.estimate_note
    yield "Low confidence", gpu.confidence_reason
    if not _needs_attention(gpu):
        yield from (("Note", each.text) for each in gpu.notices if each.text != test.summary)
    # That the test is off is said once, at the end.
    if (full and node.clock_test.enabled) or test.phase or test.last_stop:
        yield "Clock test", test.summary
    if result := test.last_result:
        bound = "-bound" * (result.verdict in ("compute", "memory", "latency"))
        age = _age(result.time, node)
        yield "Last result", f"{result.verdict}{bound}, {age} ago. {result.reason}"
        yield from (each for each in gpu.words.last_result if full or each[0] == "Energy")
    yield from (("Disagreement", each.text) for each in gpu.disagreements)


def _rest(gpu: Gpu, node: Node) -> Iterator[tuple[str, str | None]]:
    yield "Arithmetic", gpu.words.arithmetic
    if change := gpu.trend and gpu.trend.change:
        yield "Change", f"{_since(change.since, node)} {change.text}"
    if advice := gpu.advice:
        lists = ("Helps", "+", advice.helps), ("Will not help", "-", advice.will_not_help)
        for label, sign, steps in lists:
            yield from (("" if at else label, f"{sign} {each}") for at, each in enumerate(steps))
    yield from (each for each in gpu.words.facts if each[0] != "Serving")


def _schedule(node: Node) -> str:
    window = node.clock_test.next_window
    if not node.clock_test.enabled:
        return "The clock test is off."
    if window is None:
        return "The clock test has no window to come."
    if window.start <= node.time:
        return f"The clock test's window is open until {_moment(window.end)}."
    return f"The clock test's next window opens {_moment(window.start)}."


def _since(unix: float, node: Node) -> str:
    return f"Since {_moment(unix, ':%S')} ({_age(unix, node)})."


def _age(unix: float, node: Node) -> str:
    return span(max(node.time - unix, 0), decimals=0)


def _moment(unix: float, seconds: str = "") -> str:
    return datetime.fromtimestamp(unix).astimezone().strftime(f"%a %Y-%m-%d %H:%M{seconds} %Z")
