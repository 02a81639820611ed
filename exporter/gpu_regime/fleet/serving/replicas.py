"""From tracks to replicas: each scheduler once, with its GPUs, its revision and its workload."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec.structs import replace

from gpu_regime.collectors.pod_names import WorkloadName
from gpu_regime.core.quantities import title_of
from gpu_regime.fleet.arrays import first_known, grouped, quotient
from gpu_regime.fleet.curve.load import Load, Replica, WorkloadKey, Workloads
from gpu_regime.fleet.prometheus.labels import PodKey
from gpu_regime.fleet.serving.tracks import Gpus, Place, Scheduler, Source, Track, Tracks

# Two scrapers of one engine see token rates within this share of each other, window by window.
_ALIKE = 0.15
# On one host the rates need only be closer than those of its other engines.
_ALIKE_ON_A_HOST = 0.6
_WINDOWS_COMPARED = 30
_Held: TypeAlias = list[tuple[Gpus, Track]]
# The workload's guessed name, whether the daemon gave the one in the key, and the replica.
_Part: TypeAlias = tuple[str, bool, WorkloadKey, Replica]


class _Served(NamedTuple):
    key: Scheduler
    load: Load
    place: Place  # where its GPUs are found, which is the daemon's name for it if it has one


def _distinct(tracks: dict[Scheduler, Track]) -> list[_Served]:
    """One for each scheduler that decodes. Its own series go before the daemon's."""
    ordered = sorted(tracks, key=lambda each: (each.source, str(each)))
    loads = {key: _load(key, tracks[key]) for key in ordered}
    aliases = _aliases(loads)
    at_place: dict[Place, list[_Served]] = defaultdict(list)
    for key, load in loads.items():
        place = aliases.get(key.place, key.place)
        _add(at_place[place], _Served(key, load, place))
    return [each for some in at_place.values() for each in some if not _only_prefills(each.load)]


def _add(known: list[_Served], new: _Served) -> None:
    key, load = new.key, new.load
    alike = [n for n, each in enumerate(known) if key.model in (each.key.model, None)]
    for each in (known[n] for n in alike):
        # The daemon may name ranks otherwise, so any better source for a window replaces it.
        if key.source >= Source.DAEMON and each.key.source < key.source:
            load = load[~np.isin(load.end, each.load.end)]
    if not len(load):
        return
    for n in alike:
        first = known[n]
        if (first.key.rank or "0") == (key.rank or "0") and _may_be_one(first, key, load):
            more = load[~np.isin(load.end, first.load.end)]
            if len(more):
                known[n] = first._replace(load=Load.joined([first.load, more]))
            return
    known.append(new._replace(load=load))


def _may_be_one(first: _Served, key: Scheduler, load: Load) -> bool:
    """An engine's second address is left out when it is read, unless a collector relays it."""
    _, old, new = np.intersect1d(first.load.end, load.end, return_indices=True)
    if key.instance == first.key.instance or not len(old):
        return True
    if (key.job, key.source) == (first.key.job, first.key.source):
        # A pod that restarts at a new address is still seen at the old one for a moment.
        return len(old) == 1 < len(load)
    one, other = first.load.tokens_per_second[old].sum(), load.tokens_per_second[new].sum()
    return bool(abs(one - other) <= _ALIKE * max(one, other))


def _load(key: Scheduler, track: Track) -> Load:
    load = track.load()
    if not key.context_from_lengths:
        return load
    # Requests' lengths give the context only on average. The cache's use gives it for each window.
    cached = load.context_tokens * load.running
    both = (cached > 0) & (load.kv_usage_ratio > 0)
    if not both.any():
        return load
    capacity = cached[both].sum() / load.kv_usage_ratio[both].sum()
    return replace(load, context_tokens=quotient(capacity * load.kv_usage_ratio, load.running))


def _only_prefills(load: Load) -> bool:
    """As a disaggregated prefill worker or an embedding server does."""
    return bool(np.nansum(load.tokens_per_second) < np.nansum(load.requests_per_second))


