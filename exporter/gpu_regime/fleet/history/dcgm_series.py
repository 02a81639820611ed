"""Reads dcgm-exporter's series for some steps: who held each GPU, and what it read for them.

Every array has a row for each claim and a column for each step.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from gpu_regime.collectors.dcgm.series import DcgmOwner, owner_of
from gpu_regime.collectors.dcgm.units import ONLY_SINCE_4_9, TWO_UNITS
from gpu_regime.collectors.pod_names import workload_of_pod
from gpu_regime.core.regime.evidence import HIGHEST_POWER_RATIO
from gpu_regime.core.regime.power_limits import stock_limit_watts
from gpu_regime.core.regime.rule import WORKING_BUSY_RATIO
from gpu_regime.core.signals import SCALE_OF_DCGM_NAME, SIGNAL_NAMED, SIGNAL_OF_DCGM_NAME, Unit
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
from gpu_regime.fleet.history.store import Store, uuid_matchers
from gpu_regime.fleet.history.time_steps import Steps
from gpu_regime.fleet.prometheus.client import all_of
from gpu_regime.fleet.prometheus.labels import PodKey, cluster_of
from gpu_regime.fleet.prometheus.matrix import Floats, Table
from gpu_regime.fleet.prometheus.pod_gpus import located, names_of, signs_among
from gpu_regime.fleet.prometheus.pod_owners import of_pod
from gpu_regime.fleet.serving.load_columns import first_known

POWER = "power_watts"
# No verdict rests on the temperature. An energy meter counts the same whoever holds the GPU.
_UNUSED_SIGNALS = ("temperature_celsius", "energy_joules")
# What shows best whether an owner's own kernels ran, in this order.
_BUSY_SIGNALS = ("gpu_busy_ratio", "graphics", "sm_active", "memory_busy_ratio", "dram", "tensor")
# A point is looked for in this many scrape intervals before the end of its step.
_FRESH_SCRAPES = 3
# Readings of five digits or more that stay the same for this long are no longer being taken.
# A GPU at rest may well repeat itself for longer than one at work.
_FROZEN_SAMPLES = 20
_FROZEN_SECONDS = 600
_FROZEN_AT_REST_SECONDS = 3600
_ROUND_DIGITS = 4
# As NVIDIA's charts name it.
_EXPORTERS_CONTAINERS = ("exporter", "dcgm-exporter", "nvidia-dcgm-exporter")

Figures = dict[str, Floats]  # by the signal's name, in our units


class Readings(NamedTuple):
    claims: list[Claim]  # the owner is a PodKey, a Slurm job's id, or None
    holdings: Holdings
    chosen: Mask  # for each claim, whether --selector includes it
    figures: Figures  # of the time in which it worked, or else of its rest
    working: Floats  # the share of its seconds that the figures describe; the rest was idle
    watts: Floats  # the mean over all of its seconds
    frozen: Mask


class _Rows:
    """Gives each claim a row, and puts the series of any query into those rows."""

    def __init__(self, counts: list[Table]) -> None:
        found = [labels for table in counts for labels in table.labels]
        self._exporters = {_scraped_from(each) for each in found if each.get("exported_pod")}
        self._clusters: dict[str, str] = {}
        if len(set(map(cluster_of, found))) > 1:
            gpus = ((cluster_of(each), located(each)) for each in found)
            self._clusters = clusters_by_uuid(GpuId(x, y.uuid or "") for x, y in gpus if y)
        # By the identity of a series' labels, which most tables share. Each is kept alive here.
        self._known: dict[int, tuple[Mapping[str, str], Claim | None]] = {}
        kept = [(claim, labels) for labels in found if (claim := self._claim(labels))]
        # A GPU's series may lack its model or its node for a time, and remain the same claim.
        series = Groups(claim[:3] for claim, _ in kept)
        self.claims = [kept[row][0] for row in series.first_row]
        self._places = {claim[:3]: row for row, claim in enumerate(self.claims)}
        self.sliced = np.bincount(series.of_row, ["vgpu" in labels for _, labels in kept]) > 0
        self.chosen = np.zeros(len(self.claims), bool)
        self.uuid_label = "UUID" if any("UUID" in labels for _, labels in kept) else "uuid"
        self.lack_uuids = any(self.uuid_label not in labels for _, labels in kept)
        samples = np.nan_to_num(np.concatenate([table.values for table in counts]))
        self.samples = once(series, samples[[self._claim(each) is not None for each in found]])

    def figures(self, tables: Iterable[tuple[str, Table]], is_ratio: Mask | None) -> Figures:
        """Of the copies of a series, and of a signal's names, the first valid value is read."""
        figures: Figures = {}
        for name, table in tables:
            signal = SIGNAL_OF_DCGM_NAME[name]
            if signal.name not in figures:
                figures[signal.name] = np.full(self.samples.shape, np.nan)
            rows, values = self._in_rows(table)
            if name == TWO_UNITS and is_ratio is not None:
                values = np.where(is_ratio[rows] & (values <= Unit.RATIO.value), 1, 0.01) * values
                # Only a figure of 1 can be either, and nothing here says which.
                values[(values == 0.01) & ~is_ratio[rows]] = np.nan
            else:
                values = values * SCALE_OF_DCGM_NAME[name]
            values[(values < 0) | (values > signal.unit.value)] = np.nan
            if signal.unit is Unit.RATIO:
                values = np.minimum(values, 1)
            whole = figures[signal.name]
            while len(rows):
                some, places = np.unique(rows, return_index=True)
                whole[some] = first_known(whole[some], values[places])
                rows, values = np.delete(rows, places), np.delete(values, places, axis=0)
        return figures

    def holds_ratio(self, tables: Mapping[str, Table]) -> Mask:
        """Where TWO_UNITS is a ratio. Percent comes in whole numbers, and before 4.9's names."""
        is_ratio = np.zeros(self.samples.shape, bool)
        for name in tables.keys() & {TWO_UNITS, *ONLY_SINCE_4_9}:
            rows, values = self._in_rows(tables[name])
            shown = values % 1 > 0 if name == TWO_UNITS else ~np.isnan(values)
            percent = (values > Unit.RATIO.value) & (name == TWO_UNITS)
            # A series that shows only one unit has that unit throughout.
            always = shown.any(axis=1, keepdims=True) & ~percent.any(axis=1, keepdims=True)
            np.logical_or.at(is_ratio, rows, shown | always)
        return is_ratio

    def _in_rows(self, table: Table) -> tuple[np.ndarray, Floats]:
        claims = map(self._claim, table.labels)
        rows = np.array([self._places.get(x[:3], -1) if x else -1 for x in claims], np.intp)
        self.chosen[rows[rows >= 0]] = True
        return rows[rows >= 0], table.values[rows >= 0]

    def _claim(self, labels: Mapping[str, str]) -> Claim | None:
        key = id(labels)
        if key not in self._known:
            self._known[key] = labels, None
            if gpu := located(labels):
                cluster = cluster_of(labels) or self._clusters.get(gpu.uuid or "")
                instance = None if gpu.instance is None else (str(gpu.instance), gpu.mig_profile)
                owner = self._owner(cluster, owner_of(labels), labels)
                where = GpuId(cluster, gpu.uuid or "")
                self._known[key] = labels, Claim(where, instance, owner, gpu.name, gpu.node)
        return self._known[key][1]

    def _owner(
        self, cluster: str | None, owner: DcgmOwner | None, labels: Mapping[str, str]
    ) -> PodKey | str | None:
        """A Slurm job counts before the pod that it runs in."""
        if owner is None or owner.job or not owner.pod:
            return owner.job if owner else None
        # On a free GPU, `pod` is the one that was scraped, whatever the exporter is called.
        is_renamed = labels.get("exported_pod") or labels.get("exported_namespace")
        if not is_renamed and owner.pod == labels.get("pod"):
            names = {labels.get(x, "").rpartition("/")[2] for x in ("job", "service")}
            is_exporter = workload_of_pod(owner.pod).name in names or (
                labels.get("container") in _EXPORTERS_CONTAINERS
            )
            if is_exporter or _scraped_from(labels) in self._exporters:
                return None
        return PodKey(cluster, owner.namespace or "", owner.pod)


