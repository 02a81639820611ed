"""Parses what Prometheus's `query` and `query_range` routes answer, live or saved in a file."""

from typing import Generic, NamedTuple, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

_T = TypeVar("_T")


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


class Result(Struct, Generic[_T]):
    result: list[_T] | None


class Body(Struct, Generic[_T]):
    status: str = "success"
    data: _T | UnsetType | None = UNSET
    error: str = ""
    warnings: list[str] | None = None
    partial: bool = field(default=False, name="isPartial")  # VictoriaMetrics's cluster version


def unwrap(
    text: bytes | str, shape: type[Body[_T]], null: _T | UnsetType = UNSET
) -> tuple[_T, tuple[str, ...]]:
    """Any route's data, and why it may be incomplete. Raises ReplyError."""
    try:
        body = msgspec.json.decode(text, type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ReplyError(f"not the JSON of a Prometheus query: {error}") from None
    if body.status != "success":
        raise QueryError(body.error or f"the query's status is {body.status}")
    if (data := null if body.data is None else body.data) is UNSET:
        raise ReplyError("not the JSON of a Prometheus query: it has no data.result")
    return data, (
        *(body.warnings or ()),
        *["some storage nodes did not answer"] * body.partial,
    )


def parse_reply(text: bytes | str) -> Reply:
    """A matrix, or a vector as series of one point. Raises ReplyError."""
    data, warnings = unwrap(text, Body[Result[_Series]])
    pairs = ((x.metric, [x.value] if x.value else x.values) for x in data.result or ())
    try:
        series = [TimeSeries(labels, [(at, float(x)) for at, x in own]) for labels, own in pairs]
    except ValueError as error:
        raise ReplyError(f"a value is not a number: {error}") from None
    return Reply(series, warnings)
