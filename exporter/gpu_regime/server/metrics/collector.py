"""The /metrics page, built afresh from a report so that no dead series can linger.

prometheus_client takes over 10 µs to write a series, nearly all of it on names and labels, which
seldom change. So we write our own metrics: once for each set of series, with blanks that a scrape
fills with the numbers. prometheus_client writes the process_* metrics and the end of the page.
"""

import functools
import hashlib
from typing import TypeAlias

from prometheus_client import CollectorRegistry, exposition
from prometheus_client.openmetrics import exposition as openmetrics
from prometheus_client.registry import Collector

from gpu_regime.server.metrics import clock_test, decode, device, node, regime, workloads
from gpu_regime.server.metrics.spec import Metric, Subject
from gpu_regime.server.node_report import NodeReport
from gpu_regime.terminal.printable import printable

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
# Enough for two formats at once. Templates that pod churn has outdated are the first to go.
_TEMPLATES_KEPT = 3 * len(CATALOGUE)
# An image's name with its tag and digest fits.
LONGEST_LABEL_CHARACTERS = 512
_HASH_CHARACTERS = 12
_OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
_PLAIN_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_NO_METRICS = CollectorRegistry()

_Series: TypeAlias = tuple[Subject, tuple[str | None, ...]]  # with the values of its own labels


def is_openmetrics(accept: str) -> bool:
    return exposition.choose_encoder(accept)[1].startswith("application/openmetrics-text")


def render(
    report: NodeReport, accept: str = "", more: Collector = _NO_METRICS
) -> tuple[bytes, str]:
    """The page and its content type, in the format that the Accept header asks for."""
    as_openmetrics = is_openmetrics(accept)
    parts = []
    for number, metric in enumerate(CATALOGUE):
        if found := _read(metric, report):
            values = [round(value, _DECIMALS) for value in found.values()]
            parts.append(_template(as_openmetrics, number, tuple(found)) % tuple(values))
    if as_openmetrics:
        return b"".join([*parts, openmetrics.generate_latest(more)]), _OPENMETRICS  # type: ignore[no-untyped-call]
    return b"".join([*parts, exposition.generate_latest(more)]), _PLAIN_TEXT


def _read(metric: Metric, report: NodeReport) -> dict[_Series, float]:
    found: dict[_Series, float] = {}
    for subject, reading in metric.read(report):
        if isinstance(reading, dict):
            for labels, value in reading.items():
                if value is not None:
                    found[subject, labels] = value
        elif reading is not None:
            found[subject, ()] = reading
    return found


@functools.lru_cache(_TEMPLATES_KEPT)
def _template(as_openmetrics: bool, number: int, series: tuple[_Series, ...]) -> bytes:
    """One metric's part of the page, with a blank for each value."""
    metric = CATALOGUE[number]
    kind = "counter" if metric.name.endswith("_total") else "gauge"
    family = metric.name.removesuffix("_total") if as_openmetrics else metric.name
    text = _escaped(metric.help, quotes=as_openmetrics)
    lines = [f"# HELP {family} {text}\n# TYPE {family} {kind}\n"]
    for each in series:
        labels = sorted(_labels(metric, *each).items())
        pairs = ",".join(f'{name}="{_escaped(_bounded(value))}"' for name, value in labels)
        lines.append(f"{metric.name}{{{pairs}}} %.15g\n" if pairs else f"{metric.name} %.15g\n")
    return "".join(lines).encode()


def _labels(metric: Metric, subject: Subject, values: tuple[str | None, ...]) -> dict[str, str]:
    labels = {name: str(value or "") for name, value in zip(metric.labels, values, strict=True)}
    if subject:
        key, index = subject
        labels |= {"uuid": key.uuid, "gpu": "" if index is None else str(index)}
        if key.gpu_instance_id is not None:
            labels["gpu_instance_id"] = str(key.gpu_instance_id)
    return labels


def _bounded(value: str) -> str:
    """Other people's text as a label's value: not too long, and with no control characters.

    A value that had to change ends in a hash of the original, so that two never become one series.
    """
    shown = printable(value[: LONGEST_LABEL_CHARACTERS + 1])
    if shown == value and len(value) <= LONGEST_LABEL_CHARACTERS:
        return value
    digest = hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()[:_HASH_CHARACTERS]
    return f"{shown[: LONGEST_LABEL_CHARACTERS - _HASH_CHARACTERS - 1]}~{digest}"


def _escaped(text: str, *, quotes: bool = True) -> str:
    """For the format, and for the % operator that fills the blanks."""
    text = text.replace("\\", r"\\").replace("\n", r"\n").replace("%", "%%")
    return text.replace('"', r"\"") if quotes else text
