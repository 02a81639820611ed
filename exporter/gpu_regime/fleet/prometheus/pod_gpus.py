"""Which GPUs each pod held, and what they read, from dcgm-exporter's series."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from gpu_regime.collectors.dcgm.series import DcgmGpu, gpu_of, owner_of
from gpu_regime.core.gpus import THROTTLE_FAULTS
from gpu_regime.core.profile.profiler import mig_share
from gpu_regime.core.signals import SIGNAL_OF_DCGM_NAME, Unit
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.labels import PodKey, cluster_of, duration
from gpu_regime.fleet.prometheus.matrix import Floats

NODE_LABELS = ("node", "kubernetes_node", "instance")
# Every GPU that can be judged has a signal of one of these rows, and the first that the server
# holds stands for its row. A MIG instance has none of the first row.
_SIGNS = (("gpu_busy_ratio", "memory_busy_ratio"), ("graphics", "sm_active", "dram", "tensor"))
# dcgm-exporter may be scraped only once a minute.
_SHORTEST_WINDOW_SECONDS = 90


class PodGpus(NamedTuple):
    """The arrays have a value for each time that was asked for, and NaN where there is none."""

    node: str | None
    gpu_model: str | None
    gpus: Floats  # a MIG instance or a time slice is a part of one
    dram_active_ratio: Floats
    throttled_ratio: Floats  # the share of its GPUs that heat or a hardware fault slowed


def names_of(signal: str, held: Iterable[str]) -> list[str]:
    """DCGM's names for a signal, among those that the server holds."""
    return sorted(x for x in held if (of := SIGNAL_OF_DCGM_NAME.get(x)) and of.name == signal)


def signs_among(held: set[str]) -> list[str]:
    """The fewest of dcgm-exporter's metrics that show every GPU."""
    rows = ([names_of(signal, held) for signal in row] for row in _SIGNS)
    return [name for row in rows for name in next(filter(None, row), list[str]())]


def located(labels: Mapping[str, str]) -> DcgmGpu | None:
    """The GPU of a series, with its node's name and a UUID even where the labels lack them."""
    if (gpu := gpu_of(labels)) is None:
        return None
    node = gpu.node or next(filter(None, map(labels.get, NODE_LABELS)), None)
    return gpu._replace(node=node, uuid=gpu.uuid or f"{node}/{gpu.number}")


async def gpus_of_pods(
    client: Client, times: range, window_seconds: float
) -> dict[PodKey, PodGpus]:
    """Over the window that ends at each time. Empty where dcgm-exporter is not scraped."""
    held = await client.held(SIGNAL_OF_DCGM_NAME, times[0] - window_seconds, times[-1])
    window = duration(max(window_seconds, _SHORTEST_WINDOW_SECONDS))
    drams, masks = names_of("dram", held), names_of("throttle_mask", held)
    # The DRAM counter shows a MIG instance too, so only the whole GPUs' sign is needed beside it.
    signs = [x for x in signs_among(held) if not (drams and "_PROF_" in x)]
    queries = {
        **{name: f"count_over_time({client.select(name)}[{window}])" for name in signs},
        **{name: f"avg_over_time({client.select(name)}[{window}])" for name in drams},
        **{name: f"last_over_time({client.select(name)}[{window}])" for name in masks},
    }
    tables = await all_of(client.table(query, times) for query in queries.values())
    # For each GPU of each pod: whether it was there, its DRAM activity, and whether it was slowed.
    found: dict[tuple[PodKey, DcgmGpu], Floats] = {}
    for name, table in zip(queries, tables, strict=True):
        for labels, values in zip(*table, strict=True):
            gpu, owner = located(labels), owner_of(labels)
            if not (gpu and owner and owner.pod):
                continue
            key = (PodKey(cluster_of(labels), owner.namespace or "", owner.pod), gpu)
            if (rows := found.get(key)) is None:
                rows = found[key] = np.full((3, len(times)), np.nan)
            rows[0, ~np.isnan(values)] = 1
            if name in drams:
                rows[1] = np.fmax(rows[1], np.where(values <= Unit.RATIO.value, values, np.nan))
            elif name in masks:
                valid = values <= Unit.BITS.value
                rows[2, valid] = values[valid].astype(np.int64) & THROTTLE_FAULTS != 0
    return _by_pod(found)


def _by_pod(found: Mapping[tuple[PodKey, DcgmGpu], Floats]) -> dict[PodKey, PodGpus]:
    tenants: dict[tuple[str | None, DcgmGpu], Floats] = {}
    by_pod: dict[PodKey, dict[DcgmGpu, Floats]] = {}
    for (pod, gpu), rows in found.items():
        tenants[pod.cluster, gpu] = tenants.get((pod.cluster, gpu), 0) + np.nan_to_num(rows[0])
        by_pod.setdefault(pod, {})[gpu] = rows
    instances = Counter(gpu.uuid for _, gpu in tenants)
    pods = {}
    for pod, gpus in by_pod.items():
        figures = np.array(list(gpus.values()))
        for rows, gpu in zip(figures, gpus, strict=True):
            rows[0] /= np.maximum(tenants[pod.cluster, gpu], 1)
            if gpu.instance is not None:
                rows[0] *= mig_share(gpu.name, gpu.mig_profile, instances[gpu.uuid])
        known = (~np.isnan(figures)).sum(axis=0)
        sums = np.where(known > 0, np.nansum(figures, axis=0), np.nan)
        means, first = sums / np.maximum(known, 1), next(iter(gpus))
        pods[pod] = PodGpus(first.node, first.name, sums[0], means[1], means[2])
    return pods
