"""A range query's answer as one array, which takes a fraction of the time and memory of points."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Raw, Struct, field
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Table(NamedTuple):
    labels: list[dict[str, str]]  # of each series, without `__name__`
    values: Floats  # a row for each series and a column for each time; NaN is absent


class _Series(Struct, gc=False):
    metric: dict[str, str] = {}
    values: Raw = Raw(b"[]")


class _Data(Struct):
    result: list[_Series] | None


class _Body(Struct):
    data: _Data
    status: str = "success"
    warnings: list[str] | None = None
    partial: bool = field(default=False, name="isPartial")  # VictoriaMetrics's cluster version


_BODY = msgspec.json.Decoder(_Body)
_NUMBERS = msgspec.json.Decoder(list[float])
_NOT_FINITE = (b"NaN", b"+Inf", b"-Inf", b"Inf")
# JSON has no NaN, so this number stands for it while a reply is decoded.
_STAND_IN = -1e308


def parse_table(body: bytes, times: range) -> tuple[Table, list[str]]:
    """The table and the server's warnings. Raises ValueError for anything but a good answer."""
    reply = _BODY.decode(body)
    if reply.status != "success":
        raise ValueError(reply.status)
    found = reply.data.result or []
    values = np.full((len(found), len(times)), np.nan)
    for row, series in zip(values, found, strict=True):
        series.metric.pop("__name__", None)
        text = bytes(series.values).translate(None, b'[]"')
        if b"N" in text or b"I" in text:
            for word in _NOT_FINITE:
                text = text.replace(word, b"%g" % _STAND_IN)
        at, value = np.array(_NUMBERS.decode(b"[%s]" % text)).reshape(-1, 2).T
        places = np.rint((at - times.start) / times.step).astype(np.intp)
        kept = (places >= 0) & (places < len(times)) & (value != _STAND_IN)
        row[places[kept]] = value[kept]
    unreached = ["some storage nodes did not answer"] * reply.partial
    return Table([each.metric for each in found], values), [*(reply.warnings or ()), *unreached]


def side_by_side(tables: Sequence[Table]) -> Table:
    """One table from those of consecutive times."""
    if len(tables) == 1:
        return tables[0]
    rows: dict[frozenset[tuple[str, str]], tuple[int, dict[str, str]]] = {}
    places = [
        [rows.setdefault(frozenset(each.items()), (len(rows), each))[0] for each in table.labels]
        for table in tables
    ]
    edges = np.cumsum([0, *(table.values.shape[1] for table in tables)])
    values = np.full((len(rows), edges[-1]), np.nan)
    for table, own, first, last in zip(tables, places, edges, edges[1:], strict=False):
        values[own, first:last] = table.values
    return Table([labels for _, labels in rows.values()], values)
