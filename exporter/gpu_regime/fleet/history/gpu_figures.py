"""Makes sense of what dcgm-exporter read for each claim, and sets aside what cannot be believed.

Every array has a row for each claim and a column for each step.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpu_regime.collectors.dcgm.series import ONLY_SINCE_4_9, TWO_UNITS, owner_of
from gpu_regime.core.cluster import job_workload
from gpu_regime.core.ownership import Owner
from gpu_regime.core.quantities import HOUR
from gpu_regime.core.regime.evidence import HIGHEST_POWER_RATIO
from gpu_regime.core.regime.power import stock_limit_watts
from gpu_regime.core.regime.rule import WORKING_BUSY_RATIO
from gpu_regime.core.signals import SCALE_OF_DCGM_NAME, SIGNAL_OF_DCGM_NAME, Unit
from gpu_regime.fleet.arrays import Floats, Mask, first_known, over
from gpu_regime.fleet.history.holders import Claim, Claims, Clusters, Holdings
from gpu_regime.fleet.prometheus.labels import PodKey, located
from gpu_regime.fleet.prometheus.matrix import Labels, Table

POWER = "power_watts"
# What shows best whether an owner's own kernels ran, in this order.
BUSY_SIGNALS = ("gpu_busy_ratio", "graphics", "sm_active", "memory_busy_ratio", "dram", "tensor")
# Readings of five digits or more that stay the same for this long are no longer being taken.
# A GPU at rest may well repeat itself for longer than one at work.
_ROUND_DIGITS = 4
_FROZEN_SAMPLES = 20
_FROZEN_SECONDS = 600
_FROZEN_AT_REST_SECONDS = HOUR

Figures = dict[str, Floats]  # by the signal's name, in our units
Tables = Sequence[tuple[str, Table]]  # each with its metric's name


class Readings(NamedTuple):
    holdings: Holdings
    figures: Figures  # of the time in which it worked, or else of its rest
    watts: Floats  # the mean over all of its seconds
    resting: Floats  # the share of its seconds that was idle, beside what the figures describe
    frozen: Floats  # the share of its seconds in which the readings were not being taken
    unsure: Collection[PodKey] = ()  # taken for the exporter's own pods, which they may not be


def claim_of(
    labels: Labels, clusters: Clusters, exporters: Collection[tuple[str, str]] = ()
) -> Claim | None:
    """A Slurm job counts before the pod that it runs in."""
    if (gpu := located(labels)) is None:
        return None
    where, named = clusters.gpu(labels, gpu.uuid or ""), owner_of(labels)
    owner: Owner | PodKey | None = None
    if named and named.job:
        job = job_workload(named.job, ())
        owner = Owner(job.namespace, job.name)
    elif named and named.pod and (named.namespace or "", named.pod) not in exporters:
        owner = PodKey(where.cluster, named.namespace or "", named.pod)
    instance = None if gpu.instance is None else (str(gpu.instance), gpu.mig_profile)
    return Claim(where, instance, owner, gpu.name, gpu.node, "vgpu" in labels)


def figures_of(claims: Claims, tables: Tables, is_ratio: Mask) -> Figures:
    """Of the copies of a series, and of a signal's names, any one valid value is read."""
    figures: Figures = {}
    for name, table in reversed(tables):
        signal, (rows, values) = SIGNAL_OF_DCGM_NAME[name], claims.in_rows(table)
        if name == TWO_UNITS:
            values *= np.where(is_ratio[rows] & (values <= Unit.RATIO.value), 1, 0.01)
            # Only a figure of 1 can be either, and nothing here says which.
            values[(values == 0.01) & ~is_ratio[rows]] = np.nan
        else:
            values *= SCALE_OF_DCGM_NAME[name]
        series, steps = valid = np.nonzero((values >= 0) & (values <= signal.unit.value))
        if signal.name not in figures:
            figures[signal.name] = np.full(is_ratio.shape, np.nan)
        figures[signal.name][rows[series], steps] = values[valid].clip(
            max=1 if signal.unit is Unit.RATIO else np.inf
        )
    return figures


def holds_ratio(claims: Claims, tables: Tables) -> Mask:
    """Where TWO_UNITS is a ratio. Percent comes in whole numbers, and before 4.9's names."""
    is_ratio = np.zeros(claims.samples.shape, bool)
    for name, table in (each for each in tables if each[0] in (TWO_UNITS, *ONLY_SINCE_4_9)):
        rows, values = claims.in_rows(table)
        shown = values % 1 > 0 if name == TWO_UNITS else ~np.isnan(values)
        percent = (values > Unit.RATIO.value) & (name == TWO_UNITS)
        # A series that shows only one unit has that unit throughout.
        always = shown.any(axis=1, keepdims=True) & ~percent.any(axis=1, keepdims=True)
        np.logical_or.at(is_ratio, rows, shown | always)
    return is_ratio


