"""Finds out what a server holds, before any of it is read: which metrics, when, and how often."""

import math
from collections.abc import Collection
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from gpu_regime.core.errors import InputError
from gpu_regime.core.signals import SIGNAL_OF_DCGM_NAME
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.labels import CLUSTER_LABELS, duration

OWN_SIGN = "gpu_regime_workload_info"

# Time follows the number of points judged, so a larger fleet gets fewer for each GPU. Even the
# fewest leave a regime's share within 7 points, for one GPU that changes all the time.
_POINTS_IN_ALL = 330_000
_POINTS_PER_GPU = (200, 3000)
# Reading and judging an engine's point takes about as long as this many GPUs' points.
_GPUS_PER_ENGINE = 4
# Every GPU that can be judged has one of these. A MIG instance has no gpu_busy_ratio.
_SIGNS = (("gpu_busy_ratio", "memory_busy_ratio"), ("graphics", "sm_active", "dram", "tensor"))
_GPU_LABELS = ("UUID", "uuid", "gpu", "GPU_I_ID", "gpu_instance_id", *CLUSTER_LABELS)
_EVEN_OVER = 100  # points
_BUCKETS = 48
_SCRAPE_WINDOWS_SECONDS = (150, 1200, 9000)
_USUAL_SCRAPE_SECONDS = 30.0
# Intervals within this factor count as one, the longest of them.
_ALIKE_INTERVALS = 1.5


class QueryPlan(NamedTuple):
    names: frozenset[str]  # every metric that the server holds
    times: range  # at which to take a point; each stands for the step that ends there
    gpus: int  # the most at any one time
    scrape_seconds: tuple[float, ...]  # each interval that is in use, the shortest first


async def survey(
    client: Client,
    start: float,
    end: float,
    engine_signs: Collection[str],
    step: float | None = None,
) -> QueryPlan:
    """Raises InputError if there is nothing to read."""
    names = await client.names(start, end)
    signs = _signs(names)
    # Some servers list only recent names, whatever the range.
    if not signs and not (signs := _signs(names := await client.names())):
        raise InputError(
            f"{client.server.url} has no GPU series: no utilisation or profiling field of "
            "dcgm-exporter (DCGM_FI_*), and no gpu_regime_*. Check that it is the server, and the "
            "tenant, that scrapes dcgm-exporter. `gpu-regime report --demo` needs no server."
        )
    seen = await _gpus_over_time(client, signs, start, end)
    # The step is chosen for the time that has data, which may be a small part of the range.
    while seen.counts and seen.seconds > 1 and seen.end - seen.start < seen.seconds * _BUCKETS / 2:
        closer = await _gpus_over_time(client, signs, seen.start, seen.end)
        if not closer.counts or closer.seconds >= seen.seconds:
            break
        seen = closer
    # The first and the last bucket reach a little outside the range.
    if not seen.counts or seen.end < start or seen.start > end:
        selector = ",".join(client.server.matchers)
        raise InputError(
            f"{client.server.url} knows {signs[0]}, but has no sample of it in this range"
            + (f" that matches {{{selector}}}. Check --selector, or" if selector else ". Please")
            + " give a longer --since, or another --until."
        )
    intervals = await _scrape_seconds(client, signs, seen)
    gpus = int(max(seen.counts.values()))
    first, last = max(start, seen.start), min(end, seen.end)
    if step is None:
        engines = await _engines(client, names.intersection(engine_signs), seen)
        step = step_seconds(last - first, gpus, engines, intervals[0])
    step = min(step, end - start)
    return QueryPlan(frozenset(names), times_within(first, last, step), gpus, intervals)


def step_seconds(range_seconds: float, gpus: int, engines: int, scrape_seconds: float) -> int:
    fewest, most = _POINTS_PER_GPU
    points = _POINTS_IN_ALL / (gpus + _GPUS_PER_ENGINE * min(engines, gpus))
    wanted = range_seconds / min(max(points, fewest), most)
    if wanted <= scrape_seconds:
        return max(round(scrape_seconds), 1)
    return unround_step(wanted)


