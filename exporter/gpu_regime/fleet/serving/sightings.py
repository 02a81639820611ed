"""When each revision of each workload served. It costs far less than reading their load."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from gpu_regime.collectors.pod_names import WorkloadName
from gpu_regime.fleet.curve.load import Column, WorkloadKey
from gpu_regime.fleet.prometheus.client import Client
from gpu_regime.fleet.prometheus.labels import cluster_of, pod_of
from gpu_regime.fleet.prometheus.matrix import Labels
from gpu_regime.fleet.prometheus.pod_owners import PodOwners
from gpu_regime.fleet.prometheus.target import TimeRange
from gpu_regime.fleet.serving.engine_series import ENGINES, scheduler_of
from gpu_regime.fleet.serving.own_series import OWNERS
from gpu_regime.fleet.serving.reader import WINDOW_SECONDS, history_times, windows_of
from gpu_regime.fleet.serving.replicas import guessed_name

# Labels that differ between the replicas of one cluster, by a word in their names.
_OF_A_REPLICA = re.compile(
    "instance|job|pod|node|host|zone|namespace|container|service|endpoint|model|engine|rank"
    "|revision|version|replica|shard"
)
# A cluster's label is on the targets of all its jobs, but for a few that the store scrapes itself.
_LACKING_SHARE = 0.1


class Sighting(NamedTuple):
    key: WorkloadKey  # without a model or a GPU model
    revision: str | None
    labels: Labels  # of the engine's series or of the daemon's
    by_daemon: bool
    ends: Column  # of the stretches in which it had a sample
    step: int  # their length in seconds
    scrape_seconds: float


async def sightings(client: Client, within: TimeRange, owners: PodOwners) -> list[Sighting]:
    """The stretches leave no time out, so that a short canary of days ago is found too."""
    found = []
    for times in history_times(*within):
        # The next range begins with shorter steps, and may do so before this one's next step.
        ends = range(times.start, times.stop + times.step - WINDOW_SECONDS, times.step)
        windows = await windows_of(client, ends, ends.step)
        rows = []
        for source, engine in ENGINES.items():
            table = await windows.read(engine["running"]._replace(over="count_over_time"))
            await owners.look_up(client, filter(None, map(pod_of, table.labels)), *within)
            for labels, samples in zip(*table, strict=True):
                key = scheduler_of(labels, source)
                name = guessed_name(key, key.place, owners.name_of)
                rows.append((labels, key.place.namespace, *name, False, samples))
        if windows.held.issuperset(OWNERS.names):
            owned = client.select(*OWNERS.names, 'workload!=""') + f"[{ends.step}s]"
            query = f"max without (gpu,uuid,gpu_instance_id) (count_over_time({owned}))"
            for labels, samples in zip(*await client.table(query, ends), strict=True):
                name = WorkloadName(labels["workload"], labels.get("revision"))
                rows.append((labels, labels.get("workload_namespace"), *name, True, samples))
        for labels, namespace, workload, revision, by_daemon, samples in rows:
            if len(seen := np.array(ends, dtype=np.float64)[samples > 0]):
                owner = WorkloadKey(cluster_of(labels), namespace, workload, None, None), revision
                when = seen, ends.step, ends.step / np.nanmax(samples)
                found.append(Sighting(*owner, labels, by_daemon, *when))
    return found


async def unlisted_cluster_labels(client: Client, seen: list[Sighting]) -> dict[str, bool]:
    """Those that may tell a workload's clusters apart, and whether `up` shows that they do."""
    replicas: dict[tuple[str, bool], dict[str, set[object]]] = defaultdict(lambda: defaultdict(set))
    for each in seen:
        for name, value in each.labels.items():
            replicas[name, each.by_daemon][value].add((each.labels.get("instance"), each.revision))
    found, jobs = {}, {each.labels.get("job") for each in seen}
    for (name, _), by_value in replicas.items():
        # Where a label tells copies or ranks apart, one of its values has every replica.
        is_shared = set().union(*by_value.values()) in by_value.values()
        if is_shared or _OF_A_REPLICA.search(name.lower()):
            continue
        query = f"count by (job, {name}) ({client.select_for_any_owner('up')})"
        targets = await client.instant(query, max(each.ends[-1] - each.step for each in seen))
        others = [(labels, n) for labels, [(_, n)] in targets if labels.get("job") not in jobs]
        lacking = sum(n for labels, n in others if name not in labels)
        if lacking <= _LACKING_SHARE * sum(n for _, n in others):
            found[name] = bool(others)
    return found
