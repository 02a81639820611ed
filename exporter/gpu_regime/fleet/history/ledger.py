"""Enters settled time under its holders, and keeps track of what was not scraped."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpu_regime.core.ownership import Owner
from gpu_regime.core.profile import totals as read
from gpu_regime.core.profile.records import Label, LabelSums
from gpu_regime.core.regime.records import EVIDENCE_FIGURES, Evidence, Regime
from gpu_regime.fleet.arrays import Floats, Groups, Index, over
from gpu_regime.fleet.curve.load import Workloads
from gpu_regime.fleet.history.holders import GpuId, Holdings, once
from gpu_regime.fleet.history.records import (
    COLUMNS,
    Account,
    History,
    Holder,
    Presence,
    Sum,
    Timeline,
    WorkloadId,
    period_for,
)
from gpu_regime.fleet.history.time_steps import Steps
from gpu_regime.fleet.prometheus.target import TimeRange

# A sample more or less in a step is no hole.
_SLACK_SCRAPES = 1.5
_MEASURED = {Sum.JOULES: Sum.METERED_SECONDS, Sum.GENERATED_TOKENS: Sum.SCRAPED_SECONDS}


class Kind(NamedTuple):
    """What a GPU can be doing."""

    label: Label
    evidence: Evidence | None = None
    is_held_back: bool = False  # by a fault that holds the clocks down


class Usage(NamedTuple):
    """What was done with each claim's seconds in each step."""

    holdings: Holdings
    owners: list[Owner]  # of each claim
    kinds: list[Kind]
    parts: list[tuple[Index | int, Floats]]  # a place in `kinds`, and its share of the seconds
    rates: dict[Sum, Floats]  # for each of those seconds, with NaN for what is not measured


