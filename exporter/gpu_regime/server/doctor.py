"""`gpu-regime doctor` watches the node, and prints what it finds. `serve` must not import this."""

from collections.abc import Iterator

from msgspec.structs import replace
from rich.console import RenderableType

from gpu_regime.clock_test.journal import OthersLocks
from gpu_regime.core.engines import EngineSample
from gpu_regime.core.loop import Tick, watch
from gpu_regime.core.scalars import Duration
from gpu_regime.server.checkup import Check, Level, Watched, has_heard_from_all
from gpu_regime.server.config.config_file import Configuration
from gpu_regime.server.logs import command_logs
from gpu_regime.server.real_node import LiveNode
from gpu_regime.system.clock import Clock
from gpu_regime.terminal.drawing import Cell, fields, text

_LONGEST_INTERVAL_SECONDS = 0.5
# GPM needs two samples for its first figure, and an engine found in the cluster needs a scrape.
_TICKS_ONCE_HEARD = 4
# Longer than any source takes to be given up on: NVML's start, at 10 s, is the slowest.
_LONGEST_WATCH_SECONDS = 15.0
_COLOURS = {"ok": "green", "note": "", "warn": "yellow", "fail": "red"}


async def watch_briefly(configuration: Configuration) -> Watched:
    """Until every source has answered or failed."""
    interval = Duration(min(configuration.settings.interval, _LONGEST_INTERVAL_SECONDS))
    settings, clock = replace(configuration.settings, interval=interval), Clock()
    quick = replace(configuration, settings=settings)
    answers: dict[str, EngineSample] = {}
    seen: list[Watched] = []
    ends_at = clock.monotonic() + _LONGEST_WATCH_SECONDS

    def keep(tick: Tick) -> None:
        observation = tick.observation
        answers.update({each.engine_id: each for each in observation.engine_samples})
        faults = observation.nvml.gpu_faults
        engines, mode = observation.engines, observation.cluster.operator_mode
        seen.append(Watched(settings, tick.snapshot, engines, dict(answers), faults, mode))

    def enough(tick: Tick) -> bool:
        heard = sum(map(has_heard_from_all, seen))
        done = heard >= _TICKS_ONCE_HEARD and has_heard_from_all(seen[-1])
        return done or tick.observation.at >= ends_at

    # Every fault is in the findings, so the log need not tell it as well.
    with command_logs(replace(settings.log, level="error")):
        node, locks = LiveNode(lambda: quick, clock), OthersLocks(settings.state_dir)
        try:
            await watch(node.observations(), keep, locked=locks.under_test, until=enough)
        finally:
            await node.close()
    return seen[-1]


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
