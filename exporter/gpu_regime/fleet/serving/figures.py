"""Reads a counter's growth or a gauge's mean, window by window.

A counter is read at both ends of a window. `rate()` would need a range that suits the scrape
interval, and where a series begins or ends it would spread a part of a window over the whole.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from gpu_regime.fleet.curve.load import Column
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.matrix import Table, side_by_side

# A range this much longer than the scrape interval holds a sample even if a scrape is late.
_JITTER_SECONDS = 5
# Prometheus forgets a series after this long. VictoriaMetrics may look back a whole step.
_LOOKBACK_SECONDS = 300
# In characters, so that a request stays under the 8 KB that proxies allow.
_LONGEST_LIST = 600
# At each step of timestamp(), Prometheus before 2.46 decodes the samples from the range's start.
_TIMESTAMPS_AT_ONCE = 13


class Figure(NamedTuple):
    """A counter, unless `over` names the function that sums up a gauge's samples."""

    names: tuple[str, ...]  # where a target has several of these, the first is taken
    matchers: tuple[str, ...] = ()
    over: str | None = None
    least_seconds: int = 0  # the range that `over` needs, where a window may be shorter
    summed: str = ""  # labels that the server can add up, to keep its reply small
    of_labels: Callable[[Mapping[str, str]], float] | None = None  # the value of an info series

    def prefixed(self, prefix: str) -> Self:
        return self._replace(names=tuple(prefix + name for name in self.names))


def counter(names: str | Sequence[str], *matchers: str, summed: str = "") -> Figure:
    return Figure((names,) if isinstance(names, str) else tuple(names), matchers, summed=summed)


def gauge(names: str | Sequence[str], *matchers: str, over: str = "avg_over_time") -> Figure:
    return counter(names, *matchers)._replace(over=over)


class Windows(NamedTuple):
    """Windows of one length, and the server to read them from."""

    client: Client
    ends: range
    seconds: int
    held: Collection[str]  # the metrics that the server has
    matchers: tuple[str, ...] = ()

    def of_instances(self, instances: Collection[str | None]) -> Self:
        """Only these targets, if they are few enough to name."""
        if not all(instances) or sum(len(each or "") for each in instances) > _LONGEST_LIST:
            return self
        choices = "|".join(sorted(re.escape(each or "") for each in instances))
        return self._replace(matchers=(*self.matchers, f"instance=~{json.dumps(choices)}"))

    def has(self, figure: Figure) -> bool:
        return any(name in self.held for name in figure.names)

    async def read(self, figure: Figure) -> Table:
        """A counter's growth, which is negative where it was reset, or a gauge's value."""
        if figure.over is None:
            # A sum also drops the name, so that a counter's old and new names give one series.
            is_plain = not figure.summed and sum(each in self.held for each in figure.names) < 2
            form = "{}" if is_plain else f"sum without ({figure.summed}) ({{}})"
            return await self._growth(figure, form)
        form = f"{figure.over}({{}}[{max(self.seconds, figure.least_seconds) + _JITTER_SECONDS}s])"
        form = f"sum without ({figure.summed}) ({form})" if figure.summed else form
        table = await self._table(figure, form, self.ends)
        if figure.of_labels:
            given = np.array([figure.of_labels(each) for each in table.labels]).reshape(-1, 1)
            return Table(table.labels, np.where(np.isnan(table.values), np.nan, given))
        return table

    async def spans(self, figure: Figure) -> Table:
        """The seconds between the two scrapes that bound each window."""
        labels, before, after = await self._ends(figure, "timestamp({})")
        seconds = after - before
        with np.errstate(invalid="ignore"):
            fresh = (seconds > 0) & (
                np.array(self.ends) - before < self.seconds + _LOOKBACK_SECONDS
            )
        return Table(labels, np.where(fresh, seconds, np.nan))

    async def _growth(self, figure: Figure, form: str) -> Table:
        labels, before, after = await self._ends(figure, form)
        with np.errstate(invalid="ignore"):
            return Table(labels, after - before)

    async def _ends(self, figure: Figure, form: str) -> tuple[list[dict[str, str]], Column, Column]:
        ends = self.ends
        if ends.step == self.seconds:
            table = await self._table(
                figure, form, range(ends[0] - ends.step, ends.stop, ends.step)
            )
            return table.labels, table.values[:, :-1], table.values[:, 1:]
        last = await self._table(figure, form, ends)
        first = await self._table(figure, form.format(f"{{}} offset {self.seconds}s"), ends)
        rows = {frozenset(labels.items()): row for row, labels in enumerate(first.labels)}
        padded = np.vstack([first.values, np.full(len(ends), np.nan)])
        before = padded[[rows.get(frozenset(labels.items()), -1) for labels in last.labels]]
        return last.labels, before, last.values

    async def _table(self, figure: Figure, form: str, times: range) -> Table:
        query = " or ".join(
            form.format(self.client.select(name, *figure.matchers, *self.matchers))
            for name in figure.names
            if name in self.held
        )
        if not query:
            return Table([], np.empty((0, len(times))))
        size = _TIMESTAMPS_AT_ONCE if "timestamp" in form else len(times)
        pieces = (times[n : n + size] for n in range(0, len(times), size))
        return side_by_side(await all_of(self.client.table(query, each) for each in pieces))