async def read_dcgm(
    store: Store, held: set[str], steps: Steps, intervals: tuple[float, ...]
) -> Readings | None:
    """None if no GPU was seen. Raises the store's errors."""
    signs = signs_among(held)
    counts, tables = await _counts_and_points(store, held, signs, steps, intervals[-1])
    names = list(tables)
    if not any(located(labels) for table in counts for labels in table.labels):
        return None
    rows = _Rows(counts)
    claims = rows.claims
    pods = {each.owner for each in claims if isinstance(each.owner, PodKey)}
    absent = np.full(rows.samples.shape, np.nan)
    ended, lived = await store.lived(pods, steps), absent.copy()
    for row, claim in enumerate(claims if ended else ()):
        if isinstance(claim.owner, PodKey) and (seconds := of_pod(ended, claim.owner)) is not None:
            lived[row] = seconds
    holdings = settle(claims, rows.samples, steps, intervals, sliced=rows.sliced, lived=lived)
    finished = 1 - over(np.fmin(holdings.present, lived), holdings.present)

    is_ratio = rows.holds_ratio(tables)
    figures = rows.figures(tables.items(), is_ratio)
    del tables

    async def over_each_step(function: str, some: list[str], gpus: list[str]) -> Figures:
        asked = [(name, matcher) for name in some for matcher in gpus]
        found = await all_of(store.over(function, name, steps, matcher) for name, matcher in asked)
        return rows.figures(zip((name for name, _ in asked), found, strict=True), is_ratio)

    watts = highest = figures.get(POWER, absent)
    working = np.ones(finished.shape)
    if steps.step >= 2 * intervals[0]:
        power = names_of(POWER, held)
        both = await all_of(over_each_step(function, power, [""]) for function in ("avg", "max"))
        watts, highest = (each.get(POWER, absent) for each in both)
        # The last sample of an owner that comes or goes within a step is no fair sample of its
        # time, so its own means stand in for the point.
        brief = (rows.samples > 0) & ~(holdings.full & (finished % 1 == 0))
        if uuids := {claims[row].gpu.uuid for row in np.flatnonzero(brief.any(axis=1))}:
            among = 0 if rows.lack_uuids else len(holdings.gpus)
            gpus = list(uuid_matchers(rows.uuid_label, uuids, among))
            means = await over_each_step("avg", names, gpus)
            least, spread = [await over_each_step(x, signs, gpus) for x in ("min", "stddev")]
            share = _working_share(*(_busy(each, absent) for each in (means, least, spread)))
            for name, mean in means.items():
                is_share = SIGNAL_NAMED[name].unit is Unit.RATIO
                at_work = np.minimum(mean / share, 1) if is_share else mean
                figures[name] = np.where(brief, at_work, figures[name])
            if POWER in figures:
                figures[POWER] = np.where(brief & (share < 1), highest, figures[POWER])
            working = np.where(brief, np.minimum(over(share, 1 - finished), 1), 1)

    frozen = _frozen(figures, highest, watts, holdings.present, rows.samples)
    watts = _plausible(claims, figures, watts, highest)
    gpus_of, slots = Groups(x.gpu for x in claims), Groups(x[:2] for x in claims)
    # Where tenants share a GPU, some of its figures may come only with another tenant's labels.
    for name, values in figures.items():
        group = gpus_of if name == POWER else slots
        figures[name] = np.asarray(first_known(values, group.max(values)[group.of_row]))
    shared_watts = first_known(watts, gpus_of.max(watts)[gpus_of.of_row])
    _leave_out_the_neighbours(figures, claims, gpus_of, _busy(figures, absent), rows.samples > 0)
    return Readings(
        claims, holdings, rows.chosen, figures, working, np.asarray(shared_watts), frozen
    )


