"""Compares two revisions of a workload in Prometheus, in each cluster that runs it."""

from typing import NamedTuple

import numpy as np

from gpu_regime.core import quantities
from gpu_regime.core.errors import InputError
from gpu_regime.core.quantities import HOUR
from gpu_regime.fleet.arrays import grouped
from gpu_regime.fleet.compare.choosing import among, listed, pair_of, quoted, stints_of
from gpu_regime.fleet.compare.outcome import Comparison, compare, worst_of
from gpu_regime.fleet.compare.own_sums import read_sums
from gpu_regime.fleet.compare.sides import Side, load_of
from gpu_regime.fleet.curve.baseline import SHORT
from gpu_regime.fleet.curve.load import Column, Workloads
from gpu_regime.fleet.prometheus.client import Client
from gpu_regime.fleet.prometheus.pod_owners import PodOwners
from gpu_regime.fleet.prometheus.target import Server, TimeRange
from gpu_regime.fleet.serving.reader import WINDOW_SECONDS, history_times, read_replicas
from gpu_regime.fleet.serving.sightings import Sighting, sightings, unlisted_cluster_labels

# A new server compiles kernels and fills its caches for about this long.
_WARM_UP_SECONDS = 300.0
# Where a revision is too short for the pager's stretch, both are read in shorter windows, down to
# the scrape interval. Each divides a minute.
_WINDOW_CHOICES_SECONDS = (10, 15, 20, 30, WINDOW_SECONDS)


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
        stints = self.times if question.revisions else stints_of(self.times)
        before, after = question.revisions or pair_of(stints)
        notes = []
        for label, is_sure in (await unlisted_cluster_labels(self._client, self._seen)).items():
            doubt = f"The replicas differ by the label {quoted(label)}, as clusters would."
            ours, theirs = (
                {each.labels.get(label) for each in self._seen if each.revision == revision}
                for revision in (after, before)
            )
            if is_sure and ours.isdisjoint(theirs) and not question.revisions:
                raise InputError(f"{doubt} Choose one with --selector, or else give --revisions")
            notes.append(f"{doubt} They are compared as one: if need be, use --selector.")
        if before and not question.revisions and stints[before][0] == stints[after][0]:
            notes.append("The two revisions are first seen together. Order them with --revisions.")
        other = before or next(each for each in reversed(stints) if each != after)
        both = (other, self.times[other]), (after, stints[after])
        spans = {x: await self._span(x, times, question, notes) for x, times in both}
        shorter = min(end - start for start, end in spans.values())
        wanted = max(shorter / SHORT, min(each.scrape_seconds for each in self._seen))
        seconds = next((x for x in _WINDOW_CHOICES_SECONDS if x >= wanted), WINDOW_SECONDS)
        old, new = [await self._side(x, spans[x], seconds) for x in (other, after)]
        result = compare(old, new, question.tolerance).noted(*notes)
        if before:
            return result
        return result.inconclusive(
            f"Only {quoted(new.name)} serves now, and it served before {quoted(old.name)} too. "
            "To judge a canary that has gone, name both with --revisions."
        )

    async def _span(
        self, revision: str, times: Column, question: Question, notes: list[str]
    ) -> TimeRange:
        """The time for which a revision is compared, of those at which it was seen."""
        # A sighting of long ago says only in which hour it served.
        step = max(x.step for x in self._seen if x.revision == revision and times[0] in x.ends)
        began, end = times[0] - step, min(times[-1], question.within.end)
        start = max(began, question.within.start, end - question.longest_seconds)
        ends = load_of(await self._read(revision, start, end, WINDOW_SECONDS)).end
        first, last = (ends[0] - WINDOW_SECONDS, ends[-1]) if len(ends) else (start, end)
        is_new, name = start == began > question.within.start + step, quoted(revision)
        if is_new and last - first > 2 * _WARM_UP_SECONDS:
            start = first + _WARM_UP_SECONDS
            warm_up = quantities.span(_WARM_UP_SECONDS)
            notes.append(f"The first {warm_up} of {name} are left out, as its warm-up.")
        elif is_new:
            notes.append(f"{name} has run too briefly for its warm-up to be left out.")
        # The minutes in which it began and ended may hold shorter windows.
        return TimeRange(max(first - WINDOW_SECONDS, start), min(last + WINDOW_SECONDS, end))

    async def _side(self, revision: str, span: TimeRange, seconds: int) -> Side:
        is_watched = any(each.by_daemon and each.revision == revision for each in self._seen)
        periods = await read_sums(self._client, self.key, revision, span) if is_watched else []
        return Side(revision, await self._read(revision, *span, seconds), periods)

    async def _read(self, revision: str, start: float, end: float, seconds: int) -> Workloads:
        times = history_times(start, end)
        if times:
            # The last hours are read whole, in windows of any length.
            since = times[-1].start - WINDOW_SECONDS + seconds
            times[-1] = range(since, int(end) + 1, seconds)
        instances = {x.labels.get("instance") for x in self._seen if x.revision in (revision, None)}
        found = await read_replicas(self._client, times, seconds, self._owners, instances)
        return {
            key: own
            for key, replicas in found.items()
            if key[:3] == self.key[:3] and (own := [x for x in replicas if x.revision == revision])
        }


async def compare_revisions(server: Server, question: Question) -> Comparison:
    """Raises InputError."""
    async with Client(server) as client:
        result = await _compare_clusters(client, question)
    if client.warnings:
        result = result.inconclusive("The server says that its answer is incomplete. Try again.")
    return result.noted(*(f"The server warns: {quoted(each)}" for each in client.warnings))


async def _compare_clusters(client: Client, question: Question) -> Comparison:
    owners = PodOwners()
    seen = await sightings(client, question.within, owners)
    if not seen:
        raise InputError(
            f"{client.server.url} has no workload in this time range. Check that it scrapes the "
            "inference engines or gpu-regime, and check --selector and --since"
        )
    names = sorted({each.key.title for each in seen})
    name = among("workload", question.workload, names, f"in this time range, {client.server.url}")
    last = max(each.ends[-1] for each in seen if each.key.title == name)
    if last < question.within.end - HOUR:
        # Only the last hours are searched by the minute, and this workload stopped before them.
        seen = await sightings(client, question.within._replace(end=last), owners)
    own = (each for each in seen if each.key.title == name)
    by_cluster = grouped(own, lambda each: each.key.cluster or "")
    clusters = {x: _Cluster(client, owners, by_cluster[x]) for x in sorted(by_cluster)}
    firsts = [(times[0], x) for each in clusters.values() for x, times in each.times.items()]
    revisions, place = [x for _, x in sorted(firsts)], f"in this time range, {quoted(name)}"
    for revision in question.revisions or ():
        among("revision", revision, revisions, place)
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
        result = result.noted(f"These clusters lack two revisions to compare: {listed(left)}.")
    return result
