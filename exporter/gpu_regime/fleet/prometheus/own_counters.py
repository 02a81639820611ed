"""Where the exporter already runs, its counters hold the sums, and no point needs judging."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from gpu_regime.core.profile.profiler import mig_share
from gpu_regime.core.profile.records import Part, ProfileKey, Sums
from gpu_regime.core.regime.records import Regime
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.labels import CLUSTER_LABELS, cluster_of, duration
from gpu_regime.fleet.prometheus.own_sums import DECODE_COUNTERS, Entry, sums_from
from gpu_regime.fleet.prometheus.store import StoredSeries, columns
from gpu_regime.fleet.prometheus.survey import QueryPlan

_GPU = ",".join((*CLUSTER_LABELS, "uuid", "gpu_instance_id"))
_OWNER_LABELS = ("workload_namespace", "workload", "revision", "model", "engine")
# Each metric, after gpu_regime_, with its own labels.
_COUNTERS = {
    "state_seconds_total": ("regime",),
    "energy_joules_total": (),
    "engine_generated_tokens_total": (),
    **dict.fromkeys(DECODE_COUNTERS, ("batch",)),
}
_INFO = {
    "workload_info": (*_OWNER_LABELS, "node"),
    "gpu_info": ("name",),
    "mig_info": ("profile",),
    "advice_info": ("advice",),
    "evidence_info": ("source", "confidence"),
}
_SHARES = ("advice_info", "evidence_info")
# A rate needs several samples in its window.
_LEAST_SCRAPES = 4
_BUSY_READINGS_IN_A_STEP = 4

_GpuKey: TypeAlias = tuple[str | None, str, str]  # cluster, UUID, and MIG instance or ""
_Gpu: TypeAlias = dict[str, list[StoredSeries]]  # by metric


class Counted(NamedTuple):
    gpus: dict[_GpuKey, _Gpu]
    places: dict[tuple[str | None, str], set[int]]  # at which each physical GPU was counted

    def covers(self, cluster: str | None, uuid: str, place: int) -> bool:
        return place in self.places.get((cluster, uuid), ())


class OwnCounters:
    def __init__(self, client: Client, plan: QueryPlan, period_seconds: float) -> None:
        self._client = client
        self._period_seconds = period_seconds
        self._queries = _queries(client, plan)
        self._entries: dict[tuple[str | None, str | None, Part], Counter[Entry]]
        self._entries = defaultdict(Counter)

    async def fetch(self, times: range) -> Counted:
        async def answer(query: str) -> list[StoredSeries]:
            return columns(await self._client.range(query, times), times)

        counted = Counted({}, {})
        answers = await all_of(map(answer, self._queries.values()))
        for metric, found in zip(self._queries, answers, strict=True):
            for column in found:
                labels = column.labels
                key = (
                    cluster_of(labels),
                    labels.get("uuid", ""),
                    labels.get("gpu_instance_id", ""),
                )
                counted.gpus.setdefault(key, {}).setdefault(metric, []).append(column)
                if metric == "state_seconds_total":
                    places = counted.places.setdefault(key[:2], set())
                    places.update(place for place, value in enumerate(column.values) if value)
        return counted

    def add(self, counted: Counted, times: range) -> set[int]:
        """Gives the places in `times` at which a GPU was counted."""
        instances = Counter(key[:2] for key in counted.gpus if key[2])
        for (cluster, uuid, instance), gpu in counted.gpus.items():
            parent = counted.gpus.get((cluster, uuid, ""), {})
            name, share = _label(parent, "gpu_info", "name"), 1.0
            if instance:
                share = mig_share(
                    name, _label(gpu, "mig_info", "profile"), instances[cluster, uuid]
                )
            series = _series(gpu, parent)
            node = _label(gpu, "workload_info", "node")
            for place, at in enumerate(times):
                found = {entry: value for entry, values in series if (value := values[place])}
                period = (at - times.step / 2) // self._period_seconds * self._period_seconds
                for owner, entries in _by_owner(found, gpu.get("workload_info", []), place):
                    part = Part(owner._replace(gpu_model=name), None, period, share)
                    # Only a GPU with no owner needs its node, and without it there are fewer parts.
                    self._entries[cluster, None if owner.workload else node, part].update(entries)
        return set().union(*counted.places.values())

    def parts(self) -> Iterator[tuple[str | None, str | None, list[tuple[Part, Sums]]]]:
        """With the cluster and the node."""
        for (cluster, node, part), entries in self._entries.items():
            if (sums := sums_from(entries)).labels:
                yield cluster, node, [(part, sums)]


def _queries(client: Client, plan: QueryPlan) -> dict[str, str]:
    """`max` takes one of the copies that replicas make."""
    step = plan.times.step
    seconds = max(step, _LEAST_SCRAPES * plan.scrape_seconds[-1])
    window = duration(seconds)

    def of(metric: str, *matchers: str) -> str:
        return client.server.select(f"gpu_regime_{metric}", *matchers)

    def most(query: str, labels: tuple[str, ...] = ()) -> str:
        return f"max by ({','.join((_GPU, *labels))}) ({query})"

    queries = {
        **{
            metric: most(f"rate({of(metric)}[{window}]) * {step}", labels) + " > 0"
            for metric, labels in _COUNTERS.items()
        },
        **{
            metric: most(f"count_over_time({of(metric)}[{window}])", labels)
            for metric, labels in _INFO.items()
        },
        # The first release has no energy counter.
        "power_watts": most(f"avg_over_time({of('power_watts')}[{window}]) * {step}"),
    }
    gaps = of("advice_info", 'advice="latency_gaps"')
    resolution = duration(max(seconds // _BUSY_READINGS_IN_A_STEP, 1))
    queries["nvml_gpu_busy_ratio"] = most(
        f"avg_over_time(((1 - {of('nvml_gpu_busy_ratio')}) and on ({_GPU}) {gaps})"
        f"[{window}:{resolution}])"
    )
    return {name: query for name, query in queries.items() if f"gpu_regime_{name}" in plan.names}


def _label(gpu: _Gpu, metric: str, label: str) -> str | None:
    return next((column.labels.get(label) for column in gpu.get(metric, ())), None)


def _series(gpu: _Gpu, parent: _Gpu) -> list[tuple[Entry, list[float | None]]]:
    """Energy is the physical GPU's, so a MIG instance takes it from its parent."""
    energy = parent.get("energy_joules_total") or parent.get("power_watts", [])
    series: list[tuple[Entry, list[float | None]]] = [(("joules",), each.values) for each in energy]
    series += [(("no_kernel",), each.values) for each in gpu.get("nvml_gpu_busy_ratio", ())]
    for metric, names in (*_COUNTERS.items(), *((name, _INFO[name]) for name in _SHARES)):
        if metric != "energy_joules_total":
            for labels, values in gpu.get(metric, ()):
                series.append(((metric, *(labels.get(name, "") for name in names)), values))
    return series