def busy_of(figures: Mapping[str, Floats]) -> Floats:
    return first_known(*(figures.get(name, np.nan) for name in BUSY_SIGNALS))


def repeated(figures: Figures) -> Mask:
    """Where a point of many digits is the same as the one before it.

    An exporter that has lost DCGM goes on serving its last readings.
    """
    every = np.nan_to_num([*figures.values()], nan=-1)
    repeats = np.pad((every[..., 1:] == every[..., :-1]).all(axis=0), ((0, 0), (1, 0)))
    values = every[:, repeats]
    digits = values / 10 ** (
        np.floor(np.log10(np.where(values > 0, values, 1))) + 1 - _ROUND_DIGITS
    )
    repeats[repeats] = (np.abs(digits - digits.round()) > 1e-3).any(axis=0)
    return repeats


def lasting(still: Floats, claims: Claims, present: Floats, busy: Floats) -> Floats:
    """Of the shares of each step in which readings stood still, those in a long enough run."""
    runs = np.cumsum(np.pad(still == 0, ((0, 0), (1, 0)), constant_values=True))
    runs = runs.reshape(len(still), -1)[:, 1:]
    samples, seconds, at_work = (
        np.bincount(runs.ravel(), (each * still).ravel())[runs]
        for each in (claims.samples, present, present * (busy >= WORKING_BUSY_RATIO))
    )
    is_long = (at_work >= _FROZEN_SECONDS) | (seconds >= _FROZEN_AT_REST_SECONDS)
    return np.where(is_long & (samples >= _FROZEN_SAMPLES), still, 0)


def plausible(
    claims: Claims, figures: Figures, watts: Floats, highest: Floats, was_read: Mask
) -> Floats:
    """A mean that holds an impossible reading gives way to a point that is possible."""
    stock = np.array([[stock_limit_watts(each.gpu_model) or np.inf] for each in claims])
    most = HIGHEST_POWER_RATIO * first_known(figures.get("power_limit_watts", stock), stock)
    points = figures.get(POWER, watts)
    # A GPU that answers draws some power, so 0 W stands for no reading.
    sound = np.where((points > most) | (points == 0), np.nan, points)
    usual = over(np.nansum(sound, axis=1), (sound > 0).sum(axis=1))[:, None]
    # A reading that no GPU can give has been dropped, and leaves the mean or the highest unknown.
    is_sound = (watts > 0) & (np.maximum(watts, highest) <= most)
    spoilt = ~is_sound & (was_read | ~np.isnan(watts))
    watts = np.where(spoilt, first_known(sound, np.where(usual > 0, usual, np.nan)), watts)
    return first_known(watts, claims.gpus.max(watts)[claims.gpus.of_row])


def for_each_tenant(claims: Claims, figures: Figures) -> None:
    """Where tenants share a GPU, some of its figures may come only with another tenant's labels.

    But a tenant that runs no kernel is idle, although the GPU's figures show another's work.
    """
    for name, values in figures.items():
        group = claims.gpus if name == POWER else claims.slots
        figures[name] = first_known(values, group.max(values)[group.of_row])
    busy = busy_of(figures)
    busiest = claims.gpus.max(np.where(claims.samples > 0, busy, np.nan))[claims.gpus.of_row]
    rests = (busy < WORKING_BUSY_RATIO) & (busiest >= WORKING_BUSY_RATIO)
    # A MIG instance has counters of its own, and a time slice has only its busy time.
    is_slice = np.array([[each.instance is None] for each in claims])
    has_own = ~np.isnan(figures.get("gpu_busy_ratio", np.nan))
    for name, values in figures.items():
        if name != "gpu_busy_ratio":
            values[rests if name == POWER else rests & is_slice & has_own] = np.nan
    if has_own.any() and any(each.is_time_slice for each in claims):
        figures["gpu_busy_ratio"] = np.where(
            rests & has_own, busy, _with_others_work(claims, figures)
        )


def _with_others_work(claims: Claims, figures: Figures) -> Floats:
    """A time slice that waits for another's kernels leaves no gap on the GPU.

    Slices may each repeat the GPU's figure. They do not if they differ, or if the GPU is busier.
    """
    slots, own = claims.slots, figures["gpu_busy_ratio"]
    is_there = (claims.samples > 0) & (own >= 0) & [[each.is_time_slice] for each in claims]
    sliced = np.where(is_there, own, np.nan)
    most, least = slots.max(sliced)[slots.of_row], -slots.max(-sliced)[slots.of_row]
    summed = np.minimum(slots.sum(np.nan_to_num(sliced)), 1)[slots.of_row]
    whole = np.where(least < most, summed, np.fmax(most, figures.get("graphics", np.nan)))
    return np.where(is_there, np.minimum(whole, summed), own)
