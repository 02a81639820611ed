"""Reads the GPU logs that people already have, in bounded memory.

lines.py         drops colours, NUL bytes and a launcher's prefixes
forms.py         picks a reader: table_reader, scrape, smi_table, smi_query or query_json
reshape.py       makes rows of what is not yet one row for each GPU and time
order.py         sorts them, if the file is not in time order
pacing.py        finds the sampling interval
observations.py  gathers rows into what the daemon would have observed
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeAlias

from gpu_regime.core.errors import InputError
from gpu_regime.core.snapshot import Observation
from gpu_regime.files.logs.columns import columns_of
from gpu_regime.files.logs.forms import read_rows
from gpu_regime.files.logs.header import Header, has_shares, is_long, is_wide
from gpu_regime.files.logs.lines import cleaned
from gpu_regime.files.logs.observations import observe_rows, tick_seconds
from gpu_regime.files.logs.order import is_out_of_order, sorted_if_needed
from gpu_regime.files.logs.pacing import pace
from gpu_regime.files.logs.reshape import LONGEST_ROUND_SECONDS, gathered
from gpu_regime.files.logs.rows import LOOKAHEAD_ROWS, Entity, LogPass, Row, quoted

SHORTEST_SAMPLE_INTERVAL_SECONDS = 0.001
LONGEST_SAMPLE_INTERVAL_SECONDS = 3600.0

# A first pass reads one line in this many. It is a prime, so that it meets every GPU of a round.
_PROBE_STEP = 127

# Its name and its lines.
File: TypeAlias = tuple[str, Iterable[str]]


class Log(NamedTuple):
    name: str
    interval_seconds: float  # from one observation to the next, where the log has no gap
    observations: Iterator[Observation]
    notes: Callable[[], list[str]]  # what was assumed or left out; complete once all is read


def open_logs(
    files: Sequence[File],
    *,
    sample_interval_seconds: float | None = None,
    columns: str | None = None,
) -> Iterator[Log]:
    """A log for each file, but one for all the files that hold other metrics of the same GPUs.

    This and the observations raise InputError. Give lines that can be read twice where possible:
    an iterator may need a temporary file.
    """
    titles = _titles(columns)
    for group in _groups(files, titles):
        reading = LogPass(", ".join(name for name, _ in group))
        _check_interval(sample_interval_seconds, reading)
        parts = [_rows(lines, titles, reading.of_part(name)) for name, lines in group]
        interval, rows = pace(_joined(parts, reading), sample_interval_seconds, reading)
        ticks = observe_rows(rows, interval, reading)
        yield Log(reading.name, tick_seconds(interval), ticks, reading.notes)


def _check_interval(seconds: float | None, reading: LogPass) -> None:
    if seconds is not None and not (
        SHORTEST_SAMPLE_INTERVAL_SECONDS <= seconds <= LONGEST_SAMPLE_INTERVAL_SECONDS
    ):
        raise reading.error(
            None, f"--sample-interval is {seconds:g} and must be from 0.001 to 3600"
        )


def _titles(columns: str | None) -> list[str] | None:
    if columns is None:
        return None
    titles = [title.strip() for title in columns.removeprefix("--query-gpu=").split(",")]
    header = Header(columns_of(titles), str.split)
    if not (has_shares(header) or is_wide(header) or is_long(header)):
        raise InputError(
            f"--columns: none of {quoted(columns)} says how busy a GPU was, as utilization.gpu does"
        )
    return titles


def _rows(lines: Iterable[str], titles: list[str] | None, reading: LogPass) -> Iterator[Row]:
    rows, header_line = read_rows(cleaned(lines, reading), titles, reading)

    def is_out_of_order_later() -> bool:
        if header_line is None:
            return False  # reshape.py has sorted them
        if isinstance(lines, Iterator):
            return True
        unheard = LogPass(reading.name)
        try:
            thinned = cleaned(_thinned(iter(lines), header_line + _PROBE_STEP), unheard)
            return is_out_of_order(read_rows(thinned, titles, unheard)[0])
        except InputError:
            return True

    return sorted_if_needed(rows, is_out_of_order_later, reading)


def _thinned(lines: Iterator[str], kept_whole: int) -> Iterator[str]:
    yield from islice(lines, kept_whole)
    while some := list(islice(lines, _PROBE_STEP)):
        yield from some[-2:] if len(some) < _PROBE_STEP else some[-1:]


def _groups(files: Sequence[File], titles: list[str] | None) -> list[list[File]]:
    groups: list[tuple[list[File], set[Entity], set[str]]] = []
    for file in files:
        can_join = len(files) > 1 and not isinstance(file[1], Iterator)
        first = list(islice(_unsorted(file, titles), LOOKAHEAD_ROWS)) if can_join else []
        gpus = {entity for _, time, entity, _, _ in first if time is not None}
        signals = {signal for row in first for signal in row[3]}
        for group, group_gpus, group_signals in groups:
            may_join = gpus & group_gpus and signals.isdisjoint(group_signals)
            if may_join and _overlap_in_time((group[0], file), titles):
                group.append(file)
                group_signals.update(signals)
                break
        else:
            groups.append(([file], gpus, signals))
    return [group for group, _, _ in groups]


def _unsorted(file: File, titles: list[str] | None) -> Iterator[Row]:
    reading = LogPass(file[0])
    return read_rows(cleaned(file[1], reading), titles, reading)[0]


def _overlap_in_time(files: Sequence[File], titles: list[str] | None) -> bool:
    """Every host has a GPU 0, so logs of different times need not be of the same GPUs."""

    def span(file: File, rows: int | None) -> tuple[float, float]:
        start, end = math.inf, -math.inf
        for _, time, _, _, _ in islice(_unsorted(file, titles), rows):
            if time is not None:
                start, end = min(start, time), max(end, time)
        return start, end

    # The first rows mostly show it, which saves a pass over each file.
    for rows in (LOOKAHEAD_ROWS, None):
        starts, ends = zip(*(span(file, rows) for file in files), strict=True)
        if max(starts) <= min(ends) + LONGEST_ROUND_SECONDS:
            return True
    return False


def _joined(parts: list[Iterator[Row]], reading: LogPass) -> Iterator[Row]:
    if len(parts) == 1:
        return parts[0]
    return gathered(heapq.merge(*parts, key=lambda row: row[1] or 0.0), reading)
