"""The simulated fleet in a server's place."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
from msgspec.structs import replace

from gpu_regime.demo.fleet import DCGM_NAMES, Fleet
from gpu_regime.demo.fleet_traffic import MINUTE_SECONDS, OUTPUT_TOKENS
from gpu_regime.demo.physics import GPU_NAME
from gpu_regime.fleet.curve.load import Load, Replica, WorkloadKey
from gpu_regime.fleet.history.reader import Progress, Reader, engine_times
from gpu_regime.fleet.history.records import History
from gpu_regime.fleet.history.survey import Plan
from gpu_regime.fleet.history.time_steps import Steps, usable_step
from gpu_regime.fleet.prometheus.labels import PodKey
from gpu_regime.fleet.prometheus.matrix import Floats, Table
from gpu_regime.fleet.prometheus.pod_owners import PodOwners
from gpu_regime.fleet.prometheus.target import TimeRange
from gpu_regime.fleet.serving.replicas import Workloads

_POINTS = 700
_GPUS = 48
_FACTORS = {"stddev": 0, "max": 1.01}


async def read_demo(fleet: Fleet, step_seconds: float | None, progress: Progress) -> History:
    """It is scraped once in each step, and its series take the same path as a server's."""
    span = TimeRange(int(fleet.start), max(int(fleet.end), int(fleet.start) + 1))
    step = usable_step(step_seconds or (span.end - span.start) / _POINTS, MINUTE_SECONDS / 2)
    steps = Steps(int(span.start), int(span.end), step)
    plan = Plan(set(DCGM_NAMES), steps, _GPUS * fleet.copies, (min(step, MINUTE_SECONDS / 2),))
    replicas = demo_replicas(fleet, engine_times(steps)[0])
    reader = Reader(DemoStore(fleet), plan)
    history = await reader.read("a simulated fleet", span, replicas, progress)
    return replace(history, simulated=True)


def demo_replicas(fleet: Fleet, times: Iterable[range]) -> Workloads:
    """What `read_replicas` would give for the windows that end at these times."""
    ends = np.array([at for each in times for at in each], dtype=np.float64)
    found: dict[WorkloadKey, dict[str, Replica]] = {}
    seen = set()
    for gpu, (pod, when, work, served) in fleet.uses(ends):
        if pod is None or served is None or (pod, work.regime) in seen:
            continue
        seen.add((pod, work.regime))
        server = served.server
        load = Load.of(
            ends,
            seconds=MINUTE_SECONDS,
            decoding=served.running,
            tokens_per_second=served.requests_per_second * OUTPUT_TOKENS,
            tokens_per_step=1,
            kv_usage_ratio=served.running * served.context_tokens / server.kv_tokens,
            dram_active_ratio=served.dram,
            **{x: getattr(served, x) for x in served._fields if x in Load.__struct_fields__},
        )[when]
        key = WorkloadKey(None, pod.namespace, pod.workload, server.model, GPU_NAME)
        replicas = found.setdefault(key, {})
        if before := replicas.get(pod.name):
            load = Load.joined([before.load, load])
        replicas[pod.name] = Replica(
            pod.name, load, pod.revision, pod.name, gpu.node, "vllm", server.gpus
        )
    return {key: list(each.values()) for key, each in found.items()}


class DemoStore:
    """Each step is about as it was at its end, throughout."""

    def __init__(self, fleet: Fleet) -> None:
        self.owners = PodOwners()
        self._fleet = fleet
        self._steps: Steps | None = None
        self._tables: dict[str, Table] = {}

    async def samples(self, name: str, steps: Steps) -> Table:
        labels, values = await self.over("last", name, steps)
        return Table(labels, 0 * values + steps.seconds / min(steps.step, MINUTE_SECONDS / 2))

    async def points(self, name: str, steps: Steps, _seconds: float, /) -> Table:
        return await self.over("last", name, steps)

    async def over(self, function: str, name: str, steps: Steps, *_matchers: str) -> Table:
        if steps != self._steps:
            series = list(self._fleet.dcgm_series(steps.edges[1:]))
            self._steps = steps
            for each in DCGM_NAMES:
                labels, values = zip(*(x[1:] for x in series if x[0] == each), strict=True)
                self._tables[each] = Table(list(labels), np.array(values))
        table = self._tables[name]
        return table._replace(values=table.values * _FACTORS.get(function, 1))

    async def lived(self, _pods: Collection[PodKey], _steps: Steps, /) -> Mapping[PodKey, Floats]:
        return {}
