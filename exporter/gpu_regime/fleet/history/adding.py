"""Enters what was read for some steps in the ledger, once it is settled whose time it was."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from gpu_regime.core.cluster import job_workload
from gpu_regime.core.profile.records import ProfileKey
from gpu_regime.core.regime.records import EVIDENCE_FIGURES
from gpu_regime.fleet.history.coverage import Coverage
from gpu_regime.fleet.history.dcgm_series import Readings
from gpu_regime.fleet.history.engine_work import PodEngines
from gpu_regime.fleet.history.holders import Claim, GpuId, Groups, Holdings, clusters_by_uuid, over
from gpu_regime.fleet.history.ledger import Entries, Holder, Kinds, Ledger, Sum, WorkloadId
from gpu_regime.fleet.history.own_series import Counted
from gpu_regime.fleet.history.points import Device, judge_points
from gpu_regime.fleet.history.records import Presence
from gpu_regime.fleet.history.time_steps import Steps
from gpu_regime.fleet.prometheus.labels import PodKey
from gpu_regime.fleet.prometheus.matrix import Floats
from gpu_regime.fleet.prometheus.pod_owners import PodOwners

# What a GPU reads while it is at rest. It stands for idle time that no point describes.
_REST = ("graphics", "dram", "tensor")

_Read = TypeVar("_Read", Readings, Counted)


class Books:
    def __init__(
        self, period_seconds: float, scrape_seconds: float, owners: PodOwners, engines: PodEngines
    ) -> None:
        self.ledger = Ledger(period_seconds)
        self.coverage = Coverage(scrape_seconds)
        self.presence: dict[WorkloadId, Presence] = {}
        self.frozen_seconds = 0.0
        self._scrape_seconds = scrape_seconds
        self._owners = owners
        self._engines = engines

    def add(self, steps: Steps, readings: Readings | None, counted: Counted | None) -> None:
        """Where the exporter has counted a GPU's time, dcgm-exporter's series are not used."""
        if readings and counted:
            clusters = clusters_by_uuid((*readings.holdings.gpus, *counted.holdings.gpus))
            readings, counted = _in_clusters(readings, clusters), _in_clusters(counted, clusters)
        watched: dict[GpuId, Floats] = {}
        exact = self._add_counted(counted, steps, watched) if counted else {}
        sampled = self._add_readings(readings, steps, watched) if readings else {}
        self.coverage.add(steps, watched)
        seconds: dict[WorkloadId, Floats] = {}
        points: dict[WorkloadId, Floats] = {}
        for into, found in ((seconds, exact), (seconds, sampled), (points, sampled)):
            for holder, each in found.items():
                into[holder.workload] = np.maximum(into.get(holder.workload, 0), each)
        for workload, each in seconds.items():
            before = self.presence.get(workload, Presence())
            count = np.count_nonzero(points.get(workload, 0))
            self.presence[workload] = Presence(
                before.seconds + float(each.sum()), before.points + int(count)
            )

    def _add_counted(
        self, counted: Counted, steps: Steps, watched: dict[GpuId, Floats]
    ) -> Mapping[Holder, Floats]:
        claims, holdings, shares, rates = counted
        watched |= zip(holdings.gpus, holdings.watched, strict=True)
        if not holdings.seconds.any():
            return {}
        cells = [np.nonzero(each * holdings.seconds > 0) for each in shares.values()]
        row, step = map(np.concatenate, zip(*cells, strict=True))
        kind = np.repeat(np.arange(len(cells)), [len(rows) for rows, _ in cells])
        share = np.concatenate([x[at] for x, at in zip(shares.values(), cells, strict=True)])
        seconds, own_seconds = (share * x[row, step] for x in (holdings.seconds, holdings.present))
        # A MIG instance has its part of the GPU's time and energy, and all of its own tokens.
        sums = {
            name: np.nan_to_num(each[row, step])
            * (own_seconds if name is Sum.GENERATED_TOKENS else seconds)
            for name, each in rates.items()
        }
        sums[Sum.METERED_SECONDS] = seconds * ~np.isnan(rates[Sum.JOULES][row, step])
        sums[Sum.SCRAPED_SECONDS] = seconds * ~np.isnan(rates[Sum.GENERATED_TOKENS][row, step])
        kinds = Kinds(list(shares), np.full((len(shares), len(EVIDENCE_FIGURES)), np.nan))
        holders = [(self._holder(each), each.node) for each in claims]
        entries = Entries(row, step, kind, seconds, sums)
        self._add_free(claims, holdings, rates[Sum.JOULES], steps)
        return self.ledger.add(holders, holdings.present, steps, kinds, entries)

    def _add_readings(
        self, readings: Readings, steps: Steps, watched: dict[GpuId, Floats]
    ) -> Mapping[Holder, Floats]:
        claims, holdings = readings.claims, readings.holdings
        gpus = Groups(each.gpu for each in claims)
        counted = np.array([watched.get(each, 0 * steps.seconds) for each in holdings.gpus])
        left = holdings.watched - counted
        left = np.where((counted > 0) & (left < 1.5 * self._scrape_seconds), 0, left)
        watched |= zip(holdings.gpus, counted + left, strict=True)
        seconds = holdings.seconds * over(left, holdings.watched)[gpus.of_row]
        # What is free of a GPU is unknown where --selector leaves out some of its owners.
        is_whole = gpus.max(holdings.present * ~readings.chosen[:, None]) == 0
        watts = np.where(readings.frozen, np.nan, readings.watts)
        uncounted = holdings._replace(seconds=seconds, watched=left * is_whole)
        self._add_free(claims, uncounted, watts, steps)
        seconds *= readings.chosen[:, None]
        if not seconds.any():
            return {}
        self.frozen_seconds += float(seconds[readings.frozen].sum())
        requests, engine_sums = self._engines.in_steps(readings, seconds, steps)

        # Each owner's step is one point, and one more for the idle time that the point leaves.
        cells, rests = np.nonzero(seconds), np.nonzero(seconds * (1 - readings.working) > 0)
        row, step = map(np.concatenate, zip(cells, rests, strict=True))
        time = np.concatenate(
            [(seconds * readings.working)[cells], (seconds * (1 - readings.working))[rests]]
        )

        def with_rests(values: Floats, at_rest: float) -> Floats:
            return np.concatenate([values[cells], np.full(len(rests[0]), at_rest)])

        absent = np.full(seconds.shape, np.nan)
        figures = {
            name: with_rests(
                np.where(readings.frozen, np.nan, readings.figures.get(name, absent)),
                0 if name in _REST else np.nan,
            )
            for name in dict.fromkeys((*readings.figures, *_REST))
        }
        devices = _devices(claims, gpus)
        kinds = Groups(devices)
        judged = judge_points(
            [devices[each] for each in kinds.first_row],
            kinds.of_row[row],
            figures,
            with_rests(requests, np.nan),
        )
        sums = {name: with_rests(each, 0) for name, each in engine_sums.items()}
        sums |= _energy(watts[row, step], time)
        sums[Sum.GAP_SECONDS] = judged.gap_ratio[judged.kind] * time
        sums[Sum.HELD_BACK_SECONDS] = judged.held_back[judged.kind] * time
        holders = [(self._holder(each), each.node) for each in claims]
        entries = Entries(row, step, judged.kind, time, sums)
        return self.ledger.add(holders, holdings.present, steps, judged.kinds, entries)

    def _add_free(
        self, claims: list[Claim], holdings: Holdings, watts: Floats, steps: Steps
    ) -> None:
        """What no claim has of a GPU: MIG slices that are left over, and a finished pod's time."""
        gpus = Groups(each.gpu for each in claims)
        free = holdings.watched - gpus.sum(holdings.seconds)
        row, step = np.nonzero(free > 1e-6)
        if len(row):
            owners = (claims[each]._replace(owner=None) for each in gpus.first_row)
            holders = [(self._holder(each), None) for each in owners]
            rest = dict.fromkeys(_REST, np.zeros(1))
            idle = judge_points([Device(None)], np.zeros(1, np.intp), rest, np.full(1, np.nan))
            # It drew what the claims that left it drew, and not what the GPU's next owner did.
            left = np.maximum(holdings.present - holdings.seconds, 0) * ~np.isnan(watts)
            drawn = over(gpus.sum(np.nan_to_num(watts) * left), gpus.sum(left))
            sums = _energy(np.where(drawn > 0, drawn, np.nan)[row, step], free[row, step])
            entries = Entries(row, step, 0 * row, free[row, step], sums)
            self.ledger.add(holders, free, steps, idle.kinds, entries)

    def _holder(self, claim: Claim) -> Holder:
        key, owner = ProfileKey(), claim.owner
        if isinstance(owner, ProfileKey):
            key = owner
        elif isinstance(owner, PodKey):
            name, (model, engine) = self._owners.name_of(owner), self._engines.model_of(owner)
            key = ProfileKey(owner.namespace, name.name, name.revision, model, engine=engine)
        elif isinstance(owner, str):
            job = job_workload(owner, ())
            key = ProfileKey(job.namespace, job.name)
        return Holder(claim.gpu.cluster, key._replace(gpu_model=claim.gpu_model))


