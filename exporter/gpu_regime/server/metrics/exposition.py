"""Metrics as prometheus_client writes them, for the node's daemon and for the fleet's service."""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NewType, TypeAlias

from prometheus_client import Metric, exposition
from prometheus_client.openmetrics import exposition as openmetrics
from prometheus_client.samples import Sample

from gpu_regime.terminal.printable import printable

OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
PLAIN_TEXT = "text/plain; version=0.0.4; charset=utf-8"
# Finer than any source, and short enough for a person to read the page.
_DECIMALS = 6
# An image's name with its tag and digest fits.
LONGEST_LABEL_CHARACTERS = 512
_HASH_CHARACTERS = 12

# Only `bounded` makes these. A value of None leaves the series out.
Labels = NewType("Labels", dict[str, str])
Series: TypeAlias = tuple[Labels, float | None]

# The library checks every name again for each series, which is a third of the cost of writing.
for _check in ("escape_metric_name", "escape_label_name"):
    setattr(openmetrics, _check, functools.cache(getattr(openmetrics, _check)))


def bounded(labels: Mapping[str, str | None]) -> Labels:
    """A value of None is written as empty."""
    return Labels({name: _bounded(value or "") for name, value in labels.items()})


def family(name: str, text: str, series: Iterable[Series]) -> Metric:
    """A name that ends in _total is a counter, and any other is a gauge."""
    kind = "counter" if name.endswith("_total") else "gauge"
    metric = Metric(name.removesuffix("_total"), text, kind)
    metric.samples = [
        Sample(name, labels, round(value, _DECIMALS))
        for labels, value in series
        if value is not None
    ]
    return metric


def content_type_for(accept: str) -> str:
    chosen = exposition.choose_encoder(accept)[1]
    return OPENMETRICS if chosen.startswith("application/openmetrics-text") else PLAIN_TEXT


def write(families: Iterable[Metric], content_type: str = PLAIN_TEXT) -> bytes:
    collector: Any = SimpleNamespace(collect=lambda: (each for each in families if each.samples))
    writer: Any = openmetrics if content_type == OPENMETRICS else exposition
    return bytes(writer.generate_latest(collector))


def _bounded(value: str) -> str:
    """Other people's text as a label's value: not too long, and with no control characters.

    A value that had to change ends in a hash of the original, so that two never become one series.
    """
    if len(value) <= LONGEST_LABEL_CHARACTERS and value.isprintable():
        return value
    shown = printable(value[:LONGEST_LABEL_CHARACTERS])
    digest = hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()[:_HASH_CHARACTERS]
    return f"{shown[: LONGEST_LABEL_CHARACTERS - _HASH_CHARACTERS - 1]}~{digest}"
