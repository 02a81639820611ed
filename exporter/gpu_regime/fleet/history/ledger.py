"""Adds up settled time, for each owner and period. Every figure in it is a sum."""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum, auto
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from gpu_regime.core.gpus import DeviceTotals
from gpu_regime.core.profile import totals as read
from gpu_regime.core.profile.records import Label, LabelSums, ProfileKey, Sums
from gpu_regime.core.regime.records import EVIDENCE_FIGURES, Regime
from gpu_regime.core.sums import total
from gpu_regime.fleet.history.holders import Groups
from gpu_regime.fleet.history.time_steps import Steps
from gpu_regime.fleet.prometheus.matrix import Floats
from gpu_regime.fleet.prometheus.target import TimeRange

# In the namespace's place, where the workload's is taken by a node or a file.
NO_OWNER = "(no owner)"

Index = NDArray[np.intp]


class Sum(StrEnum):
    """What a timeline holds beside the GPU-seconds in each regime."""

    GAP_SECONDS = auto()  # at work, with no kernel running
    HELD_BACK_SECONDS = auto()  # at work, and throttled by a fault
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
        row = [*seconds.values(), *(others[name] or 0.0 for name in Sum)]
        return cls.over(np.array([start, max(end, start + 1e-3)]), np.array([row]), period_seconds)

    @classmethod
    def joined(cls, timelines: Iterable["Timeline"], least_period_seconds: float = 1) -> "Timeline":
        """Their sum, in the longest of their periods."""
        some = [
            Timeline(np.empty(0), np.empty((0, len(_COLUMNS))), least_period_seconds),
            *timelines,
        ]
        period_seconds = max(each.period_seconds for each in some)
        if len(some) == 2 and some[1].period_seconds == period_seconds:
            return some[1]
        periods = np.floor(np.concatenate([x.starts for x in some]) / period_seconds + 1e-9)
        periods, places = np.unique(periods, return_inverse=True)
        values = np.zeros((len(periods), len(_COLUMNS)))
        np.add.at(values, places, np.concatenate([each.values for each in some]))
        return cls(periods * period_seconds, values, period_seconds)

    def __getitem__(self, name: Regime | Sum) -> Floats:
        return self.values[:, _COLUMNS[name]]

    @property
    def seconds(self) -> Floats:
        """The GPU-seconds in each period."""
        return np.asarray(self.values[:, : len(Regime)].sum(axis=1))

    @property
    def reclaimable_seconds(self) -> Floats:
        return self[Regime.IDLE] + self[Sum.GAP_SECONDS]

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


class Kinds(NamedTuple):
    """What a GPU can be doing. The arrays have a row for each."""

    labels: list[Label]
    figures: Floats  # by EVIDENCE_FIGURES, with NaN for what is not measured


class Entries(NamedTuple):
    """Each is some seconds of one holder in one step, of one kind."""

    row: Index
    step: Index
    kind: Index
    seconds: Floats
    sums: Mapping[Sum, Floats] = {}  # what else each adds


class Ledger:
    def __init__(self, period_seconds: float) -> None:
        self.period_seconds = period_seconds
        self.accounts: dict[Holder, Account] = {}

    def add(
        self,
        holders: Sequence[tuple[Holder, str | None]],
        present: Floats,
        steps: Steps,
        kinds: Kinds,
        entries: Entries,
    ) -> dict[Holder, Floats]:
        """`holders` has each row's holder and node, and `present` its seconds in each step.

        Gives the same for each holder that got an entry.
        """
        regimes = np.array([_COLUMNS[label.regime] for label in kinds.labels])[entries.kind]
        # Each row has two accounts, for rest and for work, which differ if it has no owner.
        accounts = Groups(x for each, node in holders for x in (each, each.at_work_on(node)))
        account = accounts.of_row[2 * entries.row + (regimes != _COLUMNS[Regime.IDLE])]
        edges = steps.edges
        shape = (len(accounts.keys), len(edges) - 1)
        values, seen = np.zeros((*shape, len(_COLUMNS))), np.zeros(shape)
        np.add.at(values, (account, entries.step, regimes), entries.seconds)
        np.maximum.at(seen, (account, entries.step), present[entries.row, entries.step])
        for name, each in entries.sums.items():
            np.add.at(values[..., _COLUMNS[name]], (account, entries.step), each)
        found = {}
        for number, labels in _labels(account, entries, kinds).items():
            holder = holders[accounts.first_row[number] // 2]
            own = holder[0].at_work_on(holder[1]) if accounts.first_row[number] % 2 else holder[0]
            timeline = Timeline.over(edges, values[number], self.period_seconds)
            new = Account(own, labels, timeline, *_seen_between(seen[number], edges))
            old = self.accounts.get(own)
            self.accounts[own] = Account.joined([old, new]) if old else new
            found[own] = seen[number]
        return found


def _seen_between(seconds: Floats, edges: Floats) -> tuple[float, float]:
    """When something began and ended, from the seconds for which it was there in each step."""
    first, last = np.flatnonzero(seconds)[[0, -1]]
    if first == last:
        return float(edges[first]), float(edges[last + 1])
    begin, end = edges[first + 1] - seconds[first], edges[last] + seconds[last]
    return float(max(begin, edges[first])), float(min(end, edges[last + 1]))


def _labels(account: Index, entries: Entries, kinds: Kinds) -> dict[int, dict[Label, LabelSums]]:
    """By the number of each account that has an entry."""
    labels = Groups(kinds.labels)
    pairs, pair = np.unique(
        account * len(labels.keys) + labels.of_row[entries.kind], return_inverse=True
    )
    seconds = np.bincount(pair, entries.seconds)
    figures, known = np.zeros((2, len(pairs), len(EVIDENCE_FIGURES)))
    for place in np.flatnonzero(~np.isnan(kinds.figures).all(axis=0)):
        values = kinds.figures[entries.kind, place]
        figures[:, place] = np.bincount(pair, np.nan_to_num(values) * entries.seconds)
        known[:, place] = np.bincount(pair, ~np.isnan(values) * entries.seconds)
    found: dict[int, dict[Label, LabelSums]] = {}
    for number, code in enumerate(pairs.tolist()):
        of_account, of_label = divmod(code, len(labels.keys))
        places = np.flatnonzero(known[number])
        found.setdefault(of_account, {})[kinds.labels[labels.first_row[of_label]]] = LabelSums(
            float(seconds[number]),
            {EVIDENCE_FIGURES[each]: float(figures[number, each]) for each in places},
            {EVIDENCE_FIGURES[each]: float(known[number, each]) for each in places},
        )
    return found
