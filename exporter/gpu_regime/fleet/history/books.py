"""Enters each piece's settled time under its holders, and keeps track of what was not scraped."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from gpu_regime.core.profile.records import ProfileKey
from gpu_regime.fleet.history.arrays import Floats, Groups, over
from gpu_regime.fleet.history.engine_work import PodEngines
from gpu_regime.fleet.history.holders import Claim, GpuId, Holdings, once
from gpu_regime.fleet.history.ledger import (
    Account,
    Holder,
    Ledger,
    Sum,
    Timeline,
    Usage,
    WorkloadId,
)
from gpu_regime.fleet.history.points import at_rest, usage_of
from gpu_regime.fleet.history.readings import Readings
from gpu_regime.fleet.history.records import History, Presence, period_for
from gpu_regime.fleet.history.time_steps import Steps
from gpu_regime.fleet.prometheus.labels import PodKey
from gpu_regime.fleet.prometheus.pod_owners import PodOwners
from gpu_regime.fleet.prometheus.target import TimeRange
from gpu_regime.fleet.serving.replicas import Workloads

# A sample more or less in a step is no hole.
_SLACK_SCRAPES = 1.5
_ROUNDING_SECONDS = 1e-6


class Books:
    def __init__(
        self, steps: Steps, intervals: tuple[float, ...], owners: PodOwners, replicas: Workloads
    ) -> None:
        self.ledger = Ledger(period_for(steps.end - steps.start, steps.step))
        self._edges, self._slack_seconds = steps.edges, _SLACK_SCRAPES * max(intervals)
        self._step_seconds = steps.step if steps.step >= 2 * min(intervals) else None
        self._owners, self._replicas, self._engines = owners, replicas, PodEngines(replicas)
        # The seconds in which each GPU was scraped, in each step of the whole range.
        self._watched: dict[GpuId, Floats] = defaultdict(lambda: np.zeros(len(self._edges) - 1))
        self._presence: dict[WorkloadId, Presence] = defaultdict(Presence)

    def add(self, steps: Steps, counted: Usage | None, readings: Readings | None) -> None:
        """Where the exporter has counted a GPU's time, dcgm-exporter's series are not used."""
        exact = self._add(steps, counted) if counted else {}
        sampled = self._add(steps, usage_of(readings, self._engines, steps)) if readings else {}
        for workload in exact.keys() | sampled.keys():
            seconds, points = self._presence[workload]
            seconds += float(np.maximum(exact.get(workload, 0), sampled.get(workload, 0)).sum())
            points += int(np.count_nonzero(sampled.get(workload, 0)))
            self._presence[workload] = Presence(seconds, points)

    def _add(self, steps: Steps, usage: Usage) -> dict[WorkloadId, Floats]:
        """Gives the seconds of each step in which each workload held any GPU."""
        claims, gpus, (seconds, present, watched) = usage.claims, usage.claims.gpus, usage.holdings
        columns = slice(*np.searchsorted(self._edges, steps[:2]))
        entered = np.array([self._watched[gpu][columns] for gpu in gpus.keys])
        left = np.where(
            (entered > 0) & (watched - entered < self._slack_seconds), 0, watched - entered
        )
        for gpu, row in zip(gpus.keys, left, strict=True):
            self._watched[gpu][columns] += row
        seconds = seconds * over(left, watched)[gpus.of_row]

        # What no claim has of a GPU is free: MIG slices that are left over, and a finished pod's
        # time. That is unknown where --selector leaves out some of the GPU's owners.
        free = np.zeros(seconds.shape)
        free[gpus.first_row] = (left - gpus.sum(seconds)) * (gpus.max(present * ~usage.chosen) == 0)
        free[free < _ROUNDING_SECONDS] = 0
        # It drew what the claims that left it drew, and not what the GPU's next owner did.
        watts = usage.rates[Sum.JOULES]
        unused = np.maximum(present - seconds, 0) * ~np.isnan(watts)
        drawn = over(gpus.sum(np.nan_to_num(watts) * unused), gpus.sum(unused))[gpus.of_row]
        rates = {Sum.JOULES: np.where(drawn > 0, drawn, np.nan)}
        nobody = [(Holder(x.gpu.cluster, ProfileKey(gpu_model=x.gpu_model)), None) for x in claims]
        rest = Usage(claims, Holdings(free, free, left), [at_rest()], [(0, np.ones(1))], rates)
        self.ledger.add(steps, rest, nobody)

        usage = usage._replace(holdings=Holdings(seconds * usage.chosen, present, left))
        held: dict[WorkloadId, Floats] = {}
        holders = [(self._holder(each), each.node) for each in claims]
        for holder, each in self.ledger.add(steps, usage, holders).items():
            held[holder.workload] = np.maximum(held.get(holder.workload, 0), each)
        return held

    def _holder(self, claim: Claim) -> Holder:
        key = claim.owner or ProfileKey()
        if isinstance(key, PodKey):
            name, (model, engine) = self._owners.name_of(key), self._engines.model_of(key)
            key = ProfileKey(key.namespace, name.name, name.revision, model, engine=engine)
        return Holder(claim.gpu.cluster, key._replace(gpu_model=claim.gpu_model))

    def add_engines_with_no_gpus(self) -> None:
        """They have no hours, and the curve can judge them all the same."""
        held = {holder.workload for holder in self.ledger.accounts}
        held |= {each._replace(cluster=None) for each in held}
        period = self.ledger.period_seconds
        for (cluster, namespace, name, model, _), replicas in self._replicas.items():
            for each in () if (cluster, namespace, name) in held else replicas:
                holder = Holder(cluster, ProfileKey(namespace, name, each.revision, model))
                begin, end = each.load.end - each.load.seconds, each.load.end
                timeline = Timeline.empty(np.unique(begin // period) * period, period)
                self.ledger.enter(Account(holder, {}, timeline, float(begin[0]), float(end[-1])))

    def coverage(self) -> tuple[list[TimeRange], float]:
        """The stretches in which any GPU was seen, and the GPU-seconds that some missed of them."""
        length = np.diff(self._edges)
        watched = np.array([*self._watched.values(), 0 * length])
        # One GPU may leave in the step in which another comes.
        most = once(Groups([None] * len(watched)), watched)[0]
        covered = np.where((most > 0) & (most > length - self._slack_seconds), length, most)
        stretches: list[TimeRange] = []
        for (start, end), seconds in zip(
            pairwise(self._edges.tolist()), covered.tolist(), strict=True
        ):
            if seconds and stretches and stretches[-1].end >= start - self._slack_seconds:
                stretches[-1] = TimeRange(stretches[-1].start, start + seconds)
            elif seconds:
                stretches.append(TimeRange(end - seconds, end))
        seen = np.cumsum(watched > 0, axis=1)
        is_between = (seen > (watched > 0)) & (seen < seen[:, -1:])
        return stretches, float((covered - watched)[is_between].sum())

    def history(self, source: str, stretches: list[TimeRange]) -> History:
        return History(
            source=source,
            accounts=[*self.ledger.accounts.values()],
            start=stretches[0].start,
            end=stretches[-1].end,
            period_seconds=self.ledger.period_seconds,
            covered_seconds=sum(end - start for start, end in stretches),
            gpus=sum(bool(each.any()) for each in self._watched.values()),
            presence=dict(self._presence),
            replicas=self._replicas,
            step_seconds=self._step_seconds,
        )