def _aliases(loads: dict[Scheduler, Load]) -> dict[Place, Place]:
    """For an engine whose series name no pod: the place that other series give for it."""
    engines = [key for key in loads if key.source < Source.DAEMON]
    pods = {(key.place.cluster, key.instance): key.place for key in engines if key.place.pod}
    aliases = {
        key.place: pod
        for key in engines
        if not key.place.pod and (pod := pods.get((key.place.cluster, key.instance)))
    }
    for keys in grouped(loads, lambda key: (key.place.cluster, key.model)).values():
        watched = [key for key in keys if key.source >= Source.DAEMON]
        scraped = [x for x in keys if x.source < Source.DAEMON and not x.place.pod]
        scraped = [key for key in scraped if key.place not in aliases]
        if scraped and watched:
            aliases |= _paired(scraped, watched, loads)
    return aliases


def _paired(
    scraped: list[Scheduler], watched: list[Scheduler], loads: dict[Scheduler, Load]
) -> dict[Place, Place]:
    """Each engine with the daemon's engine that made the same tokens at the same times."""
    ends = np.unique(np.concatenate([loads[key].end for key in (*scraped, *watched)]))
    rates = np.full((len(watched), len(ends)), np.nan, dtype=np.float32)
    for row, key in zip(rates, watched, strict=True):
        row[np.searchsorted(ends, loads[key].end)] = loads[key].tokens_per_second
    hosts = np.array([_host(key.node) for key in watched])
    candidates = []
    for key in scraped:
        own = loads[key].tokens_per_second
        busy = np.flatnonzero(own > 0)[-_WINDOWS_COMPARED:]
        theirs = rates[:, np.searchsorted(ends, loads[key].end[busy])]
        apart = quotient(
            np.nansum(np.abs(theirs - own[busy]), axis=1),
            np.nansum(np.maximum(theirs, own[busy]), axis=1),
        )
        is_near = hosts == _host(key.node or key.instance)
        distance = apart / np.where(is_near, _ALIKE_ON_A_HOST, _ALIKE)
        candidates += [
            (not is_near[n], distance[n], key.place, watched[n].place)
            for n in np.argsort(distance)[: 1 + is_near.sum()]
            if distance[n] <= 1
        ]
    pairs: dict[Place, Place] = {}
    taken = set()
    for *_, place, own_place in sorted(candidates, key=lambda each: each[:2]):
        if place not in pairs and own_place not in taken:
            pairs[place] = own_place
            taken.add(own_place)
    return pairs


def _host(address: str | None) -> str:
    return re.sub(r":\d+$", "", address or "")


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
    served = _distinct({key: each for key, each in tracks.items() if isinstance(key, Scheduler)})
    places = {each.place for each in served}
    # A worker's daemon counts the decode of its leader's engine again.
    served = [
        x for x in served if x.key.source != Source.DECODE_ONLY or leader_of(x.place) not in places
    ]
    of_gpus = sorted((key for key in tracks if isinstance(key, Gpus)), key=str)
    held = grouped(((key, tracks[key]) for key in of_gpus), lambda each: each[0].place)
    neighbours = grouped(served, lambda each: each.place)
    workers = Counter(leader_of(place) for place in held if place not in neighbours)

    found: list[_Part] = []
    for each in served:
        at_place = held.get(each.place) or held.get(each.place._replace(cluster=None), [])
        guess = guessed_name(each.key, each.place, name_of)
        found += _parts(each, guess, at_place, neighbours[each.place], 1 + workers[each.place])
    return _grouped(found)


def _parts(
    served: _Served, guess: WorkloadName, held: _Held, neighbours: list[_Served], pods: int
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


def _name(place: str, key: Scheduler, neighbours: list[_Served]) -> str:
    others = [each.key for each in neighbours if each.key != key and each.key.model == key.model]
    rank = key.rank if any(each.rank != key.rank for each in others) else None
    instance = key.instance if any(each.rank == key.rank for each in others) else None
    return title_of(place, instance, rank)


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
    workloads: Workloads = {}
    for key, replica in named:
        likely = models.get((key[:4], replica.revision)) or models[key[:4]]
        gpu_model = key.gpu_model or (min(likely) if len(likely) == 1 else None)
        workloads.setdefault(key._replace(gpu_model=gpu_model), []).append(replica)
    return workloads
