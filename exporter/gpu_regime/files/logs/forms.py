"""Finds which form a log has and hands it to that form's reader, or says why it has none."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple, TypeAlias

from gpu_regime.core.errors import InputError
from gpu_regime.files.logs import header, nvidia_smi, saved_series, table_reader
from gpu_regime.files.logs.header import MOST_COLUMNS, Header, Shape
from gpu_regime.files.logs.lines import FilePass, Line, Prefix, prefix_of, without_prefix
from gpu_regime.files.logs.rows import GOOD_COMMAND, Row, quoted
from gpu_regime.files.recording.format import is_recording

# Room for title rows, a job's own output, or the Go runtime's series on a metrics page.
MOST_LINES_BEFORE_HEADER = 20_000
# Each title of each line is looked at, so a wide table of something else takes a second or two.
MOST_CHARACTERS_BEFORE_HEADER = 2 << 20
_LIMIT = f"{MOST_LINES_BEFORE_HEADER:,} lines and {MOST_CHARACTERS_BEFORE_HEADER:,} characters"

_MOST_TITLE_LINES = 5
# A job often prints nvidia-smi's table or some JSON, and starts its real log further down. A form
# whose marks have come this often is the log itself.
_MARKS_OF_A_LOOP = 8
# A title such as "GPU utilization" is also the header of a table with one column.
_LINES_AFTER_A_TITLE = 10

_Reader: TypeAlias = Callable[[Iterator[Line], FilePass], Iterator[Row]]
# The forms that have no header, by what marks a line as theirs. A new form's reader goes here.
_FORMS: dict[Callable[[str], object], _Reader] = {
    saved_series.ANSWER_MARK.search: saved_series.read_answers,
    table_reader.header_of_object: table_reader.read_objects,
    saved_series.PAGE_MARK.match: saved_series.read_pages,
    nvidia_smi.TABLE_MARK.match: nvidia_smi.read_tables,
    nvidia_smi.REPORT_MARK.match: nvidia_smi.read_reports,
}

_LOG_THIS = f"log with: {GOOD_COMMAND}"
_NAME_THE_COLUMNS = (
    "If there is none, or its titles do not say which metric they hold, name every column, as in "
    "--columns timestamp,index,utilization.gpu or --columns time,gpu0_util,gpu1_util"
)
_USE_RECORD = "for an engine's figures beside the GPU's, use gpu-regime record"
# What people have in place of a log, by a line that only it holds.
_OTHER_TOOLS = {
    r'.*\bKernel Name[" ]*[,;\t]|==PROF==|\s*Section: .*Speed Of Light': (
        "an export of Nsight Compute; give it to gpu-regime kernels"
    ),
    r".*<nvidia_smi_log>|.*DOCTYPE nvidia_smi_log": "XML, which is not read; leave out -x",
    r"\s*#.*\bgpu\s+pid\s+type\s": "nvidia-smi pmon, which logs processes; use nvidia-smi dmon",
    r".*\bpid,.*\bused_(?:gpu_)?memory": f"nvidia-smi's list of processes; {_LOG_THIS}",
    r"\[\d+\] .*\| +\d+(?:°|')C,": f"gpustat's output, which is not read; {_LOG_THIS}",
    r".*\bGR3D_FREQ ": "the output of tegrastats, which is not read",
    r"=+ ROCm System|.*\bGPU use \(%\)|\| npu-smi ": "another maker's tool; only NVIDIA's are read",
    r".*\b(?:CUDA GPU Kernel Summary|Total Time \(ns\))": (
        f"a report of Nsight Systems, which times kernels but has no counters; {_LOG_THIS}"
    ),
    r"(?:# \w+ )?(?:vllm:|sglang:|llamacpp:|tgi_|trtllm_)\w": f"an engine's metrics; {_USE_RECORD}",
    r"(?:# \w+ )?gpu_regime_\w+[ {]": "gpu-regime's own page; use gpu-regime report --prometheus",
    r"(?i:.{0,60}\bgpu.{0,5}(?:load|util\w*|usage) ?[:=] ?[\d.]+ ?%)": (
        f"a script's own text, with figures among words, which is not read; {_LOG_THIS}"
    ),
    r"\s*(?i:<!doctype html|<html)": "a web page; save the data itself, and check the login",
    r"PAR1|SQLite format 3|.HDF$|ARROW1": "a binary table; export it as CSV",
    r"NVIDIA-SMI has failed|.*nvidia-smi: (?:command )?not found|Failed to initialize NVML": (
        "an error from nvidia-smi, which logged nothing"
    ),
}
_LINES_LOOKED_AT = 500
_PATTERNS = {re.compile(pattern): text for pattern, text in _OTHER_TOOLS.items()}


class _Found(NamedTuple):
    form: _Reader | Header
    place: int  # among the lines
    prefix: Prefix | None


def read_rows(
    lines: Iterator[Line], given: Header | None, reading: FilePass
) -> tuple[Iterator[Row], bool]:
    """The rows, and whether they are whole. If not, they may be pieces of rows, in any order."""
    seen: list[Line] = []
    form, place, prefix = _find(lines, seen, given, reading)
    if not isinstance(form, Header):
        return form(without_prefix(chain(seen, lines), prefix), reading), False
    if prefix is None and not given and len(form.columns) > 1:
        # A batch script may echo the header itself, and have `srun --label` write the rows.
        seen += islice(lines, _LINES_AFTER_A_TITLE)
        rows = (_recognised(text, place, form) for _, text, _ in seen[place + 1 :])
        prefix = next((row.prefix for row in rows if row and row.prefix and row.prefix.host), None)
    number, above = seen[place][0], without_prefix(seen[:place], prefix)
    if sum(not reading.read_date(text) for _, text, _ in above) > _MOST_TITLE_LINES:
        reading.note("title", f"the {number - 1:,} lines above the header were left out")
    below = without_prefix(chain(seen[place + (not given) :], lines), prefix)
    return table_reader.read_table(form, number, below, reading), form.shape is Shape.PLAIN


def _find(
    lines: Iterator[Line], seen: list[Line], given: Header | None, reading: FilePass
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
        if found and not isinstance(found.form, Header):
            marks.append(found)
        if found and (_is_sure(found.form) or len(marks) == _MARKS_OF_A_LOOP):
            return found
        title = title or found
        if title and not marks and place - title.place >= _LINES_AFTER_A_TITLE:
            break
        if (room := room - len(line[1])) < 0 or place >= MOST_LINES_BEFORE_HEADER:
            limit = _LIMIT
            break
    if marks:
        return marks[0]
    if title and not any(_other_tool(text) for _, text, _ in seen[: title.place]):
        return title
    raise _refusal(seen, given, limit, reading)


def _recognised(text: str, place: int, given: Header | None) -> _Found | None:
    readings: list[tuple[Prefix | None, str]] = [(None, text)]
    if prefixed := prefix_of(text):
        # With no header to compare, a time at the start of a row is its first cell.
        readings.insert(bool(given and prefixed[0].host is None), prefixed)
    for prefix, rest in readings:
        if form := header.header_for(given, rest) if given else _form_of(rest):
            return _Found(form, place, prefix)
    return None


def _form_of(text: str) -> _Reader | Header | None:
    if reader := next((each for is_marked, each in _FORMS.items() if is_marked(text)), None):
        return reader
    found = header.read_header(text)
    return None if found and _other_tool(text) else found


def _is_sure(form: _Reader | Header) -> bool:
    """Whether the line that shows this form is more than a title, or something a job printed."""
    if not isinstance(form, Header):
        return form is saved_series.read_pages
    if form.is_given or (form.shape is Shape.WIDE and len(form.columns) > 1):
        return True
    return form.known > (2 if form.shape is Shape.LONG or not form.delimiter else 1)


def _other_tool(text: str) -> str | None:
    return next((what for pattern, what in _PATTERNS.items() if pattern.match(text[:2000])), None)


def _refusal(
    lines: list[Line], given: Header | None, limit: str | None, reading: FilePass
) -> InputError:
    """`lines` are the file's first, and `limit` is the one that ended the search, if any did."""
    if given:
        row = next((text for _, text, _ in lines if any(map(str.isdigit, text))), None)
        example = f", such as {quoted(row)}," if row else ""
        lack = f"no line{example} has the {len(given.columns)} cells that --columns names"
        return reading.error(None, f"{lack}, with numbers where it expects them")
    filled = [line for line in lines if line[1].strip()][:_LINES_LOOKED_AT]
    if not filled:
        lack = f"no text within the limit of {limit}" if limit else "the file is empty"
        return reading.error(None, lack)
    for number, text, _ in filled:
        if what := _other_tool(text):
            return reading.error(number, f"this is {what}")
    if filled[0][1].lstrip().startswith(("{", "[{", "[\n")):
        lines_of = "an object on each line with a key such as gpu_util"
        return reading.error(None, f"this JSON is neither an answer of Prometheus nor {lines_of}")
    # A title row may stand above the line that was meant as the header.
    number, text, _ = max(filled[: _MOST_TITLE_LINES + 1], key=lambda line: _width(line[1]) > 1)
    if (count := _width(text)) > MOST_COLUMNS:
        return reading.error(number, f"{count:,} columns are over the limit of {MOST_COLUMNS:,}")
    where = f"within the limit of {limit}" if limit else "below"
    cause = f"{quoted(text)} is not a header that says how busy a GPU was, nor is any line {where}"
    return reading.error(number, f"{cause}. {_NAME_THE_COLUMNS}; or {_LOG_THIS}")


def _width(text: str) -> int:
    return max(map(text.count, header.DELIMITERS)) + 1
