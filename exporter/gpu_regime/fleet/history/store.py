"""The questions that the reader asks about dcgm-exporter's series and about pods."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import groupby, pairwise
from typing import Protocol

import numpy as np

from gpu_regime.fleet.history.steps import Steps
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.failures import UnansweredError
from gpu_regime.fleet.prometheus.labels import PodKey, duration
from gpu_regime.fleet.prometheus.pod_owners import PodOwners, name_matchers, object_of
from gpu_regime.fleet.prometheus.table import Floats, Table, side_by_side

_PHASE = "kube_pod_status_phase"
_FINISHED = 'phase=~"Succeeded|Failed|succeeded|failed"'
# kube-state-metrics may be scraped only once a minute.
_SHORTEST_PHASE_SECONDS = 90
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

    async def finished(self, pods: Collection[PodKey], steps: Steps, /) -> Mapping[PodKey, Floats]:
        """The share of each step in which a pod had finished. It also looks up their owners."""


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

    async def finished(self, pods: Collection[PodKey], steps: Steps) -> Mapping[PodKey, Floats]:
        try:
            return await self._finished(pods, steps)
        except UnansweredError as error:
            # The GPUs' hours can still be counted, and the pods then go by their names.
            if (warning := f"that of kube-state-metrics. {error}") not in self._client.warnings:
                self._client.warnings.append(warning)
            return {}

    async def _finished(self, pods: Collection[PodKey], steps: Steps) -> Mapping[PodKey, Floats]:
        client, shares = self._client, dict[PodKey, Floats]()
        await self.owners.look_up(client, pods, steps.start, steps.end)
        if not pods or not await client.held([_PHASE], steps.start, steps.end, of_any_owner=True):
            return shares

        async def phases(matcher: str) -> Table:
            series = client.server.for_any_owner().select(_PHASE, _FINISHED, matcher)
            return await over_steps(
                client,
                steps,
                lambda x: f"avg_over_time({series}[{window(max(x, _SHORTEST_PHASE_SECONDS))}]) > 0",
            )

        for table in await all_of(map(phases, name_matchers("pod", pods))):
            for labels, values in zip(*table, strict=True):
                pod = object_of(labels, "pod")
                shares[pod] = np.fmax(shares.get(pod, 0.0), values)
        return shares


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
