"""Gives each scheduler its GPUs, its revision and its workload."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
from msgspec.structs import replace

from gpu_regime.collectors.pod_names import WorkloadName
from gpu_regime.fleet.arrays import first_known
from gpu_regime.fleet.curve.load import Load, Replica, WorkloadKey
from gpu_regime.fleet.prometheus.labels import PodKey
from gpu_regime.fleet.serving.copies import Served, distinct
from gpu_regime.fleet.serving.tracks import DECODE_ONLY, Gpus, Place, Scheduler, Track, Tracks

Workloads: TypeAlias = dict[WorkloadKey, list[Replica]]
_Held: TypeAlias = list[tuple[Gpus, Track]]
# The workload's guessed name, whether the daemon gave the one in the key, and the replica.
_Part: TypeAlias = tuple[str, bool, WorkloadKey, Replica]


def leader_of(place: Place) -> Place | None:
    """A worker of a LeaderWorkerSet is named after its leader, whose engine uses its GPUs."""
    found = re.fullmatch(r"(.+-\d+)-\d+", place.pod or "")
    return place._replace(pod=found[1]) if found else None


def guessed_name(
    key: Scheduler, place: Place, name_of: Callable[[PodKey], WorkloadName]
) -> WorkloadName:
    """Where no daemon names the workload. Outside Kubernetes, the scrape job does."""
    pod = place.pod_key
    return name_of(pod) if pod else WorkloadName(key.job or key.engine or "engine")


def workloads_of(tracks: Tracks, name_of: Callable[[PodKey], WorkloadName]) -> Workloads:
    served = distinct({key: each for key, each in tracks.items() if isinstance(key, Scheduler)})
    places = {each.place for each in served}
    # A worker's daemon counts the decode of its leader's engine again.
    served = [x for x in served if x.key.source != DECODE_ONLY or leader_of(x.place) not in places]
    held: dict[Place, _Held] = defaultdict(list)
    for key in sorted((key for key in tracks if isinstance(key, Gpus)), key=str):
        held[key.place].append((key, tracks[key]))
    neighbours = defaultdict(list)
    for each in served:
        neighbours[each.place].append(each)
    workers = Counter(leader_of(place) for place in held if place not in neighbours)

    found: list[_Part] = []
    for each in served:
        at_place = held.get(each.place) or held.get(each.place._replace(cluster=None), [])
        guess = guessed_name(each.key, each.place, name_of)
        found += _parts(each, guess, at_place, neighbours[each.place], 1 + workers[each.place])
    return _grouped(found)


def _parts(
    served: Served, guess: WorkloadName, held: _Held, neighbours: list[Served], pods: int
) -> Iterator[_Part]:
    """One for each revision that it ran."""
    key, place = served.key, served.place
    held = [each for each in held if each[0].model in (key.model, None)] or held
    load = _with_gpu_figures(served.load, held)
    named = [each for each in held if each[0].workload] or held
    for gpus, part in _by_owner(load, named).items():
        # Ranks, and engines that the daemon cannot tell apart, have equal parts of the GPUs.
        sharing = sum(
            len(each.load.between(part.end[0] - 1, part.end[-1])) > 0
            for each in neighbours
            if not (gpus and gpus.model) or each.key.model == key.model
        )
        own, pod = gpus or Gpus(place, None, None, None), place.pod or key.place.address or ""
        curve = WorkloadKey(*place[:2], own.workload or guess.name, key.model, own.gpu_model)
        name, revision = _name(pod, key, neighbours), own.revision or guess.revision
        count = own.gpus and own.gpus * pods / sharing
        replica = Replica(name, part, revision, pod, own.node or key.node, key.engine, count)
        yield guess.name, bool(own.workload), curve, replica


def _name(place: str, key: Scheduler, neighbours: list[Served]) -> str:
    others = [each.key for each in neighbours if each.key != key and each.key.model == key.model]
    rank = key.rank if any(each.rank != key.rank for each in others) else None
    instance = key.instance if any(each.rank == key.rank for each in others) else None
    return "/".join(filter(None, (place, instance, rank)))


def _with_gpu_figures(load: Load, held: _Held) -> Load:
    for _, (end, names, rows) in sorted(held, key=lambda each: not each[0].workload):
        places = end.searchsorted(load.end).clip(max=len(end) - 1)
        found = zip(names, np.where(end[places] == load.end, rows[:, places], np.nan), strict=True)
        load = replace(load, **{name: first_known(getattr(load, name), x) for name, x in found})
    return load


def _by_owner(load: Load, held: _Held) -> dict[Gpus | None, Load]:
    """A window with no GPU series has the owner of the last that had them, or else the first."""
    # While a GPU's series come or go, its pod seems to have fewer, so the longest track counts.
    held = sorted(held, key=lambda each: len(each[1].end))
    owners = [(key.workload, key.revision, key.gpu_model) for key, _ in held]
    longest = {owner: n for n, owner in enumerate(owners)}
    if len(longest) < 2:
        return {held[-1][0] if held else None: load}
    ends = [track.end for _, track in held]
    which = np.repeat([longest[each] for each in owners], [*map(len, ends)])
    times, firsts = np.unique(np.concatenate(ends), return_index=True)
    of_window = which[firsts][(times.searchsorted(load.end, "right") - 1).clip(0)]
    return {held[n][0]: load[of_window == n] for n in dict.fromkeys(of_window.tolist())}


def _grouped(found: list[_Part]) -> Workloads:
    """A replica with no GPU series joins its siblings, so that a workload keeps its key."""
    names = {(*key[:2], guess): key.workload for guess, named, key, _ in found if named}
    named = [
        (key if is_named else key._replace(workload=names.get(key[:3], key.workload)), replica)
        for _, is_named, key, replica in found
    ]
    # The GPU model that its own revision has, or else its workload. It must be the only one.
    models: dict[tuple[object, ...], set[str]] = defaultdict(set)
    for key, replica in named:
        if key.gpu_model:
            models[key[:4]].add(key.gpu_model)
            models[key[:4], replica.revision].add(key.gpu_model)
    workloads: Workloads = defaultdict(list)
    for key, replica in named:
        likely = models.get((key[:4], replica.revision)) or models[key[:4]]
        gpu_model = key.gpu_model or (min(likely) if len(likely) == 1 else None)
        workloads[key._replace(gpu_model=gpu_model)].append(replica)
    return dict(workloads)
