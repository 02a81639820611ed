"""Puts each node's points through the pipeline that judges a live node, and keeps the profiles."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from gpu_regime.collectors.dcgm.series import DcgmOwner
from gpu_regime.core.cluster import ClusterView, Workload, job_workload
from gpu_regime.core.engines import EngineSample, EngineTarget
from gpu_regime.core.profile.profiler import Profiler
from gpu_regime.core.profile.records import Profile
from gpu_regime.core.settings import Settings, paced
from gpu_regime.core.snapshot import Observation
from gpu_regime.fleet.prometheus.engine_series import EngineReaders, PodEngine, Target
from gpu_regime.fleet.prometheus.gpu_series import GpuSeries, NodeKey, NodeReading, read_node
from gpu_regime.fleet.prometheus.labels import PodKey
from gpu_regime.fleet.prometheus.pod_owners import PodOwners
from gpu_regime.fleet.report.records import WorkloadKey
from gpu_regime.fleet.report.unowned import add_parts


def pod_key(node: NodeKey, owner: DcgmOwner) -> PodKey | None:
    """None for a Slurm job, which counts before the pod that it runs in."""
    if owner.job or not owner.pod:
        return None
    return PodKey(node.cluster, owner.namespace or "", owner.pod)


class Nodes:
    def __init__(self, readers: EngineReaders, step_seconds: int, period_seconds: float) -> None:
        self.owners = PodOwners()
        self.joined_engines = False  # whether any engine's pod was found on a GPU
        self.points: Counter[WorkloadKey] = Counter()  # the times at which each was seen
        self._readers = readers
        self._settings = paced(Settings(), step_seconds)
        self._period_seconds = period_seconds
        self._nodes: dict[NodeKey, _Node] = {}
        self._finished: dict[str | None, Profile] = {}

    def add(
        self,
        times: range,
        nodes: Mapping[NodeKey, list[GpuSeries]],
        engines: Mapping[PodKey | None, list[Target]],
        is_counted: Callable[[str | None, str, int], bool] | None,
    ) -> set[int]:
        """Gives the places in `times` at which a GPU was seen.

        `is_counted` tells, for a cluster, a UUID and such a place, what to leave out.
        """
        places = set()
        for key in self._nodes.keys() - nodes.keys():
            self._finish(key)
        seen: set[tuple[WorkloadKey, int]] = set()
        for key, gpus in nodes.items():
            for place, at in enumerate(times):
                left = gpus
                if is_counted:
                    left = [g for g in gpus if not is_counted(key.cluster, g.gpu.uuid, place)]
                reading = read_node(left, place, at, times.step)
                node = self._nodes.get(key)
                # The pipeline would count a few missed points as seen.
                if node and (reading is None or node.at != at - times.step):
                    self._finish(key)
                if reading:
                    self._judge(key, reading, engines, place, times)
                    places.add(place)
                    seen.update((each, place) for each in self._nodes[key].workloads)
        self.points.update(workload for workload, _ in seen)
        return places

    def profiles(self) -> dict[str | None, Profile]:
        """By cluster."""
        for key in list(self._nodes):
            self._finish(key)
        return self._finished

    def _judge(
        self,
        key: NodeKey,
        reading: NodeReading,
        engines: Mapping[PodKey | None, list[Target]],
        place: int,
        times: range,
    ) -> None:
        if key not in self._nodes:
            self._nodes[key] = _Node(Profiler(period_seconds=self._period_seconds))
        node, at = self._nodes[key], times[place]
        if reading.owners != node.owners:
            node.owners = reading.owners
            node.cluster, node.pods = self._held(key, reading.owners)
            node.workloads = {
                WorkloadKey(key.cluster, each.namespace, each.name or each.pod)
                for each in node.cluster.workloads
            }
            node.engines = {pod: each for pod, each in node.engines.items() if pod in node.pods}
        targets: list[EngineTarget] = []
        samples: list[EngineSample] = []
        for pod, uuids in node.pods.items():
            if found := engines.get(pod) or engines.get(pod._replace(cluster=None)):
                if pod not in node.engines:
                    node.engines[pod] = PodEngine(f"{pod.namespace}/{pod.name}", self._readers)
                if taken := node.engines[pod].samples(found, place, at, times.step):
                    self.joined_engines = True
                    targets.append(EngineTarget(node.engines[pod].id, (), uuids))
                    samples += taken
        observation = Observation(
            at=at,
            wall_time=at - times.step / 2,
            nvml=reading.nvml,
            dcgm=reading.dcgm,
            engines=tuple(targets),
            engine_samples=tuple(samples),
            cluster=node.cluster,
        )
        node.profiler.add(observation, self._settings)
        node.at = at

    def _held(
        self, key: NodeKey, owners: Mapping[DcgmOwner, Sequence[str]]
    ) -> tuple[ClusterView, dict[PodKey, tuple[str, ...]]]:
        pods: dict[PodKey, tuple[str, ...]] = {}
        workloads = []
        for owner, uuids in owners.items():
            if pod := pod_key(key, owner):
                # Each container of a pod is an owner of its own.
                pods[pod] = tuple(dict.fromkeys((*pods.get(pod, ()), *uuids)))
            elif owner.job:
                workloads.append(job_workload(owner.job, tuple(uuids)))
        for pod, held in pods.items():
            workloads.append(Workload(pod.namespace, pod.name, held, *self.owners.name_of(pod)))
        return ClusterView(tuple(workloads)), pods

    def _finish(self, key: NodeKey) -> None:
        parts = self._nodes.pop(key).profiler.profile().parts
        add_parts(self._finished.setdefault(key.cluster, Profile()), parts.items(), key.name)


class _Node:
    def __init__(self, profiler: Profiler) -> None:
        self.profiler = profiler
        self.at: float | None = None
        self.owners: Mapping[DcgmOwner, Sequence[str]] = {}
        self.workloads: set[WorkloadKey] = set()
        self.cluster = ClusterView()
        self.pods: dict[PodKey, tuple[str, ...]] = {}  # with the GPUs of each
        self.engines: dict[PodKey, PodEngine] = {}
