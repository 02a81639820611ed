"""Reads our daemon's series: whose each GPU is, and the traffic of the engines that it watches."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from gpu_regime.core.decode.records import TokenTotals
from gpu_regime.core.gpus import THROTTLE_FAULTS, THROTTLE_REASONS
from gpu_regime.core.ownership import SHARED
from gpu_regime.core.traffic_totals import TrafficTotals
from gpu_regime.fleet.curve.load import Column, Mask
from gpu_regime.fleet.prometheus.client import all_of
from gpu_regime.fleet.prometheus.labels import cluster_of
from gpu_regime.fleet.prometheus.matrix import Table
from gpu_regime.fleet.serving.figures import Figure, Windows, counter
from gpu_regime.fleet.serving.load_columns import columns_of, decode_only, first_known, quotient
from gpu_regime.fleet.serving.tracks import (
    OWN_DECODE,
    OWN_TRAFFIC,
    Gpus,
    Place,
    Scheduler,
    Track,
    Tracks,
    gpu_tracks,
    windows_read,
)

_K = TypeVar("_K", bound=Hashable)
_Gpu: TypeAlias = tuple[str | None, str, str, str]  # cluster, node, UUID and MIG instance
_Info: TypeAlias = dict[_Gpu, dict[tuple[str, ...], Mask]]


def _of_gpu(name: str, over: str = "count_over_time") -> Figure:
    """The daemon may be scraped less often than the engines, but at least once a minute."""
    return Figure((f"gpu_regime_{name}",), over=over, least_seconds=60)


OWNERS = _of_gpu("workload_info")
_INFO = {
    OWNERS: ("workload_namespace", "workload", "revision", "engine", "model", "instance"),
    _of_gpu("pod_info"): ("workload_namespace", "workload_pod"),
    _of_gpu("engine_info"): ("engine_id",),
    _of_gpu("gpu_info"): ("name",),
}
_FAULTS = "|".join(name for name, bits in THROTTLE_REASONS.items() if bits & THROTTLE_FAULTS)
_DRAM = _of_gpu("dram_active_ratio", "avg_over_time")
# A rough share will do, and a rate costs half as much as reading both ends. It needs two samples.
_THROTTLED = Figure(
    ("gpu_regime_throttled_seconds_total",), (f'reason=~"{_FAULTS}"',), "rate", 120, "reason"
)
_TRAFFIC = {
    name: counter(f"gpu_regime_traffic_{name}_total") for name in TrafficTotals.__struct_fields__
}
# These are all that a daemon without the traffic counters shows of an engine.
DECODE = {
    name: counter(f"gpu_regime_{metric}_total", summed="batch")
    for name, metric in (
        *((name, f"engine_decode_{name}") for name in TokenTotals.__struct_fields__),
        ("judged_seconds", "decode_seconds"),
        ("dram_seconds", "decode_dram_active_seconds"),
    )
}
FIGURES = (*_INFO, _DRAM, _THROTTLED, *_TRAFFIC.values(), *DECODE.values())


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
    tracks = await _gpus(windows, holds)
    for read in (_traffic, _decode):
        known = windows_read(engines | tracks)
        ends = np.array(windows.ends)
        holds = [
            hold
            for hold in holds
            if hold.scheduler.engine
            and not known.get(hold.scheduler[1:3], set()).issuperset(ends[hold.windows].tolist())
        ]
        if holds:
            tracks |= await read(windows.of_instances({each.daemon for each in holds}), holds)
    return tracks


def gpu_of(labels: Mapping[str, str]) -> _Gpu:
    node = labels.get("node") or labels.get("instance", "")
    return cluster_of(labels), node, labels.get("uuid", ""), labels.get("gpu_instance_id", "")


def _rows(table: Table, key: Callable[[Mapping[str, str]], _K]) -> dict[_K, Column]:
    """Of a series' copies, each window takes the first that has it."""
    rows: dict[_K, Column] = {}
    for labels, row in sorted(zip(*table, strict=True), key=lambda each: sorted(each[0].items())):
        name = key(labels)
        rows[name] = first_known(rows[name], row) if name in rows else row
    return rows


async def _info(windows: Windows, figure: Figure, names: tuple[str, ...]) -> _Info:
    found: _Info = defaultdict(dict)
    for labels, row in zip(*await windows.read(figure), strict=True):
        of_gpu, own = found[gpu_of(labels)], tuple(labels.get(name, "") for name in names)
        of_gpu[own] = of_gpu[own] | (row > 0) if own in of_gpu else row > 0
    return found