async def _counts_and_points(
    store: Store, held: set[str], signs: list[str], steps: Steps, interval: float
) -> tuple[list[Table], dict[str, Table]]:
    """It adds to `signs` any further name that it had to count by."""
    counts = await all_of(store.samples(name, steps) for name in signs)
    unused = {*_UNUSED_SIGNALS}
    if all(x.get("modelName") or x.get("modelname") for each in counts for x in each.labels):
        unused.add("memory_clock_mhz")  # it only helps to guess the model
    names = [x for x, of in SIGNAL_OF_DCGM_NAME.items() if x in held and of.name not in unused]
    fresh = _FRESH_SCRAPES * interval
    points = await all_of(store.points(name, steps, fresh) for name in names)
    tables = {name: points.pop(0) for name in names}
    # In a mixed fleet, some GPUs may have none of the fields that the others are counted by.
    counted = {_slot(labels) for table in counts for labels in table.labels}
    for name in (x for signal in _BUSY_SIGNALS for x in names_of(signal, held) if x not in signs):
        if not counted.issuperset(more := set(map(_slot, tables[name].labels))):
            counted |= more
            signs.append(name)
            counts.append(await store.samples(name, steps))
    return counts, tables


def _slot(labels: Mapping[str, str]) -> tuple[str | None, ...]:
    return tuple(map(labels.get, ("UUID", "uuid", "gpu", "GPU_I_ID", "gpu_i_id")))


