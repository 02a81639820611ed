"""gpu-regime doctor"""

from typing import TYPE_CHECKING

import click

from gpu_regime.cli.options import config_option

if TYPE_CHECKING:
    from gpu_regime.core.engines import EngineSample
    from gpu_regime.server.config.checked import Configuration
    from gpu_regime.server.doctor.checkup import Check, Watched
    from gpu_regime.terminal.screen import Line

_LONGEST_INTERVAL_SECONDS = 0.5
# GPM needs two samples for its first figure, and an engine found in the cluster needs a scrape.
_TICKS_ONCE_HEARD = 4
# Longer than any source takes to be given up on: NVML's start, at 10 s, is the slowest.
_LONGEST_WATCH_SECONDS = 15.0
_COLOURS = {"ok": "green", "note": None, "warn": "yellow", "fail": "red"}
_FAILED_STATUS = 1


@click.command()
@config_option
@click.pass_context
def command(context: click.Context, config_path: str | None) -> None:
    """Check this node: driver, sources, engines and clock test.

    It changes nothing, and needs no running exporter. The exit status is 1 if the driver cannot
    be read, or some GPU is missing or cannot be given a regime.
    """
    import asyncio

    from gpu_regime.clock_test.obstacles import obstacles
    from gpu_regime.server.config.checked import load
    from gpu_regime.server.doctor.checkup import Level, checkup
    from gpu_regime.terminal import screen

    configuration = load(config_path)
    found = checkup(asyncio.run(_watch(configuration)), obstacles(configuration.settings))
    levels = [finding.level for findings in found.values() for finding in findings]
    failures, warnings = levels.count(Level.FAIL), levels.count(Level.WARN)
    verdict = "cannot judge every GPU" if failures else "can judge every GPU"
    counts = f"failures: {failures}, warnings: {warnings}"
    width = screen.terminal_width()
    last = screen.Text(f"gpu-regime {verdict} on this node ({counts}).", bold=True)
    screen.echo([*_lines(found, width), *screen.wrapped(screen.Text(""), last, width)])
    if failures:
        context.exit(_FAILED_STATUS)


async def _watch(configuration: "Configuration") -> "Watched":
    from msgspec.structs import replace

    from gpu_regime.clock_test.others_locks import OthersLocks
    from gpu_regime.core.loop import Tick, watch
    from gpu_regime.core.scalars import Duration
    from gpu_regime.server.doctor.checkup import Watched, has_heard_from_all
    from gpu_regime.server.live import LiveNode
    from gpu_regime.server.logs import command_logs
    from gpu_regime.system.clock import Clock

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


def _lines(found: "dict[str, list[Check]]", width: int) -> "list[Line]":
    from gpu_regime.terminal.screen import Text, wrapped

    lines: list[Line] = []
    for heading, findings in found.items():
        lines.append([Text(heading, bold=True)])
        for finding, following in zip(findings, [*findings[1:], None], strict=True):
            mark = Text(f"  {finding.level:6}", _COLOURS[finding.level])
            lines += wrapped(mark, Text(finding.text), width)
            # Eight GPUs that lack the same thing get their remedy once, after the last.
            if finding.remedy and not (following and following.remedy == finding.remedy):
                lines += wrapped(Text("        -> "), Text(finding.remedy), width)
        lines.append([])
    return lines
