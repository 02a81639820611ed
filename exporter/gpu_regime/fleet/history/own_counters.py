"""Reads the exporter's own series for some steps. Its counters hold the verdicts already.

Every array has a row for each claim and a column for each step.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import product

import numpy as np

from gpu_regime.core.ownership import Owner
from gpu_regime.core.profile.records import Label
from gpu_regime.core.regime.records import LatencyCause, Regime, Source
from gpu_regime.fleet.arrays import Floats, over
from gpu_regime.fleet.history.holders import Claim, Claims, Clusters, GpuId, settle
from gpu_regime.fleet.history.ledger import Kind, Usage
from gpu_regime.fleet.history.piece import Piece, gpu_matchers, window
from gpu_regime.fleet.history.records import Sum
from gpu_regime.fleet.history.time_steps import usable_step
from gpu_regime.fleet.prometheus.client import all_of
from gpu_regime.fleet.prometheus.labels import CLUSTER_LABELS, duration
from gpu_regime.fleet.prometheus.matrix import Labels, Table

SIGN = "gpu_regime_workload_info"
_COUNTERS = {
    "gpu_regime_state_seconds_total": None,  # by its label `regime`
    "gpu_regime_energy_joules_total": Sum.JOULES,
    "gpu_regime_engine_generated_tokens_total": Sum.GENERATED_TOKENS,
    "gpu_regime_engine_decode_seconds_total": Sum.DECODE_SECONDS,
    "gpu_regime_engine_decode_request_seconds_total": Sum.REQUEST_SECONDS,
    "gpu_regime_engine_decode_tokens_total": Sum.DECODE_TOKENS,
    "gpu_regime_decode_seconds_total": Sum.JUDGED_SECONDS,
    "gpu_regime_decode_dram_active_seconds_total": Sum.DRAM_SECONDS,
}
# Each gauge's function over a step, and the labels that it is read for.
_GAUGES = {
    "gpu_regime_advice_info": ("count", "advice"),
    "gpu_regime_evidence_info": ("count", "source", "confidence"),
    "gpu_regime_gpu_info": ("count", "name"),
    "gpu_regime_mig_info": ("count", "profile"),
    "gpu_regime_nvml_gpu_busy_ratio": ("avg",),
}
NAMES = (SIGN, *_COUNTERS, *_GAUGES)

_SLOT = ",".join((*CLUSTER_LABELS, "uuid", "gpu_instance_id"))
_OWNER_LABELS = ("workload_namespace", "workload", "revision", "model", "engine")
_OWNER = ",".join(_OWNER_LABELS)
# Where a GPU changes hands, the server looks at each step this many times, or at each sample.
_LOOKS_IN_A_STEP = 20
_CAUSES = {f"latency_{cause}": cause for cause in LatencyCause}
_SOURCES = {str(source): source for source in Source}

_Slot = tuple[GpuId, str]
_Named = dict[str, Floats]  # such as by regime and by each Sum


async def read_own(piece: Piece, signs: Table, clusters: Clusters) -> Usage:
    """`signs` has the samples of SIGN in each step."""
    advice, evidence, models, layouts, busy = await all_of(_gauge(piece, x) for x in _GAUGES)
    rows = _Rows(signs, clusters, models, layouts)
    claims, counters = rows.claims, [name for name in _COUNTERS if name in piece.held]
    amounts = rows.amounts(await all_of(_grown(piece, name) for name in counters))
    # After an outage, VictoriaMetrics counts all growth since the last sample before it.
    is_too_much = _seconds(amounts) > piece.steps.seconds + 4 * piece.intervals[-1]
    # A series' first sample shows no growth, so the next step stands in for it.
    is_new = _seconds(amounts)[:, :-1] == 0
    for values in amounts.values():
        values[:, :-1] = np.where(is_new, values[:, 1:], values[:, :-1])
    # A GPU that is down, and the parent of MIG instances, have no verdicts.
    claims.samples *= _seconds(amounts) > 0

    def mean(values: Floats) -> Floats:
        """Over all the owners of each claim's GPU or MIG instance."""
        slots = claims.slots
        return over(slots.sum(values * present), slots.sum(present))[slots.of_row]

    present, doubtful = claims.counted_seconds(piece.steps, piece.intervals)
    series = (piece.client.select(SIGN, gpus) for gpus in gpu_matchers(claims, doubtful))
    looked = await all_of(piece.of_any_copy("group", (_SLOT, _OWNER), each) for each in series)
    present = np.where(doubtful, claims.once_each(map(rows.by_layout, looked)), present)
    holdings = settle(claims, present, present, piece.steps, piece.intervals)
    rates = _per_second(amounts)

    # The counters do not say whose time they count, so where a GPU had another owner in a step or
    # just before it, they are read again by owner.
    others = claims.slots.sum(present)[claims.slots.of_row] > present
    mixed = others | is_too_much
    for back in range(1, math.ceil(2.5 * piece.intervals[-1] / piece.steps.step) + 1):
        mixed = (mixed | np.pad(others, ((0, 0), (back, 0)))[:, :-back]) & (present > 0)
    asked = product(counters, gpu_matchers(claims, mixed))
    own = rows.amounts(await all_of(_grown_by_owner(piece, *x) for x in asked), by_owner=True)
    # An owner too brief for that in one step is taken to work as in its others. One that was never
    # seen twice has the GPU's time, less the idleness of a free GPU.
    usual = {name: _in_all_steps(values) for name, values in own.items()}
    for better in (_without_free_time(rates, mean(1.0 * ~claims.owned), claims), usual, own):
        known = mixed & (_seconds(better) > 0)
        for name, values in _per_second(better).items():
            # A MIG instance has no energy of its own, and keeps that of its GPU.
            kept = np.isnan(values) & (name == Sum.JOULES)
            rates[name] = np.where(known & ~kept, values, rates[name])

    advised = rows.named(advice, "advice")
    shares = [*_labels(rates, advised, rows.named(evidence, "source", "confidence"))]
    work = 1 - rates[Regime.IDLE]
    in_gaps = sum((share for label, share in shares if label.cause is LatencyCause.GAPS), 0 * work)
    # The busy time is the whole step's, so it is set against the work of all of its owners.
    waited = over(mean(work) - rows.named(busy)[""], mean(in_gaps))
    sums = {name: rates[name] for name in _COUNTERS.values() if name}
    sums[Sum.GAP_SECONDS] = in_gaps * np.clip(waited, 0, 1)
    sums[Sum.HELD_BACK_SECONDS] = work * _shares(advised).get("throttled", 0)
    # A MIG instance has its part of the GPU's time and energy, and all of its own tokens.
    sums[Sum.GENERATED_TOKENS] *= over(present, holdings.seconds)
    kinds = [Kind(label) for label, _ in shares]
    owners = [each.owner if isinstance(each.owner, Owner) else Owner() for each in claims]
    return Usage(holdings, owners, kinds, [*enumerate(share for _, share in shares)], sums)


