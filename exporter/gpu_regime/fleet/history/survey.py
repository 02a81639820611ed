"""Finds out what a server holds before any of it is read: which metrics, when, and how often."""

import math
from itertools import pairwise
from statistics import median, median_low
from typing import NamedTuple

import numpy as np

from gpu_regime.core.errors import InputError
from gpu_regime.core.signals import SIGNAL_OF_DCGM_NAME
from gpu_regime.fleet.arrays import Groups
from gpu_regime.fleet.history import own_counters
from gpu_regime.fleet.history.dcgm_series import SLOT_LABELS
from gpu_regime.fleet.history.piece import Piece
from gpu_regime.fleet.history.time_steps import Steps, step_for, usable_step
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.failures import TooLargeError
from gpu_regime.fleet.prometheus.labels import CLUSTER_LABELS, signs_among
from gpu_regime.fleet.prometheus.target import TimeRange
from gpu_regime.fleet.serving.reader import RUNNING_NAMES

_EACH = ",".join((*SLOT_LABELS, "gpu_instance_id", "instance", *CLUSTER_LABELS))
_BUCKETS = 48
_GLANCE_SECONDS = 600
_SCRAPE_WINDOWS_SECONDS = (250, 1250, 9000)
_USUAL_SCRAPE_SECONDS = 30.0
_FEWEST_SAMPLES = 3
# Intervals within the first factor are one interval, with jitter. So are numbers of samples
# within the second.
_ALIKE_INTERVALS, _ALIKE_COUNTS = 1.1, 1.4


class _Seen(NamedTuple):
    start: int
    end: int
    most: int  # GPUs or engines at one time
    moments: dict[str, set[int]]  # by metric, times that between them show each scrape interval


async def survey(
    client: Client, span: TimeRange, step_seconds: float | None
) -> tuple[Piece, Piece, int]:
    """All of dcgm-exporter's series, all of our own, and about the most GPUs at any one time.

    Raises InputError if there is nothing to read.
    """
    wanted = [*SIGNAL_OF_DCGM_NAME, *own_counters.NAMES, *RUNNING_NAMES]
    names = await client.held(wanted, *span)
    # Some servers list only recent names, whatever the range.
    if not (signs_among(names) or own_counters.SIGN in names):
        names |= await client.held(wanted)
    dcgm_signs, own_signs = signs_among(names), [*names & {own_counters.SIGN}]
    start, end = math.floor(span.start), math.floor(span.end)
    seen = await _seen(client, [*dcgm_signs, *own_signs], start, end)
    seen = seen or await _seen(client, sorted(names.intersection(RUNNING_NAMES)), start, end)
    if not seen:
        selector = ",".join(client.server.matchers)
        raise InputError(
            f"{client.server.url} has no GPU series in this range"
            + (f" that match {{{selector}}}. Check --selector, or" if selector else ". Please")
            + " give a longer --since. It looks for dcgm-exporter's DCGM_FI_*, for gpu_regime_* "
            "and for an engine's series, so check that this server and tenant scrape one of them. "
            "`gpu-regime report --demo` needs no server."
        )
    dcgm, own = await all_of(_intervals(client, each, seen) for each in (dcgm_signs, own_signs))
    step = step_seconds or step_for(seen.end - seen.start, seen.most)
    step = usable_step(step, max((*dcgm, *own), default=_USUAL_SCRAPE_SECONDS))
    steps = Steps(seen.start, seen.end, step)
    return Piece(client, names, steps, dcgm), Piece(client, names, steps, own), seen.most


async def _seen(client: Client, signs: list[str], start: int, end: int) -> _Seen | None:
    """The part of the range that has data, which may be a small one."""
    seconds = max(math.ceil((end - start) / _BUCKETS), 1)
    times = range((start // seconds + 1) * seconds, end + seconds, seconds)
    most, moments = np.zeros(len(times)), dict[str, set[int]]()
    # A glance at the end of each bucket is cheap, and is enough if it finds GPUs in every one.
    for length in sorted({min(seconds, _GLANCE_SECONDS), seconds}):
        counts = (f"count_over_time({client.select(name)}[{length}s])" for name in signs)
        queries = (f'count_values("samples", max by ({_EACH}) ({each}))' for each in counts)
        tables = await all_of(client.table(query, times) for query in queries)
        for name, (labels, values) in zip(signs, tables, strict=True):
            if labels:
                alike = Groups(math.log(float(x["samples"]), _ALIKE_COUNTS) // 1 for x in labels)
                # Each number of samples is looked at midway through the time that it is commonest.
                for row in alike.sum(np.nan_to_num(values)):
                    at = times[median_low(np.flatnonzero(row == row.max()).tolist())]
                    moments.setdefault(name, {end}).add(min(at, end))
                most = np.maximum(most, np.nansum(values, axis=0))
        if len(times) > 1 and most[:-1].all():
            return _Seen(start, end, int(most.max()), moments)
    if not len(found := np.flatnonzero(most)):
        return None
    first, last = max(start, times[found[0]] - seconds), min(end, times[found[-1]])
    if 0 < last - first < (end - start) / 2:
        return await _seen(client, signs, first, last)
    return _Seen(first, last, int(most.max()), moments) if first < last else None


async def _intervals(client: Client, signs: list[str], seen: _Seen) -> tuple[float, ...]:
    """The usual times between samples."""
    asked = [(client.select(name), at) for name in signs for at in seen.moments.get(name, ())]
    gaps: list[float] = []
    for seconds in _SCRAPE_WINDOWS_SECONDS if asked else ():
        found: list[list[float]] = []
        try:
            for series, at in asked:
                answer = await client.instant(f"{series}[{seconds}s]", at)
                found += ([b - a for (a, _), (b, _) in pairwise(each.points)] for each in answer)
        except TooLargeError:
            if not gaps:
                raise
            break
        usual = [median_low(each) for each in found if len(each) + 1 >= _FEWEST_SAMPLES]
        gaps = usual or [min(each) for each in found if each] or [_USUAL_SCRAPE_SECONDS]
        # A series with few samples in the window is new, or is scraped more rarely than the rest.
        if len(usual) > 0.75 * len(found):
            break
    groups: list[list[float]] = []
    for gap in sorted(filter(None, gaps)):
        if not groups or gap > _ALIKE_INTERVALS * groups[-1][0]:
            groups.append([])
        groups[-1].append(gap)
    return tuple(float(f"{median(each):.3g}") for each in groups)
