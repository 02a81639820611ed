"""Adds up settled time, for each owner and period. Every figure in it is a sum."""

from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum, auto
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from gpu_regime.core.gpus import DeviceTotals
from gpu_regime.core.profile import totals as read
from gpu_regime.core.profile.records import Label, LabelSums, ProfileKey, Sums
from gpu_regime.core.regime.records import EVIDENCE_FIGURES, Evidence, Regime
from gpu_regime.core.sums import total
from gpu_regime.fleet.history.arrays import Floats, Groups, Index, Mask
from gpu_regime.fleet.history.holders import Claims, Holdings
from gpu_regime.fleet.history.time_steps import Steps
from gpu_regime.fleet.prometheus.target import TimeRange

# In the namespace's place, where the workload's is taken by a node or a file.
NO_OWNER = "(no owner)"


class Sum(StrEnum):
    """What a timeline holds beside the GPU-seconds in each regime."""

    GAP_SECONDS = auto()  # at work, with no kernel running
    HELD_BACK_SECONDS = auto()  # at work, and throttled by a fault
    FROZEN_SECONDS = auto()  # unknown, since the readings stood still
    JOULES = auto()
    METERED_SECONDS = auto()  # with a figure for power
    SCRAPED_SECONDS = auto()  # with an engine's series
    GENERATED_TOKENS = auto()
    # Of decode alone. Each GPU has its whole scheduler's figures, so only their ratios count.
    DECODE_SECONDS = auto()
    REQUEST_SECONDS = auto()
    DECODE_TOKENS = auto()
    JUDGED_SECONDS = auto()  # the decode that has a dram%
    DRAM_SECONDS = auto()


_MEASURED = {Sum.JOULES: Sum.METERED_SECONDS, Sum.GENERATED_TOKENS: Sum.SCRAPED_SECONDS}
_COLUMNS = {name: place for place, name in enumerate((*Regime, *Sum))}


class Timeline(Struct, frozen=True, eq=False):
    starts: Floats  # of the periods that have anything, in order
    values: Floats  # a row for each of them
    period_seconds: float

    @classmethod
    def over(cls, edges: Floats, values: Floats, period_seconds: float) -> Self:
        """From a row for each stretch between two edges, spread evenly over its time."""
        first, last = edges[0] // period_seconds, np.ceil(edges[-1] / period_seconds)
        starts = np.arange(first, max(last, first + 1)) * period_seconds
        ends = np.minimum(starts[:, None] + period_seconds, edges[1:])
        rows = (
            np.maximum(ends - np.maximum(starts[:, None], edges[:-1]), 0) / np.diff(edges)
        ) @ values
        kept = rows.any(axis=1)
        return cls(starts[kept], rows[kept], period_seconds)

    @classmethod
    def empty(cls, starts: Floats, period_seconds: float) -> Self:
        return cls(starts, np.zeros((len(starts), len(_COLUMNS))), period_seconds)

    @classmethod
    def of(cls, sums: Sums, start: float, end: float, period_seconds: float) -> Self:
        """From a profile's sums over that time."""
        seconds, tokens = read.regime_seconds(sums), read.token_totals(sums)
        whole, judged = sum(seconds.values()), read.decode_totals(sums)
        others = {
            Sum.GAP_SECONDS: read.gap_seconds(sums),
            Sum.HELD_BACK_SECONDS: sums.device.held_back_seconds,
            Sum.JOULES: sums.device.joules,
            Sum.METERED_SECONDS: whole * (sums.device.joules is not None),
            Sum.SCRAPED_SECONDS: whole * (sums.generated_tokens is not None),
            Sum.GENERATED_TOKENS: sums.generated_tokens,
            Sum.DECODE_SECONDS: tokens.seconds,
            Sum.REQUEST_SECONDS: tokens.request_seconds,
            Sum.DECODE_TOKENS: tokens.tokens,
            Sum.JUDGED_SECONDS: judged.seconds,
            Sum.DRAM_SECONDS: judged.dram_seconds,
        }
        row = [*seconds.values(), *(others.get(name) or 0.0 for name in Sum)]
        return cls.over(np.array([start, max(end, start + 1e-3)]), np.array([row]), period_seconds)

    @classmethod
    def joined(cls, timelines: Iterable["Timeline"], least_period_seconds: float = 1) -> "Timeline":
        """Their sum, in the longest of their periods."""
        some = [cls.empty(np.empty(0), least_period_seconds), *timelines]
        period_seconds = max(each.period_seconds for each in some)
        if len(some) == 2 and some[1].period_seconds == period_seconds:
            return some[1]
        periods = np.floor(np.concatenate([x.starts for x in some]) / period_seconds + 1e-9)
        periods, places = np.unique(periods, return_inverse=True)
        whole = cls.empty(periods * period_seconds, period_seconds)
        np.add.at(whole.values, places, np.concatenate([each.values for each in some]))
        return whole

    def __getitem__(self, name: Regime | Sum) -> Floats:
        return self.values[:, _COLUMNS[name]]

    @property
    def seconds(self) -> Floats:
        """The GPU-seconds in each period."""
        return np.asarray(self.values[:, : len(Regime)].sum(axis=1))

    @property
    def reclaimable_seconds(self) -> Floats:
        return self[Regime.IDLE] + self[Sum.GAP_SECONDS]

    def by_period(self, times: Floats, values: Floats) -> Floats:
        """The sum of the values in each period."""
        places = np.searchsorted(self.starts, times, side="right") - 1
        inside = (places >= 0) & (times < self.starts[places] + self.period_seconds)
        return np.bincount(places[inside], values[inside], len(self.starts)).astype(np.float64)

    def total(self, name: Regime | Sum) -> float:
        return float(self[name].sum())

    def ratio(self, above: Sum, below: Sum) -> float | None:
        top, bottom = self.total(above), self.total(below)
        return top / bottom if top and bottom else None


