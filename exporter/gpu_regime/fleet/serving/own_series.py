"""Reads our daemon's series: whose each GPU is, and the traffic of the engines that it watches."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from gpu_regime.core.gpus import THROTTLE_FAULTS, THROTTLE_REASONS
from gpu_regime.core.ownership import SHARED
from gpu_regime.core.traffic_totals import TrafficTotals
from gpu_regime.fleet.curve.load import Column, Mask
from gpu_regime.fleet.prometheus.client import all_of
from gpu_regime.fleet.prometheus.labels import cluster_of
from gpu_regime.fleet.serving.figures import Figure, Windows, counter
from gpu_regime.fleet.serving.load_columns import columns_of, first_known, quotient
from gpu_regime.fleet.serving.tracks import FROM_DAEMON, Gpus, Place, Scheduler, Track, Tracks

_K = TypeVar("_K", bound=Hashable)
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


class _Hold(NamedTuple):
    """The windows for the whole of which one pod or engine had one GPU."""

    gpu: _Gpu
    owner: Gpus
    scheduler: Scheduler  # whose `instance` is the engine's id
    daemon: str
    windows: Mask
    share: Column


async def read_own(windows: Windows, engines: Tracks) -> Tracks:
    """An engine's traffic is read only where `engines`, its own series, leave a window out."""
    if not windows.has(OWNERS):
        return {}
    info = await all_of(_info(windows, *each) for each in _INFO.items())
    holds = [hold for gpu in info[0] for hold in _holds(gpu, *info)]
    ends = np.array(windows.ends)
    unread: dict[object, Mask] = defaultdict(lambda: np.ones(len(ends), dtype=bool))
    for key, track in engines.items():
        unread[key.place, key.model][ends.searchsorted(track.end)] = False
    wanted = [
        hold
        for hold in holds
        if hold.scheduler.engine and unread[hold.owner.place, hold.owner.model][hold.windows].any()
    ]
    return await _gpus(windows, holds) | (await _traffic(windows, wanted) if wanted else {})


def _gpu_of(labels: Mapping[str, str]) -> _Gpu:
    node = labels.get("node") or labels.get("instance", "")
    return cluster_of(labels), node, labels.get("uuid", ""), labels.get("gpu_instance_id", "")


async def _rows(
    windows: Windows, figure: Figure, key: Callable[[Mapping[str, str]], _K]
) -> dict[_K, Column]:
    """Of a series' copies, each window takes the first that has it. A missing row is all NaN."""
    absent = np.full(len(windows.ends), np.nan)
    rows: dict[_K, Column] = defaultdict(lambda: absent)
    series = zip(*await windows.read(figure), strict=True)
    for labels, row in sorted(series, key=lambda each: sorted(each[0].items())):
        name = key(labels)
        rows[name] = first_known(rows[name], row) if name in rows else row
    return rows


async def _info(windows: Windows, figure: Figure, names: tuple[str, ...]) -> _Info:
    found: _Info = defaultdict(dict)
    labels, samples = await windows.read(figure)
    for each, seen in zip(labels, samples > 0, strict=True):
        of_gpu, own = found[_gpu_of(each)], tuple(each.get(name, "") for name in names)
        of_gpu[own] = of_gpu[own] | seen if own in of_gpu else seen
    return found


def _holds(gpu: _Gpu, owners: _Info, pods: _Info, engines: _Info, names: _Info) -> Iterator[_Hold]:
    cluster, node, uuid, instance = gpu
    (gpu_model,) = min(names[cluster, node, uuid, ""], default=("",))
    # How much of a GPU a MIG instance is, these series do not say.
    share = (np.nan if instance else 1) / np.maximum(sum(pods[gpu].values()), 1)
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
                yield _Hold(
                    gpu,
                    Gpus(place, None, gpu_model or None, node, model, workload, revision),
                    Scheduler(FROM_DAEMON, place, model, None, kind, None, id_ or uuid, node),
                    daemon,
                    had & running if len(ids) > 1 else had,
                    share,
                )


async def _gpus(windows: Windows, holds: list[_Hold]) -> Tracks:
    dram, throttled = await all_of(_rows(windows, each, _gpu_of) for each in (_DRAM, _THROTTLED))
    of_owner: dict[Gpus, dict[_Gpu, Column]] = defaultdict(dict)
    for hold in holds:
        rows = np.ones((4, len(windows.ends)))  # the last row counts the GPUs that are held
        rows[0], rows[1], rows[2] = hold.share, dram[hold.gpu], throttled[*hold.gpu[:3], ""]
        rows[:, ~hold.windows] = np.nan
        of_owner[hold.owner][hold.gpu] = np.fmax(of_owner[hold.owner].get(hold.gpu, rows), rows)
    tracks: Tracks = {}
    for owner, gpus in of_owner.items():
        rows = np.array([*gpus.values()])
        known = rows >= 0
        sums, counts = np.where(known, rows, 0).sum(axis=0), known.sum(axis=0)
        means = np.minimum(quotient(sums, counts), 1)
        tracks |= owner.tracks(windows.ends, counts[3] > 0, sums[0], means[1], means[2])
    return tracks


async def _traffic(windows: Windows, holds: list[_Hold]) -> Tracks:
    def key(labels: Mapping[str, str]) -> tuple[tuple[str | None, ...], str | None]:
        return (*_gpu_of(labels)[:2], labels.get("engine_id")), labels.get("rank")

    engines: dict[tuple[str | None, ...], dict[Scheduler, Mask]] = defaultdict(dict)
    for hold in holds:
        held = engines[*hold.gpu[:2], hold.scheduler.instance]
        held[hold.scheduler] = held.get(hold.scheduler, hold.windows) | hold.windows
    windows = windows.of_instances({each.daemon for each in holds})
    rows = await all_of(_rows(windows, each, key) for each in _TRAFFIC.values())
    read = dict(zip(_TRAFFIC, rows, strict=True))
    tracks: Tracks = {}
    for engine, rank in read["seconds"]:
        totals = {name: found[engine, rank] for name, found in read.items()}
        was_restarted = (np.array([*totals.values()]) < 0).any(axis=0)
        whole = (totals["seconds"] > 0) & (totals["tokens"] >= 0) & ~was_restarted
        for scheduler, kept in engines[engine].items():
            track = Track.of(windows.ends, columns_of(totals), kept & whole)
            tracks[scheduler._replace(rank=rank)] = track
    return tracks
