"""The plain text that ncu prints: a heading for each launch, then tables and advice.

With --print-summary a heading stands for several launches, and each row of a table has their
minimum, maximum and average.
"""

import re
from collections.abc import Iterable, Iterator

from gpu_regime.files.logs.lines import Line
from gpu_regime.files.logs.rows import LogPass
from gpu_regime.kernels.ncu.launches import RawLaunch, field_of, stall_in

_SIZES = r" (?P<grid>\([\d, ]{5,40}\))x\([\d, ]{5,40}\)"
_COUNT = r"\d+(?:[,.]\d{3})*"
_INVOCATIONS = re.compile(
    rf", (?:Invocations ({_COUNT})|({_COUNT}) invocations)\s*$", re.IGNORECASE
)
HEADING_END = re.compile(rf", Context \d+, Stream \d+|{_INVOCATIONS.pattern}", re.IGNORECASE)
# After the name come the grid and block sizes or, before 2022, the date or the count of blocks.
_AFTER_NAME = re.compile(
    rf"(?:{_SIZES}|, \d{{4}}-\w{{3}}-\d\d [\d:]{{8}}|, Block Size \d+, Grid Size (?P<blocks>\d+))?"
    r"(?:, Device \d+)?(?:, CC [\d.]+)?$",
    re.IGNORECASE,
)
_LONGEST_AFTER_NAME_CHARACTERS = 140
_NO_NUMBER = r"-?nan|-?inf|n/a"
_ROW = re.compile(rf"(\S.*?) ((?:\(!\) )?(?:-?\d[\d.,'\u2019 ]*|{_NO_NUMBER}))", re.IGNORECASE)
# A space may group digits, so a number of that kind must end in its decimals.
_NUMBER = rf"(?:\(!\) )?(?:-?\d{{1,3}}(?: \d{{3}})+[.,]\d+|-?\d[\d.,'\u2019]*|{_NO_NUMBER})"
_SUMMARY_ROW = re.compile(rf"(\S.*?) {_NUMBER} {_NUMBER} ({_NUMBER})", re.IGNORECASE)
_LONGEST_ROW_CHARACTERS = 200
_STALL_SENTENCE_LINES = 3
# A name of 4,096 characters in a terminal 80 wide.
_MOST_HEADING_LINES = 52
_MOST_SECTIONS = 100


def join_wrapped_headings(lines: Iterable[Line]) -> Iterator[tuple[int, str]]:
    """ncu indents a heading, so the unindented lines after its start are the rest of it."""
    parts: list[str] = []
    for number, line, _ in lines:
        text = line
        if line.startswith("  "):
            parts = [] if line.lstrip()[:1] in ("", "-") or HEADING_END.search(line) else [line]
        elif parts and line.strip() and len(parts) < _MOST_HEADING_LINES:
            parts.append(line)
            if HEADING_END.search(parts[-2].rstrip("\n") + line):
                text = "".join(part.rstrip("\n") for part in parts) + "\n"
                parts = []
        else:
            parts = []
        yield number, text


def read(lines: Iterable[tuple[int, str]], reading: LogPass) -> Iterator[RawLaunch]:
    body = None
    for number, line in lines:
        heading = HEADING_END.search(line)
        # A section that comes again belongs to another launch.
        if body and (heading or line.strip() in body.sections):
            if not heading:
                reading.note("heading", f"the launch at line {number} has no heading; left out")
            yield body.launch
            body = None
        if heading:
            body = _Body(line, heading.start(), number)
        elif body:
            body.add(line, number, reading)
    if body:
        yield body.launch


class _Body:
    """Reads a heading, whose name and sizes stop at `end`, and the lines under it."""

    def __init__(self, line: str, end: int, number: int) -> None:
        heading = line[:end].strip()
        after = _AFTER_NAME.search(heading, max(len(heading) - _LONGEST_AFTER_NAME_CHARACTERS, 0))
        assert after is not None  # all of its parts are optional
        self.launch = RawLaunch(heading[: after.start()])
        self.launch.add("blocks", after["grid"] or after["blocks"] or "", "", number)
        if invocations := _INVOCATIONS.search(line, end):
            self.launch.add("count", invocations[1] or invocations[2], "", number)
        self._row = _SUMMARY_ROW if invocations else _ROW
        self.sections: set[str] = set()
        self._sentence: list[str] = []

    def add(self, line: str, number: int, reading: LogPass) -> None:
        text = " ".join(line.split())
        if text.startswith("Section: ") and len(self.sections) < _MOST_SECTIONS:
            self.sections.add(line.strip())
        elif self._sentence or "each warp" in text.lower():
            self._sentence.append(text)
            if len(self._sentence) == _STALL_SENTENCE_LINES or text.endswith("."):
                if stall := stall_in(" ".join(self._sentence)):
                    self.launch.add(*stall, "", number)
                self._sentence = []
        elif len(text) <= _LONGEST_ROW_CHARACTERS and (row := self._row.fullmatch(text)):
            # The unit may be missing, and is only one space from the longest name in its table.
            name, _, unit = (row[1], "", "") if field_of(row[1]) else row[1].rpartition(" ")
            # ncu closes every table with a rule, so a row cannot be the true end of a file.
            if (field := field_of(name, unit)) and line.endswith("\n"):
                self.launch.add(field, row[2], unit, number)
            elif field:
                reading.note("cut", f"line {number} is cut short and was left out")
