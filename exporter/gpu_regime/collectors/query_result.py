"""Parses what Prometheus's `query` and `query_range` routes answer, live or saved in a file."""

from typing import NamedTuple

import msgspec
from msgspec import Struct, field


class ReplyError(Exception):
    """The text is not a query's answer."""


class QueryError(ReplyError):
    """The text is the server's own account of why the query failed."""


class TimeSeries(NamedTuple):
    labels: dict[str, str]  # with `__name__`, unless the query dropped it
    points: list[tuple[float, float]]  # Unix time and value, which may be NaN or infinite


class Reply(NamedTuple):
    series: list[TimeSeries]
    warnings: tuple[str, ...] = ()  # why the answer may be incomplete


class _Series(Struct, gc=False):
    metric: dict[str, str] = {}
    values: list[tuple[float, str | float]] = []
    value: tuple[float, str | float] | None = None


class _Data(Struct):
    result: list[_Series] | None


class _Body(Struct):
    status: str = "success"
    data: _Data | None = None
    error: str = ""
    warnings: list[str] | None = None
    partial: bool = field(default=False, name="isPartial")  # VictoriaMetrics's cluster version


_DECODER = msgspec.json.Decoder(_Body)


def parse_reply(text: bytes | str) -> Reply:
    """A matrix, or a vector as series of one point. Raises ReplyError."""
    try:
        body = _DECODER.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ReplyError(f"not the JSON of a Prometheus query: {error}") from None
    if body.status != "success":
        raise QueryError(body.error or f"the query's status is {body.status}")
    if body.data is None:
        raise ReplyError("not the JSON of a Prometheus query: it has no data.result")
    try:
        series = [TimeSeries(each.metric, _points(each)) for each in body.data.result or ()]
    except ValueError as error:
        raise ReplyError(f"a value is not a number: {error}") from None
    unreached = ["some storage nodes did not answer"] if body.partial else []
    return Reply(series, (*(body.warnings or ()), *unreached))


def _points(series: _Series) -> list[tuple[float, float]]:
    pairs = [series.value] if series.value else series.values
    return [(at, float(value)) for at, value in pairs]
