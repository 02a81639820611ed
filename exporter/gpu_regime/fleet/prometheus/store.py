"""A metric's values at evenly spaced times."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from gpu_regime.collectors.query_result import TimeSeries
from gpu_regime.fleet.prometheus.client import Client
from gpu_regime.fleet.prometheus.labels import duration

# A sample counts for this many scrape intervals. Prometheus would keep it for five minutes, and
# VictoriaMetrics for a whole step, in which a pod that has gone would still hold its GPU.
_FRESH_SCRAPES = 1.5
# Twice that time holds three samples, or five of a series that is scraped a little more often.
_FEW_SAMPLES = 5
# An engine may be scraped less often than the GPUs, and is only looked at while its pod holds one.
_ENGINE_SECONDS = 150.0


class Store(Protocol):
    async def gpu_points(self, name: str, times: range) -> list[TimeSeries]: ...

    async def engine_points(self, name: str, times: range) -> list[TimeSeries]:
        """For a counter, its rate per second just before each time."""


class StoredSeries(NamedTuple):
    labels: Mapping[str, str]
    values: list[float | None]  # one for each time


class PrometheusStore:
    """Takes points and not means, since a mean over work and pauses looks latency-bound."""

    def __init__(self, client: Client, scrape_seconds: Sequence[float]) -> None:
        self._client = client
        self._fresh_seconds = [_FRESH_SCRAPES * each for each in scrape_seconds]
        self._engine_window = duration(max(_ENGINE_SECONDS, 2.5 * scrape_seconds[-1]))

    async def gpu_points(self, name: str, times: range) -> list[TimeSeries]:
        series = self._client.server.select(name)
        shortest, *longer = self._fresh_seconds
        query = f"last_over_time({series}[{duration(shortest)}])"
        # A longer window is only for the series that have few samples in it.
        for seconds in longer:
            query += (
                f" or (last_over_time({series}[{duration(seconds)}]) "
                f"unless count_over_time({series}[{duration(2 * seconds)}]) > {_FEW_SAMPLES})"
            )
        return await self._client.range(query, times)

    async def engine_points(self, name: str, times: range) -> list[TimeSeries]:
        function = "irate" if is_counter(name) else "last_over_time"
        series = self._client.server.select(name)
        return await self._client.range(f"{function}({series}[{self._engine_window}])", times)


def is_counter(name: str) -> bool:
    return name.endswith(("_total", "_sum", "_count"))


def columns(answer: list[TimeSeries], times: range) -> list[StoredSeries]:
    """Each series' finite values by position in `times`, which takes a third of the memory."""
    start, step, length = times.start, times.step, len(times)
    found = []
    for series in answer:
        values: list[float | None] = [None] * length
        for at, value in series.points:
            place = round((at - start) / step)
            if 0 <= place < length and math.isfinite(value):
                values[place] = value
        series.labels.pop("__name__", None)
        found.append(StoredSeries(series.labels, values))
    return found
