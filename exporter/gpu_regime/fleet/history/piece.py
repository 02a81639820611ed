"""Asks a server about each step of one piece of the range."""

import math
from collections.abc import Callable, Iterable
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from gpu_regime.fleet.arrays import Mask
from gpu_regime.fleet.history.holders import Claims
from gpu_regime.fleet.history.time_steps import Steps
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.labels import duration, is_plain, matchers_for
from gpu_regime.fleet.prometheus.matrix import Table, side_by_side


class Piece(NamedTuple):
    client: Client
    held: set[str]  # the metrics that the server has
    steps: Steps
    intervals: tuple[float, ...]  # each scrape interval that its series have, the shortest first

    async def ask(self, query: Callable[[float], str]) -> Table:
        """`query` is given a step's length, and is asked at the step's end."""
        step, edges = self.steps.step, pairwise(map(int, self.steps.edges))
        requests = []
        for (text, _), run in groupby(edges, lambda x: (query(x[1] - x[0]), x[1] % step)):
            ends = [end for _, end in run]
            requests.append(
                self.client.table(text, range(ends[0], ends[-1] + 1, step if ends[1:] else 1))
            )
        return side_by_side(await all_of(requests))

    async def over(self, function: str, name: str, gpus: str = "") -> Table:
        """A function such as avg_over_time, of each step."""
        series = self.client.select(name, gpus)
        return await self.ask(lambda seconds: f"{function}({series}[{window(seconds)}])")

    async def over_shared(self, function: str, name: str, last: float = math.inf) -> Table:
        """Of each step's `last` seconds, and also for a GPU's owners that --selector leaves out."""
        series = self.client.select(name), self.client.select_for_any_owner(name)

        def query(seconds: float) -> str:
            own, every = (f"{function}({x}[{window(min(seconds, last))}])" for x in series)
            return own if own == every else f"{every} and on (UUID, uuid) {own}"

        return await self.ask(query)

    async def integral(self, expression: str) -> Table:
        """Its value times the seconds for which it had one, looked at in each scrape interval."""
        look = math.ceil(self.intervals[-1])
        return await self.ask(
            lambda x: f"{look} * sum_over_time(({expression})[{window(x)}:{look}s])"
        )

    async def of_any_copy(self, aggregation: str, by: Iterable[str], series: str) -> Table:
        """The integral over series that share these labels. With `group`, that is their seconds."""
        samples = f"last_over_time({series}[{window(math.ceil(self.intervals[-1]))}])"
        return await self.integral(f"{aggregation} by ({','.join(by)}) ({samples})")


def window(seconds: float) -> str:
    """Before version 3, Prometheus includes both ends of a window, so it is a little shorter."""
    return duration(seconds - 0.001)


def gpu_matchers(claims: Claims, cells: Mask) -> list[str]:
    """Matchers that between them select the GPUs of these cells. The empty one selects all."""
    uuids = {claims[row].gpu.uuid for row in np.flatnonzero(cells.any(axis=1)).tolist()}
    are_few = 2 * len(uuids) <= len(claims.gpus.keys) and all(map(is_plain, uuids))
    if uuids and not (are_few and claims.uuid_label):
        return [""]
    return matchers_for(claims.uuid_label, uuids)
