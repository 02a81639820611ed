"""Reads series in Prometheus's forms: an exporter's pages, dumps, and the answers to queries."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import dropwhile
from typing import TypeAlias

from gpu_regime.collectors.query_result import QueryError, ReplyError, TimeSeries, parse_reply
from gpu_regime.files.logs.cells import Figure, new_figures
from gpu_regime.files.logs.columns import COUNTERS
from gpu_regime.files.logs.entities import LogSeries, labels_in, series_of
from gpu_regime.files.logs.lines import FilePass, Line, taken
from gpu_regime.files.logs.rows import CellError, Entity, Owners, Row, quoted
from gpu_regime.files.logs.timestamps import unix_seconds

# `promtool tsdb dump` has the name among the labels.
PAGE_MARK = re.compile(
    r"\s*(?:# (?:HELP|TYPE) (?:DCGM_FI|nvidia_smi)_\w+ |(?:DCGM_FI|nvidia_smi)_\w+\{|"
    r'\{[^{}]{0,2000}\b__name__="(?:DCGM_FI|nvidia_smi)_)',
    re.IGNORECASE,
)
_START = re.compile(r"\s*+(?:(?:dcgm_fi_|nvidia_smi_)[^{]*+\{|\{.*__name__=)", re.IGNORECASE)
_NAME_AND_LABELS = re.compile(r'\s*(\w*)\{((?:[^"}]++|"(?:[^"\\]++|\\.)*+")*+)\}')
# The value, a timestamp, and an exemplar of OpenMetrics.
_VALUE = re.compile(r"\s++(\S++)(?:\s++(\d{1,19}+(?:\.\d++)?(?:e\+?\d\d?)?))?\s*+(?:#.*\n?)?")
_SERIES_KEPT = 1 << 15
_NOT_A_SERIES = "not a series such as DCGM_FI_DEV_GPU_UTIL{...} 97"

ANSWER_MARK = re.compile(r'"resultType"\s*:|"metric"\s*:\s*\{|"errorType"\s*:')
_NO_BRACES = r'(?:[^"{}]++|"(?:[^"\\]++|\\.)*+")*+'
_ANSWERED_SERIES = re.compile(
    rf'\{{(?:[^"{{}}]++|"(?!metric")(?:[^"\\]++|\\.)*+")*+"metric"\s*+:\s*+'
    rf"\{{{_NO_BRACES}\}}{_NO_BRACES}\}}"
)
_JSON_START = re.compile(rf"^\s*[{{\[]|{ANSWER_MARK.pattern}")
_DOCUMENT_START = re.compile(r"[{\[]")
_CHARACTERS_AT_ONCE = 1 << 16
_QUERY_THIS = 'query {__name__=~"DCGM_FI_DEV_(GPU|MEM_COPY)_UTIL|DCGM_FI_PROF_.*"}'
# Of one series, and of all that lies between the series. Prometheus's 11,000 points take 0.3 MB.
MOST_CHARACTERS = 16 << 20

_Series: TypeAlias = tuple[Entity, Owners, Figure]


class _Exporter:
    """Reads series as an exporter serves them, whose counters are always ratios."""

    def __init__(self, reading: FilePass) -> None:
        self._reading = reading
        self._figure_of = new_figures(reading)
        self._labels: dict[LogSeries, Mapping[str, str]] = {}
        self._known = lru_cache(_SERIES_KEPT)(self._series_in)
        self._page: dict[_Series, set[str]] = defaultdict(set)  # each series' labels on it
        self._time: float | None = None  # the latest timestamp

    def series(self, name: str, labels: Mapping[str, str], host: str = "") -> _Series | None:
        if (series := series_of(labels.get("__name__", name), labels, host)) is None:
            return None
        entity, owners, column = series
        if not entity.uuid and self._labels.setdefault(series, labels) != labels:
            written = ",".join(f"{label}={value}" for label, value in labels.items())
            self._reading.note(
                "same GPU",
                f"series {quoted(written)} was taken for the same GPU as another; "
                "keep the labels UUID, or Hostname and gpu, to tell them apart",
            )
        if column.meaning in COUNTERS and not column.unit:
            column = column._replace(unit="ratio")
        return entity, owners, self._figure_of(column)

    def row(self, line: int, text: str, host: str) -> Row | None:
        """From a line of a page."""
        if (start := _NAME_AND_LABELS.match(text)) is None:
            raise CellError(_NOT_A_SERIES)
        if (series := self._known(start[1], start[2], host)) is None:
            return None
        if (found := _VALUE.fullmatch(text, start.end())) is None:
            raise CellError(_NOT_A_SERIES)
        if found[2]:
            time = unix_seconds(float(found[2]))
            if not text.endswith("\n") and not 0.9 < time / (self._time or time or 1) < 1.1:
                raise CellError("the file ends inside the timestamp")
            self._time = time
        elif self._time is None:
            # A series that comes again starts the next page. One that differs only in a label that
            # we do not read, such as `vgpu`, must not.
            if start[2] in self._page[series]:
                self._page.clear()
            self._page[series].add(start[2])
            if len(self._page[series]) > 1:
                return None
        entity, owners, figure = series
        at = self._reading.date() if self._time is None else self._time
        return Row(line, at, entity, {figure: figure.read(found[1])}, owners)

    def _series_in(self, name: str, labels: str, host: str) -> _Series | None:
        return self.series(name, labels_in(labels), host)


def read_pages(lines: Iterator[Line], reading: FilePass) -> Iterator[Row]:
    """Of dcgm-exporter or nvidia_gpu_exporter, or an OpenMetrics dump of either."""
    exporter = _Exporter(reading)
    for line, text, host in lines:
        try:
            if not _START.match(text):
                if not text.startswith(("# HELP", "# TYPE")):
                    reading.read_date(text)
            elif row := exporter.row(line, text, host):
                yield row
        except CellError as error:
            if text.endswith("\n"):
                raise reading.error(line, str(error)) from None
            reading.note("cut", f"line {line}, the last, is incomplete and was left out")


def read_answers(lines: Iterator[Line], reading: FilePass) -> Iterator[Row]:
    """Of Prometheus's `query_range` and `query` routes, a series at a time."""
    exporter = _Exporter(reading)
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
                yield Row(0, unix_seconds(time), entity, {figure: figure.read(repr(value))}, owners)
        except CellError as error:
            raise reading.error(None, f"series {quoted(str(labels))}: {error}") from None
    if why_empty:
        raise reading.error(None, f"{why_empty}; {_QUERY_THIS}")


def _all_series(lines: Iterator[Line], reading: FilePass) -> Iterator[TimeSeries]:
    """Cuts each series out of the text, and at the end checks what is left around them."""
    around = text = ""
    lines = dropwhile(lambda line: not _JSON_START.search(line[1]), lines)
    while more := taken(lines, max(len(text), _CHARACTERS_AT_ONCE)):
        text += "".join(line[1] for line in more)
        end = 0
        for found in _ANSWERED_SERIES.finditer(text):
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


def _parsed(text: str, reading: FilePass) -> list[TimeSeries]:
    try:
        reply = parse_reply(text)
    except QueryError as error:
        raise reading.error(None, f"the query failed: {quoted(str(error))}") from None
    except ReplyError as error:
        raise reading.error(None, str(error)) from None
    for warning in reply.warnings:
        reading.note("warning", f"the server warned: {quoted(warning)}")
    return reply.series


def _check_answers(text: str, reading: FilePass) -> None:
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
