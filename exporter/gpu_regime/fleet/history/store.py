"""The questions that the reader asks about dcgm-exporter's series and about pods."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby, pairwise
from statistics import median
from typing import Protocol

import numpy as np

from gpu_regime.fleet.history.time_steps import Steps
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.failures import UnansweredError
from gpu_regime.fleet.prometheus.labels import CLUSTER_LABELS, PodKey, duration
from gpu_regime.fleet.prometheus.matrix import Floats, Table, side_by_side
from gpu_regime.fleet.prometheus.pod_owners import PodOwners, name_matchers, object_of

USUAL_SCRAPE_SECONDS = 30.0

_PHASE = "kube_pod_status_phase"
_FINISHED = 'phase=~"Succeeded|Failed|succeeded|failed"'
_POD = ",".join((*CLUSTER_LABELS, "namespace", "exported_namespace", "pod"))
# kube-state-metrics may be scraped only once a minute.
_SHORTEST_PHASE_SECONDS = 90
_GLANCE_SECONDS = 600
# So that a request stays under the 8 KB that proxies allow.
_GPUS_IN_A_QUERY = 80
_MOST_GPUS_NAMED = 800
_PLAIN_UUID = re.compile(r"[\w-]{1,48}", re.ASCII)


class Store(Protocol):
    """A server, or the demo's stand-in for one."""

    owners: PodOwners

    async def samples(self, name: str, steps: Steps) -> Table:
        """How many each series has in each step."""

    async def points(self, name: str, steps: Steps, seconds: float, /) -> Table:
        """Each series' last sample in the last `seconds` of each step."""

    async def over(self, function: str, name: str, steps: Steps, *matchers: str) -> Table:
        """One of PromQL's *_over_time functions, such as avg, over each step."""

    async def lived(self, pods: Collection[PodKey], steps: Steps, /) -> Mapping[PodKey, Floats]:
        """For the steps in which a pod was seen finished, the seconds before that. Others have NaN.

        It also looks up the pods' owners.
        """


class PrometheusStore:
    def __init__(self, client: Client, owners: PodOwners) -> None:
        self._client = client
        self.owners = owners

    async def samples(self, name: str, steps: Steps) -> Table:
        client = self._client
        chosen = client.select(name)
        anyones = client.server.for_any_owner().select(client.spelling(name))

        def query(seconds: float) -> str:
            own, every = (f"count_over_time({x}[{window(seconds)}])" for x in (chosen, anyones))
            # The owners that --selector leaves out still have their part of a GPU that is shared.
            return own if own == every else f"{every} and on (UUID, uuid) {own}"

        return await over_steps(client, steps, query)

    async def points(self, name: str, steps: Steps, seconds: float) -> Table:
        series = self._client.select(name)
        return await over_steps(
            self._client, steps, lambda x: f"last_over_time({series}[{window(min(x, seconds))}])"
        )

    async def over(self, function: str, name: str, steps: Steps, *matchers: str) -> Table:
        series = self._client.select(name, *filter(None, matchers))
        return await over_steps(
            self._client, steps, lambda x: f"{function}_over_time({series}[{window(x)}])"
        )

    async def lived(self, pods: Collection[PodKey], steps: Steps) -> Mapping[PodKey, Floats]:
        try:
            return await self._lived(pods, steps)
        except UnansweredError as error:
            # The GPUs' hours can still be counted, and the pods then go by their names.
            if (warning := f"that of kube-state-metrics. {error}") not in self._client.warnings:
                self._client.warnings.append(warning)
            return {}

    async def _lived(self, pods: Collection[PodKey], steps: Steps) -> Mapping[PodKey, Floats]:
        client = self._client
        await self.owners.look_up(client, pods, steps.start, steps.end)
        if not pods or not await client.held([_PHASE], steps.start, steps.end, of_any_owner=True):
            return {}
        ended = await self._phases(pods, steps, _was_finished)
        if not ended:
            return {}
        samples = await self._phases(ended, steps, _unfinished_samples)
        interval = await self._phase_interval(ended, steps)
        return {
            pod: np.where(seen > 0, interval * np.nan_to_num(samples.get(pod, 0.0)), np.nan)
            for pod, seen in ended.items()
        }

    def _finished_phases(self, pods: Iterable[PodKey]) -> Iterator[str]:
        server = self._client.server.for_any_owner()
        return (server.select(_PHASE, _FINISHED, some) for some in name_matchers("pod", pods))

    async def _phases(
        self, pods: Iterable[PodKey], steps: Steps, query: Callable[[str, float], str]
    ) -> dict[PodKey, Floats]:
        tables = await all_of(
            over_steps(self._client, steps, partial(query, series))
            for series in self._finished_phases(pods)
        )
        return {object_of(x, "pod"): row for each in tables for x, row in zip(*each, strict=True)}

    async def _phase_interval(self, ended: Mapping[PodKey, Floats], steps: Steps) -> float:
        """How often kube-state-metrics is scraped, by the samples of one pod that it knows."""
        pod = max(ended, key=lambda each: np.nansum(ended[each]))
        at = steps.edges[1:][ended[pod] > 0][0]
        (series,) = self._finished_phases([pod])
        found = await self._client.instant(f"{series}[{steps.step + _GLANCE_SECONDS}s]", at)
        gaps = [b - a for each in found for (a, _), (b, _) in pairwise(each.points)]
        return median(gaps or [USUAL_SCRAPE_SECONDS])


def _was_finished(series: str, seconds: float) -> str:
    length = window(max(seconds, _SHORTEST_PHASE_SECONDS))
    return f"max by ({_POD}) (max_over_time({series}[{length}])) > 0"


def _unfinished_samples(series: str, seconds: float) -> str:
    """Copies count once. A StatefulSet gives a finished pod's name to one with another uid."""
    zeros = " - ".join(f"{x}_over_time({series}[{window(seconds)}])" for x in ("count", "sum"))
    return f"sum by ({_POD}) (min by ({_POD},uid) (max by ({_POD},uid,phase) ({zeros})))"


def window(seconds: float) -> str:
    """Before version 3, Prometheus includes both ends of a window, so it is a little shorter."""
    return duration(round(seconds - 0.001, 3))


async def over_steps(client: Client, steps: Steps, query: Callable[[float], str]) -> Table:
    """`query` is given a step's length, and is asked at the step's end."""
    requests = []
    for seconds, run in groupby(pairwise(map(int, steps.edges)), lambda pair: pair[1] - pair[0]):
        ends = [end for _, end in run]
        times = range(ends[0], ends[-1] + 1, seconds if len(ends) > 1 else 1)
        requests.append(client.table(query(seconds), times))
    return side_by_side(await all_of(requests))


def uuid_matchers(label: str, uuids: Collection[str], all_gpus: int) -> Iterator[str]:
    """Matchers that between them select these GPUs. The empty one selects every GPU."""
    if len(uuids) > min(all_gpus / 2, _MOST_GPUS_NAMED) or not all(
        map(_PLAIN_UUID.fullmatch, uuids)
    ):
        yield ""
        return
    ordered = sorted(uuids)
    for first in range(0, len(ordered), _GPUS_IN_A_QUERY):
        yield f'{label}=~"{"|".join(ordered[first : first + _GPUS_IN_A_QUERY])}"'
