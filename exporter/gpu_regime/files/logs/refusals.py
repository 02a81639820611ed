"""Says why a file is no log that we can read, and how to get one."""

import re

from gpu_regime.core.errors import InputError
from gpu_regime.files.logs.columns import ColumnRole
from gpu_regime.files.logs.header import (
    DELIMITERS,
    MOST_COLUMNS,
    Header,
    candidates,
    delimiters_in,
    split,
)
from gpu_regime.files.logs.lines import prefix_of
from gpu_regime.files.logs.rows import GOOD_COMMAND, Line, LogPass, quoted

_LOG_THIS = f"log with: {GOOD_COMMAND}"
_USE_RECORD = "for an engine's figures beside the GPU's, use gpu-regime record"
# What people have in place of a log, by a line that only it holds.
_KNOWN_FORMS = {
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
_NUMBER = re.compile(r"[-+]?\d[\d.,]*(?:e[-+]?\d+)? ?(%|MiB|W|MHz)?|\[?N/A\]?|-")
_NAME_NO_METRIC = {ColumnRole[each] for each in ("TIME", "ELAPSED", "INDEX", "HOST", "VALUE")}
_LEGEND = re.compile(r"gpu|cuda|nvidia\d|^\d{1,2}$|^value|\{", re.IGNORECASE)
# The usual order of the columns that have each unit.
_GUESSES = {
    "%": ("utilization.gpu", "utilization.memory"),
    "MiB": ("memory.used", "memory.total"),
    "W": ("power.draw", "power.limit"),
    "MHz": ("clocks.sm", "clocks.mem"),
}
_PATTERNS = {re.compile(pattern): text for pattern, text in _KNOWN_FORMS.items()}


def known_form(text: str) -> str | None:
    return next((what for pattern, what in _PATTERNS.items() if pattern.match(text[:2000])), None)


def refusal(
    lines: list[Line], given: Header | None, limit: str | None, reading: LogPass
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
        if what := known_form(text):
            return reading.error(number, f"this is {what}")
    if filled[0][1].lstrip().startswith(("{", "[{", "[\n")):
        return reading.error(
            filled[0][0],
            "this JSON is neither the answer of Prometheus's query_range nor an object on each "
            "line with a key such as gpu_util",
        )
    for number, text, _ in filled:
        if cause := _fault_of_header(text) or _missing_header(text):
            return reading.error(number, cause)
    number, text, _ = filled[0]
    where = f"within the limit of {limit}" if limit else "below"
    return reading.error(
        number, f"{quoted(text)} is not a header of a GPU log, nor is any line {where}; {_LOG_THIS}"
    )


def _fault_of_header(text: str) -> str | None:
    count = max(map(text.count, DELIMITERS)) + 1
    if count > MOST_COLUMNS:
        return f"{count:,} columns are over the limit of {MOST_COLUMNS:,}; keep those of the GPUs"
    columns = candidates(text)[0].columns
    meanings = {each.meaning for each in columns if not each.title[:1].isdigit()} - {None}
    if len(columns) < 2 or not meanings:
        return None
    unnamed = [each for each in columns if each.meaning in (None, ColumnRole.VALUE)]
    if meanings <= _NAME_NO_METRIC and unnamed and all(_is_legend(each.title) for each in unnamed):
        titles = [f"gpu{unnamed.index(c)}_util" if c in unnamed else c.title for c in columns[:9]]
        example = ",".join(titles) if len(unnamed) > 1 else ",".join(titles).replace("gpu0", "gpu")
        return (
            f"columns such as {quoted(unnamed[0].title)} do not say which metric they hold; put "
            "{{__name__}} in Grafana's legend, or name every column, as in "
            f"--columns {quoted(example)}"
        )
    titles = [each.title for each in columns if each.title]
    return f"no column says how busy a GPU was, among {quoted(', '.join(titles))}; {_LOG_THIS}"


def _is_legend(title: str) -> bool:
    """A GPU's number or name alone, and no word for what was measured."""
    return bool(_LEGEND.search(title)) and not re.search("mem|temp|pow|clock|fan", title.casefold())


def _missing_header(text: str) -> str | None:
    text = found[1] if (found := prefix_of(text)) and found[0].host else text
    cells = [cell.strip() for cell in split(text, next(iter(delimiters_in(text)), None))]
    numbers = [_NUMBER.fullmatch(cell) for cell in cells]
    if not cells or 2 * sum(map(bool, numbers)) < len(cells) or not re.search(r"\d", text):
        return None
    if len(cells) == 1 and not re.fullmatch(r"\d{1,3}(?: %)?", cells[0]):
        return None
    left = {unit: list(titles) for unit, titles in _GUESSES.items()}
    if any(each and each[1] for each in numbers):
        example = ",".join(_guess(at, cell, left) for at, cell in enumerate(cells[:20]))
    else:
        example = "timestamp,index,utilization.gpu,..." if len(cells) > 1 else "utilization.gpu"
    return (
        f"{quoted(text)} is a row with no header above it; name its columns ({len(cells)}) as they "
        f"were given to --query-gpu, for example --columns {example}"
    )


def _guess(place: int, cell: str, left: dict[str, list[str]]) -> str:
    found = _NUMBER.fullmatch(cell)
    if found and left.get(found[1]):
        return left[found[1]].pop(0)
    if re.search(r"\d:\d\d:\d\d(?:\.\d+)?$", cell) and not re.match(r"\w{4,8}:", cell):
        return "timestamp"
    if cell.startswith(("NVIDIA", "Tesla", "GeForce", "Quadro")):
        return "name"
    if cell.startswith("GPU-"):
        return "uuid"
    return "index" if place < 2 and len(cell) == 1 and cell.isdecimal() else "other"