def _holds(gpu: _Gpu, owners: _Info, pods: _Info, engines: _Info, names: _Info) -> Iterator[_Hold]:
    cluster, node, uuid, instance = gpu
    (gpu_model,) = min(names.get((cluster, node, uuid, ""), {("",): None}))
    # How much of a GPU a MIG instance is, these series do not say.
    share = (np.nan if instance else 1) / np.maximum(sum(pods[gpu].values()), 1)
    for owner, held in owners[gpu].items():
        namespace, workload, revision, kind, model = (
            each if each not in ("", SHARED) else None for each in owner[:-1]
        )
        # A window in which the GPU changed hands belongs to neither owner.
        others = [each for other, each in owners[gpu].items() if other[:-1] != owner[:-1]]
        held = held & ~np.any(others, axis=0) if others else held  # noqa: PLW2901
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
                    Scheduler(OWN_TRAFFIC, place, model, None, kind, None, id_ or uuid, node),
                    owner[-1],
                    had & running if len(ids) > 1 else had,
                    share,
                )


async def _gpus(windows: Windows, holds: list[_Hold]) -> Tracks:
    dram, throttled = [_rows(await windows.read(each), gpu_of) for each in (_DRAM, _THROTTLED)]
    absent = np.full(len(windows.ends), np.nan)
    of_owner: dict[Gpus, dict[_Gpu, Column]] = defaultdict(dict)
    for hold in holds:
        held_back = throttled.get((*hold.gpu[:3], ""), absent)
        figures = np.broadcast_arrays(hold.share, dram.get(hold.gpu, absent), held_back, 1)
        rows = np.where(hold.windows, figures, np.nan)
        of_owner[hold.owner][hold.gpu] = np.fmax(of_owner[hold.owner].get(hold.gpu, rows), rows)
    tracks: Tracks = {}
    for owner, gpus in of_owner.items():
        rows = np.array([*gpus.values()])
        known = rows >= 0
        sums, counts = np.where(known, rows, 0).sum(axis=0), known.sum(axis=0)
        means = np.minimum(quotient(sums, counts), 1)
        tracks |= gpu_tracks(owner, windows.ends, counts[3] > 0, sums[0], means[1], means[2])
    return tracks


async def _counters(
    windows: Windows, figures: dict[str, Figure], key: Callable[[Mapping[str, str]], _K]
) -> dict[_K, dict[str, Column]]:
    async def rows(figure: Figure) -> dict[_K, Column]:
        return _rows(await windows.read(figure), key)

    read = dict(zip(figures, await all_of(map(rows, figures.values())), strict=True))
    absent = np.full(len(windows.ends), np.nan)
    return {
        each: {name: found.get(each, absent) for name, found in read.items()}
        for each in read["seconds"]
    }


def _whole(totals: dict[str, Column]) -> Mask:
    """The windows that were counted, with no restart of the daemon in them."""
    was_reset = (np.array([*totals.values()]) < 0).any(axis=0)
    whole: Mask = (totals["seconds"] > 0) & (totals["tokens"] >= 0) & ~was_reset
    return whole


async def _traffic(windows: Windows, holds: list[_Hold]) -> Tracks:
    def key(labels: Mapping[str, str]) -> tuple[tuple[str | None, ...], str | None]:
        return (*gpu_of(labels)[:2], labels.get("engine_id")), labels.get("rank")

    engines: dict[tuple[str | None, ...], dict[Scheduler, Mask]] = defaultdict(dict)
    for hold in holds:
        held = engines[*hold.gpu[:2], hold.scheduler.instance]
        held[hold.scheduler] = held.get(hold.scheduler, hold.windows) | hold.windows
    tracks: Tracks = {}
    for (engine, rank), totals in (await _counters(windows, _TRAFFIC, key)).items():
        for scheduler, kept in engines[engine].items():
            track = Track.of(windows.ends, columns_of(totals), kept & _whole(totals))
            tracks[scheduler._replace(rank=rank)] = track
    return tracks


async def _decode(windows: Windows, holds: list[_Hold]) -> Tracks:
    counters = await _counters(windows, DECODE, gpu_of)
    # Each GPU of an engine has all of its figures, so one is enough.
    kept: dict[Scheduler, tuple[_Gpu, Mask]] = {}
    for hold in sorted(holds, key=lambda each: each.gpu[1:]):
        gpu, held = kept.get(hold.scheduler, (hold.gpu, hold.windows))
        if gpu == hold.gpu and gpu in counters:
            kept[hold.scheduler] = gpu, held | hold.windows
    tracks: Tracks = {}
    for scheduler, (gpu, held) in kept.items():
        totals = counters[gpu]
        dram = quotient(totals["dram_seconds"], totals["judged_seconds"])
        columns = columns_of(decode_only(totals)) | {"dram_active_ratio": dram}
        track = Track.of(windows.ends, columns, held & _whole(totals))
        tracks[scheduler._replace(source=OWN_DECODE)] = track
    return tracks
