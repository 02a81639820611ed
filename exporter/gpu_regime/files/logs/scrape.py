"""Reads saved pages of dcgm-exporter or nvidia_gpu_exporter, and OpenMetrics dumps of either."""

import re
from collections.abc import Iterator
from itertools import chain

from gpu_regime.files.logs.cells import CellError, Memo
from gpu_regime.files.logs.dates import DateLines, with_usable_dates
from gpu_regime.files.logs.reshape import rows_from
from gpu_regime.files.logs.rows import Line, LogPass, Row, TextRow
from gpu_regime.files.logs.series_labels import (
    LogSeries,
    SeriesCheck,
    exporter_series,
    labels_in,
)
from gpu_regime.files.logs.timestamps import unix_seconds

_PREFIXES = ("dcgm_fi_", "nvidia_smi_", "{")  # `promtool tsdb dump` has the name among the labels
_START = re.compile(
    r"\s*(?:# (?:HELP|TYPE) (?:DCGM_FI|nvidia_smi)_\w+ |(?:DCGM_FI|nvidia_smi)_\w+\{|"
    r'\{[^{}]{0,2000}\b__name__="(?:DCGM_FI|nvidia_smi)_)',
    re.IGNORECASE,
)
_NAME = re.compile(r'\s*(\w*)\{((?:[^"}]++|"(?:[^"\\]|\\.)*+")*+)\}')
# The value, a timestamp, and an exemplar of OpenMetrics.
_VALUE = re.compile(r"\s++(\S++)(?:\s++(\d{1,19}+(?:\.\d++)?(?:e\+?\d\d?)?))?\s*+(?:#.*\n?)?")
_SERIES_KEPT = 1 << 15
_NOT_A_SERIES = "not a series such as DCGM_FI_DEV_GPU_UTIL{...} 97"


def is_scrape(line: str) -> bool:
    return _START.match(line) is not None


def read_scrapes(lines: Iterator[Line], dates: DateLines, reading: LogPass) -> Iterator[Row]:
    pages = _Pages(dates, reading)
    pieces = pages.pieces(lines)
    first = next(pieces, None)
    if first is None:
        raise reading.error(None, "no series says how busy a GPU was, as DCGM_FI_DEV_GPU_UTIL does")
    rows = rows_from(chain([first], pieces), reading)
    return rows if pages.time is not None else with_usable_dates(rows, reading)


class _Pages:
    def __init__(self, dates: DateLines, reading: LogPass) -> None:
        self._dates = dates
        self._reading = reading
        self._check = SeriesCheck(reading)
        self._series = Memo(self._series_of, _SERIES_KEPT)
        self._page: dict[object, str] = {}
        self.time: float | None = None  # the latest timestamp

    def pieces(self, lines: Iterator[Line]) -> Iterator[TextRow]:
        for line, text, host in lines:
            if not text.lstrip()[:11].lower().startswith(_PREFIXES):
                if not text.startswith(("# HELP", "# TYPE")):
                    self._dates.read(text)
                continue
            try:
                if piece := self._piece(line, text, host):
                    yield piece
            except CellError as error:
                if text.endswith("\n"):
                    raise self._reading.error(line, str(error)) from None
                self._reading.note("cut", f"line {line}, the last, is incomplete and was left out")

    def _piece(self, line: int, text: str, host: str) -> TextRow | None:
        if text.lstrip().startswith("{") and "__name__=" not in text:
            return None
        name, brace, rest = text.rpartition("}") if "#" not in text else _before_exemplar(text)
        series = self._series[name + brace, host] if "{" in text else None
        if series is None:
            return None
        found = _VALUE.fullmatch(rest)
        if found is None:
            raise CellError(_NOT_A_SERIES)
        entity, owners, column = series
        if found[2]:
            time = unix_seconds(float(found[2]))
            if not text.endswith("\n") and not 0.9 < time / (self.time or time or 1) < 1.1:
                raise CellError("the file ends inside the timestamp")
            self.time = time
        elif self.time is None:
            # A series that comes again starts the next page. One that differs only in a label that
            # we do not read, such as `vgpu`, must not.
            key = (entity, owners, column.title)
            if key in self._page:
                if self._page[key] != name:
                    return None
                self._page.clear()
            self._page[key] = name
        at = self._dates.time if self.time is None else self.time
        return line, at, entity, {column.title: found[1]}, owners

    def _series_of(self, key: tuple[str, str]) -> LogSeries | None:
        found = _NAME.fullmatch(key[0])
        if found is None:
            raise CellError(_NOT_A_SERIES)
        series = exporter_series(found[1], labels_in(found[2]), key[1])
        self._check.add(series, found[2])
        return series


def _before_exemplar(text: str) -> tuple[str, str, str]:
    found = _NAME.match(text)
    return (text[: found.end() - 1], "}", text[found.end() :]) if found else ("", "", text)
