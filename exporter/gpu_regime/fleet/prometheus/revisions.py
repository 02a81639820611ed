"""Finds a workload's revisions in the exporter's own metrics, and reads each as a profile."""

import math
from collections import defaultdict
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from gpu_regime.core.errors import InputError
from gpu_regime.core.profile.records import Part, Profile, ProfileKey
from gpu_regime.fleet.compare.records import Side
from gpu_regime.fleet.compare.wording import listed, quoted
from gpu_regime.fleet.compare.workloads import check_revision, workload_among, workload_name
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.labels import CLUSTER_LABELS, duration
from gpu_regime.fleet.prometheus.own_sums import DECODE_COUNTERS, Entry, sums_from
from gpu_regime.fleet.prometheus.server import matcher
from gpu_regime.fleet.prometheus.survey import OWN_SIGN, times_within

# The pager, too, takes a server that is slow for this long to be starting.
WARM_UP_SECONDS = 300.0

_PHYSICAL_GPU = ",".join((*CLUSTER_LABELS, "instance", "uuid"))
_GPU = f"{_PHYSICAL_GPU},gpu_instance_id"
_SEARCH_POINTS = 500
_MOST_PERIODS = 720
_USUAL_SCRAPE_SECONDS = 30.0
_SCRAPE_WINDOW_SECONDS = 300
# Each metric, after gpu_regime_, with its own label.
_COUNTERS = {
    "state_seconds_total": "regime",
    "energy_joules_total": "",
    "engine_generated_tokens_total": "",
    **dict.fromkeys(sorted(DECODE_COUNTERS), "batch"),
}


class Revision(NamedTuple):
    owner: ProfileKey
    start: float
    end: float
    is_new: bool  # it began within the range that was searched

    @property
    def name(self) -> str:
        return self.owner.revision or ""

    def skips_warm_up(self, longest_seconds: float | None) -> bool:
        seconds = self.end - self.start
        return self.is_new and 2 * WARM_UP_SECONDS <= seconds <= (longest_seconds or math.inf)


async def find_revisions(
    client: Client, workload: str, wanted: tuple[str, str] | None, start: float, end: float
) -> list[Revision]:
    """The two that are wanted, or else the two that appeared last. Raises InputError."""
    namespace, _, name = workload.partition("/")
    owner = ProfileKey(namespace, name) if name else ProfileKey(None, workload)
    if not (spans := await _spans(client, owner, start, end)):
        owner = await _workload(client, workload, start, end)
        spans = await _spans(client, owner, start, end)
    place = f"in this time range, {quoted(workload_name(owner))}"
    names = sorted((each for each in spans if each), key=spans.__getitem__)
    for each in wanted or ():
        check_revision(each, names, place)
    if not wanted and len(names) < 2:
        raise InputError(
            f"{place} has too few revisions to compare. It has: {listed(names)}. "
            "Give a longer --since, or compare two recordings"
        )

    async def closer(name: str) -> Revision:
        own, span = owner._replace(revision=name), spans[name]
        seconds = math.inf
        while span[1] - span[0] < seconds / 2:
            seconds = span[1] - span[0]
            span = (await _spans(client, own, *span)).get(name, span)
        return Revision(own, *span, is_new=span[0] > start)

    if wanted:
        return await all_of(map(closer, wanted))
    # The first search cannot order revisions that began within one of its steps.
    newest = [name for name in names if spans[name][0] >= spans[names[-2]][0]]
    return sorted(await all_of(map(closer, newest)), key=lambda each: (each.start, each.end))[-2:]


def _info(client: Client, owner: ProfileKey) -> str:
    labels = {"workload_namespace": owner.namespace or "", "workload": owner.workload or ""}
    labels |= {"revision": owner.revision} if owner.revision else {}
    return client.server.select(OWN_SIGN, *(matcher(*each) for each in labels.items()))


async def _spans(
    client: Client, owner: ProfileKey, start: float, end: float
) -> dict[str, tuple[float, float]]:
    """By revision: a time before its first sample, and one after its last."""
    step = max(math.ceil((end - start) / _SEARCH_POINTS), 1)
    query = f"count by (revision) (count_over_time({_info(client, owner)}[{step}s]))"
    return {
        labels.get("revision", ""): (max(points[0][0] - step, start), min(points[-1][0], end))
        for labels, points in await client.range(query, times_within(start, end + step - 1, step))
        if points
    }


