"""Settles which tracks are of the same scheduler, so that none is counted twice."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpu_regime.fleet.arrays import quotient
from gpu_regime.fleet.curve.load import Load
from gpu_regime.fleet.serving.tracks import FROM_DAEMON, Place, Scheduler, Track

# Two scrapers of one engine see token rates within this share of each other, window by window.
_ALIKE = 0.15
# On one host the rates need only be closer than those of its other engines.
_ALIKE_ON_A_HOST = 0.6
_WINDOWS_COMPARED = 30


class Served(NamedTuple):
    key: Scheduler
    load: Load
    place: Place  # where its GPUs are found, which is the daemon's name for it if it has one


def distinct(tracks: dict[Scheduler, Track]) -> list[Served]:
    """One for each scheduler that decodes. Its own series go before the daemon's."""
    ordered = sorted(tracks, key=lambda each: (each.source, str(each)))
    loads = {key: _load(key, tracks[key]) for key in ordered}
    aliases = _aliases(loads)
    at_place: dict[Place, list[Served]] = defaultdict(list)
    for key, load in loads.items():
        place = aliases.get(key.place, key.place)
        _add(at_place[place], Served(key, load, place))
    return [each for some in at_place.values() for each in some if not _only_prefills(each.load)]


def _add(known: list[Served], new: Served) -> None:
    key, load = new.key, new.load
    alike = [n for n, each in enumerate(known) if key.model in (each.key.model, None)]
    for each in (known[n] for n in alike):
        # The daemon may name ranks otherwise, so any better source for a window replaces it.
        if key.source >= FROM_DAEMON and each.key.source < key.source:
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


def _may_be_one(first: Served, key: Scheduler, load: Load) -> bool:
    """One job that scrapes two ports of a pod has found two engines, but two jobs may not."""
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
    engines = [key for key in loads if key.source < FROM_DAEMON]
    pods = {(key.place.cluster, key.instance): key.place for key in engines if key.place.pod}
    aliases = {
        key.place: pod
        for key in engines
        if not key.place.pod and (pod := pods.get((key.place.cluster, key.instance)))
    }
    groups: dict[tuple[str | None, ...], tuple[list[Scheduler], list[Scheduler]]] = {}
    for key in loads:
        if key.source >= FROM_DAEMON or not (key.place.pod or key.place in aliases):
            group = groups.setdefault((key.place.cluster, key.model), ([], []))
            group[key.source >= FROM_DAEMON].append(key)
    for scraped, watched in groups.values():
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