def _busy(figures: Figures, absent: Floats) -> Floats:
    return np.asarray(first_known(*(figures[x] for x in _BUSY_SIGNALS if x in figures), absent))


def _working_share(mean: Floats, least: Floats, spread: Floats) -> Floats:
    """Of samples that are either at rest or at one level, the share at that level.

    It is 1 where they never rested or never worked, since the means then describe them all.
    """
    level = over(mean**2 + spread**2, mean)
    return np.where(
        (least < WORKING_BUSY_RATIO) & (level >= WORKING_BUSY_RATIO), over(mean, level), 1
    )


def _frozen(
    figures: Figures, highest: Floats, watts: Floats, present: Floats, samples: Floats
) -> Mask:
    """An exporter that has lost DCGM goes on serving its last readings."""
    precise = np.zeros(present.shape, bool)
    repeats = np.ones(present.shape, bool)
    repeats[:, 0] = False
    for values in figures.values():
        unit = 10 ** (np.floor(np.log10(np.where(values > 0, values, 1))) + 1 - _ROUND_DIGITS)
        precise |= np.abs(values / unit - np.round(values / unit)) > 1e-3
        repeats[:, 1:] &= np.nan_to_num(values[:, 1:], nan=-1) == np.nan_to_num(
            values[:, :-1], nan=-1
        )
    still = precise & ~(np.abs(highest - watts) > 1e-6 * highest)
    runs = np.cumsum(~(repeats & still)).reshape(present.shape)
    steps, count, seconds = (
        np.bincount(runs.ravel(), (each * still).ravel())[runs] for each in (1, samples, present)
    )
    at_rest = _busy(figures, 0 * present) < WORKING_BUSY_RATIO
    is_long = seconds >= np.where(at_rest, _FROZEN_AT_REST_SECONDS, _FROZEN_SECONDS)
    return np.asarray(still & is_long & (steps > 1) & (count >= _FROZEN_SAMPLES))


def _plausible(claims: list[Claim], figures: Figures, watts: Floats, highest: Floats) -> Floats:
    """A mean that holds an impossible reading gives way to a point that is possible."""
    stock = np.array([[stock_limit_watts(each.gpu_model) or np.inf] for each in claims])
    most = HIGHEST_POWER_RATIO * first_known(figures.get("power_limit_watts", stock), stock)
    points = figures.get(POWER, watts)
    # A GPU that answers draws some power, so 0 W stands for no reading.
    sound = np.where((points > most) | (points == 0), np.nan, points)
    known = ~np.isnan(sound)
    usual = np.where(known.any(axis=1), over(np.nansum(sound, axis=1), known.sum(axis=1)), np.nan)
    spoilt = (highest > most) | (watts == 0) | (np.isnan(watts) & ~np.isnan(points))
    return np.where(spoilt, first_known(sound, usual[:, None]), watts)


def _leave_out_the_neighbours(
    figures: Figures, claims: Collection[Claim], gpus: Groups, busy: Floats, seen: Mask
) -> None:
    """A tenant that runs no kernel is idle, although the GPU's figures show another's work."""
    busiest = gpus.max(np.where(seen, busy, np.nan))[gpus.of_row]
    rests = (busy < WORKING_BUSY_RATIO) & (busiest >= WORKING_BUSY_RATIO)
    # A MIG instance has counters of its own, and a time slice has only its busy time.
    is_slice = np.array([[each.instance is None] for each in claims])
    has_own = ~np.isnan(figures.get("gpu_busy_ratio", np.nan))
    for name, values in figures.items():
        if name != "gpu_busy_ratio":
            values[rests if name == POWER else rests & is_slice & has_own] = np.nan


def _scraped_from(labels: Mapping[str, str]) -> tuple[str | None, ...]:
    """Where the owner's labels were renamed, these are the exporter's own."""
    return labels.get("job"), labels.get("namespace"), labels.get("container")
