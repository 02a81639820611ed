"""The document as lines: notices, the table, and then a paragraph for each GPU."""

from collections.abc import Sequence

from gpu_regime.status.document import Gpu, Node, Notice
from gpu_regime.status.facts import brief, facts
from gpu_regime.status.table import COLOURS, table, workload_name
from gpu_regime.status.words import bound, moment, since
from gpu_regime.terminal.screen import Line, Text, wrapped

_MARKS = {"critical": ("FAULT", "red"), "warning": ("WARNING", "yellow")}
_LABEL_CELLS = 17
# Under this, a label takes a line of its own.
_NARROW = 60


def view(node: Node, chosen: Sequence[Gpu] | None, width: int) -> list[Line]:
    """A GPU is told in full when it was chosen or needs attention, and otherwise in brief."""
    gpus = node.gpus if chosen is None else chosen
    title = f"gpu-regime {node.exporter_version}, {node.mode}, {moment(node.time, ':%S')}"
    lines = wrapped(Text(""), Text(title, bold=True), width)
    if node.clock_test.summary:
        lines += wrapped(Text(""), Text(node.clock_test.summary), width)
    worst_first = sorted(gpus, key=lambda gpu: gpu.notices[0].rank if gpu.needs_attention else (3,))
    for notice in node.notices:
        lines += _notice(notice, "", width)
    for gpu in worst_first:
        if gpu.needs_attention:
            lines += _attention(gpu, node, width)
    if not gpus:
        return lines
    lines += [[], *table(node, gpus, width)]
    for gpu in worst_first:
        full = chosen is not None or gpu.needs_attention
        if full or gpu.regime not in (None, "idle"):
            lines += [[], *_paragraph(gpu, node, width, full=full)]
    lines += [[], *wrapped(Text(""), Text(_schedule(node)), width)]
    # The table may have scrolled away by now.
    if urgent := [gpu.place for gpu in worst_first if gpu.needs_attention]:
        lines += wrapped(
            Text(""), Text(f"Needs attention: GPU {', '.join(urgent)}.", bold=True), width
        )
    return lines


def _notice(notice: Notice, subject: str, width: int) -> list[Line]:
    mark, colour = _MARKS.get(notice.severity, ("NOTE", None))
    return wrapped(Text(f"{mark:8}", colour, bold=True), Text(subject + notice.text), width)


def _attention(gpu: Gpu, node: Node, width: int) -> list[Line]:
    lines = [line for each in gpu.notices for line in _notice(each, f"GPU {gpu.place}: ", width)]
    action = next((each.action for each in gpu.notices if each.action), None)
    pods = ", ".join(f"{pod.namespace}/{pod.name}" for pod in gpu.workload.pods)
    holder = "Job" if gpu.workload.namespace == "slurm" else "Pod"
    texts = [action and f"Try first: {action}", pods and f"{holder}: {pods}"]
    texts += [
        f"{since(each.since, node)} {each.detail or ''}" for each in gpu.notices if each.since
    ]
    for text in filter(None, texts):
        lines += wrapped(Text(" " * 8), Text(text), width)
    return lines


def _paragraph(gpu: Gpu, node: Node, width: int, *, full: bool) -> list[Line]:
    name = " ".join(filter(None, (f"GPU {gpu.place}", workload_name(gpu), gpu.workload.revision)))
    says = gpu.advice.title if gpu.advice else bound(gpu.regime) if gpu.regime else None
    title = f"{name}: {says}" if says else name
    lines = wrapped(Text(""), Text(title, COLOURS.get(gpu.regime or ""), bold=True), width)
    for label, text in facts(gpu, node) if full else brief(gpu, node):
        if width >= _NARROW:
            lines += wrapped(Text(f"  {label}".ljust(_LABEL_CELLS)), Text(text), width)
        else:
            lines += [[Text(f"  {label}")]] if label else []
            lines += wrapped(Text("    "), Text(text), width)
    return lines


def _schedule(node: Node) -> str:
    window = node.clock_test.next_window
    if not node.clock_test.enabled:
        return "The clock test is off."
    if window is None:
        return "The clock test has no window to come."
    if window.start <= node.time:
        return f"The clock test's window is open until {moment(window.end)}."
    return f"The clock test's next window opens {moment(window.start)}."
