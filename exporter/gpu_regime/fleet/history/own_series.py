"""Reads the exporter's own series for some steps. Its counters hold the verdicts already.

Every array has a row for each claim and a column for each step.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from gpu_regime.core.profile.records import Label, ProfileKey
from gpu_regime.core.regime.records import LatencyCause, Regime, Source
from gpu_regime.fleet.history.holders import (
    Claim,
    GpuId,
    Groups,
    Holdings,
    Mask,
    clusters_by_uuid,
    once,
    over,
    settle,
)
from gpu_regime.fleet.history.ledger import Sum
from gpu_regime.fleet.history.store import over_steps, uuid_matchers, window
from gpu_regime.fleet.history.time_steps import Steps, usable_step
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.labels import CLUSTER_LABELS, cluster_of, duration
from gpu_regime.fleet.prometheus.matrix import Floats, Table

SIGN = "gpu_regime_workload_info"
_STATE = "gpu_regime_state_seconds_total"
_COUNTERS = {
    "gpu_regime_energy_joules_total": Sum.JOULES,
    "gpu_regime_engine_generated_tokens_total": Sum.GENERATED_TOKENS,
    "gpu_regime_engine_decode_seconds_total": Sum.DECODE_SECONDS,
    "gpu_regime_engine_decode_request_seconds_total": Sum.REQUEST_SECONDS,
    "gpu_regime_engine_decode_tokens_total": Sum.DECODE_TOKENS,
    "gpu_regime_decode_seconds_total": Sum.JUDGED_SECONDS,
    "gpu_regime_decode_dram_active_seconds_total": Sum.DRAM_SECONDS,
}
_ADVICE, _EVIDENCE = "gpu_regime_advice_info", "gpu_regime_evidence_info"
_MODEL, _MIG, _BUSY = "gpu_regime_gpu_info", "gpu_regime_mig_info", "gpu_regime_nvml_gpu_busy_ratio"
_INFO = {_ADVICE: "advice", _EVIDENCE: "source,confidence", _MODEL: "name", _MIG: "profile"}
NAMES = (SIGN, _STATE, *_COUNTERS, *_INFO, _BUSY)

_SLOT = ",".join((*CLUSTER_LABELS, "uuid", "gpu_instance_id"))
_OWNER_LABELS = ("workload_namespace", "workload", "revision", "model", "engine")
_OWNER = ",".join(_OWNER_LABELS)
# Where a GPU changes hands, the server looks at each step this many times, or at each sample.
_LOOKS_IN_A_STEP = 20
_CAUSES = {f"latency_{cause}": cause for cause in LatencyCause}
_SOURCES = {str(source): source for source in Source}

_Slot = tuple[GpuId, str]
_Rates = dict[str, Floats]  # by regime, and by each Sum


class Counted(NamedTuple):
    claims: list[Claim]  # the owner is a ProfileKey, or None
    holdings: Holdings
    shares: dict[Label, Floats]  # of its seconds
    rates: dict[Sum, Floats]  # for each of its seconds, with NaN for what is not measured


class _Asker(NamedTuple):
    client: Client
    held: set[str]
    steps: Steps
    clusters: Mapping[str, str] = {}  # by UUID

    def with_clusters(self, table: Table) -> Table:
        """Series that differ only in lacking the cluster's label become one."""
        if not self.clusters or all(map(cluster_of, table.labels)):
            return table
        whole = [
            {k: v for k, v in x.items() if k not in CLUSTER_LABELS}
            | {"cluster": cluster_of(x) or self.clusters.get(x.get("uuid", ""), "")}
            for x in table.labels
        ]
        series = Groups(frozenset(each.items()) for each in whole)
        return Table([whole[row] for row in series.first_row], series.max(table.values))

    async def ask(self, name: str, query: Callable[[str, float], str], gpus: str = "") -> Table:
        """`query` is given the metric's selector and a step's length."""
        if name not in self.held:
            return Table([], np.empty((0, len(self.steps.seconds))))
        series = self.client.select(name, *filter(None, [gpus]))
        table = await over_steps(self.client, self.steps, lambda seconds: query(series, seconds))
        return self.with_clusters(table)

    async def over(self, function: str, name: str, labels: str = "") -> Table:
        by = f"max by ({','.join(filter(None, (_SLOT, labels)))})"
        return await self.ask(name, lambda x, s: f"{by} ({function}_over_time({x}[{window(s)}]))")

    async def grown(self, name: str, interval: float) -> tuple[str, Table]:
        """The window reaches back to the sample before the step, and only shares are taken."""
        return name, await self.ask(
            name, lambda x, s: _once_each(f"increase({x}[{duration(s + 1.5 * interval)}])")
        )

    async def grown_by_owner(self, name: str, interval: float, gpus: str) -> tuple[str, Table]:
        """Adds up a counter's rate between each two samples that have the same owner."""
        samples = f"count_over_time({self.client.select(SIGN, *filter(None, [gpus]))}"
        owner = f"group by ({_SLOT},{_OWNER}) ({samples}[{window(2 * interval)}]) > 1)"
        join = f"* on ({_SLOT}) group_left ({_OWNER}) topk by ({_SLOT}) (1, {owner})"
        look = usable_step(self.steps.step / _LOOKS_IN_A_STEP, interval)

        def query(series: str, seconds: float) -> str:
            rate = _once_each(f"irate({series}[{duration(2.5 * interval)}])")
            return f"sum_over_time(({rate} {join})[{window(seconds)}:{look}s])"

        return name, await self.ask(name, query, gpus)