async def _workload(client: Client, wanted: str, start: float, end: float) -> ProfileKey:
    step = max(math.ceil((end - start) / _SEARCH_POINTS), 1)
    seen = f"count_over_time({client.server.select(OWN_SIGN)}[{step}s])"
    query = f"count by (workload_namespace, workload) ({seen})"
    owners = [
        ProfileKey(labels.get("workload_namespace"), labels["workload"])
        for labels, _ in await client.range(query, times_within(start, end + step - 1, step))
        if labels.get("workload")
    ]
    if not owners:
        raise InputError(
            f"{client.server.url} has no workload in {OWN_SIGN} in this time range. Check that it "
            "scrapes gpu-regime, and check --selector and --since"
        )
    by_name = {workload_name(each): each for each in owners}
    return by_name[workload_among(wanted, by_name, f"in this time range, {client.server.url}")]


async def read(client: Client, revision: Revision, longest_seconds: float | None) -> Side:
    """Its last `longest_seconds`, summed over its GPUs by the server, however many they are."""
    start = max(revision.start, revision.end - (longest_seconds or math.inf))
    start += WARM_UP_SECONDS * revision.skips_warm_up(longest_seconds)
    scrape = await _scrape_seconds(client, revision)
    step = max(round(scrape), math.ceil((revision.end - start) / _MOST_PERIODS), 1)
    # A rate needs two samples, also when a scrape is late.
    window = duration(step + math.ceil(1.5 * scrape))
    queries = _queries(client, revision.owner, window, step)
    times = times_within(start, revision.end, step)
    answers = await all_of(client.range(query, times) for query in queries.values())
    entries: dict[Part, dict[Entry, float]] = defaultdict(dict)
    for (metric, label), answer in zip(queries, answers, strict=True):
        for labels, points in answer:
            owner = revision.owner._replace(model=labels.get("model"), gpu_model=labels.get("name"))
            entry = (metric, labels.get(label, "")) if label else (metric,)
            entry = ("joules",) if metric == "energy_joules_total" else entry
            for at, value in points:
                if 0 < value < math.inf:
                    entries[Part(owner, None, at)][entry] = value
    parts = {part: sums_from(each) for part, each in entries.items()}
    return Side(revision.name, Profile(parts), step)


async def _scrape_seconds(client: Client, revision: Revision) -> float:
    query = f"{_info(client, revision.owner)}[{_SCRAPE_WINDOW_SECONDS}s]"
    found = await client.instant(query, revision.end)
    gaps = [b - a for series in found for (a, _), (b, _) in pairwise(series.points)]
    return median(gaps) if gaps else _USUAL_SCRAPE_SECONDS


def _queries(
    client: Client, owner: ProfileKey, window: str, step: int
) -> dict[tuple[str, str], str]:
    """By metric and label. `max` takes one of the copies that Prometheus replicas make."""

    def seen(selector: str, labels: str) -> str:
        return f"group by ({labels}) (count_over_time({selector}[{window}]))"

    def of(metric: str) -> str:
        return client.server.select(f"gpu_regime_{metric}")

    # A GPU that changed hands within the window would make each revision look like the other.
    holders = seen(client.server.select(OWN_SIGN), f"{_GPU},workload,revision,model")
    own = seen(_info(client, owner), f"{_GPU},model")
    alone = f"({own} and on ({_GPU}) count by ({_GPU}) ({holders}) == 1)"
    names = f"topk by ({_PHYSICAL_GPU}) (1, {seen(of('gpu_info'), f'{_PHYSICAL_GPU},name')})"
    named = f"{alone} * on ({_PHYSICAL_GPU}) group_left (name) {names}"
    gpus = f"({named} or {alone} unless on ({_PHYSICAL_GPU}) {names})"

    def summed(per_gpu: str, label: str) -> str:
        own_label = f",{label}" if label else ""
        joined = f"max by ({_GPU}{own_label}) ({per_gpu}) * on ({_GPU}) group_left (model,name)"
        return f"sum by (model,name{own_label}) ({joined} {gpus})"

    return {
        **{
            (metric, label): summed(f"rate({of(metric)}[{window}]) * {step}", label)
            for metric, label in _COUNTERS.items()
        },
        ("advice_info", "advice"): summed(
            f"count_over_time({of('advice_info')}[{window}])", "advice"
        ),
    }
