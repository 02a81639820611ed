"""Reads saved answers of Prometheus's `query_range` and `query` routes, a series at a time."""

import json
import re
from collections.abc import Iterator

from gpu_regime.collectors.query_result import QueryError, ReplyError, TimeSeries, parse_reply
from gpu_regime.files.logs.cells import CellError
from gpu_regime.files.logs.reshape import rows_from
from gpu_regime.files.logs.rows import Line, LogPass, Row, TextRow, quoted
from gpu_regime.files.logs.series_labels import SeriesCheck, exporter_series
from gpu_regime.files.logs.timestamps import unix_seconds

# Of one series, and of all that lies between the series. Prometheus's 11,000 points take 0.3 MB.
MOST_CHARACTERS = 16 << 20

_MARK = re.compile(r'"resultType"\s*:|"metric"\s*:\s*\{|"errorType"\s*:')
_NO_BRACES = r'(?:[^"{}]++|"(?:[^"\\]++|\\.)*+")*+'
_SERIES = re.compile(
    rf'\{{(?:[^"{{}}]++|"(?!metric")(?:[^"\\]++|\\.)*+")*+"metric"\s*+:\s*+'
    rf"\{{{_NO_BRACES}\}}{_NO_BRACES}\}}"
)
_POINTS = re.compile(r'"values"\s*+:\s*+\[((?:[\s,]*+\[[^\[\]]*+\])++)\s*+\]')
_CHARACTERS_AT_ONCE = 1 << 16
_EXAMPLE = '{__name__=~"DCGM_FI_DEV_(GPU|MEM_COPY)_UTIL|DCGM_FI_PROF_.*"}'


def is_query_answer(line: str) -> bool:
    return _MARK.search(line) is not None


def read_query_answers(lines: Iterator[Line], reading: LogPass) -> Iterator[Row]:
    return rows_from(_pieces(lines, reading), reading)


def _pieces(lines: Iterator[Line], reading: LogPass) -> Iterator[TextRow]:
    check = SeriesCheck(reading)
    unread: str | None = None
    any_read = False
    for labels, points in _all_series(lines, reading):
        try:
            series = exporter_series("", labels)
        except CellError as error:
            raise reading.error(None, f"series {quoted(str(labels))}: {error}") from None
        if series is None:
            if "__name__" not in labels:
                reading.note("unnamed", f"series {quoted(str(labels))} has no __name__; left out")
            unread = labels.get("__name__", "") if unread is None else unread
            continue
        check.add(series, ",".join(f"{name}={labels[name]}" for name in sorted(labels)))
        for time, value in points:
            if not 0 <= time < 1e20:
                raise reading.error(None, f"{time:g} is not a Unix time")
            any_read = True
            texts = {series.column.title: repr(value)}
            yield 0, unix_seconds(time), series.entity, texts, series.owners
    if any_read:
        return
    if unread is None:
        cause = "the query found no series"
    elif unread:
        cause = f"{quoted(unread)} does not say how busy a GPU was"
    else:
        cause = (
            "the series have no __name__ to say which metric they hold, as any function drops it"
        )
    raise reading.error(None, f"{cause}; query {_EXAMPLE}")


def _all_series(lines: Iterator[Line], reading: LogPass) -> Iterator[TimeSeries]:
    """Cuts each series out of the text, and at the end checks what is left around them."""
    around = []
    size = 0
    text = ""
    while more := _take(lines, max(len(text), _CHARACTERS_AT_ONCE)):
        text += more
        end = 0
        for found in _SERIES.finditer(text):
            around.append(text[end : found.start()] + "{}")
            size += len(around[-1])
            end = found.end()
            if '"timestamps"' in found[0]:
                raise reading.error(None, "this is VictoriaMetrics's export; use its query_range")
            for part in _in_parts(found[0]):
                yield from _parsed(f'{{"data":{{"result":[{part}]}}}}', reading)
        text = text[end:]
        if max(size, len(text)) > MOST_CHARACTERS:
            raise reading.error(
                None,
                f"over the limit of {MOST_CHARACTERS:,} characters a series; use a longer step",
            )
    _check_answers("".join(around) + text, reading)


def _in_parts(series: str) -> Iterator[str]:
    """A long series as several with its labels, since points take ten times their text's memory."""
    points = _POINTS.search(series) if len(series) > _CHARACTERS_AT_ONCE else None
    if points is None:
        yield series
        return
    start, end = points.span(1)
    before, after = series[:start], series[end:]
    while start < end:
        stop = series.find("]", min(start + _CHARACTERS_AT_ONCE, end - 1)) + 1
        yield before + series[start:stop].lstrip(", \t\n") + after
        start = stop


def _take(lines: Iterator[Line], characters: int) -> str:
    taken = []
    for _, text, _ in lines:
        taken.append(text)
        if (characters := characters - len(text)) < 0:
            break
    return "".join(taken)


def _parsed(text: str, reading: LogPass) -> list[TimeSeries]:
    try:
        reply = parse_reply(text)
    except QueryError as error:
        raise reading.error(None, f"the query failed: {quoted(str(error))}") from None
    except ReplyError as error:
        raise reading.error(None, str(error)) from None
    for warning in reply.warnings:
        reading.note("warning", f"the server warned: {quoted(warning)}")
    return reply.series


def _check_answers(text: str, reading: LogPass) -> None:
    """One answer or several in a row, each whole or cut down to its series by jq."""
    starts = re.compile(r"[{\[]")
    at = 0
    while start := starts.search(text, at):
        try:
            document, at = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError):
            raise reading.error(
                None, "the JSON is cut short or damaged, so series may be missing; save it again"
            ) from None
        if isinstance(document, dict) and "status" in document:
            _parsed(text[start.start() : at], reading)