async def read_own(
    client: Client, held: set[str], steps: Steps, intervals: tuple[float, ...]
) -> Counted | None:
    """None if the exporter was not scraped. Raises the client's errors."""
    server, interval = _Asker(client, held, steps), intervals[-1]
    signs = await server.ask(SIGN, lambda x, s: f"count_over_time({x}[{window(s)}])")
    if not signs.labels:
        return None
    server = server._replace(clusters=clusters_by_uuid(_slot_of(x)[0] for x in signs.labels))
    signs = server.with_clusters(signs)
    advice, evidence, models, profiles = await all_of(
        server.over("count", name, labels) for name, labels in _INFO.items()
    )
    claims, samples = _claims(signs, models, profiles)
    rows, names = _Rows(claims, samples.shape), (_STATE, *_COUNTERS)
    amounts = rows.amounts(await all_of(server.grown(name, interval) for name in names))
    # A series' first sample shows no growth, so the next step stands in for it.
    is_new = _seconds(amounts)[:, :-1] == 0
    for values in amounts.values():
        values[:, :-1] = np.where(is_new, values[:, 1:], values[:, :-1])
    # A GPU that is down, and the parent of MIG instances, have no verdicts.
    holdings = settle(claims, samples * (_seconds(amounts) > 0), steps, intervals)
    rates = _per_second(amounts)

    # The counters do not say whose time they count, so where a GPU changed hands they are read
    # again, by owner. An owner too brief for that in one step is taken to work as in its others.
    mixed = _near_a_change(holdings, math.ceil(2.5 * interval / steps.step), rows.slots)
    if uuids := {claims[row].gpu.uuid for row in np.flatnonzero(mixed.any(axis=1))}:
        asked = product(names, uuid_matchers("uuid", uuids, len(holdings.gpus)))
        found = await all_of(server.grown_by_owner(name, interval, gpus) for name, gpus in asked)
        own = rows.amounts(found, by_owner=True)
        usual = {name: _in_all_steps(values) for name, values in own.items()}
        for better in (_idle_while_free(rates, holdings, rows), usual, own):
            known = mixed & (_seconds(better) > 0)
            for name, values in _per_second(better).items():
                # A MIG instance has no energy of its own, and keeps that of its GPU.
                kept = np.isnan(values) & (name == Sum.JOULES)
                rates[name] = np.where(known & ~kept, values, rates[name])

    advised = rows.by_label(advice, lambda labels: labels.get("advice", ""))
    shares: dict[Label, Floats] = {}
    for label, share in _labels(rates, advised, rows.by_label(evidence, _evidence)):
        shares[label] = shares.get(label, 0) + share
    work, nothing = 1 - rates[Regime.IDLE], np.zeros(samples.shape)
    in_gaps = sum((x for label, x in shares.items() if label.cause is LatencyCause.GAPS), nothing)
    # The busy time is the whole step's, so it is set against the work of all of its owners.
    busy = rows.by_label(await server.over("avg", _BUSY), lambda _: "").get("", nothing + np.nan)
    waited = over(rows.mean(work, holdings) - busy, rows.mean(in_gaps, holdings))
    throttled = over(np.nan_to_num(advised.get("throttled", nothing)), _total(advised, nothing))
    sums = {name: rates[name] for name in _COUNTERS.values()}
    sums[Sum.GAP_SECONDS] = in_gaps * np.clip(waited, 0, 1)
    sums[Sum.HELD_BACK_SECONDS] = throttled * work
    return Counted(claims, holdings, shares, sums)


