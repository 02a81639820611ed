"""Reads our daemon's series: whose each GPU is, and the traffic of the engines that it watches."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from gpu_regime.collectors.engines.page import Figure, counter, gauge
from gpu_regime.core.gpus import THROTTLE_FAULTS, THROTTLE_REASONS
from gpu_regime.core.ownership import SHARED
from gpu_regime.core.traffic import TrafficTotals
from gpu_regime.fleet.arrays import Mask, grouped, quotient
from gpu_regime.fleet.prometheus.client import all_of
from gpu_regime.fleet.prometheus.labels import cluster_of
from gpu_regime.fleet.serving.gpu_holds import Holds
from gpu_regime.fleet.serving.load_columns import Totals, columns_of
from gpu_regime.fleet.serving.tracks import Gpus, Place, Scheduler, Source, Track, Tracks, extend
from gpu_regime.fleet.serving.window_queries import Windows

_Gpu: TypeAlias = tuple[str | None, str, str, str]  # cluster, node, UUID and MIG instance
_Info: TypeAlias = dict[_Gpu, dict[tuple[str, ...], Mask]]

# The daemon may be scraped less often than the engines, but at least once a minute.
_LEAST_SECONDS = 60
# Each info series, and the labels that it is read for.
_INFO = {
    "workload": ("workload_namespace", "workload", "revision", "engine", "model", "instance"),
    "pod": ("workload_namespace", "workload_pod"),
    "engine": ("engine_id",),
    "gpu": ("name",),
}
_SAMPLES = {name: Figure((f"gpu_regime_{name}_info",), over="count_over_time") for name in _INFO}
OWNERS = _SAMPLES["workload"]
_DRAM = gauge("gpu_regime_dram_active_ratio")
_FAULTS = "|".join(name for name, bits in THROTTLE_REASONS.items() if bits & THROTTLE_FAULTS)
# A rough share will do, and a rate costs half as much as reading both ends. It needs two samples.
_THROTTLED = counter("gpu_regime_throttled_seconds_total")._replace(
    over="rate", matchers=(f'reason=~"{_FAULTS}"',), summed="reason"
)
_TRAFFIC = {
    name: counter(f"gpu_regime_traffic_{name}_total")
    for name in TrafficTotals.__struct_fields__
    if not name.startswith("prefix_")  # the curve has no use for the prefix cache's hit rate
}
# A daemon before 0.3 shows an engine only by these, on each of its GPUs. They leave prefill out.
_DECODE = {
    name: counter(f"gpu_regime_{metric}_total")._replace(summed="batch")
    for name, metric in {
        "seconds": "engine_decode_seconds",
        "inter_token_seconds": "engine_decode_request_seconds",
        "tokens": "engine_decode_tokens",
        "request_steps": "engine_decode_request_steps",
        "cached_token_seconds": "engine_decode_cached_token_seconds",
        "judged_seconds": "decode_seconds",
        "dram_seconds": "decode_dram_active_seconds",
    }.items()
}
FIGURES = (*_SAMPLES.values(), _DRAM, _THROTTLED, *_TRAFFIC.values(), *_DECODE.values())


class _Watched(NamedTuple):
    """An engine on one of its GPUs."""

    engine: Scheduler  # whose `instance` is its id
    gpu: _Gpu
    daemon: str
    windows: Mask


async def read_own(windows: Windows, engines: Tracks) -> Tracks:
    """An engine's traffic is read only where `engines`, its own series, leave a window out."""
    if windows.held.isdisjoint(OWNERS.names):
        return {}
    info = await all_of(_info(windows.at_least(_LEAST_SECONDS), name) for name in _INFO)
    dram = await windows.at_least(_LEAST_SECONDS).rows(_DRAM, _gpu_of)
    throttled = await windows.at_least(2 * _LEAST_SECONDS).rows(_THROTTLED, _gpu_of)
    holds, watched = Holds(), []
    for gpu in info[0]:
        # How much of a GPU a MIG instance is, these series do not say.
        tenants = sum(info[1][gpu].values(), np.zeros(len(windows.ends)))
        share = (np.nan if gpu[3] else 1) / tenants.clip(1)
        for owner, each in _holders(gpu, *info):
            holds.add(owner, gpu, each.windows, share, dram[gpu], throttled[*gpu[:3], ""])
            watched.append(each)
    tracks: Tracks = {}
    for source in Source:
        if watched := _unread(watched, engines | tracks, windows.ends):
            daemons = windows.of_instances({each.daemon for each in watched})
            tracks |= await _counted(daemons, source, watched)
    tracks.update(holds.tracks(windows.ends))
    return tracks


