"""What `status` prints: the notices, the table, and then a paragraph for each GPU."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding

from gpu_regime.status.document import Gpu, Node, Notice
from gpu_regime.status.facts import brief, facts
from gpu_regime.status.table import table
from gpu_regime.status.wording import bound, moment, schedule, since, workload_name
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
    worst_first = sorted(gpus, key=lambda gpu: gpu.notices[0].rank if gpu.needs_attention else (3,))
    urgent = [gpu for gpu in worst_first if gpu.needs_attention]
    title = f"gpu-regime {node.exporter_version}, {node.mode}, {moment(node.time, ':%S')}"
    yield text(title, "bold")
    yield text(node.clock_test.summary)
    notices = [_notice(each, "") for each in node.notices]
    notices += [row for gpu in urgent for row in _attention(gpu, node)]
    if notices:
        yield fields(notices, indent=0, label_width=_MARK_CELLS)
    if not gpus:
        return
    yield ""
    yield table(node, gpus, width)
    for gpu in worst_first:
        full = chosen is not None or gpu.needs_attention
        if full or gpu.regime not in (None, "idle"):
            yield ""
            yield _title(gpu)
            yield from _paragraph(facts(gpu, node) if full else brief(gpu, node), width)
    yield ""
    yield text(schedule(node))
    # The table may have scrolled away by now.
    if urgent:
        yield text(f"Needs attention: GPU {', '.join(gpu.place for gpu in urgent)}.", "bold")


def _notice(notice: Notice, subject: str) -> tuple[Cell, Cell]:
    return text(*_MARKS.get(notice.severity, ("NOTE", "bold"))), subject + notice.text


def _attention(gpu: Gpu, node: Node) -> Iterator[tuple[Cell, Cell]]:
    yield from (_notice(each, f"GPU {gpu.place}: ") for each in gpu.notices)
    if action := next((each.action for each in gpu.notices if each.action), None):
        yield "", f"Try first: {action}"
    if pods := ", ".join(f"{pod.namespace}/{pod.name}" for pod in gpu.workload.pods):
        yield "", f"{'Job' if gpu.workload.namespace == 'slurm' else 'Pod'}: {pods}"
    for each in gpu.notices:
        if each.since:
            yield "", f"{since(each.since, node)} {each.detail or ''}"


def _title(gpu: Gpu) -> Cell:
    name = " ".join(filter(None, (f"GPU {gpu.place}", workload_name(gpu), gpu.workload.revision)))
    says = gpu.advice.title if gpu.advice else bound(gpu.regime) if gpu.regime else None
    return text(f"{name}: {says}" if says else name, f"bold {COLOURS.get(gpu.regime or '', '')}")


def _paragraph(rows: Iterable[tuple[str, str]], width: int) -> Iterator[RenderableType]:
    if width >= _NARROW:
        yield fields(rows, label_width=_LABEL_CELLS)
        return
    for label, words in rows:
        if label:
            yield text(f"  {label}")
        yield Padding.indent(text(words), 4)
