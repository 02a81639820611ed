"""Finds which form a log has, and hands its lines to that form's reader."""

from collections.abc import Callable, Iterator
from itertools import chain, dropwhile, islice
from typing import NamedTuple

from gpu_regime.files.logs import json_lines, nvidia_smi, query_json, scrape
from gpu_regime.files.logs.dates import DateLines
from gpu_regime.files.logs.header import Header, Shape, header_for, read_header, split
from gpu_regime.files.logs.lines import Prefix, prefix_of, without_prefix
from gpu_regime.files.logs.refusals import known_form, refusal
from gpu_regime.files.logs.rows import Line, LogPass, Row
from gpu_regime.files.logs.table_reader import read_table
from gpu_regime.files.recording.format import is_recording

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

    is_marked_by: Callable[[str], object]
    read: Callable[[Iterator[Line], DateLines, LogPass], Iterator[Row]]
    may_be_preamble: bool = True


class _Found(NamedTuple):
    form: Form | Header
    place: int  # among the lines
    prefix: Prefix | None


_ANSWER = Form(query_json.ANSWER_MARK.search, query_json.read_answers)
_FORMS = (
    _ANSWER,
    Form(json_lines.header_in, json_lines.read_objects),
    Form(scrape.PAGE_MARK.match, scrape.read_pages, may_be_preamble=False),
    Form(nvidia_smi.TABLE_MARK.match, nvidia_smi.read_tables),
    Form(nvidia_smi.REPORT_MARK.match, nvidia_smi.read_reports),
)


def read_rows(
    lines: Iterator[Line], given: Header | None, dates: DateLines, reading: LogPass
) -> tuple[Iterator[Row], bool]:
    """The rows, and whether they are whole. If not, they may be pieces of rows, in any order."""
    seen: list[Line] = []
    form, place, prefix = _find(lines, seen, given, reading)
    if form is _ANSWER:
        seen = list(dropwhile(lambda line: line[1].lstrip()[:1] not in ("{", "["), seen)) or seen
    if isinstance(form, Form):
        return form.read(without_prefix(chain(seen, lines), prefix), dates, reading), False
    if prefix is None and not given:
        seen += islice(lines, _LINES_AFTER_A_TITLE)
        prefix = _prefix_of_rows(form, seen[place + 1 :])
    number = seen[place][0]
    titles = sum(not dates.read(text) for _, text, _ in without_prefix(iter(seen[:place]), prefix))
    if titles > _MOST_TITLE_LINES:
        reading.note("title", f"the {number - 1:,} lines above the header were left out")
    below = without_prefix(chain(seen[place + (not given) :], lines), prefix)
    return read_table(form, number, below, dates, reading), form.shape is Shape.PLAIN


def _find(
    lines: Iterator[Line], seen: list[Line], given: Header | None, reading: LogPass
) -> _Found:
    """Adds each line that it reads to `seen`."""
    title: _Found | None = None
    marks: list[_Found] = []
    room, limit = MOST_CHARACTERS_BEFORE_HEADER, None
    for place, line in enumerate(lines):
        seen.append(line)
        if is_recording(line[1]):
            raise reading.error(line[0], "a recording starts here; delete the lines above it")
        found = _recognised(line[1], place, given)
        if found and isinstance(found.form, Form):
            marks.append(found)
        if found and (_is_sure(found.form) or len(marks) == _MARKS_OF_A_LOOP):
            return found
        title = title or found
        if title and not marks and place - title.place >= _LINES_AFTER_A_TITLE:
            break
        if (room := room - len(line[1])) < 0 or place >= MOST_LINES_BEFORE_HEADER:
            limit = f"{MOST_LINES_BEFORE_HEADER:,} lines and "
            limit += f"{MOST_CHARACTERS_BEFORE_HEADER:,} characters"
            break
    if marks:
        return marks[0]
    if title and not any(known_form(text) for _, text, _ in seen[: title.place]):
        return title
    raise refusal(seen, given, limit, reading)


def _recognised(text: str, place: int, given: Header | None) -> _Found | None:
    readings: list[tuple[Prefix | None, str]] = [(None, text)]
    if prefixed := prefix_of(text):
        # With no header to compare, a time at the start of a row is its first cell.
        readings.insert(bool(given and prefixed[0].host is None), prefixed)
    for prefix, rest in readings:
        if form := header_for(given, rest) if given else _form_of(rest):
            return _Found(form, place, prefix)
    return None


def _form_of(text: str) -> Form | Header | None:
    if form := next((each for each in _FORMS if each.is_marked_by(text)), None):
        return form
    header = read_header(text)
    return None if header and known_form(text) else header


def _is_sure(form: Form | Header) -> bool:
    """Whether the line that shows this form is more than a title, or something a job printed."""
    if isinstance(form, Form):
        return not form.may_be_preamble
    if form.is_given or (form.shape is Shape.WIDE and len(form.columns) > 1):
        return True
    return form.known > (2 if form.shape is Shape.LONG or not form.delimiter else 1)


def _prefix_of_rows(header: Header, below: list[Line]) -> Prefix | None:
    """A batch script may echo the header itself, and have `srun --label` write the rows."""
    for _, text, _ in below:
        if (found := prefix_of(text)) and found[0].host:
            cells = split(found[1], header.delimiter)
            if len(cells) == len(header.columns) > 1 and cells[0].strip()[:1].isdigit():
                return found[0]
    return None
