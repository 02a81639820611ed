"""What `gpu-regime doctor` prints. `serve` must not import this."""

from collections.abc import Iterator

from rich.console import RenderableType

from gpu_regime.server.doctor.checkup import Check, Level
from gpu_regime.terminal.drawing import Cell, fields, text

_COLOURS = {"ok": "green", "note": "", "warn": "yellow", "fail": "red"}


def text_parts(found: dict[str, list[Check]]) -> Iterator[RenderableType]:
    for heading, checks in found.items():
        yield from (text(heading, "bold"), fields(_rows(checks), label_width=len("warn ")), "")
    levels = [check.level for checks in found.values() for check in checks]
    failures, warnings = levels.count(Level.FAIL), levels.count(Level.WARN)
    verdict = "cannot judge every GPU" if failures else "can judge every GPU"
    counts = f"failures: {failures}, warnings: {warnings}"
    yield text(f"gpu-regime {verdict} on this node ({counts}).", "bold")


def _rows(checks: list[Check]) -> Iterator[tuple[Cell, Cell]]:
    for check, following in zip(checks, [*checks[1:], None], strict=False):
        yield text(check.level, _COLOURS[check.level]), check.text
        # Eight GPUs that lack the same thing get their remedy once, after the last.
        if check.remedy and not (following and following.remedy == check.remedy):
            yield "", f"-> {check.remedy}"
