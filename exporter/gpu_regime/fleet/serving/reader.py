"""Which windows to read, and the calls that read them."""

import math
from collections.abc import Collection, Iterable

from gpu_regime.core.quantities import HOUR
from gpu_regime.core.signals import SIGNAL_OF_DCGM_NAME
from gpu_regime.fleet.curve.load import Workloads
from gpu_regime.fleet.prometheus.client import Client
from gpu_regime.fleet.prometheus.pod_owners import PodOwners
from gpu_regime.fleet.serving import own_series
from gpu_regime.fleet.serving.engine_series import ENGINES, read_engine
from gpu_regime.fleet.serving.gpu_holds import read_holds
from gpu_regime.fleet.serving.replicas import leader_of, workloads_of
from gpu_regime.fleet.serving.tracks import Scheduler, Tracks, extend
from gpu_regime.fleet.serving.window_queries import Windows, cut

WINDOW_SECONDS = 60
# Up to each age, the seconds from one window that is read to the next. Each step divides the
# next, so that as time passes windows are only dropped, and never have to be read again.
_STEPS = ((2 * HOUR, WINDOW_SECONDS), (36 * HOUR, 300), (math.inf, HOUR))
# For 2,500 engines this many windows make replies of a few megabytes.
_WINDOWS_AT_ONCE = 75
_FIGURES = (*own_series.FIGURES, *(x for engine in ENGINES.values() for x in engine.values()))
_NAMES = {name for figure in _FIGURES for name in figure.names} | SIGNAL_OF_DCGM_NAME.keys()
RUNNING_NAMES = {name for engine in ENGINES.values() for name in engine["running"].names}


def history_times(start: float, end: float) -> list[range]:
    """The ends of the windows that stand for this time, oldest first.

    They are multiples of their step, so that whoever asks at one time reads the same windows.
    """
    spans: list[range] = []
    last = newest = int(end // WINDOW_SECONDS * WINDOW_SECONDS)
    for age, step in _STEPS:
        before = int(max(start + WINDOW_SECONDS - 1, newest - age))
        spans.insert(0, range((before // step + 1) * step, last + 1, step))
        last = min(before, last)
    return [each for each in spans if each]


def in_pieces(times: Iterable[range], most_windows: int = _WINDOWS_AT_ONCE) -> list[range]:
    return [piece for ends in times for piece in cut(ends, most_windows)]


async def windows_of(client: Client, ends: range, seconds: int) -> Windows:
    return Windows(client, ends, seconds, await client.held(_NAMES, ends[0] - seconds, ends[-1]))


async def read_tracks(
    client: Client,
    ends: range,
    seconds: int = WINDOW_SECONDS,
    instances: Collection[str | None] = (None,),
) -> Tracks:
    """With `instances`, the engines and daemons at other addresses may be left out."""
    windows = await windows_of(client, ends, seconds)
    chosen = windows.of_instances(instances)
    tracks: Tracks = {}
    for source in ENGINES:
        tracks |= await read_engine(chosen, source)
    tracks |= await own_series.read_own(chosen, tracks)
    places = {key.place for key in tracks if isinstance(key, Scheduler)}
    if any(each.pod for each in places):
        tracks.update(await read_holds(windows))
    # Most of a fleet's pods may be training jobs.
    places |= {each._replace(cluster=None) for each in places}
    return {k: each for k, each in tracks.items() if places & {k.place, leader_of(k.place)}}


async def look_up_owners(client: Client, owners: PodOwners, tracks: Tracks) -> None:
    if ends := [at for each in tracks.values() for at in each.end[[0, -1]].tolist()]:
        pods = {pod for key in tracks if (pod := key.place.pod_key)}
        await owners.look_up(client, pods, min(ends), max(ends))


async def read_replicas(
    client: Client,
    times: Iterable[range],
    seconds: int = WINDOW_SECONDS,
    owners: PodOwners | None = None,
    instances: Collection[str | None] = (None,),
) -> Workloads:
    """The windows that end at these times, such as `history_times` gives. Raises InputError."""
    tracks: Tracks = {}
    for ends in in_pieces(times):
        extend(tracks, await read_tracks(client, ends, seconds, instances))
    owners = owners or PodOwners()
    await look_up_owners(client, owners, tracks)
    return workloads_of(tracks, owners.name_of)
