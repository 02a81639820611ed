"""A range query's answer as one array, which takes a fraction of the time and memory of points."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import compress
from sys import intern
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Raw, Struct
from numpy.typing import NDArray

from gpu_regime.collectors.query_result import Body, Result, unwrap


class Labels(dict[str, str]):
    """Of one series. They must not be changed, since tables share them and they serve as keys."""

    __slots__ = ("_hash",)

    def __init__(self, labels: Mapping[str, str]) -> None:
        super().__init__(labels)
        self._hash = hash(frozenset(labels.items()))

    def __hash__(self) -> int:  # type: ignore[override]
        return self._hash


class Table(NamedTuple):
    labels: Sequence[Labels]  # of each series, without `__name__`
    values: NDArray[np.float64]  # a row for each series and a column for each time; NaN is absent


class _Series(Struct, gc=False):
    metric: Raw = Raw(b"{}")
    values: Raw = Raw(b"[]")


_NUMBERS = msgspec.json.Decoder(list[float])
_NAME = re.compile(rb'"__name__":\s*"[^"]*"\s*,\s*')
_SERIES_AT_ONCE = 200
# Most of a reply is labels, and they are the same from one query to the next.
_LABELS_KEPT = 16_384
_NOT_FINITE = (b"NaN", b"+Inf", b"-Inf", b"Inf")
# JSON has no NaN, so this number stands for it while a reply is decoded.
_STAND_IN = -1e308


def parse_table(body: bytes, times: range) -> tuple[Table, Sequence[str]]:
    """The table and the server's warnings. Raises ReplyError or ValueError."""
    data, warnings = unwrap(body, Body[Result[_Series]])
    found = data.result or []
    values = np.full((len(found), len(times)), np.nan)
    for first in range(0, len(found), _SERIES_AT_ONCE):
        texts = [bytes(each.values) for each in found[first : first + _SERIES_AT_ONCE]]
        counts = [each.count(b"[") - 1 for each in texts]
        text = b",".join(compress(texts, counts)).translate(None, b'[]"')
        if b"N" in text or b"I" in text:
            for word in _NOT_FINITE:
                text = text.replace(word, b"%g" % _STAND_IN)
        numbers = _NUMBERS.decode(b"[%s]" % text)
        at, value = np.fromiter(numbers, np.float64, len(numbers)).reshape(sum(counts), 2).T
        rows = np.repeat(np.arange(first, first + len(texts)), counts)
        places = np.rint((at - times.start) / times.step).astype(np.intp)
        kept = (places >= 0) & (places < len(times)) & (value != _STAND_IN)
        values[rows[kept], places[kept]] = value[kept]
    labels = [_labels(_NAME.sub(b"", bytes(each.metric), 1)) for each in found]
    return Table(labels, values), warnings


@lru_cache(_LABELS_KEPT)
def _labels(text: bytes) -> Labels:
    labels = msgspec.json.decode(text, type=dict[str, str])
    return Labels({name: intern(value) for name, value in labels.items() if name != "__name__"})


def side_by_side(tables: Sequence[Table]) -> Table:
    """One table from those of consecutive times."""
    if len(tables) == 1:
        return tables[0]
    rows: dict[Labels, int] = {}
    places = [[rows.setdefault(each, len(rows)) for each in table.labels] for table in tables]
    edges = np.cumsum([0, *(table.values.shape[1] for table in tables)])
    values = np.full((len(rows), edges[-1]), np.nan)
    for table, own, first, last in zip(tables, places, edges, edges[1:], strict=False):
        values[own, first:last] = table.values
    return Table([*rows], values)
