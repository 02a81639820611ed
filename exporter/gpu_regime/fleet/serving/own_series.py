"""Reads our daemon's series: whose each GPU is, and the traffic of the engines that it watches."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from gpu_regime.core.gpus import THROTTLE_FAULTS, THROTTLE_REASONS
from gpu_regime.core.ownership import SHARED
from gpu_regime.core.traffic_totals import TrafficTotals
from gpu_regime.fleet.curve.load import Mask
from gpu_regime.fleet.prometheus.client import all_of
from gpu_regime.fleet.prometheus.labels import cluster_of
from gpu_regime.fleet.serving.figures import Figure, Windows, counter
from gpu_regime.fleet.serving.gpu_holds import Hold, gpu_tracks
from gpu_regime.fleet.serving.load_columns import columns_of
from gpu_regime.fleet.serving.tracks import FROM_DAEMON, Gpus, Place, Scheduler, Track, Tracks

_Gpu: TypeAlias = tuple[str | None, str, str, str]  # cluster, node, UUID and MIG instance
_Info: TypeAlias = dict[_Gpu, dict[tuple[str, ...], Mask]]


def _of_gpus(name: str, over: str = "count_over_time") -> Figure:
    """The daemon may be scraped less often than the engines, but at least once a minute."""
    return Figure((f"gpu_regime_{name}",), over=over, least_seconds=60)


OWNERS = _of_gpus("workload_info")
_INFO = {
    OWNERS: ("workload_namespace", "workload", "revision", "engine", "model", "instance"),
    _of_gpus("pod_info"): ("workload_namespace", "workload_pod"),
    _of_gpus("engine_info"): ("engine_id",),
    _of_gpus("gpu_info"): ("name",),
}
_DRAM = _of_gpus("dram_active_ratio", "avg_over_time")
_FAULTS = "|".join(name for name, bits in THROTTLE_REASONS.items() if bits & THROTTLE_FAULTS)
# A rough share will do, and a rate costs half as much as reading both ends. It needs two samples.
_THROTTLED = _of_gpus("throttled_seconds_total", "rate")._replace(
    matchers=(f'reason=~"{_FAULTS}"',), least_seconds=120, summed="reason"
)
_TRAFFIC = {
    name: counter(f"gpu_regime_traffic_{name}_total")
    for name in TrafficTotals.__struct_fields__
    if not name.startswith("prefix_")  # the curve has no use for the prefix cache's hit rate
}
FIGURES = (*_INFO, _DRAM, _THROTTLED, *_TRAFFIC.values())


async def read_own(windows: Windows, engines: Tracks) -> Tracks:
    """An engine's traffic is read only where `engines`, its own series, leave a window out."""
    if not windows.has(OWNERS):
        return {}
    info = await all_of(_info(windows, *each) for each in _INFO.items())
    dram, throttled = await all_of(windows.rows(each, _gpu_of) for each in (_DRAM, _THROTTLED))
    ends = np.array(windows.ends)
    unread: dict[object, Mask] = defaultdict(lambda: np.ones(len(ends), dtype=bool))
    for key, track in engines.items():
        unread[key.place, key.model][ends.searchsorted(track.end)] = False
    holds, daemons = [], set()
    wanted: dict[Scheduler, Mask] = {}
    for gpu in info[0]:
        # How much of a GPU a MIG instance is, these series do not say.
        share = (np.nan if gpu[3] else 1) / sum(info[1][gpu].values(), 0 * ends).clip(1)
        for owner, engine, daemon, held in _holders(gpu, *info):
            holds.append(Hold(owner, gpu, held, share, dram[gpu], throttled[*gpu[:3], ""]))
            if engine.engine and unread[engine.place, engine.model][held].any():
                wanted[engine] = wanted.get(engine, held) | held
                daemons.add(daemon)
    traffic = await _traffic(windows.of_instances(daemons), wanted) if wanted else {}
    return gpu_tracks(windows.ends, holds) | traffic


def _gpu_of(labels: Mapping[str, str]) -> _Gpu:
    node = labels.get("node") or labels.get("instance", "")
    return cluster_of(labels), node, labels.get("uuid", ""), labels.get("gpu_instance_id", "")


async def _info(windows: Windows, figure: Figure, names: tuple[str, ...]) -> _Info:
    found: _Info = defaultdict(dict)
    labels, samples = await windows.read(figure)
    for each, seen in zip(labels, samples > 0, strict=True):
        of_gpu, own = found[_gpu_of(each)], tuple(each.get(name, "") for name in names)
        of_gpu[own] = of_gpu[own] | seen if own in of_gpu else seen
    return found


def _holders(
    gpu: _Gpu, owners: _Info, pods: _Info, engines: _Info, names: _Info
) -> Iterator[tuple[Gpus, Scheduler, str, Mask]]:
    """Each pod or engine that had the GPU, its daemon's address, and the windows that it had."""
    cluster, node, uuid, _ = gpu
    (gpu_model,) = min(names[cluster, node, uuid, ""], default=("",))
    for (*owner, daemon), seen in owners[gpu].items():
        namespace, workload, revision, kind, model = (
            each if each not in ("", SHARED) else None for each in owner
        )
        # A window in which the GPU changed hands belongs to neither owner.
        others = [each for (*other, _), each in owners[gpu].items() if other != owner]
        held = seen & ~np.any(others, axis=0) if others else seen
        for (space, pod), in_pod in (pods[gpu] or {("", ""): held}).items():
            had = held & in_pod
            ids = {id_: each for (id_,), each in engines[gpu].items() if (each & had).any()}
            ids = {k: v for k, v in ids.items() if f"{k}/".startswith(f"{space}/{pod}/")} or ids
            for id_, running in (ids or {"": had}).items() if pod or kind else ():
                address = None if pod else f"{node}/{id_ or uuid}"
                place = Place(cluster, space or namespace, pod or None, address)
                holder = Gpus(place, None, gpu_model or None, node, model, workload, revision)
                engine = Scheduler(FROM_DAEMON, place, model, None, kind, None, id_ or uuid, node)
                yield holder, engine, daemon, had & running if len(ids) > 1 else had


async def _traffic(windows: Windows, wanted: dict[Scheduler, Mask]) -> Tracks:
    """The `instance` of each scheduler is its engine's id."""

    def key(labels: Mapping[str, str]) -> tuple[str | None, ...]:
        return *_gpu_of(labels)[:2], labels.get("engine_id"), labels.get("rank")

    rows = await all_of(windows.rows(each, key) for each in _TRAFFIC.values())
    read = dict(zip(_TRAFFIC, rows, strict=True))
    ranks = defaultdict(list)
    for each in read["seconds"]:
        ranks[each[:3]].append(each)
    tracks: Tracks = {}
    for engine, held in wanted.items():
        for rank in ranks[engine.place.cluster, engine.node, engine.instance]:
            totals = {name: found[rank] for name, found in read.items()}
            was_restarted = (np.array([*totals.values()]) < 0).any(axis=0)
            kept = held & (totals["seconds"] > 0) & (totals["tokens"] >= 0) & ~was_restarted
            tracks[engine._replace(rank=rank[3])] = Track.of(windows.ends, columns_of(totals), kept)
    return tracks