async def _gauge(piece: Piece, name: str) -> Table:
    if name not in piece.held:
        return Table([], np.empty((0, 0)))
    (function, *labels), series = _GAUGES[name], piece.client.select(name)
    by = ",".join((_SLOT, *labels))
    return await piece.ask(lambda x: f"max by ({by}) ({function}_over_time({series}[{window(x)}]))")


async def _grown(piece: Piece, name: str) -> tuple[str, Table]:
    """The window reaches back to the sample before the step, and only shares are taken."""
    series, more = piece.client.select(name), 1.5 * piece.intervals[-1]
    return name, await piece.ask(lambda x: _once_each(f"increase({series}[{duration(x + more)}])"))


async def _grown_by_owner(piece: Piece, name: str, gpus: str) -> tuple[str, Table]:
    """Adds up a counter's rate between each two samples that have the same owner."""
    interval, select = piece.intervals[-1], piece.client.select
    samples = f"count_over_time({select(SIGN, gpus)}[{window(2 * interval)}])"
    owner = f"topk by ({_SLOT}) (1, group by ({_SLOT},{_OWNER}) ({samples} > 1))"
    rate = _once_each(f"irate({select(name, gpus)}[{duration(2.5 * interval)}])")
    joined = f"{rate} * on ({_SLOT}) group_left ({_OWNER}) {owner}"
    look = usable_step(piece.steps.step / _LOOKS_IN_A_STEP, interval)
    return name, await piece.ask(lambda x: f"sum_over_time(({joined})[{window(x)}:{look}s])")


def _once_each(query: str) -> str:
    """`max` takes one of the copies that replicas of Prometheus make."""
    return f"sum by ({_SLOT},regime) (max by ({_SLOT},regime,batch) ({query}))"


