"""Compares two revisions of a workload in Prometheus, in each cluster that runs it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpu_regime.core.errors import InputError
from gpu_regime.core.profile.records import Profile
from gpu_regime.fleet.compare.by_name import (
    check_revision,
    noted,
    workload_among,
    workload_name,
    worst_of,
)
from gpu_regime.fleet.compare.outcome import compare
from gpu_regime.fleet.compare.own_sums import read_profile
from gpu_regime.fleet.compare.records import Comparison, Side
from gpu_regime.fleet.compare.succession import Stint, pair_of, stints_of
from gpu_regime.fleet.compare.wording import length, listed, quoted
from gpu_regime.fleet.curve.baseline import HOUR
from gpu_regime.fleet.curve.load import Column
from gpu_regime.fleet.curve.records import Outcome
from gpu_regime.fleet.prometheus.client import Client
from gpu_regime.fleet.prometheus.pod_owners import PodOwners
from gpu_regime.fleet.prometheus.target import Server, TimeRange
from gpu_regime.fleet.serving.reader import WINDOW_SECONDS, history_times, read_replicas
from gpu_regime.fleet.serving.sightings import Sighting, sightings

# A new server compiles kernels and fills its caches for about this long.
_WARM_UP_SECONDS = 300.0


class Question(NamedTuple):
    workload: str
    revisions: tuple[str, str] | None
    within: TimeRange
    longest_seconds: float  # of each revision, only the last this long is read
    tolerance: float


class _Cluster:
    """One workload in one cluster."""

    def __init__(self, client: Client, owners: PodOwners, seen: list[Sighting]) -> None:
        self._client, self._owners, self._seen = client, owners, seen
        self.key = seen[0].key
        self.times: dict[str, Column] = {
            revision: np.unique(np.concatenate([x.ends for x in seen if x.revision == revision]))
            for revision in {each.revision for each in seen if each.revision}
        }

    async def compare(self, question: Question) -> Comparison:
        stints = {each.revision: each for each in stints_of(self.times)}
        before, after = pair_of([*stints.values()])
        notes = []
        if question.revisions:
            before, after = (self._whole(stints[each]) for each in question.revisions)
        elif before and before.first == after.first:
            notes.append(
                "The two revisions are first seen together. Set their order with --revisions."
            )
        other = before or next(each for each in reversed(stints.values()) if each is not after)
        old, new = [await self._side(x, question, notes) for x in (self._whole(other), after)]
        result = noted(compare(old, new, question.tolerance), *notes)
        if before:
            return result
        return _inconclusive(
            result,
            f"Only {quoted(new.name)} serves now, and it served before {quoted(old.name)} too. "
            "To judge a canary that has gone, name both with --revisions.",
        )

    def _whole(self, stint: Stint) -> Stint:
        return stint._replace(first=self.times[stint.revision][0])

    async def _side(self, stint: Stint, question: Question, notes: list[str]) -> Side:
        seen = [each for each in self._seen if each.revision == stint.revision]
        # A sighting of long ago says only in which hour it served.
        step = max(each.step for each in seen if stint.first in each.ends)
        began, end = stint.first - step, min(stint.last, question.within.end)
        start = max(began, question.within.start, end - question.longest_seconds)
        instances = {
            each.instance for each in self._seen if each.revision in (stint.revision, None)
        }
        times = history_times(start, end)
        found = await read_replicas(self._client, times, owners=self._owners, instances=instances)
        workloads = {
            key: own
            for key, replicas in found.items()
            if key[:3] == self.key[:3]
            and (own := [each for each in replicas if each.revision == stint.revision])
        }
        ends = [at for own in workloads.values() for each in own for at in each.load.end[[0, -1]]]
        is_new = start == began > question.within.start + step
        if ends and is_new and max(ends) - min(ends) >= 2 * _WARM_UP_SECONDS:
            start = min(ends) + _WARM_UP_SECONDS - WINDOW_SECONDS
            workloads = {
                key: [replace(each, load=each.load.between(start, end)) for each in own]
                for key, own in workloads.items()
            }
            name, warm_up = quoted(stint.revision), length(_WARM_UP_SECONDS)
            notes.append(f"The first {warm_up} of {name} are left out, as its warm-up.")
        profile = Profile()
        if any(each.by_daemon for each in seen):
            profile = await read_profile(
                self._client, self.key, stint.revision, TimeRange(start, end)
            )
        return Side(stint.revision, workloads, profile)


async def compare_revisions(server: Server, question: Question) -> Comparison:
    """Raises InputError."""
    async with Client(server) as client:
        result = await _compare_clusters(client, question)
    if client.warnings:
        result = _inconclusive(result, "The server says that its answer is incomplete. Try again.")
    return noted(result, *(f"The server warns: {quoted(each)}" for each in client.warnings))


async def _compare_clusters(client: Client, question: Question) -> Comparison:
    owners = PodOwners()
    seen = await sightings(client, question.within, owners)
    if not seen:
        raise InputError(
            f"{client.server.url} has no workload in this time range. Check that it scrapes the "
            "inference engines or gpu-regime, and check --selector and --since"
        )
    names = {workload_name(each.key) for each in seen}
    name = workload_among(question.workload, names, f"in this time range, {client.server.url}")
    last = max(each.ends[-1] for each in seen if workload_name(each.key) == name)
    if last < question.within.end - HOUR:
        # Only the last hours are searched by the minute, and this workload stopped before them.
        seen = await sightings(client, question.within._replace(end=last), owners)
    by_cluster: dict[str, list[Sighting]] = defaultdict(list)
    for each in seen:
        if workload_name(each.key) == name:
            by_cluster[each.key.cluster or ""].append(each)
    clusters = {x: _Cluster(client, owners, by_cluster[x]) for x in sorted(by_cluster)}
    firsts = [(times[0], x) for each in clusters.values() for x, times in each.times.items()]
    revisions, place = [x for _, x in sorted(firsts)], f"in this time range, {quoted(name)}"
    for revision in question.revisions or ():
        check_revision(revision, revisions, place)
    results = {
        cluster: await each.compare(question)
        for cluster, each in clusters.items()
        if len(each.times) > 1 and each.times.keys() >= {*(question.revisions or ())}
    }
    if not results:
        where = " in any one cluster" * (len(clusters) > 1)
        raise InputError(
            f"{place} has too few revisions to compare{where}. It has: {listed(revisions)}. "
            "Give a longer --since, or compare two recordings"
        )
    result = worst_of(results, "clusters", "--selector")
    if left := sorted(clusters.keys() - results.keys()):
        result = noted(result, f"These clusters lack two revisions to compare: {listed(left)}.")
    return result


def _inconclusive(result: Comparison, reason: str) -> Comparison:
    return Comparison(Outcome.CANNOT_TELL, reason, result.before, result.after, notes=result.notes)
