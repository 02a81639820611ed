"""Finds out what a server holds before any of it is read: which metrics, when, and how often."""

import math
from itertools import pairwise
from statistics import median, median_low
from typing import NamedTuple

import numpy as np

from gpu_regime.core.errors import InputError
from gpu_regime.core.signals import SIGNAL_OF_DCGM_NAME
from gpu_regime.fleet.history import own_series
from gpu_regime.fleet.history.store import USUAL_SCRAPE_SECONDS
from gpu_regime.fleet.history.time_steps import Steps, step_for, usable_step
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.failures import TooLargeError
from gpu_regime.fleet.prometheus.labels import CLUSTER_LABELS, duration
from gpu_regime.fleet.prometheus.pod_gpus import signs_among
from gpu_regime.fleet.prometheus.target import TimeRange

_GPU_LABELS = ",".join(("UUID", "uuid", "gpu", "GPU_I_ID", "gpu_instance_id", *CLUSTER_LABELS))
_BUCKETS = 48
_GLANCE_SECONDS = 600
_SCRAPE_WINDOWS_SECONDS = (100, 250, 1250, 9000)
_SCRAPE_MOMENTS = 4
_FEWEST_SAMPLES = 3
# Intervals within this factor are one interval, with jitter.
_ALIKE_INTERVALS = 1.1


class Plan(NamedTuple):
    names: set[str]  # the GPUs' metrics that the server holds
    steps: Steps
    gpus: int  # about the most at any one time
    # Each scrape interval that is in use, the shortest first. None is where there are no series.
    dcgm_intervals: tuple[float, ...]
    own_intervals: tuple[float, ...] = ()


class _Seen(NamedTuple):
    seconds: int  # of each bucket
    ends: list[int]  # of the buckets in which there was a GPU
    gpus: int


async def survey(client: Client, span: TimeRange, step_seconds: float | None) -> Plan:
    """Raises InputError if there is nothing to read."""
    wanted = [*SIGNAL_OF_DCGM_NAME, *own_series.NAMES]
    names = await client.held(wanted, *span)
    # Some servers list only recent names, whatever the range.
    if not (signs_among(names) or own_series.SIGN in names):
        names = await client.held(wanted)
    signs = (signs_among(names), [own_series.SIGN] * (own_series.SIGN in names))
    start, end = math.floor(span.start), math.floor(span.end)
    # The step is chosen for the time that has data, which may be a small part of the range.
    while (seen := await _seen(client, [*signs[0], *signs[1]], start, end)).ends:
        before = end - start
        start, end = max(start, seen.ends[0] - seen.seconds), min(end, seen.ends[-1])
        if not 0 < end - start < before / 2:
            break
    if not seen.ends or start >= end:
        selector = ",".join(client.server.matchers)
        raise InputError(
            f"{client.server.url} has no GPU series in this range"
            + (f" that match {{{selector}}}. Check --selector, or" if selector else ". Please")
            + " give a longer --since. It looks for dcgm-exporter's DCGM_FI_* and for "
            "gpu_regime_*, so check that this server and tenant scrape one of them. "
            "`gpu-regime report --demo` needs no server."
        )
    dcgm, own = await all_of(_intervals(client, each, seen, end) for each in signs)
    step = usable_step(step_seconds or step_for(end - start, seen.gpus), max((*dcgm, *own)))
    return Plan(names, Steps(start, end, step), seen.gpus, dcgm, own)


async def _seen(client: Client, signs: list[str], start: int, end: int) -> _Seen:
    seconds = max(math.ceil((end - start) / _BUCKETS), 1)
    times = range((start // seconds + 1) * seconds, end + seconds, seconds)
    gpus = np.zeros(len(times))
    # A glance at the end of each bucket is cheap, and is enough if it finds GPUs in every one.
    for length in sorted({min(seconds, _GLANCE_SECONDS), seconds}):
        counts = (f"count_over_time({client.select(name)}[{length}s])" for name in signs)
        queries = (f"count(count by ({_GPU_LABELS}) ({each}))" for each in counts)
        for table in await all_of(client.table(query, times) for query in queries):
            gpus = np.fmax.reduce([gpus, *table.values])
        if gpus[:-1].all():
            gpus[-1] = max(gpus[-1], len(times) > 1)
            break
    return _Seen(seconds, [times[each] for each in np.flatnonzero(gpus)], int(gpus.max()))


async def _intervals(client: Client, signs: list[str], seen: _Seen, end: int) -> tuple[float, ...]:
    """The usual times between samples, at a few moments from early to late in the range."""
    places = np.linspace(0, len(seen.ends) - 1, _SCRAPE_MOMENTS).round()
    moments = {min(seen.ends[int(place)], end) for place in places}
    gaps: list[float] = []
    for seconds in (*_SCRAPE_WINDOWS_SECONDS, seen.seconds):
        found: list[list[float]] = []
        try:
            for query in (f"{client.select(name)}[{duration(seconds)}]" for name in signs):
                for answer in await all_of(client.instant(query, at) for at in moments):
                    found += ([b - a for (a, _), (b, _) in pairwise(x.points)] for x in answer)
        except TooLargeError:
            if not gaps:
                raise
            break
        gaps = [median_low(each) for each in found if len(each) + 1 >= _FEWEST_SAMPLES]
        gaps = gaps or [min(each) for each in found if each]
        # A series with few samples in the window is new, or is scraped more rarely than the rest.
        if sum(len(each) + 1 >= _FEWEST_SAMPLES for each in found) > 0.75 * len(found):
            break
    groups: list[list[float]] = []
    for gap in sorted(filter(None, gaps)):
        if not groups or gap > _ALIKE_INTERVALS * groups[-1][0]:
            groups.append([])
        groups[-1].append(gap)
    intervals = tuple(float(f"{median(each):.3g}") for each in groups)
    return intervals or (USUAL_SCRAPE_SECONDS,) * bool(signs)
