"""Finds which form a log has, and hands its lines to that form's reader."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from gpu_regime.files.logs.dates import DateLines
from gpu_regime.files.logs.header import (
    Header,
    has_shares,
    header_for,
    is_long,
    is_wide,
    known,
    read_header,
)
from gpu_regime.files.logs.json_lines import as_table, cells_in
from gpu_regime.files.logs.lines import Prefix, prefix_of, without_prefix
from gpu_regime.files.logs.query_json import is_query_answer, read_query_answers
from gpu_regime.files.logs.refusals import known_form, refusal
from gpu_regime.files.logs.rows import Line, LogPass, Row, quoted
from gpu_regime.files.logs.scrape import is_scrape, read_scrapes
from gpu_regime.files.logs.smi_query import is_smi_query, read_smi_queries
from gpu_regime.files.logs.smi_table import is_smi_table, read_smi_tables
from gpu_regime.files.logs.table_reader import read_table
from gpu_regime.files.recording.format import is_recording
from gpu_regime.system.csv_quoting import join_quoted_lines

# Room for title rows, a job's own output, or the Go runtime's series on a metrics page.
MOST_LINES_BEFORE_HEADER = 20_000
# Each title of each line is looked at, so a wide table of something else takes a second or two.
MOST_CHARACTERS_BEFORE_HEADER = 2 << 20

_MOST_TITLE_LINES = 5
# A job often prints nvidia-smi's table or some JSON, and starts its real log further down. A form
# whose marks have come this often is the log itself.
_MARKS_OF_A_LOOP = 8
# A title such as "GPU utilization" is also the header of a table with one column.
_LINES_AFTER_A_TITLE = 10


class Form(NamedTuple):
    """A form that has no header. To add one, write its reader and add it to `_FORMS`."""

    is_marked_by: Callable[[str], bool]
    read: Callable[[Iterator[Line], DateLines, LogPass], Iterator[Row]]
    may_be_preamble: bool = False


class Found(NamedTuple):
    form: Form | Header
    place: int  # among the lines
    prefix: Prefix | None


def _is_json_row(text: str) -> bool:
    return read_header("\t".join(cells_in(text) or ())) is not None


def _read_json_rows(lines: Iterator[Line], dates: DateLines, reading: LogPass) -> Iterator[Row]:
    table = as_table(lines, reading)
    for number, text, _ in table:
        if header := read_header(text):
            return read_table(header, number, table, dates, reading)
    return iter(())


_QUERY_ANSWER = Form(
    is_query_answer,
    lambda lines, _, reading: read_query_answers(lines, reading),
    may_be_preamble=True,
)
_FORMS = (
    _QUERY_ANSWER,
    Form(_is_json_row, _read_json_rows, may_be_preamble=True),
    Form(is_scrape, read_scrapes),
    Form(is_smi_table, read_smi_tables, may_be_preamble=True),
    Form(is_smi_query, read_smi_queries, may_be_preamble=True),
)


def read_rows(
    lines: Iterator[Line], titles: list[str] | None, reading: LogPass
) -> tuple[Iterator[Row], int | None]:
    """The rows, and the header's line if the log has a row for each GPU and time below one."""
    lines = join_quoted_lines(lines)
    seen: list[Line] = []
    form, place, prefix = _find(lines, seen, titles, reading)
    number = seen[place][0]
    if prefix is None and isinstance(form, Header) and not form.is_given:
        seen += islice(lines, _LINES_AFTER_A_TITLE)
        prefix = _prefix_of_rows(form, seen[place + 1 :])

    def stripped(part: Iterator[Line]) -> Iterator[Line]:
        return without_prefix(part, prefix) if prefix else part

    dates = DateLines(reading)
    if isinstance(form, Form):
        if form is _QUERY_ANSWER:
            starts = (at for at, line in enumerate(seen) if line[1].lstrip()[:1] in ("{", "["))
            del seen[: next(starts, 0)]
        return form.read(stripped(chain(seen, lines)), dates, reading), None
    above = sum(not dates.read(text) for _, text, _ in stripped(iter(seen[:place])))
    if above > _MOST_TITLE_LINES:
        reading.note("title", f"the {number - 1:,} lines above the header were left out")
    below = stripped(chain(seen[place + (not form.is_given) :], lines))
    is_plain = not is_wide(form) and not is_long(form)
    return read_table(form, number, below, dates, reading), number if is_plain else None


def _find(
    lines: Iterator[Line], seen: list[Line], titles: list[str] | None, reading: LogPass
) -> Found:
    """Adds each line that it reads to `seen`."""
    fallback: Found | None = None
    limit = None
    marks = 0
    room = MOST_CHARACTERS_BEFORE_HEADER
    for place, line in enumerate(lines):
        seen.append(line)
        if is_recording(line[1]):
            raise reading.error(line[0], "a recording starts here; delete the lines above it")
        if found := _recognised(line[1], place, titles):
            if isinstance(found.form, Form):
                is_sure = not found.form.may_be_preamble
                marks += 1
            else:
                is_sure = found.form.is_given or _is_more_than_a_title(found.form)
            if is_sure:
                return found
            if fallback is None or (
                isinstance(found.form, Form) and marks in (1, _MARKS_OF_A_LOOP)
            ):
                fallback = found
        if fallback and _has_waited(fallback, place, marks):
            break
        room -= len(line[1])
        if room < 0 or place >= MOST_LINES_BEFORE_HEADER:
            limit = f"{MOST_LINES_BEFORE_HEADER:,} lines and "
            limit += f"{MOST_CHARACTERS_BEFORE_HEADER:,} characters"
            break
    if fallback:
        return fallback
    if titles:
        rows = (line for line in seen if any(map(str.isdigit, line[1])))
        example = f", such as {quoted(row[1])}," if (row := next(rows, None)) else ""
        raise reading.error(
            None,
            f"no line{example} has the {len(titles)} cells that --columns names, "
            "with numbers where it expects them",
        )
    raise refusal(seen, limit, reading)


def _prefix_of_rows(header: Header, below: list[Line]) -> Prefix | None:
    """A batch script may echo the header itself, and have `srun --label` write the rows."""
    for _, text, _ in below:
        if (found := prefix_of(text)) and found[0].host:
            cells = header.split(found[1])
            if len(cells) == len(header.columns) > 1 and cells[0].strip()[:1].isdigit():
                return found[0]
    return None


def _has_waited(fallback: Found, place: int, marks: int) -> bool:
    if isinstance(fallback.form, Form):
        return marks >= _MARKS_OF_A_LOOP
    return place - fallback.place >= _LINES_AFTER_A_TITLE


def _is_more_than_a_title(header: Header) -> bool:
    if is_long(header) or header.split is str.split:
        return known(header) > 2
    return known(header) > 1 or (len(header.columns) > 1 and not has_shares(header))


def _recognised(text: str, place: int, titles: list[str] | None) -> Found | None:
    readings: list[tuple[Prefix | None, str]] = [(None, text)]
    if prefixed := prefix_of(text):
        # With no header to compare, a time at the start of a row is its first cell.
        readings.insert(bool(titles and prefixed[0].host is None), prefixed)
    for prefix, rest in readings:
        form: Form | Header | None
        if titles:
            form = header_for(titles, rest)
        else:
            form = next((each for each in _FORMS if each.is_marked_by(rest)), None)
            if form is None and (form := read_header(rest)) and known_form(rest):
                form = None
        if form:
            return Found(form, place, prefix)
    return None
