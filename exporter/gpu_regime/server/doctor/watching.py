"""Watches the node until every source has answered or failed."""

from msgspec.structs import replace

from gpu_regime.clock_test.others_locks import OthersLocks
from gpu_regime.core.engines import EngineSample
from gpu_regime.core.loop import Tick, watch
from gpu_regime.core.scalars import Duration
from gpu_regime.server.config.checked import Configuration
from gpu_regime.server.doctor.checkup import Watched, has_heard_from_all
from gpu_regime.server.logs import command_logs
from gpu_regime.server.real_node import LiveNode
from gpu_regime.system.clock import Clock

_LONGEST_INTERVAL_SECONDS = 0.5
# GPM needs two samples for its first figure, and an engine found in the cluster needs a scrape.
_TICKS_ONCE_HEARD = 4
# Longer than any source takes to be given up on: NVML's start, at 10 s, is the slowest.
_LONGEST_WATCH_SECONDS = 15.0


async def watch_briefly(configuration: Configuration) -> Watched:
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