def _by_owner(
    found: dict[Entry, float], owners: list[StoredSeries], place: int
) -> Iterator[tuple[ProfileKey, Mapping[Entry, float]]]:
    """Divides one step of one GPU between those that held it, by the time that each did."""
    states = {entry: value for entry, value in found.items() if entry[0] == "state_seconds_total"}
    if not states:
        return
    if ratio := found.pop(("no_kernel",), None):
        latency = found.get(("state_seconds_total", Regime.LATENCY), 0.0)
        found |= {("no_kernel",): ratio * latency, ("no_kernel_known",): latency}
    samples: Counter[ProfileKey] = Counter()
    for labels, values in owners:
        if count := values[place]:
            namespace, workload, revision, model, engine = map(labels.get, _OWNER_LABELS)
            samples[ProfileKey(namespace, workload, revision, model, engine=engine)] += int(count)
    if len(samples) <= 1:
        yield next(iter(samples), ProfileKey()), found
        return
    # While nobody held the GPU, it was idle.
    idle = ("state_seconds_total", Regime.IDLE)
    held = {owner: count for owner, count in samples.items() if owner.workload} or samples
    free_share = 1 - sum(held.values()) / samples.total()
    if free := min(found.get(idle, 0.0), free_share * sum(states.values())):
        found[idle] -= free
        yield ProfileKey(), {idle: free}
    # A step with a rollout in it would make each revision look like the other.
    mixed = {entry: value for entry, value in found.items() if entry[0] not in DECODE_COUNTERS}
    for owner, count in held.items():
        share = count / sum(held.values())
        yield owner, {entry: value * share for entry, value in mixed.items()}
