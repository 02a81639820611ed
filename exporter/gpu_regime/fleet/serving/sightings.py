"""When each revision of each workload served. It costs far less than reading their load."""

from typing import NamedTuple

import numpy as np

from gpu_regime.collectors.pod_names import WorkloadName
from gpu_regime.fleet.curve.load import Column, WorkloadKey
from gpu_regime.fleet.prometheus.client import Client
from gpu_regime.fleet.prometheus.labels import CLUSTER_LABELS, cluster_of, pod_of
from gpu_regime.fleet.prometheus.pod_owners import PodOwners
from gpu_regime.fleet.prometheus.target import TimeRange
from gpu_regime.fleet.serving.engine_series import ENGINES, scheduler_of
from gpu_regime.fleet.serving.own_series import OWNERS
from gpu_regime.fleet.serving.reader import WINDOW_SECONDS, history_times, windows_of
from gpu_regime.fleet.serving.replicas import guessed_name

_OWNER_LABELS = ",".join(
    (*CLUSTER_LABELS, "instance", "workload_namespace", "workload", "revision")
)


class Sighting(NamedTuple):
    key: WorkloadKey  # without a model or a GPU model
    revision: str | None
    instance: str | None  # the address of the engine or of the daemon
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
            owned = client.select(*OWNERS.names, 'workload!=""')
            query = f"max by ({_OWNER_LABELS}) (count_over_time({owned}[{ends.step}s]))"
            for labels, samples in zip(*await client.table(query, ends), strict=True):
                name = WorkloadName(labels["workload"], labels.get("revision"))
                rows.append((labels, labels.get("workload_namespace"), *name, True, samples))
        for labels, namespace, workload, revision, by_daemon, samples in rows:
            if len(seen := np.array(ends, dtype=np.float64)[samples > 0]):
                owner = WorkloadKey(cluster_of(labels), namespace, workload, None, None), revision
                when = seen, ends.step, ends.step / np.nanmax(samples)
                found.append(Sighting(*owner, labels.get("instance"), by_daemon, *when))
    return found