class Holder(NamedTuple):
    cluster: str | None
    key: ProfileKey  # with no workload for unallocated time

    def at_work_on(self, place: str | None) -> "Holder":
        """Work on a GPU with no known owner is somebody's, and goes under its node or file."""
        if self.key.workload is not None:
            return self
        return self._replace(key=self.key._replace(namespace=NO_OWNER, workload=place or "unknown"))

    @property
    def workload(self) -> "WorkloadId":
        return WorkloadId(self.cluster, self.key.namespace or None, self.key.workload or "")


class WorkloadId(NamedTuple):
    cluster: str | None
    namespace: str | None
    workload: str


class Account(Struct):
    """All of one holder's time, or of one stretch of it."""

    holder: Holder
    labels: dict[Label, LabelSums]  # in whole GPUs
    timeline: Timeline
    first_seen: float
    last_seen: float
    within: TimeRange | None = None  # the time of its file

    @classmethod
    def joined(cls, accounts: Sequence["Account"]) -> Self:
        return cls(
            accounts[0].holder,
            total((each.labels for each in accounts), {}),
            Timeline.joined(each.timeline for each in accounts),
            min(each.first_seen for each in accounts),
            max(each.last_seen for each in accounts),
            accounts[0].within,
        )

    @property
    def sums(self) -> Sums:
        held_back = self.timeline.total(Sum.HELD_BACK_SECONDS)
        return Sums(self.labels, DeviceTotals(held_back_seconds=held_back))


class Kind(NamedTuple):
    """What a GPU can be doing."""

    label: Label
    evidence: Evidence | None = None
    is_held_back: bool = False  # by a fault that holds the clocks down


class Usage(NamedTuple):
    """What was done with each claim's seconds in each step."""

    claims: Claims
    holdings: Holdings
    kinds: list[Kind]
    parts: list[tuple[Index | int, Floats]]  # a place in `kinds`, and its share of the seconds
    rates: dict[Sum, Floats]  # for each of those seconds, with NaN for what is not measured
    chosen: Mask | np.bool_ = np.True_  # where --selector includes the claim


