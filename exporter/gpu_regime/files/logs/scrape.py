"""Reads saved pages of dcgm-exporter or nvidia_gpu_exporter, and OpenMetrics dumps of either."""

import re
from collections.abc import Iterator

from gpu_regime.files.logs.dates import DateLines
from gpu_regime.files.logs.row_figures import Figure
from gpu_regime.files.logs.rows import CellError, Entity, Line, LogPass, Memo, Owners, Row
from gpu_regime.files.logs.series_labels import Exporter, labels_in
from gpu_regime.files.logs.timestamps import unix_seconds

# `promtool tsdb dump` has the name among the labels.
PAGE_MARK = re.compile(
    r"\s*(?:# (?:HELP|TYPE) (?:DCGM_FI|nvidia_smi)_\w+ |(?:DCGM_FI|nvidia_smi)_\w+\{|"
    r'\{[^{}]{0,2000}\b__name__="(?:DCGM_FI|nvidia_smi)_)',
    re.IGNORECASE,
)
_START = re.compile(r"\s*+(?:(?:dcgm_fi_|nvidia_smi_)[^{]*+\{|\{.*__name__=)", re.IGNORECASE)
_SERIES = re.compile(r'\s*(\w*)\{((?:[^"}]++|"(?:[^"\\]++|\\.)*+")*+)\}')
# The value, a timestamp, and an exemplar of OpenMetrics.
_VALUE = re.compile(r"\s++(\S++)(?:\s++(\d{1,19}+(?:\.\d++)?(?:e\+?\d\d?)?))?\s*+(?:#.*\n?)?")
_SERIES_KEPT = 1 << 15
_NOT_A_SERIES = "not a series such as DCGM_FI_DEV_GPU_UTIL{...} 97"


def read_pages(lines: Iterator[Line], dates: DateLines, reading: LogPass) -> Iterator[Row]:
    pages = _Pages(dates, reading)
    for line, text, host in lines:
        try:
            if _START.match(text):
                yield from pages.rows(line, text, host)
            elif not text.startswith(("# HELP", "# TYPE")):
                dates.read(text)
        except CellError as error:
            if text.endswith("\n"):
                raise reading.error(line, str(error)) from None
            reading.note("cut", f"line {line}, the last, is incomplete and was left out")


class _Pages:
    def __init__(self, dates: DateLines, reading: LogPass) -> None:
        self._dates = dates
        self._exporter = Exporter(reading)
        self._series = Memo(self._series_of, _SERIES_KEPT)
        self._page: dict[object, str] = {}  # the labels of each series on it
        self._time: float | None = None  # the latest timestamp

    def rows(self, line: int, text: str, host: str) -> Iterator[Row]:
        if (start := _SERIES.match(text)) is None:
            raise CellError(_NOT_A_SERIES)
        if (series := self._series[start[1], start[2], host]) is None:
            return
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
            if self._page.get(series, start[2]) != start[2]:
                return
            if series in self._page:
                self._page.clear()
            self._page[series] = start[2]
        entity, owners, figure = series
        at = self._dates.latest() if self._time is None else self._time
        yield line, at, entity, {figure: figure.read[found[1]]}, owners

    def _series_of(self, key: tuple[str, str, str]) -> tuple[Entity, Owners, Figure] | None:
        name, labels, host = key
        return self._exporter.series(name, labels_in(labels), host)
