"""What `status` prints: the notices, the table, and then a paragraph for each GPU."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from rich.console import RenderableType
from rich.padding import Padding

from gpu_regime.status.document import Gpu, Node, Notice
from gpu_regime.status.table import table
from gpu_regime.terminal.drawing import Cell, fields, text
from gpu_regime.terminal.regime_row import COLOURS

_MARKS = {"critical": ("FAULT", "bold red"), "warning": ("WARNING", "bold yellow")}
_MARK_CELLS = 7
_LABEL_CELLS = 14
# On a narrower terminal, a label takes a line of its own.
_NARROW = 60


def view(node: Node, chosen: Sequence[Gpu] | None, width: int) -> Iterator[RenderableType]:
    """A GPU is told in full when it was chosen or needs attention, and otherwise in brief."""
    gpus = node.gpus if chosen is None else chosen
    urgent = sorted((gpu for gpu in gpus if gpu.needs_attention), key=_worst_first)
    title = f"gpu-regime {node.exporter_version}, {node.mode}, {_moment(node.time, ':%S')}"
    yield from (text(title, "bold"), node.clock_test.summary)
    notices = [_notice(each, "") for each in node.notices]
    if notices := notices + [row for gpu in urgent for row in _attention(gpu, node)]:
        yield fields(notices, indent=0, label_width=_MARK_CELLS)
    if not gpus:
        return
    yield from ("", table(node, gpus, width))
    for gpu in (*urgent, *(gpu for gpu in gpus if not gpu.needs_attention)):
        full = chosen is not None or gpu.needs_attention
        if full or gpu.regime not in (None, "idle"):
            rows = [*_brief(gpu, node, full), *(_rest(gpu, node) if full else ())]
            yield from ("", _title(gpu), *_paragraph(rows, width))
    yield from ("", _schedule(node))
    # The table may have scrolled away by now.
    if urgent:
        yield text(f"Needs attention: GPU {', '.join(gpu.place for gpu in urgent)}.", "bold")


def _worst_first(gpu: Gpu) -> tuple[bool, float]:
    return gpu.notices[0].severity != "critical", -gpu.notices[0].weight


def _notice(notice: Notice, subject: str) -> tuple[Cell, Cell]:
    return text(*_MARKS.get(notice.severity, ("NOTE", "bold"))), subject + notice.text


def _attention(gpu: Gpu, node: Node) -> Iterator[tuple[Cell, Cell]]:
    yield from (_notice(each, f"GPU {gpu.place}: ") for each in gpu.notices)
    if action := next((each.action for each in gpu.notices if each.action), None):
        yield "", f"Try first: {action}"
    if gpu.words.pods:
        yield "", ": ".join(gpu.words.pods)
    for each in gpu.notices:
        if each.since:
            yield "", f"{_since(each.since, node)} {each.detail or ''}"


def _title(gpu: Gpu) -> Cell:
    name = " ".join(filter(None, (f"GPU {gpu.place}", gpu.words.workload, gpu.workload.revision)))
    says = gpu.advice.title if gpu.advice else gpu.regime
    return text(f"{name}: {says}" if says else name, f"bold {COLOURS.get(gpu.regime or '', '')}")


def _brief(gpu: Gpu, node: Node, full: bool) -> Iterator[tuple[str, str | None]]:
    test = gpu.clock_test
    yield "Fault", gpu.fault
    yield from (each for each in gpu.words.facts if each[0] == "Serving")
    if gpu.reason:
        basis = ", ".join(filter(None, (gpu.source, f"{gpu.confidence} confidence")))
        yield "Counters", f"{'Before the lock: ' * gpu.paused}{gpu.reason} ({basis})"
    yield "Estimate", gpu.estimate_note
    yield "Low confidence", gpu.confidence_reason
    if not gpu.needs_attention:
        yield from (("Note", each.text) for each in gpu.notices if each.text != test.summary)
    # That the test is off is said once, at the end.
    if (full and node.clock_test.enabled) or test.phase or test.last_stop:
        yield "Clock test", test.summary
    if result := test.last_result:
        bound = "-bound" * (result.verdict in ("compute", "memory", "latency"))
        yield (
            "Last result",
            f"{result.verdict}{bound}, {_age(result.time, node)} ago. {result.reason}",
        )
        if full and result.sensitivity is not None:
            key = "where 1 follows the SM clock and 0 ignores it"
            yield "Sensitivity", f"{result.sensitivity:.2f}, {key}."
        yield "Energy", result.energy_summary
    yield from (("Disagreement", each.text) for each in gpu.disagreements)


def _rest(gpu: Gpu, node: Node) -> Iterator[tuple[str, str | None]]:
    yield "Arithmetic", " ".join(gpu.words.arithmetic)
    if change := gpu.trend and gpu.trend.change:
        yield "Change", f"{_since(change.since, node)} {change.text}"
    if advice := gpu.advice:
        lists = ("Helps", "+", advice.helps), ("Will not help", "-", advice.will_not_help)
        for label, sign, steps in lists:
            yield from (("" if at else label, f"{sign} {each}") for at, each in enumerate(steps))
    yield from (each for each in gpu.words.facts if each[0] != "Serving")


def _paragraph(rows: list[tuple[str, str | None]], width: int) -> Iterator[RenderableType]:
    known = [(label, words) for label, words in rows if words]
    if width >= _NARROW:
        yield fields(known, label_width=_LABEL_CELLS)
        return
    for label, words in known:
        if label:
            yield f"  {label}"
        yield Padding.indent(text(words), 4)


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
    seconds = max(node.time - unix, 0)
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.0f} h"


def _moment(unix: float, seconds: str = "") -> str:
    return datetime.fromtimestamp(unix).astimezone().strftime(f"%a %Y-%m-%d %H:%M{seconds} %Z")