def _in_clusters(read: _Read, clusters: Mapping[str, str]) -> _Read:
    def placed(gpu: GpuId) -> GpuId:
        return gpu if gpu.cluster else GpuId(clusters.get(gpu.uuid), gpu.uuid)

    claims = [each._replace(gpu=placed(each.gpu)) for each in read.claims]
    holdings = read.holdings._replace(gpus=[placed(each) for each in read.holdings.gpus])
    return read._replace(claims=claims, holdings=holdings)


def _energy(watts: Floats, seconds: Floats) -> dict[Sum, Floats]:
    return {
        Sum.JOULES: np.nan_to_num(watts) * seconds,
        Sum.METERED_SECONDS: ~np.isnan(watts) * seconds,
    }


def _devices(claims: list[Claim], gpus: Groups) -> list[Device]:
    instances: list[set[tuple[str, str | None]]] = [set() for _ in gpus.keys]
    for claim, gpu in zip(claims, gpus.of_row, strict=True):
        if claim.instance:
            instances[gpu].add(claim.instance)

    def profiles(own: tuple[str, str | None], gpu: int) -> tuple[str | None, ...]:
        others = {profile for number, profile in instances[gpu] if number != own[0]}
        return own[1], *sorted(others, key=str)

    return [
        Device(claim.gpu_model, profiles(claim.instance, gpu) if claim.instance else ())
        for claim, gpu in zip(claims, gpus.of_row, strict=True)
    ]
