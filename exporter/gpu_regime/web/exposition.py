"""The /metrics page, built afresh from a report so that no dead series can linger."""

from collections.abc import Iterator

from prometheus_client import Metric as Family
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from gpu_regime.records.report import Report
from gpu_regime.web.metrics import clock_test, decode, device, node, regime, workloads

CATALOGUE = (
    *regime.METRICS,
    *decode.METRICS,
    *workloads.METRICS,
    *device.METRICS,
    *clock_test.METRICS,
    *node.METRICS,
)
# Finer than any source, and short enough for a person to read the page.
_DECIMALS = 6


def render(report: Report, accept: str = "") -> tuple[bytes, str]:
    """The page and its content type, in the format that the Accept header asks for."""
    encode, content_type = choose_encoder(accept)
    return encode(_Collector(report)), content_type


class _Collector(Collector):
    def __init__(self, report: Report) -> None:
        self._report = report

    def collect(self) -> Iterator[Family]:
        for metric in CATALOGUE:
            if series := metric.series(self._report):
                stem = metric.name.removesuffix("_total")
                family = Family(stem, metric.help, "gauge" if stem == metric.name else "counter")
                family.samples = [
                    Sample(metric.name, labels, round(value, _DECIMALS)) for labels, value in series
                ]
                yield family