class Ledger:
    def __init__(self, period_seconds: float) -> None:
        self.period_seconds = period_seconds
        self.accounts: dict[Holder, Account] = {}

    def add(
        self, steps: Steps, usage: Usage, holders: Sequence[tuple[Holder, str | None]]
    ) -> dict[Holder, Floats]:
        """`holders` has each row's holder and node. Gives each one's presence in each step."""
        row, step, kind, seconds = _entries(usage)
        regimes = np.array([_COLUMNS[each.label.regime] for each in usage.kinds])[kind]
        # Each row has two accounts, for rest and for work, which differ if it has no owner.
        accounts = Groups(x for each, node in holders for x in (each, each.at_work_on(node)))
        account = accounts.of_row[2 * row + (regimes != _COLUMNS[Regime.IDLE])]
        edges = steps.edges
        seen = np.zeros((len(accounts.keys), len(edges) - 1))
        cell = account * seen.shape[1] + step
        np.maximum.at(seen.ravel(), cell, usage.holdings.present[row, step])
        values = np.zeros((len(_COLUMNS), *seen.shape))
        np.add.at(values.ravel(), regimes * seen.size + cell, seconds)
        for name, rate in _rates(usage, row, step, kind):
            np.add.at(values[_COLUMNS[name]].ravel(), cell, np.nan_to_num(rate) * seconds)
        found = {}
        for number, labels in _labels(account, kind, seconds, usage.kinds).items():
            holder = accounts.keys[number]
            timeline = Timeline.over(edges, values[:, number].T, self.period_seconds)
            self.enter(Account(holder, labels, timeline, *_seen_between(seen[number], edges)))
            found[holder] = seen[number]
        return found

    def enter(self, new: Account) -> None:
        old = self.accounts.get(new.holder)
        self.accounts[new.holder] = Account.joined([old, new]) if old else new


def _entries(usage: Usage) -> tuple[Index, Index, Index, Floats]:
    """The row, the step, the kind and the seconds of each part that has any."""
    found = []
    for kind, share in usage.parts:
        seconds = share * usage.holdings.seconds
        cells = np.nonzero(seconds > 0)
        found.append((*cells, np.broadcast_to(kind, seconds.shape)[cells], seconds[cells]))
    row, step, kind, seconds = map(np.concatenate, zip(*found, strict=True))
    return row, step, kind, seconds


def _rates(usage: Usage, row: Index, step: Index, kind: Index) -> Iterator[tuple[Sum, Floats]]:
    """For each entry."""
    for name, rate in usage.rates.items():
        yield name, rate[row, step]
        if name in _MEASURED:
            yield _MEASURED[name], 1.0 * ~np.isnan(rate[row, step])
    gaps = [read.gap_ratio_of(x.label, x.evidence) if x.evidence else 0 for x in usage.kinds]
    yield Sum.GAP_SECONDS, np.array(gaps)[kind]
    yield Sum.HELD_BACK_SECONDS, np.array([each.is_held_back for each in usage.kinds])[kind]


def _seen_between(seconds: Floats, edges: Floats) -> tuple[float, float]:
    """When something began and ended, from the seconds for which it was there in each step."""
    first, last = np.flatnonzero(seconds)[[0, -1]]
    if first == last:
        return float(edges[first]), float(edges[last + 1])
    begin, end = edges[first + 1] - seconds[first], edges[last] + seconds[last]
    return float(max(begin, edges[first])), float(min(end, edges[last + 1]))


def _labels(
    account: Index, kind: Index, seconds: Floats, kinds: list[Kind]
) -> dict[int, dict[Label, LabelSums]]:
    """By the number of each account that has an entry."""
    labels = Groups(each.label for each in kinds)
    pairs, pair = np.unique(account * len(labels.keys) + labels.of_row[kind], return_inverse=True)
    sums = [LabelSums(each, {}, {}) for each in np.bincount(pair, seconds).tolist()]
    for name in EVIDENCE_FIGURES:
        of_kinds = np.array([getattr(each.evidence, name, None) for each in kinds], np.float64)
        if not np.isnan(of_kinds).all():
            known = np.bincount(pair, ~np.isnan(of_kinds)[kind] * seconds).tolist()
            figures = np.bincount(pair, np.nan_to_num(of_kinds)[kind] * seconds).tolist()
            for place in np.flatnonzero(known).tolist():
                sums[place].figures[name], sums[place].known[name] = figures[place], known[place]
    found: dict[int, dict[Label, LabelSums]] = {}
    for code, each in zip(pairs.tolist(), sums, strict=True):
        number, label = divmod(code, len(labels.keys))
        found.setdefault(number, {})[labels.keys[label]] = each
    return found
