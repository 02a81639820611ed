"""Metrics as prometheus_client writes them, for the node's daemon and for the fleet's service."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple, NewType, TypeAlias

from prometheus_client import CollectorRegistry, Metric, exposition
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from gpu_regime.terminal.printable import printable

OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
PLAIN_TEXT = "text/plain; version=0.0.4; charset=utf-8"
# Finer than any source, and short enough for a person to read the page.
_DECIMALS = 6
# An image's name with its tag and digest fits.
LONGEST_LABEL_CHARACTERS = 512
_HASH_CHARACTERS = 12
# Of one family. A large fleet's are not worth their memory.
_MOST_SERIES_KEPT = 500
_NOTHING = CollectorRegistry()

# Only `bounded` makes these. A value of None leaves the series out.
Labels = NewType("Labels", dict[str, str])
Series: TypeAlias = tuple[Labels, float | None]


def bounded(labels: Mapping[str, str | None]) -> Labels:
    """A value of None is written as empty."""
    return Labels({name: _bounded(value or "") for name, value in labels.items()})


class Family(NamedTuple):
    """A collector of one metric. A name that ends in _total is a counter, and any other a gauge."""

    name: str
    text: str
    series: list[Series]

    def collect(self) -> list[Metric]:
        kind = "counter" if self.name.endswith("_total") else "gauge"
        metric = Metric(self.name.removesuffix("_total"), self.text, kind)
        metric.samples = [
            Sample(self.name, labels, round(value, _DECIMALS))
            for labels, value in self.series
            if value is not None
        ]
        return [metric] if metric.samples else []


# Each family as it was last written, by its name and format. About two fifths of a node's series
# are in families that do not change between scrapes.
_written: dict[tuple[str, str], tuple[Family, bytes]] = {}


def content_type_for(accept: str) -> str:
    chosen = exposition.choose_encoder(accept)[1]
    return OPENMETRICS if chosen.startswith("application/openmetrics-text") else PLAIN_TEXT


def write(families: Iterable[Family], form: str = PLAIN_TEXT, last: Collector = _NOTHING) -> bytes:
    """The page of these families and then of one more collector, with that content type."""
    generate, parts = exposition.choose_encoder(form)[0], []
    for family in families:
        before, text = _written.get((family.name, form), (None, b""))
        if family != before:
            text = generate(family).removesuffix(b"# EOF\n")
            if len(family.series) <= _MOST_SERIES_KEPT:
                _written[family.name, form] = family, text
        parts.append(text)
    return b"".join([*parts, generate(last)])


def _bounded(value: str) -> str:
    """Other people's text as a label's value: not too long, and with no control characters.

    A value that had to change ends in a hash of the original, so that two never become one series.
    """
    if len(value) <= LONGEST_LABEL_CHARACTERS and value.isprintable():
        return value
    shown = printable(value[:LONGEST_LABEL_CHARACTERS])
    digest = hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()[:_HASH_CHARACTERS]
    return f"{shown[: LONGEST_LABEL_CHARACTERS - _HASH_CHARACTERS - 1]}~{digest}"
