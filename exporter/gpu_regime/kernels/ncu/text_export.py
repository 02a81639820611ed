"""The plain text that ncu prints: a heading for each launch, then tables and advice.

With --print-summary a heading stands for several launches, and each row of a table has their
minimum, maximum and average.
"""

import re
from collections.abc import Callable, Iterable, Iterator

from gpu_regime.kernels.ncu.launches import Cell, RawLaunch
from gpu_regime.kernels.ncu.metric_names import field_of, stall_in

_SIZES = r" (?P<grid>\([\d, ]{5,40}\))x\([\d, ]{5,40}\)"
_COUNT = r"\d+(?:[,.]\d{3})*"
_HEADING_END = re.compile(
    rf", (?:Context \d+, Stream \d+|Invocations {_COUNT}\s*$|{_COUNT} invocations\s*$)",
    re.IGNORECASE,
)
_INVOCATIONS = re.compile(
    rf", (?:Invocations ({_COUNT})|({_COUNT}) invocations)\s*$", re.IGNORECASE
)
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


def starts(line: str) -> bool:
    return _HEADING_END.search(line) is not None


def join_wrapped_headings(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """ncu indents a heading, so the unindented lines after its start are the rest of it."""
    parts: list[str] = []
    for number, line in lines:
        text = line
        if line.startswith("  "):
            parts = [] if line.lstrip()[:1] in ("", "-") or starts(line) else [line]
        elif parts and line.strip() and len(parts) < _MOST_HEADING_LINES:
            parts.append(line)
            if starts(parts[-2].rstrip("\n") + line):
                text = "".join(part.rstrip("\n") for part in parts) + "\n"
                parts = []
        else:
            parts = []
        yield number, text


def read(lines: Iterable[tuple[int, str]], warn: Callable[[str], None]) -> Iterator[RawLaunch]:
    body = None
    for number, line in lines:
        if heading := _HEADING_END.search(line):
            if body:
                yield body.launch
            body = _Body(_launch(line, heading.start(), number), warn)
        elif body and not body.add(line, number):
            warn(f"line {number} starts a launch that has no heading, which was left out")
            yield body.launch
            body = None
    if body:
        yield body.launch


class _Body:
    """Reads the lines under one heading."""

    def __init__(self, launch: RawLaunch, warn: Callable[[str], None]) -> None:
        self.launch = launch
        self._warn = warn
        self._row_pattern = _SUMMARY_ROW if "count" in launch.cells else _ROW
        self._sections: set[str] = set()
        self._sentence: list[str] = []

    def add(self, line: str, number: int) -> bool:
        """False if the line belongs to another launch, which shows when a section comes again."""
        if line.lstrip().startswith("Section: "):
            if line.strip() in self._sections:
                return False
            if len(self._sections) < _MOST_SECTIONS:
                self._sections.add(line.strip())
        elif self._sentence or "each warp" in line.lower():
            self._sentence.append(line)
            if len(self._sentence) == _STALL_SENTENCE_LINES or line.rstrip().endswith("."):
                if stall := stall_in(" ".join(self._sentence)):
                    self.launch.add(stall[0], Cell(stall[1], "", number))
                self._sentence = []
        elif row := _row(line, number, self._row_pattern):
            # ncu closes every table with a rule, so a row cannot be the true end of a file.
            if line.endswith("\n"):
                self.launch.add(*row)
            else:
                self._warn(f"line {number} is cut short and was left out")
        return True


def _launch(line: str, end: int, number: int) -> RawLaunch:
    heading = line[:end].strip()
    after = _AFTER_NAME.search(heading, max(len(heading) - _LONGEST_AFTER_NAME_CHARACTERS, 0))
    assert after is not None  # all of its parts are optional
    launch = RawLaunch(heading[: after.start()])
    if blocks := after["grid"] or after["blocks"]:
        launch.add("blocks", Cell(blocks, "", number))
    if invocations := _INVOCATIONS.search(line, end):
        launch.add("count", Cell(invocations[1] or invocations[2], "", number))
    return launch


def _row(line: str, number: int, pattern: re.Pattern[str]) -> tuple[str, Cell] | None:
    text = " ".join(line.split())
    match = pattern.fullmatch(text) if len(text) <= _LONGEST_ROW_CHARACTERS else None
    if match is None:
        return None
    # The unit may be missing, and is only one space from the longest name in its table.
    shorter, _, last_word = match[1].rpartition(" ")
    for name, unit in ((match[1], ""), (shorter, last_word)):
        if key := field_of(name, unit):
            return key, Cell(match[2], unit, number)
    return None
