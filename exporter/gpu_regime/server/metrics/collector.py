"""The node's metrics, collected afresh from a report so that no dead series can linger."""

from collections.abc import Iterator

import prometheus_client

from gpu_regime.clock_test import metrics as clock_test
from gpu_regime.core.metric_specs import Metric, Subject
from gpu_regime.server.metrics import decode, device, exporter_health, regime, workload_info
from gpu_regime.server.metrics.exposition import Series, content_type_for, family, write
from gpu_regime.server.node_report import NodeReport

CATALOGUE: tuple[Metric[NodeReport], ...] = (
    *regime.METRICS,
    *decode.METRICS,
    *workload_info.METRICS,
    *device.METRICS,
    *clock_test.METRICS,
    *exporter_health.METRICS,
)


def families(report: NodeReport) -> list[prometheus_client.Metric]:
    return [family(each.name, each.help, _series(each, report)) for each in CATALOGUE]


def render(report: NodeReport, accept: str = "") -> tuple[bytes, str]:
    """The page without the process's own metrics, and its content type."""
    form = content_type_for(accept)
    return write(families(report), form), form


def _series(metric: Metric[NodeReport], report: NodeReport) -> Iterator[Series]:
    for subject, reading in metric.read(report):
        if isinstance(reading, dict):
            labels = _labels(subject)
            for values, value in reading.items():
                yield labels | dict(zip(metric.labels, values, strict=True)), value
        elif reading is not None:
            yield _labels(subject), reading


def _labels(subject: Subject) -> dict[str, str | None]:
    if subject is None:
        return {}
    key, index = subject
    labels = {"uuid": key.uuid, "gpu": None if index is None else str(index)}
    if key.gpu_instance_id is not None:
        labels["gpu_instance_id"] = str(key.gpu_instance_id)
    return labels