class Ledger:
    def __init__(self, steps: Steps, intervals: tuple[float, ...], replicas: Workloads) -> None:
        self.accounts: dict[Holder, Account] = {}
        self._replicas, self._period = replicas, period_for(steps.end - steps.start, steps.step)
        self._edges, self._slack = steps.edges, _SLACK_SCRAPES * max(intervals)
        self._step_seconds = steps.step if steps.step >= 2 * min(intervals) else None
        # The seconds in which each GPU was scraped, in each step of the whole range.
        self._watched: dict[GpuId, Floats] = defaultdict(lambda: np.zeros(len(self._edges) - 1))
        self._presence: dict[WorkloadId, Presence] = defaultdict(Presence)

    def add(self, counted: Usage | None, sampled: Usage | None) -> None:
        """Where the exporter has counted a GPU's time, dcgm-exporter's samples are not used."""
        exact, points = (self._add_new_time(x) if x else {} for x in (counted, sampled))
        for workload in exact.keys() | points.keys():
            seconds, count = self._presence[workload]
            seconds += float(np.maximum(exact.get(workload, 0), points.get(workload, 0)).sum())
            count += int(np.count_nonzero(points.get(workload, 0)))
            self._presence[workload] = Presence(seconds, count)

    def _add_new_time(self, usage: Usage) -> dict[WorkloadId, Floats]:
        claims, steps, seconds, _, watched, _ = usage.holdings
        columns = slice(*np.searchsorted(self._edges, steps[:2]))
        left = watched - [self._watched[gpu][columns] for gpu in claims.gpus.keys]
        left[(left < watched) & (left < self._slack)] = 0
        for gpu, row in zip(claims.gpus.keys, left, strict=True):
            self._watched[gpu][columns] += row
        share = over(left, watched)[claims.gpus.of_row]
        holdings = usage.holdings._replace(seconds=seconds * share, watched=left)
        self._post(_free_time(holdings, usage.rates[Sum.JOULES]))
        return self._post(usage._replace(holdings=holdings))

    def _post(self, usage: Usage) -> dict[WorkloadId, Floats]:
        """Gives the seconds of each step in which each workload held any GPU."""
        row, step, kind, seconds = _entries(usage)
        regimes = np.array([COLUMNS[each.label.regime] for each in usage.kinds])[kind]
        # Each claim has two accounts, for rest and for work, which differ if it has no owner.
        accounts = Groups(_holders(usage))
        account = accounts.of_row[2 * row + (regimes != COLUMNS[Regime.IDLE])]
        edges = usage.holdings.steps.edges
        seen = np.zeros((len(accounts.keys), len(edges) - 1))
        values, cell = np.zeros((len(COLUMNS), *seen.shape)), account * seen.shape[1] + step
        np.maximum.at(seen.ravel(), cell, usage.holdings.present[row, step])
        np.add.at(values.ravel(), regimes * seen.size + cell, seconds)
        for name, rate in _rates(usage, row, step, kind):
            np.add.at(values[COLUMNS[name]].ravel(), cell, np.nan_to_num(rate) * seconds)
        held: dict[WorkloadId, Floats] = {}
        for number, labels in _labels(account, kind, seconds, usage.kinds).items():
            holder = accounts.keys[number]
            timeline = Timeline.over(edges, values[:, number].T, self._period)
            self._enter(Account(holder, labels, timeline, *_seen_between(seen[number], edges)))
            held[holder.workload] = np.maximum(held.get(holder.workload, 0), seen[number])
        return held

    def _enter(self, new: Account) -> None:
        old = self.accounts.get(new.holder)
        self.accounts[new.holder] = Account.joined([old, new]) if old else new

    def add_engines_with_no_gpus(self) -> None:
        """They have no hours, and the curve can judge them all the same."""
        held = {holder.workload for holder in self.accounts}
        held |= {each._replace(cluster=None) for each in held}
        for (cluster, namespace, name, model, _), replicas in self._replicas.items():
            for each in () if (cluster, namespace, name) in held else replicas:
                holder = Holder(cluster, Owner(namespace, name, each.revision, model))
                begin, end = each.load.end - each.load.seconds, each.load.end
                periods = np.unique(begin // self._period) * self._period
                timeline = Timeline.empty(periods, self._period)
                self._enter(Account(holder, {}, timeline, float(begin[0]), float(end[-1])))

    def coverage(self) -> tuple[list[TimeRange], float]:
        """The stretches in which any GPU was seen, and the GPU-seconds that some missed of them."""
        length = np.diff(self._edges)
        watched = np.array([*self._watched.values(), 0 * length])
        # One GPU may leave in the step in which another comes.
        most = once(Groups([None] * len(watched)), watched)[0]
        covered = np.where((most > 0) & (most > length - self._slack), length, most)
        stretches: list[TimeRange] = []
        steps = pairwise(self._edges.tolist())
        for (start, end), seconds in zip(steps, covered.tolist(), strict=True):
            if seconds and stretches and stretches[-1].end >= start - self._slack:
                stretches[-1] = TimeRange(stretches[-1].start, start + seconds)
            elif seconds:
                stretches.append(TimeRange(end - seconds, end))
        seen = np.cumsum(watched > 0, axis=1)
        is_between = (seen > (watched > 0)) & (seen < seen[:, -1:])
        lapsed = ((covered - watched) * is_between).sum(axis=1)
        return stretches, float(lapsed[lapsed > self._slack].sum())

    def history(self, source: str, stretches: list[TimeRange]) -> History:
        return History(
            source=source,
            accounts=[*self.accounts.values()],
            start=stretches[0].start,
            end=stretches[-1].end,
            period_seconds=self._period,
            covered_seconds=sum(end - start for start, end in stretches),
            gpus=sum(bool(each.any()) for each in self._watched.values()),
            presence=dict(self._presence),
            replicas=self._replicas,
            step_seconds=self._step_seconds,
        )


def _free_time(holdings: Holdings, watts: Floats) -> Usage:
    """What no claim has of a GPU: MIG slices that are left over, and a finished pod's time."""
    claims, steps, seconds, present, watched, chosen = holdings
    gpus = claims.gpus
    # That is unknown where --selector leaves out some of the GPU's owners.
    is_known, free = gpus.max(present * ~chosen) == 0, np.zeros(seconds.shape)
    free[gpus.first_row] = is_known * (watched - gpus.sum(seconds)).round(6)
    # It drew what the claims that left it drew, and not what the GPU's next owner did.
    unused = np.maximum(present - seconds, 0) * ~np.isnan(watts)
    drawn = over(gpus.sum(np.nan_to_num(watts) * unused), gpus.sum(unused))[gpus.of_row]
    rates = {Sum.JOULES: np.where(drawn > 0, drawn, np.nan)}
    left, rest = Holdings(claims, steps, free, free, watched), Kind(Label(Regime.IDLE))
    return Usage(left, [Owner()] * len(claims), [rest], [(0, np.ones(1))], rates)


def _holders(usage: Usage) -> Iterator[Holder]:
    for claim, owner in zip(usage.holdings.claims, usage.owners, strict=True):
        holder = Holder(claim.gpu.cluster, owner._replace(gpu_model=claim.gpu_model))
        yield from (holder, holder.at_work_on(claim.node))


def _entries(usage: Usage) -> tuple[Index, Index, Index, Floats]:
    """The row, the step, the kind and the seconds of each part that has any."""
    found = []
    for kind, share in usage.parts:
        seconds = share * usage.holdings.chosen * usage.holdings.seconds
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
