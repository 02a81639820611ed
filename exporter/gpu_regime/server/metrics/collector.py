"""The node's metrics, collected afresh from a report so that no dead series can linger."""

import functools
from collections.abc import Iterator

from gpu_regime import __version__
from gpu_regime.clock_test import metrics as clock_test
from gpu_regime.core import device_metrics
from gpu_regime.core.advice.guidance import current_advice
from gpu_regime.core.metric_specs import Metric, Reading, Subject, by_label, of_gpu, of_node
from gpu_regime.core.ownership import owner_of
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.snapshot import GpuStatus
from gpu_regime.server.metrics import decode
from gpu_regime.server.metrics.exposition import Family, Labels, Series, bounded
from gpu_regime.server.node_report import NodeReport

# Building them is a fifth of the cost of a scrape. Eight GPUs have about 300.
_LABEL_SETS_KEPT = 1024


def _owner(gpu: GpuStatus) -> Reading:
    if gpu.gpu.mig_instances and not gpu.instance:
        return None
    owner = owner_of(gpu)
    return {(owner.namespace, owner.workload, owner.revision, owner.engine, owner.model): 1}


_REGIME = (
    of_gpu(
        "state",
        "1 for the regime that holds now: compute, memory, balanced, latency, idle or unknown.",
        lambda gpu: {(each,): each is gpu.verdict.regime for each in Regime if gpu.verdict},
        ("regime",),
    ),
    of_gpu(
        "state_seconds_total",
        "Time in each regime, without time under a clock lock or with the GPU not answering.",
        lambda gpu: by_label(gpu.state_seconds),
        ("regime",),
    ),
    of_gpu(
        "evidence_info",
        "What the label rests on: gpm, dcgm, nvml or none, at high or low confidence.",
        lambda gpu: {(it.source or "none", it.confidence): 1} if (it := gpu.verdict) else None,
        ("source", "confidence"),
    ),
    of_gpu(
        "advice_info",
        "The row of the advice table that applies now. For latency it names the likely cause.",
        lambda gpu: {(advice.id,): 1} if (advice := current_advice(gpu)) else None,
        ("advice",),
    ),
    of_gpu(
        "compute_active_ratio",
        "Activity of the busiest arithmetic pipe, over the same samples as the label.",
        lambda gpu: gpu.verdict.compute_ratio if gpu.verdict else None,
    ),
    of_gpu(
        "dram_active_ratio",
        "DRAM activity against the theoretical peak, over the same samples as the label.",
        lambda gpu: gpu.verdict.dram_ratio if gpu.verdict else None,
    ),
    of_gpu(
        "sm_active_ratio",
        "Share of SMs with work resident. It is near 1 for memory-bound work too.",
        lambda gpu: gpu.verdict.sm_active_ratio if gpu.verdict else None,
    ),
)
# These labels live here alone, so that other series survive a change of pod.
_WORKLOADS = (
    of_gpu(
        "workload_info",
        "Exactly one series for each GPU or MIG instance. A label is (shared) where users differ.",
        _owner,
        ("workload_namespace", "workload", "revision", "engine", "model"),
    ),
    of_gpu(
        "pod_info",
        "Each pod that holds the GPU or MIG instance.",
        lambda gpu: {(pod.namespace, pod.pod, pod.image): 1 for pod in gpu.workloads},
        ("workload_namespace", "workload_pod", "image"),
    ),
)
_EXPORTER: tuple[Metric[NodeReport], ...] = (
    of_node(
        "build_info",
        "The exporter's version, and whether its figures are live, demo (simulated) or replay.",
        lambda report: {(__version__, report.mode): 1},
        ("version", "mode"),
    ),
    of_node(
        "config_last_reload_successful",
        "0 while the config file is refused and older settings are in force.",
        lambda report: report.reload_successful,
    ),
    of_node(
        "config_last_reload_success_timestamp_seconds",
        "When the settings in force were loaded, at start or by a reload.",
        lambda report: report.reloaded_at,
    ),
    of_node(
        "tick_duration_seconds",
        "How long the latest tick took to read the sources and judge. Keep it under the interval.",
        lambda report: report.tick_seconds,
    ),
    of_node(
        "source_read_duration_seconds",
        "How long the latest read of each source took, failed or not. For engines, the slowest.",
        lambda report: by_label(report.read_seconds),
        ("source",),
    ),
    of_node(
        "source_up",
        "Whether each source in use (nvml, gpm, dcgm, kubelet, apiserver, slurm) answers. "
        "gpm is 0 while any GPU that has GPM fails to give it.",
        lambda report: {
            (source,): fault is None for source, fault in report.snapshot.source_faults.items()
        },
        ("source",),
    ),
    of_node(
        "engine_up",
        "Whether the engine's metrics can be read.",
        lambda report: {(engine.id,): engine.up for engine in report.snapshot.engines},
        ("engine_id",),
    ),
    of_node(
        "gpus_expected",
        "Physical GPUs that this node should have, to compare with gpu_up.",
        lambda report: report.snapshot.gpus_expected,
    ),
    of_node(
        "last_sample_timestamp_seconds",
        "When a GPU last answered.",
        lambda report: report.snapshot.last_sample_time,
    ),
    of_node(
        "nvml_released",
        "1 while the exporter has let go of the driver for a planned upgrade or MIG change.",
        lambda report: report.snapshot.driver_work is not None,
    ),
)
# By their headings in the reference.
GROUPS: dict[str, tuple[Metric[NodeReport], ...]] = {
    "Regime": _REGIME,
    "Decode and roofline": decode.METRICS,
    "Workloads": _WORKLOADS,
    "Device": device_metrics.METRICS,
    "Clock test": clock_test.METRICS,
    "Exporter": _EXPORTER,
}
CATALOGUE = [metric for group in GROUPS.values() for metric in group]


def families(report: NodeReport) -> Iterator[Family]:
    return (Family(each.name, each.help, [*_series(each, report)]) for each in CATALOGUE)


def _series(metric: Metric[NodeReport], report: NodeReport) -> Iterator[Series]:
    for subject, reading in metric.read(report):
        if isinstance(reading, dict):
            for values, value in reading.items():
                yield _labels(subject, metric.labels, values), value
        elif reading is not None:
            yield _labels(subject, (), ()), reading


@functools.lru_cache(_LABEL_SETS_KEPT)
def _labels(subject: Subject, names: tuple[str, ...], values: tuple[str | None, ...]) -> Labels:
    labels = dict(zip(names, values, strict=True))
    if subject:
        (uuid, instance), index = subject
        labels |= {"uuid": uuid, "gpu": None if index is None else str(index)}
        if instance is not None:
            labels["gpu_instance_id"] = str(instance)
    return bounded(labels)