def _in_all_steps(values: Floats) -> Floats:
    is_known = ~np.isnan(values).all(axis=1, keepdims=True)
    return np.where(is_known, np.nansum(values, axis=1, keepdims=True), np.nan)


def _total(counts: Mapping[str, Floats], nothing: Floats) -> Floats:
    return sum(map(np.nan_to_num, counts.values()), nothing)


def _once_each(query: str) -> str:
    """`max` takes one of the copies that replicas of Prometheus make."""
    return f"sum by ({_SLOT},regime) (max by ({_SLOT},regime,batch) ({query}))"


def _slot_of(labels: Mapping[str, str]) -> _Slot:
    return GpuId(cluster_of(labels), labels.get("uuid", "")), labels.get("gpu_instance_id", "")


def _owner_of(labels: Mapping[str, str]) -> ProfileKey | None:
    namespace, workload, revision, model, engine = map(labels.get, _OWNER_LABELS)
    return ProfileKey(namespace, workload, revision, model, engine=engine) if workload else None


def _evidence(labels: Mapping[str, str]) -> str:
    return f"{labels.get('source', '')} {labels.get('confidence', '')}"


def _claims(signs: Table, models: Table, profiles: Table) -> tuple[list[Claim], Floats]:
    model_of = {_slot_of(labels)[0]: labels.get("name") for labels in models.labels}
    layouts: dict[_Slot, list[tuple[str | None, Floats]]] = {}
    for labels, values in zip(*profiles, strict=True):
        layouts.setdefault(_slot_of(labels), []).append((labels.get("profile"), values))
    found, samples = [], []
    for labels, values in zip(*signs, strict=True):
        gpu, number = slot = _slot_of(labels)
        # A new MIG layout may give an old id to an instance of another size.
        for profile, while_so in layouts.get(slot, [(None, values)]):
            instance = (number, profile) if number else None
            node = labels.get("node")
            found.append(Claim(gpu, instance, _owner_of(labels), model_of.get(gpu), node))
            samples.append(np.nan_to_num(np.minimum(values, while_so)))
    series = Groups(each[:3] for each in found)
    return [found[row] for row in series.first_row], once(series, np.array(samples))


