"""Reads a counter's growth or a gauge's mean, window by window.

A counter is read at both ends of a window. `rate()` would need a range that suits the scrape
interval, and where a series begins or ends it would spread a part of a window over the whole.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np

from gpu_regime.collectors.engines.page import Figure
from gpu_regime.collectors.query_result import TimeSeries
from gpu_regime.fleet.arrays import Floats, first_known
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.matrix import Table, side_by_side
from gpu_regime.fleet.prometheus.target import matcher

# A range this much longer than the scrape interval holds a sample even if a scrape is late.
_JITTER_SECONDS = 5
# Prometheus forgets a series after this long. VictoriaMetrics may look back a whole step.
_LOOKBACK_SECONDS = 300
# So that a request stays under the 8 KB that proxies allow.
_INSTANCES_IN_A_QUERY = 20
# Asking for more than this many by name takes longer than asking for all.
_MOST_INSTANCES = 200
# At each step of timestamp(), older Prometheus decodes the samples from the start of the range.
_TIMESTAMPS_AT_ONCE = 13

_Key = TypeVar("_Key", bound=Hashable)
_Items = TypeVar("_Items", range, list[str])


class Windows(NamedTuple):
    """Windows of one length, and the server to read them from."""

    client: Client
    ends: range
    seconds: int
    held: set[str]  # the metrics that the server has
    targets: Sequence[str] = ("",)  # a matcher for each query

    def of_instances(self, instances: Collection[str | None]) -> Self:
        """Only these targets, if they are few enough to name."""
        names = sorted(re.escape(each) for each in instances if each)
        if not 0 < len(names) == len(instances) <= _MOST_INSTANCES:
            return self
        groups = cut(names, _INSTANCES_IN_A_QUERY)
        return self._replace(targets=[f"instance=~{json.dumps('|'.join(x))}" for x in groups])

    def at_least(self, seconds: int) -> Self:
        """For the gauges of a target that may be scraped less often than once a window."""
        return self._replace(seconds=max(self.seconds, seconds))

    async def read(self, figure: Figure) -> Table:
        """A counter's growth, which is negative where it was reset, or a gauge's value."""
        terms = ["{0}", f"{{0}} offset {self.seconds}s"]
        if figure.over:
            terms = [f"{figure.over}({{0}}[{self.seconds + _JITTER_SECONDS}s])"]
        if figure.summed:
            terms = [f"sum without ({figure.summed}) ({each})" for each in terms]
        labels, values = await self._table(figure, " - ".join(terms), self.ends)
        if figure.of_labels:
            given = np.array([*map(figure.of_labels, labels)], float).reshape(-1, 1)
            values = np.where(np.isnan(values), np.nan, given)
        return Table(labels, values)

    async def rows(
        self, figure: Figure, key: Callable[[Mapping[str, str]], _Key]
    ) -> dict[_Key, Floats]:
        """Of a series' copies, each window takes the first that has it. A missing row is NaN."""
        absent = np.full(len(self.ends), np.nan)
        rows: dict[_Key, Floats] = defaultdict(lambda: absent)
        series = zip(*await self.read(figure), strict=True)
        for labels, row in sorted(series, key=lambda each: sorted(each[0].items())):
            name = key(labels)
            rows[name] = first_known(rows[name], row) if name in rows else row
        return rows

    async def spans(self, figure: Figure) -> Table:
        """The seconds between the two scrapes that bound each window."""
        oldest = f"time() - {self.seconds + _LOOKBACK_SECONDS}"
        form = f"timestamp({{0}}) - (timestamp({{0}} offset {self.seconds}s) > {oldest}) > 0"
        pieces = cut(self.ends, _TIMESTAMPS_AT_ONCE)
        return side_by_side(await all_of(self._table(figure, form, each) for each in pieces))

    async def samples(self, figure: Figure, end: int) -> list[TimeSeries]:
        """As they were scraped, in the window that ends then."""
        queries = (f"{names[0]}[{self.seconds}s]" for names in self._selectors(figure))
        return [x for query in queries for x in await self.client.instant(query, end)]

    async def _table(self, figure: Figure, form: str, times: range) -> Table:
        """`form` is a query with {0} in place of the figure's series."""
        queries = (" or ".join(map(form.format, names)) for names in self._selectors(figure))
        tables = await all_of(self.client.table(query, times) for query in queries)
        labels = [each for table in tables for each in table.labels]
        return Table(labels, np.vstack([np.empty((0, len(times))), *(x.values for x in tables)]))

    def _selectors(self, figure: Figure) -> list[list[str]]:
        """For each query, those of the figure's names that the server holds."""
        names = [name for name in figure.names if name in self.held]
        own = (*(matcher(*each) for each in figure.labels.items()), *figure.matchers)
        return [
            [self.client.select(x, *own, some) for x in names] for some in self.targets if names
        ]


def cut(items: _Items, size: int) -> list[_Items]:
    return [items[first : first + size] for first in range(0, len(items), size)]
