"""Reads the GPU logs that people already have, in bounded memory.

Every form of log goes through the same stages, each of which streams:

lines.py          drops colours, NUL bytes and a launcher's prefixes, and follows `date` lines
forms.py          picks a reader, which gives rows of numbers: each of one GPU at one time
order.py          sorts them if the file is not in time order, and joins those that come in pieces
signal_values.py  settles what the numbers mean
pacing.py         finds the sampling interval, and tells apart the GPUs that no column names
observations.py   makes of the rows what the daemon would have observed
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, TypeAlias

from gpu_regime.core.errors import InputError
from gpu_regime.core.snapshot import Observation
from gpu_regime.files.logs import order
from gpu_regime.files.logs.columns import columns_of
from gpu_regime.files.logs.forms import read_rows
from gpu_regime.files.logs.header import Header, header_of
from gpu_regime.files.logs.lines import FilePass, cleaned, join_quoted_lines
from gpu_regime.files.logs.observations import observe_rows, tick_seconds
from gpu_regime.files.logs.pacing import dated_if_usable, pace
from gpu_regime.files.logs.rows import LOOKAHEAD_ROWS, Entity, LogPass, Row, peeked, quoted
from gpu_regime.files.logs.signal_values import with_metered_power, with_signal_values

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
    files: Sequence[File], sample_interval_seconds: float | None = None, columns: str | None = None
) -> Iterator[Log]:
    """A log for each file, but one for all the files that hold other metrics of the same GPUs.

    This and the observations raise InputError. Give lines that can be read twice where possible:
    an iterator may need a temporary file.
    """
    given = None if columns is None else _given_header(columns)
    for group in _groups(files, given):
        reading = LogPass(", ".join(name for name, _ in group))
        parts = [_sorted_rows(lines, given, FilePass(name, reading)) for name, lines in group]
        merged = heapq.merge(*parts, key=lambda row: row.time or 0.0)
        rows = with_signal_values(order.gathered(merged, reading) if len(parts) > 1 else parts[0])
        interval, rows = pace(rows, sample_interval_seconds, reading)
        ticks = observe_rows(with_metered_power(rows), interval, reading)
        yield Log(reading.name, tick_seconds(interval), ticks, reading.notes)


def _given_header(columns: str) -> Header:
    header = header_of(columns_of(columns.removeprefix("--query-gpu=").split(",")))
    if header.shape is None:
        raise InputError(
            f"--columns: none of {quoted(columns)} says how busy a GPU was, as utilization.gpu does"
        )
    return header


def _rows(
    texts: Iterable[str], given: Header | None, reading: FilePass
) -> tuple[Iterator[Row], bool]:
    """A file's whole rows, and whether they are still in the order of its lines."""
    rows, are_whole = read_rows(join_quoted_lines(cleaned(texts, reading)), given, reading)
    if not are_whole:
        rows = order.gathered(order.in_time_order(rows, order.series_key, reading), reading)
    first, rows = peeked(rows)
    return dated_if_usable(first, rows, reading) if reading.needs_dates else rows, are_whole


def _sorted_rows(texts: Iterable[str], given: Header | None, reading: FilePass) -> Iterator[Row]:
    rows, are_unsorted = _rows(texts, given, reading)
    first, rows = peeked(rows)
    if not first:
        cause = "there is a header, but no samples of a metric such as DCGM_FI_DEV_GPU_UTIL"
        raise reading.error(None, "; ".join([cause, *reading.notes()]))
    first_line = first[0].line

    def may_be_out_of_order_later() -> bool:
        if are_unsorted and not isinstance(texts, Iterator):
            with suppress(InputError):
                thinned = _thinned(iter(texts), first_line + _PROBE_STEP)
                return order.is_out_of_order(_rows(thinned, given, FilePass(""))[0])
        return are_unsorted

    return order.sorted_if_needed(rows, may_be_out_of_order_later, reading)


def _thinned(texts: Iterator[str], kept_whole: int) -> Iterator[str]:
    yield from islice(texts, kept_whole)
    while some := list(islice(texts, _PROBE_STEP)):
        yield from some[-2:] if len(some) < _PROBE_STEP else some[-1:]


def _groups(files: Sequence[File], given: Header | None) -> list[list[File]]:
    def rows_of(file: File, most: int | None) -> Iterator[Row]:
        return islice(_rows(file[1], given, FilePass(file[0]))[0], most)

    groups: list[tuple[list[File], set[Entity], set[str]]] = []
    for file in files:
        can_join = len(files) > 1 and not isinstance(file[1], Iterator)
        first = list(rows_of(file, LOOKAHEAD_ROWS)) if can_join else []
        gpus = {row.entity for row in first if row.time is not None}
        signals = {figure.name for row in first for figure in row.numbers} - {""}
        for group, group_gpus, group_signals in groups:
            # Every host has a GPU 0, so logs of different times need not be of the same GPUs. The
            # first rows mostly show an overlap, which saves a pass over each file.
            if (gpus & group_gpus and not signals & group_signals) and any(
                _overlap(rows_of(group[0], most), rows_of(file, most))
                for most in (LOOKAHEAD_ROWS, None)
            ):
                group.append(file)
                group_signals.update(signals)
                break
        else:
            groups.append(([file], gpus, signals))
    return [group for group, _, _ in groups]


def _overlap(*logs: Iterator[Row]) -> bool:
    last_start, first_end = -math.inf, math.inf
    for rows in logs:
        start, end = math.inf, -math.inf
        for time in (row.time for row in rows if row.time is not None):
            start, end = min(start, time), max(end, time)
        last_start, first_end = max(last_start, start), min(first_end, end)
    return last_start <= first_end + order.LONGEST_ROUND_SECONDS