class _Rows:
    """Puts a query's series into the rows of the claims that they are about."""

    def __init__(self, claims: list[Claim], shape: tuple[int, ...]) -> None:
        slots = [(each.gpu, each.instance[0] if each.instance else "") for each in claims]
        self.slots = Groups(slots)
        self.owned = np.array([[each.owner is not None] for each in claims])
        self._shape = shape
        self._rows: dict[object, list[int]] = {}
        for row, (claim, slot) in enumerate(zip(claims, slots, strict=True)):
            for key in (slot, (slot, claim.owner), claim.gpu):
                self._rows.setdefault(key, []).append(row)

    def mean(self, values: Floats, holdings: Holdings) -> Floats:
        """Over all the owners of each claim's GPU or MIG instance."""
        slots, seconds = self.slots, holdings.present
        return over(slots.sum(values * seconds), slots.sum(seconds))[slots.of_row]

    def by_label(self, table: Table, name: Callable[[Mapping[str, str]], str]) -> dict[str, Floats]:
        found: dict[str, Floats] = defaultdict(lambda: np.full(self._shape, np.nan))
        for labels, values in zip(*table, strict=True):
            found[name(labels)][self._rows.get(_slot_of(labels), [])] = values
        return found

    def amounts(
        self,
        tables: Iterable[tuple[str, Table]],
        *,
        by_owner: bool = False,
    ) -> _Rates:
        found: _Rates = {x: np.full(self._shape, np.nan) for x in (*Regime, *_COUNTERS.values())}
        for metric, table in tables:
            for labels, values in zip(*table, strict=True):
                name, slot = _COUNTERS.get(metric) or labels.get("regime", ""), _slot_of(labels)
                # Energy is the physical GPU's, so a MIG instance takes it from its parent.
                whole = slot[0] if name == Sum.JOULES else slot
                if name in found:
                    key = (slot, _owner_of(labels)) if by_owner else whole
                    found[name][self._rows.get(key, [])] = values
        return found


def _seconds(amounts: _Rates) -> Floats:
    return np.asarray(sum(np.nan_to_num(amounts[regime]) for regime in Regime))


def _per_second(amounts: _Rates) -> _Rates:
    seconds = _seconds(amounts)
    rates = {name: over(values, seconds) for name, values in amounts.items()}
    return rates | {regime: np.nan_to_num(rates[regime]) for regime in Regime}


def _near_a_change(holdings: Holdings, reach: int, slots: Groups) -> Mask:
    """Where the GPU had another owner in this step, or just before it."""
    others = slots.sum(holdings.present)[slots.of_row] > holdings.present
    near = others.copy()
    for back in range(1, reach + 1):
        near[:, back:] |= others[:, :-back]
    return np.asarray(near & (holdings.present > 0))


def _idle_while_free(rates: _Rates, holdings: Holdings, rows: _Rows) -> _Rates:
    """For an owner too brief to be seen twice: the GPU's time, less the idleness of a free GPU."""
    free = rows.mean(1.0 * ~rows.owned, holdings)
    left = {name: values * rows.owned for name, values in rates.items()}
    left[Regime.IDLE] = np.where(rows.owned, np.maximum(rates[Regime.IDLE] - free, 0), 1)
    return left | {Sum.JOULES: rates[Sum.JOULES] * _seconds(left)}


def _labels(
    rates: _Rates, advice: dict[str, Floats], evidence: dict[str, Floats]
) -> Iterator[tuple[Label, Floats]]:
    """No counter has the cause or the confidence, so time is divided as their samples were."""

    def divided(counts: Mapping[str, Floats]) -> list[tuple[str, Floats]]:
        whole = _total(counts, 0 * rates[Regime.IDLE])
        shares = {name: over(np.nan_to_num(each), whole) for name, each in counts.items()}
        return [item for item in (*shares.items(), ("", 1.0 * (whole == 0))) if item[1].any()]

    sources = divided(evidence)
    for regime in (each for each in Regime if rates[each].any()):
        for name, share in divided({x: each for x, each in advice.items() if x.startswith(regime)}):
            kind = _CAUSES.get(name), name.endswith("below_roof")
            for words, part in sources:
                source, _, confidence = words.partition(" ")
                label = Label(regime, *kind, _SOURCES.get(source), confidence == "high")
                yield label, rates[regime] * share * part