def unround_step(seconds: float) -> int:
    """A step a little longer, whose points fall evenly over the hour.

    Jobs, checkpoints and probes keep to round times, and a round step would always or never meet
    them. A step is the rounder, the sooner a few of it come near a whole number of hours.
    """

    def unevenness(step: int) -> float:
        return max(1 / (n * abs(math.remainder(n * step, 3600)) + 1) for n in range(1, _EVEN_OVER))

    least = math.ceil(seconds)
    return min(range(least, least + min(least // 16, 3600) + 1), key=unevenness)


def times_within(start: float, end: float, step_seconds: float) -> range:
    """Multiples of the step, and at least one."""
    step = max(round(step_seconds), 1)
    first = (math.floor(start / step) + 1) * step
    return range(first, max(math.floor(end), first) + 1, step)


class _Seen(NamedTuple):
    seconds: int  # of each bucket
    counts: dict[float, float]  # GPUs, by the end of each bucket that had any

    @property
    def start(self) -> float:
        return min(self.counts) - self.seconds

    @property
    def end(self) -> float:
        return max(self.counts)


def _signs(names: set[str]) -> list[str]:
    """The fewest metrics that show every GPU."""
    signs = [OWN_SIGN] if OWN_SIGN in names else []
    for choices in _SIGNS:
        for signal in choices:
            found = [n for n, s in SIGNAL_OF_DCGM_NAME.items() if s.name == signal and n in names]
            signs += found
            if found:
                break
    return signs


async def _gpus_over_time(client: Client, signs: list[str], start: float, end: float) -> _Seen:
    seconds = math.ceil((end - start) / _BUCKETS)
    times = times_within(start, end + seconds - 1, seconds)
    answers = await all_of(
        client.range(
            f"count(count by ({','.join(_GPU_LABELS)}) "
            f"(count_over_time({client.server.select(name)}[{duration(seconds)}])))",
            times,
        )
        for name in signs
    )
    counts: dict[float, float] = {}
    for at, gpus in (point for answer in answers for series in answer for point in series.points):
        counts[at] = max(gpus, counts.get(at, 0))
    return _Seen(seconds, counts)


async def _engines(client: Client, signs: Collection[str], seen: _Seen) -> int:
    """Roughly how many ran, in the middle of the range."""
    middle = sorted(seen.counts)[len(seen.counts) // 2]
    answers = await all_of(
        client.instant(f"count({client.server.select(name)})", middle) for name in signs
    )
    return int(sum(series.points[0][1] for answer in answers for series in answer))


async def _scrape_seconds(client: Client, signs: list[str], seen: _Seen) -> tuple[float, ...]:
    """The usual times between samples, early and late in the range."""
    ends = sorted(seen.counts)
    moments = {ends[0], ends[len(ends) // 2], ends[-min(len(ends), 2)]}
    gaps: list[float] = []
    for window in _SCRAPE_WINDOWS_SECONDS:
        answers = await all_of(
            client.instant(f"{client.server.select(name)}[{duration(window)}]", at)
            for name in signs
            for at in moments
        )
        found = [series.points for answer in answers for series in answer]
        gaps = sorted(
            median(later - earlier for (earlier, _), (later, _) in pairwise(points))
            for points in found
            if len(points) > 1
        )
        # A series with one sample in the window is new, or is scraped more rarely than the rest.
        if len(gaps) > 0.9 * len(found):
            break
    intervals: list[float] = []
    for gap in reversed(gaps[: len(gaps) - len(gaps) // 100]):
        if not intervals or max(gap, 1) * _ALIKE_INTERVALS < intervals[0]:
            intervals.insert(0, max(gap, 1))
    return tuple(intervals) or (_USUAL_SCRAPE_SECONDS,)
