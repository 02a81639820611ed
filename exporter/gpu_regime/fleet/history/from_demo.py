"""The simulated fleet in a server's place."""

from collections.abc import Iterable
from functools import partial

import numpy as np
from msgspec.structs import replace

from gpu_regime.demo.fleet_traffic import MINUTE_SECONDS, OUTPUT_TOKENS
from gpu_regime.demo.physics import GPU_NAME
from gpu_regime.demo.simulated_fleet import DCGM_NAMES, Fleet
from gpu_regime.fleet.curve.load import Load, Replica, WorkloadKey, Workloads
from gpu_regime.fleet.history import gpu_figures
from gpu_regime.fleet.history.from_server import engine_times
from gpu_regime.fleet.history.gpu_figures import POWER, Readings, claim_of
from gpu_regime.fleet.history.holders import Claims, Clusters, settle
from gpu_regime.fleet.history.ledger import Ledger
from gpu_regime.fleet.history.points import Points
from gpu_regime.fleet.history.records import History, Progress
from gpu_regime.fleet.history.time_steps import Steps, usable_step
from gpu_regime.fleet.prometheus.matrix import Labels, Table
from gpu_regime.fleet.prometheus.pod_owners import PodOwners

_POINTS = 700
_STEPS_IN_A_PIECE = 1000
_SCRAPE_SECONDS = (30.0,)


def read_demo(fleet: Fleet, step_seconds: float | None, progress: Progress) -> History:
    """Each step is throughout as it was at its end. Its series are added up as a server's are."""
    start, end = int(fleet.start), max(int(fleet.end), int(fleet.start) + 1)
    step = usable_step(step_seconds or (end - start) / _POINTS, *_SCRAPE_SECONDS)
    whole = Steps(start, end, step)
    replicas = demo_replicas(fleet, engine_times(whole)[0])
    ledger, points = Ledger(whole, _SCRAPE_SECONDS, replicas), Points(replicas, PodOwners())
    for steps in whole.pieces(_STEPS_IN_A_PIECE):
        progress((steps.start - start) / (end - start))
        series = fleet.dcgm_series(steps.edges[1:].astype(float))
        tables = [(name, Table([Labels(labels)], row[None])) for name, labels, row in series]
        counts = [Table(x.labels, 0 * x.values + 1) for name, x in tables if name == DCGM_NAMES[0]]
        claims = Claims(counts, partial(claim_of, clusters=Clusters(())))
        present, never = claims.samples * steps.seconds, 0 * claims.samples
        holdings = settle(claims, present, present, steps, _SCRAPE_SECONDS)
        figures = gpu_figures.figures_of(claims, tables, never > 0)
        readings = Readings(holdings, figures, figures[POWER], never, never)
        gpu_figures.for_each_tenant(claims, figures)
        ledger.add(None, points.usage(readings))
    return replace(ledger.history("a simulated fleet", ledger.coverage()[0]), simulated=True)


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
