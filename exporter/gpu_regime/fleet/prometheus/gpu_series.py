"""From dcgm-exporter's series over some time to what each node's GPUs read at each point."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpu_regime.collectors.dcgm.series import DcgmOwner, gpu_of, owner_of
from gpu_regime.core.gpus import DcgmSample, Gpu, GpuKey, MigInstance, NvmlReport
from gpu_regime.core.readings import counters_of, sample_of
from gpu_regime.core.settings import DcgmSettings
from gpu_regime.core.signals import SIGNAL_OF_DCGM_NAME, Signal
from gpu_regime.fleet.prometheus.labels import cluster_of
from gpu_regime.fleet.prometheus.store import StoredSeries

# No verdict rests on the first two. An energy meter would cover the whole step, whoever held the
# GPU in it, where power belongs to the point.
_UNUSED_SIGNALS = ("temperature_celsius", "memory_clock_mhz", "energy_joules")
_REFRESH_SECONDS = float(DcgmSettings().refresh)
_NODE_LABELS = ("node", "kubernetes_node", "instance")


class NodeKey(NamedTuple):
    cluster: str | None
    name: str | None


class NodeReading(NamedTuple):
    nvml: NvmlReport
    dcgm: tuple[DcgmSample, ...]
    owners: dict[DcgmOwner, list[str]]  # the UUIDs of the GPUs and MIG instances that each holds


class _Slot(Struct):
    """A whole GPU or a MIG instance."""

    instance: MigInstance | None
    series: list[tuple[Signal, list[float | None], DcgmOwner | None]]


class GpuSeries:
    """One physical GPU. Where replicas or pods repeat a series, one of the copies is read."""

    def __init__(self, gpu: Gpu, node: NodeKey) -> None:
        self.gpu = gpu
        self.node = node
        self.slots: dict[int | None, _Slot] = {}

    def owners(self) -> set[DcgmOwner]:
        return {owner for slot in self.slots.values() for _, _, owner in slot.series if owner}


def dcgm_names(names: Collection[str]) -> list[str]:
    wanted = (n for n, signal in SIGNAL_OF_DCGM_NAME.items() if signal.name not in _UNUSED_SIGNALS)
    return [name for name in wanted if name in names]


def by_node(answers: Mapping[str, list[StoredSeries]]) -> dict[NodeKey, list[GpuSeries]]:
    gpus: dict[tuple[str | None, str], GpuSeries] = {}
    exporters = {
        _scraped_from(labels)
        for answer in answers.values()
        for labels, _ in answer
        if labels.get("exported_pod")
    }
    for name, answer in answers.items():
        signal = SIGNAL_OF_DCGM_NAME[name]
        for labels, values in answer:
            if (seen := gpu_of(labels)) is None:
                continue
            cluster = cluster_of(labels)
            node = seen.node or next(filter(None, map(labels.get, _NODE_LABELS)), None)
            uuid = seen.uuid or f"{node}/{seen.number}"
            if (cluster, uuid) not in gpus:
                gpu = Gpu(uuid, seen.number or 0, seen.name, node=node)
                gpus[cluster, uuid] = GpuSeries(gpu, NodeKey(cluster, node))
            slots = gpus[cluster, uuid].slots
            if seen.instance not in slots:
                slots[seen.instance] = _Slot(_instance(uuid, seen.instance, seen.mig_profile), [])
            owner, series = owner_of(labels), slots[seen.instance].series
            # The exporter's own pod holds no GPU, whatever it is called.
            if not labels.get("exported_pod") and _scraped_from(labels) in exporters:
                owner = owner if owner and owner.job else None
            # On a shared GPU, the series with no pod describes the whole of it.
            series.insert(len(series) if owner else 0, (signal, values, owner))
    nodes: dict[NodeKey, list[GpuSeries]] = {}
    for _, each in sorted(gpus.items(), key=lambda item: item[0][1]):
        nodes.setdefault(each.node, []).append(each)
    return nodes


def read_node(gpus: Iterable[GpuSeries], place: int, at: float, step: float) -> NodeReading | None:
    """None if no GPU of the node was seen at this point."""
    present, samples, dcgm = [], [], []
    owners: dict[DcgmOwner, list[str]] = {}
    for each in gpus:
        gpu = each.gpu
        read = [(slot, *_read(slot, place)) for slot in each.slots.values()]
        read = [found for found in read if found[1]]
        if not read:
            continue
        instances = [slot.instance for slot, _, _ in read if slot.instance]
        if instances:
            # Every instance repeats the figures of the whole GPU, such as its power.
            whole = {name: value for _, values, _ in read for name, value in values.items()}
            samples.append(sample_of(gpu.uuid, whole))
            instances.sort(key=lambda instance: instance.gpu_instance_id)
            gpu = replace(gpu, mig_enabled=True, mig_instances=tuple(instances))
            read = [found for found in read if found[0].instance]
        else:
            samples.append(sample_of(gpu.uuid, read[0][1]))
        present.append(gpu)
        for slot, values, holders in read:
            instance = slot.instance
            if counters := counters_of(values):
                key = GpuKey(gpu.uuid, instance.gpu_instance_id if instance else None)
                dcgm.append(DcgmSample(key, counters, min(step, _REFRESH_SECONDS), at))
            for owner in holders:
                owners.setdefault(owner, []).append(instance.uuids[0] if instance else gpu.uuid)
    if not present:
        return None
    return NodeReading(NvmlReport(tuple(present), tuple(samples)), tuple(dcgm), owners)


def _scraped_from(labels: Mapping[str, str]) -> tuple[str | None, ...]:
    """Where the owner's labels were renamed, these are the exporter's own."""
    return labels.get("job"), labels.get("namespace"), labels.get("container")


def _read(slot: _Slot, place: int) -> tuple[dict[str, float], list[DcgmOwner]]:
    values: dict[str, float] = {}
    owners: list[DcgmOwner] = []
    for signal, column, owner in slot.series:
        raw = column[place]
        if raw is None:
            continue
        if owner and owner not in owners:
            owners.append(owner)
        if (
            signal.name not in values
            and (value := signal.valid(raw * signal.dcgm_scale)) is not None
        ):
            values[signal.name] = value
    return values, owners


def _instance(uuid: str, number: int | None, profile: str | None) -> MigInstance | None:
    """dcgm-exporter does not give an instance's own UUID, by which owners name it."""
    return None if number is None else MigInstance(number, profile, (f"MIG-{uuid}/{number}",))
