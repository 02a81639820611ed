"""The last week of a fleet, kept so that each pass need only read what is new.

Nothing here is state of our own: a new process reads the same windows again.
"""

import asyncio
from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import numpy as np

from gpu_regime.core.quantities import DAY, HOUR
from gpu_regime.demo.simulated_fleet import Fleet
from gpu_regime.fleet.curve.baseline import GONE_SECONDS
from gpu_regime.fleet.curve.load import Replica, WorkloadKey, Workloads
from gpu_regime.fleet.history.from_demo import demo_replicas
from gpu_regime.fleet.prometheus.client import Client
from gpu_regime.fleet.prometheus.failures import UnansweredError
from gpu_regime.fleet.prometheus.labels import CLUSTER_LABELS, cluster_of
from gpu_regime.fleet.prometheus.pod_owners import PodOwners
from gpu_regime.fleet.serving.reader import history_times, in_pieces, look_up_owners, read_tracks
from gpu_regime.fleet.serving.replicas import workloads_of
from gpu_regime.fleet.serving.tracks import Tracks, extend, keep_only

_HISTORY_SECONDS = 7 * DAY
# Samples may arrive this late by remote write, so the newest windows are read again.
_SETTLING_SECONDS = 240
# A workload is gone once Prometheus has scraped its cluster without it in this many windows. A
# large model takes about that many minutes to load again.
_GONE_WINDOWS = 20
# The demo's story is told anew this often, as its page would end once it was a day old.
_STORY_SECONDS = 6 * HOUR
_SCRAPED = f"group by ({','.join(CLUSTER_LABELS)}) (count_over_time(up[90s]))"


class Reading(NamedTuple):
    workloads: Workloads
    known_until: dict[WorkloadKey, float]  # of those that are not gone
    fault: str | None = None  # one sentence, if Prometheus answers but lacks the samples


class History:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._tracks: Tracks = {}
        self._settled: set[int] = set()  # the ends of the windows that need not be read again
        self._late: dict[WorkloadKey, float] = {}  # the last window of each that may come back
        self._owners, self._owners_day = PodOwners(), 0

    async def read(self, end: int) -> Reading:
        """Up to the window that ends then. Raises InputError, and keeps what it had read whole."""
        self._client.warnings.clear()
        # Otherwise the names of all the pods that there ever were would pile up.
        if self._owners_day != end // DAY:
            self._owners, self._owners_day = PodOwners(), end // DAY
        workloads = await self._workloads(end)
        known = {key: _known_until(each, end) for key, each in workloads.items()}
        # A store that catches up after an outage fills in windows that were empty when read.
        if back := [at for key, at in self._late.items() if known.get(key) == end]:
            self._settled, self._late = {at for at in self._settled if at <= min(back)}, {}
            del workloads
            return await self.read(end)
        late = {key: at for key, at in known.items() if end - DAY <= at < end}
        scraped = await self._scraped(workloads, late, end)
        self._late = {key: at for key, at in late.items() if not _is_gone(at, scraped[key.cluster])}
        serving = {key: at for key, at in known.items() if at == end} | self._late
        url, fault = self._client.server.url, None
        if not workloads:
            fault = f"{url} has no engine's series. Check the URL and --selector."
        # One cluster that is cut off makes only its own workloads stale.
        if self._late and all(max(scraped[x.cluster]) <= end - GONE_SECONDS for x in serving):
            fault = f"{url} has no recent samples. Check that it still scrapes."
        return Reading(workloads, serving, fault)

    async def _workloads(self, end: int) -> Workloads:
        times = history_times(end - _HISTORY_SECONDS, end)
        wanted = {at for ends in times for at in ends}
        self._settled &= wanted
        # A window stays until it is read anew, so a store that loses its last samples ends no page.
        keep_only(self._tracks, wanted)
        for ends in in_pieces([run for each in times for run in self._unread(each)]):
            part = await read_tracks(self._client, ends)
            self._check_whole()
            extend(self._tracks, part)
            self._settled.update(at for at in ends if at <= end - _SETTLING_SECONDS)
        await look_up_owners(self._client, self._owners, self._tracks)
        self._check_whole()
        return await asyncio.to_thread(workloads_of, self._tracks, self._owners.name_of)

    def _unread(self, ends: range) -> list[range]:
        runs = (list(run) for read, run in groupby(ends, self._settled.__contains__) if not read)
        return [range(run[0], run[-1] + 1, ends.step) for run in runs]

    def _check_whole(self) -> None:
        if warnings := self._client.warnings:
            raise UnansweredError(f"{self._client.server.url} gave a partial answer: {warnings[0]}")

    async def _scraped(
        self, workloads: Workloads, late: dict[WorkloadKey, float], end: int
    ) -> dict[str | None, set[float]]:
        """By cluster, the ends of windows for which Prometheus is known to have samples."""
        scraped: dict[str | None, set[float]] = defaultdict(set)
        for key, replicas in workloads.items() if late else ():
            scraped[key.cluster].update(*(each.load.end.tolist() for each in replicas))
        unsure = [at for key, at in late.items() if not _is_gone(at, scraped[key.cluster])]
        for times in history_times(min(unsure, default=end), end):
            for labels, row in zip(*await self._client.table(_SCRAPED, times), strict=True):
                scraped[cluster_of(labels)].update(np.array(times)[row > 0].tolist())
        self._check_whole()
        return scraped


def _is_gone(last: float, scraped: set[float]) -> bool:
    return sum(at > last for at in scraped) >= _GONE_WINDOWS


def _known_until(replicas: list[Replica], end: float) -> float:
    """The workload's last window if its series have stopped, and otherwise `end`."""
    last = max(float(each.load.end[-1]) for each in replicas)
    return last if end - last >= GONE_SECONDS else end


async def read_demo(end: int) -> Reading:
    """The simulated fleet, in place of Prometheus."""
    told_at = end // _STORY_SECONDS * _STORY_SECONDS
    fleet = Fleet(told_at - _HISTORY_SECONDS, told_at)
    workloads = demo_replicas(fleet, history_times(end - _HISTORY_SECONDS, end))
    serving = (key for key, each in workloads.items() if _known_until(each, end) == end)
    return Reading(workloads, dict.fromkeys(serving, end))
