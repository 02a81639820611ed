"""The history of a simulated fleet, in place of Prometheus."""

from gpu_regime.core.time_units import HOUR
from gpu_regime.demo.simulated_fleet import Fleet
from gpu_regime.fleet.history.demo import demo_replicas
from gpu_regime.fleet.service.history import HISTORY_SECONDS, Reading, known_until
from gpu_regime.fleet.serving.reader import history_times

# The story is told anew this often, as its page would end once it was a day old.
_STORY_SECONDS = 6 * HOUR


async def read_demo(end: int) -> Reading:
    told_at = end // _STORY_SECONDS * _STORY_SECONDS
    fleet = Fleet(told_at - HISTORY_SECONDS, told_at)
    workloads = demo_replicas(fleet, history_times(end - HISTORY_SECONDS, end))
    serving = (key for key, each in workloads.items() if known_until(each, end) == end)
    return Reading(workloads, dict.fromkeys(serving, end))
