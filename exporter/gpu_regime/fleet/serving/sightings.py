"""When each revision of each workload served. It costs far less than reading their load."""

from typing import NamedTuple

import numpy as np

from gpu_regime.fleet.curve.load import Column, WorkloadKey
from gpu_regime.fleet.prometheus.client import Client
from gpu_regime.fleet.prometheus.labels import CLUSTER_LABELS, cluster_of, pod_of
from gpu_regime.fleet.prometheus.pod_owners import PodOwners
from gpu_regime.fleet.prometheus.target import TimeRange
from gpu_regime.fleet.serving.engine_formulas import ENGINES
from gpu_regime.fleet.serving.engine_series import scheduler_of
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


async def sightings(client: Client, within: TimeRange, owners: PodOwners) -> list[Sighting]:
    """The stretches leave no time out, so that a short canary of days ago is found too."""
    found = []
    for times in history_times(*within):
        # The next range begins with shorter steps, and may do so before this one's next step.
        ends = range(times.start, times.stop + times.step - WINDOW_SECONDS, times.step)
        windows = await windows_of(client, ends, ends.step)
        for source, engine in enumerate(ENGINES):
            table = await windows.read(engine.figures["running"]._replace(over="count_over_time"))
            await owners.look_up(client, filter(None, map(pod_of, table.labels)), *within)
            for labels, row in zip(*table, strict=True):
                scheduler = scheduler_of(labels, source)
                name, revision = guessed_name(scheduler, scheduler.place, owners.name_of)
                key = WorkloadKey(*scheduler.place[:2], name, None, None)
                seen = np.array(ends, dtype=np.float64)[row > 0]
                found.append(
                    Sighting(key, revision, labels.get("instance"), False, seen, ends.step)
                )
        if windows.has(OWNERS):
            owned = client.select(*OWNERS.names, 'workload!=""')
            query = f"group by ({_OWNER_LABELS}) (count_over_time({owned}[{ends.step}s]))"
            for labels, row in zip(*await client.table(query, ends), strict=True):
                names = labels.get("workload_namespace"), labels["workload"]
                key = WorkloadKey(cluster_of(labels), *names, None, None)
                seen = np.array(ends, dtype=np.float64)[row > 0]
                revision, instance = labels.get("revision"), labels.get("instance")
                found.append(Sighting(key, revision, instance, True, seen, ends.step))
    return [each for each in found if len(each.ends)]