def _unread(watched: list[_Watched], tracks: Tracks, ends: range) -> list[_Watched]:
    unread: dict[object, Mask] = defaultdict(lambda: np.ones(len(ends), dtype=bool))
    for key, track in tracks.items():
        unread[key.place, key.model][((track.end - ends.start) // ends.step).astype(int)] = False
    engines = (each for each in watched if each.engine.engine)
    return [x for x in engines if unread[x.engine.place, x.engine.model][x.windows].any()]


def _gpu_of(labels: Mapping[str, str]) -> _Gpu:
    node = labels.get("node") or labels.get("instance", "")
    return cluster_of(labels), node, labels.get("uuid", ""), labels.get("gpu_instance_id", "")


async def _info(windows: Windows, name: str) -> _Info:
    found: _Info = defaultdict(dict)
    labels, samples = await windows.read(_SAMPLES[name])
    for each, seen in zip(labels, samples > 0, strict=True):
        of_gpu, own = found[_gpu_of(each)], tuple(each.get(x, "") for x in _INFO[name])
        of_gpu[own] = of_gpu[own] | seen if own in of_gpu else seen
    return found


def _holders(
    gpu: _Gpu, owners: _Info, pods: _Info, engines: _Info, names: _Info
) -> Iterator[tuple[Gpus, _Watched]]:
    """Each pod or engine that had the GPU, with the windows for the whole of which it did."""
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
                engine = Scheduler(Source.DAEMON, place, model, None, kind, None, id_ or uuid, node)
                yield holder, _Watched(engine, gpu, daemon, had & running if len(ids) > 1 else had)


async def _counted(windows: Windows, source: Source, watched: list[_Watched]) -> Tracks:
    """Traffic is counted for each engine's ranks, and decode again on each of its GPUs."""
    figures = _TRAFFIC if source is Source.DAEMON else _DECODE

    def subject(gpu: _Gpu, engine_id: str | None) -> Hashable:
        return (*gpu[:2], engine_id) if source is Source.DAEMON else gpu

    def key(labels: Mapping[str, str]) -> tuple[Hashable, str | None]:
        return subject(_gpu_of(labels), labels.get("engine_id")), labels.get("rank")

    rows = await all_of(windows.rows(each, key) for each in figures.values())
    ranks = grouped(rows[0], lambda each: each[0])
    tracks: Tracks = {}
    # Any one of an engine's GPUs that has a window will do.
    for engine, gpu, _, held in sorted(watched, key=lambda each: each.gpu[1:]):
        for name, rank in ranks.get(subject(gpu, engine.instance), ()):
            totals = dict(zip(figures, (each[name, rank] for each in rows), strict=True))
            was_restarted = (np.array([*totals.values()]) < 0).any(axis=0)
            whole = (totals["seconds"] > 0) & (totals["tokens"] >= 0) & ~was_restarted
            columns = columns_of(totals) if source is Source.DAEMON else _decode_columns(totals)
            track = Track.of(windows.ends, columns, held & whole)
            extend(tracks, {engine._replace(source=source, rank=rank): track})
    return tracks


def _decode_columns(totals: Totals) -> Totals:
    totals["running_seconds"] = totals["inter_token_seconds"]
    totals["prompt_tokens"] = 0 * totals["seconds"]
    dram = quotient(totals["dram_seconds"], totals["judged_seconds"])
    return columns_of(totals) | {"dram_active_ratio": dram}