class _Rows:
    """Puts a query's series into the rows of the claims that they are about."""

    def __init__(self, signs: Table, clusters: Clusters, models: Table, layouts: Table) -> None:
        self._clusters = clusters
        self._models = {self._slot(labels)[0]: labels.get("name") for labels in models.labels}
        self._layouts: dict[_Slot, _Named] = defaultdict(dict)
        for labels, values in zip(*layouts, strict=True):
            self._layouts[self._slot(labels)][labels.get("profile", "")] = values
        self.claims = Claims([self.by_layout(signs)], self._claim)
        self._rows: dict[Hashable, list[int]] = defaultdict(list)
        for row, claim in enumerate(self.claims):
            slot = claim.gpu, claim.instance[0] if claim.instance else ""
            for key in (claim.gpu, slot, (slot, claim.owner)):
                self._rows[key].append(row)

    def by_layout(self, table: Table) -> Table:
        """A new MIG layout may give an old id to an instance of another size."""
        found = [
            (Labels(labels | {"profile": profile}), values * share)
            for labels, values in zip(*table, strict=True)
            for profile, share in _shares(self._layouts[self._slot(labels)]).items()
        ]
        values = np.reshape([values for _, values in found], (-1, table.values.shape[1]))
        return Table([labels for labels, _ in found], values)

    def named(self, table: Table, *names: str) -> _Named:
        """By the values of these labels."""
        found: _Named = defaultdict(self._absent)
        for labels, values in zip(*table, strict=True):
            self._put(found[" ".join(labels.get(x, "") for x in names)], self._slot(labels), values)
        return found

    def amounts(self, tables: Iterable[tuple[str, Table]], *, by_owner: bool = False) -> _Named:
        found: _Named = {x: self._absent() for x in (*Regime, *_COUNTERS.values()) if x}
        for metric, table in tables:
            for labels, values in zip(*table, strict=True):
                name, slot = _COUNTERS[metric] or labels.get("regime", ""), self._slot(labels)
                # Energy is the physical GPU's, so a MIG instance takes it from its parent.
                whole = slot[0] if name == Sum.JOULES else slot
                if name in found:
                    self._put(found[name], (slot, _owner(labels)) if by_owner else whole, values)
        return found

    def _absent(self) -> Floats:
        return np.full(self.claims.samples.shape, np.nan)

    def _put(self, into: Floats, key: Hashable, values: Floats) -> None:
        into[self._rows[key]] = np.fmax(into[self._rows[key]], values)

    def _slot(self, labels: Labels) -> _Slot:
        return self._clusters.gpu(labels, labels.get("uuid", "")), labels.get("gpu_instance_id", "")

    def _claim(self, labels: Labels) -> Claim:
        gpu, number = self._slot(labels)
        instance = (number, labels["profile"] or None) if number else None
        return Claim(gpu, instance, _owner(labels), self._models.get(gpu), labels.get("node"))


def _owner(labels: Labels) -> Owner | None:
    namespace, workload, revision, model, engine = map(labels.get, _OWNER_LABELS)
    return Owner(namespace, workload, revision, model, engine=engine) if workload else None


def _shares(counts: Mapping[str, Floats]) -> _Named:
    """Each name's share of the samples. The empty name has the steps in which there were none."""
    whole = np.nansum([*counts.values()], axis=0)
    shares = {name: over(np.nan_to_num(each), whole) for name, each in counts.items()}
    shares[""] = shares.get("", 0) + 1.0 * (whole == 0)
    return {name: each for name, each in shares.items() if each.any()}


def _seconds(amounts: _Named) -> Floats:
    return np.asarray(sum(np.nan_to_num(amounts[regime]) for regime in Regime))


def _per_second(amounts: _Named) -> _Named:
    seconds = _seconds(amounts)
    rates = {name: over(values, seconds) for name, values in amounts.items()}
    return rates | {regime: np.nan_to_num(rates[regime]) for regime in Regime}


def _in_all_steps(values: Floats) -> Floats:
    is_known = ~np.isnan(values).all(axis=1, keepdims=True)
    return np.where(is_known, np.nansum(values, axis=1, keepdims=True), np.nan)


def _without_free_time(rates: _Named, free: Floats, claims: Claims) -> _Named:
    left = {name: values * claims.owned for name, values in rates.items()}
    left[Regime.IDLE] = np.where(claims.owned, np.maximum(rates[Regime.IDLE] - free, 0), 1)
    return left | {Sum.JOULES: rates[Sum.JOULES] * _seconds(left)}


def _labels(rates: _Named, advice: _Named, evidence: _Named) -> Iterator[tuple[Label, Floats]]:
    """No counter has the cause or the confidence, so time is divided as their samples were."""
    sources = _shares(evidence).items()
    for regime in (each for each in Regime if rates[each].any()):
        advised = _shares({name: each for name, each in advice.items() if name.startswith(regime)})
        for (name, share), (words, part) in product(advised.items(), sources):
            source, _, confidence = words.partition(" ")
            kind = _CAUSES.get(name), name.endswith("below_roof")
            label = Label(regime, *kind, _SOURCES.get(source), confidence == "high")
            yield label, rates[regime] * share * part
