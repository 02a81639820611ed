"""Reads saved answers of Prometheus's `query_range` and `query` routes, a series at a time."""

import json
import re
from collections.abc import Iterator

from gpu_regime.collectors.query_result import QueryError, ReplyError, TimeSeries, parse_reply
from gpu_regime.files.logs.lines import taken
from gpu_regime.files.logs.rows import CellError, Line, LogPass, Row, quoted
from gpu_regime.files.logs.series_labels import Exporter
from gpu_regime.files.logs.timestamps import unix_seconds

# Of one series, and of all that lies between the series. Prometheus's 11,000 points take 0.3 MB.
MOST_CHARACTERS = 16 << 20

ANSWER_MARK = re.compile(r'"resultType"\s*:|"metric"\s*:\s*\{|"errorType"\s*:')
_NO_BRACES = r'(?:[^"{}]++|"(?:[^"\\]++|\\.)*+")*+'
_SERIES = re.compile(
    rf'\{{(?:[^"{{}}]++|"(?!metric")(?:[^"\\]++|\\.)*+")*+"metric"\s*+:\s*+'
    rf"\{{{_NO_BRACES}\}}{_NO_BRACES}\}}"
)
_DOCUMENT_START = re.compile(r"[{\[]")
_CHARACTERS_AT_ONCE = 1 << 16
_QUERY_THIS = 'query {__name__=~"DCGM_FI_DEV_(GPU|MEM_COPY)_UTIL|DCGM_FI_PROF_.*"}'


def read_answers(lines: Iterator[Line], _: object, reading: LogPass) -> Iterator[Row]:
    exporter = Exporter(reading)
    why_empty = "the query found no series"
    for labels, points in _all_series(lines, reading):
        why_empty = why_empty and "the series have no __name__, as any function drops it"
        if "__name__" not in labels:
            reading.note("unnamed", f"series {quoted(str(labels))} has no __name__; left out")
            continue
        why_empty = ""
        try:
            if (series := exporter.series("", labels)) is None:
                continue
            entity, owners, figure = series
            for time, value in points:
                if not 0 <= time < 1e20:
                    raise CellError(f"{time:g} is not a Unix time")
                yield 0, unix_seconds(time), entity, {figure: figure.read[repr(value)]}, owners
        except CellError as error:
            raise reading.error(None, f"series {quoted(str(labels))}: {error}") from None
    if why_empty:
        raise reading.error(None, f"{why_empty}; {_QUERY_THIS}")


def _all_series(lines: Iterator[Line], reading: LogPass) -> Iterator[TimeSeries]:
    """Cuts each series out of the text, and at the end checks what is left around them."""
    around = text = ""
    while more := taken(lines, max(len(text), _CHARACTERS_AT_ONCE)):
        text += "".join(line[1] for line in more)
        end = 0
        for found in _SERIES.finditer(text):
            around += text[end : found.start()] + "{}"
            end = found.end()
            if '"timestamps"' in found[0]:
                raise reading.error(None, "this is VictoriaMetrics's export; use its query_range")
            yield from _parsed(f'{{"data":{{"result":[{found[0]}]}}}}', reading)
        text = text[end:]
        if max(len(around), len(text)) > MOST_CHARACTERS:
            limit = f"{MOST_CHARACTERS:,} characters a series"
            raise reading.error(None, f"over the limit of {limit}; use a longer step")
    _check_answers(around + text, reading)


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
    at = 0
    while start := _DOCUMENT_START.search(text, at):
        try:
            document, at = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError):
            cause = "the JSON is cut short or damaged, so series may be missing"
            raise reading.error(None, f"{cause}; save it again") from None
        if isinstance(document, dict) and "status" in document:
            _parsed(text[start.start() : at], reading)
