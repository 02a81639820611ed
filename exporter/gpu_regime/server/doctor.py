"""`gpu-regime doctor` watches the node, and prints what it finds. `serve` must not import this."""

import asyncio
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from gpu_regime.clock_test.journal import OthersLocks
from gpu_regime.clock_test.obstacles import obstacles
from gpu_regime.core.engines import EngineSample
from gpu_regime.core.pipeline import Pipeline
from gpu_regime.core.scalars import Duration
from gpu_regime.server.checkup import Check, Level, Watched, checkup, has_heard_from_all
from gpu_regime.server.config.config_file import Configuration
from gpu_regime.server.logs import command_logs
from gpu_regime.server.real_node import LiveNode
from gpu_regime.system.clock import Clock
from gpu_regime.terminal.drawing import Cell, fields, show, text

_LONGEST_INTERVAL_SECONDS = 0.5
# GPM needs two samples for its first figure, and an engine found in the cluster needs a scrape.
_TICKS_ONCE_HEARD = 4
# Longer than any source takes to be given up on: NVML's start, at 10 s, is the slowest.
_LONGEST_WATCH_SECONDS = 15.0
_COLOURS = {"ok": "green", "note": "", "warn": "yellow", "fail": "red"}


def examine(configuration: Configuration) -> bool:
    """Print what is found. Returns whether every GPU can be judged."""
    found = checkup(asyncio.run(_watch_briefly(configuration)), obstacles(configuration.settings))
    levels = Counter(check.level for checks in found.values() for check in checks)
    for heading, checks in found.items():
        show([text(heading, "bold"), fields(_rows(checks), label_width=len("warn ")), ""])
    verdict = "cannot judge every GPU" if levels[Level.FAIL] else "can judge every GPU"
    counts = f"failures: {levels[Level.FAIL]}, warnings: {levels[Level.WARN]}"
    show([text(f"gpu-regime {verdict} on this node ({counts}).", "bold")])
    return not levels[Level.FAIL]


async def _watch_briefly(configuration: Configuration) -> Watched:
    """Until every source has answered or failed."""
    interval = Duration(min(configuration.settings.interval, _LONGEST_INTERVAL_SECONDS))
    settings, clock = replace(configuration.settings, interval=interval), Clock()
    quick = replace(configuration, settings=settings)
    answers: dict[str, EngineSample] = {}
    seen: list[Watched] = []
    end = clock.monotonic() + _LONGEST_WATCH_SECONDS

    def enough(pipeline: Pipeline) -> bool:
        observation, snapshot = pipeline.observation, pipeline.snapshot()
        answers.update({each.engine_id: each for each in observation.engine_samples})
        watched = Watched(settings, observation, snapshot, dict(answers))
        seen.append(watched)
        heard = sum(map(has_heard_from_all, seen))
        return (heard >= _TICKS_ONCE_HEARD and has_heard_from_all(watched)) or observation.at >= end

    # Every fault is in the findings, so the log need not tell it as well.
    with command_logs(replace(settings.log, level="error")):
        node, locks = LiveNode(lambda: quick, clock), OthersLocks(settings.state_dir)
        try:
            await Pipeline().watch(node.observations(), enough, locks.under_test)
        finally:
            await node.close()
    return seen[-1]


def _rows(checks: list[Check]) -> Iterator[tuple[Cell, Cell]]:
    for check, following in zip(checks, [*checks[1:], None], strict=False):
        yield text(check.level, _COLOURS[check.level]), check.text
        # Eight GPUs that lack the same thing get their remedy once, after the last.
        if check.remedy and not (following and following.remedy == check.remedy):
            yield "", f"-> {check.remedy}"
