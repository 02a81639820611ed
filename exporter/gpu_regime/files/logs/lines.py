"""Deals with what terminals, crashes, launchers and loops with `date` add to a log's lines."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from gpu_regime.files.logs.rows import CellError, LogPass
from gpu_regime.files.logs.timestamps import TimeParser, is_calendar_word
from gpu_regime.system.textfiles import LONGEST_LINE_CHARACTERS

# Its number, its text, and the task or host that a launcher such as `srun -l` put before it.
Line: TypeAlias = tuple[int, str, str]

_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")
# Shorter runs come from text in UTF-16 that was appended to the file.
_NUL_RUN = "\0" * 4
# A file has an end however many NUL bytes it holds, but a pipe need not.
_MOST_NULS_IN_A_PIPE = 1 << 27

_INSIDE_QUOTES = r'(?:[^"]|"")*+'
_CELL = rf'(?: *+"{_INSIDE_QUOTES}" *+|[^",;\t|\n]*+)'
_WHOLE_ROW = re.compile(rf"{_CELL}(?:[,;\t|]{_CELL})*+\n?")
_OPEN_ROW = re.compile(rf'(?:{_CELL}[,;\t|])*+ *+"{_INSIDE_QUOTES}')
_MOST_LINES_IN_A_ROW = 16

_DATE_LINE = re.compile(
    r"[\s=#*>\[\"'-]*+(?:(?:current |system )?(?:time ?stamp|time|date)\s*+[:=]?\s*+)?"
    r"([^=#*<\]\"'\n]{8,60}?)(?:[\s=#*<\]\"',;:-]*+)",
    re.IGNORECASE,
)
_TIME = re.compile(r"\d:\d\d(?::\d\d| [AP]M)|^1\d{9}(?:\.\d+|\d{3})?$")
_DATE = re.compile(r"\d[-/.]\d+[-/.]\d|[A-Za-z]{3} +\d|\d{4}\D")
_WORD = re.compile(r"[A-Za-z]+")
_ZONE = re.compile(r"[A-Z]{1,4}T|UTC|MSK|WIB|[TZ]|[APap][Mm]")
_LONGEST_DATE_LINE = 200


class Prefix(NamedTuple):
    """What another program put before each line. The pattern's group tells the lines apart."""

    pattern: re.Pattern[str]
    host: str | None  # the format of the host's name, or None where the group is a time


_PREFIXES = (
    Prefix(re.compile(r" *(\d{1,6}): "), "task-{}"),  # srun --label
    Prefix(re.compile(r"\[\d+,(\d+)\]<std(?:out|err)>: ?"), "task-{}"),  # mpirun --tag-output
    Prefix(re.compile(r"\[(\d{1,6})\]:? "), "task-{}"),  # mpiexec -prepend-rank
    Prefix(re.compile(r"\([\w.]{1,80} (pid=\d+(?:, ip=[\d.]+)?)\) "), "{}"),  # Ray
    Prefix(re.compile(r"(\d{1,3}(?:\.\d{1,3}){3}): "), "{}"),  # pdsh, with addresses
    Prefix(re.compile(r"\[([A-Za-z][\w./-]{0,200})\]:? ?"), "{}"),  # kubectl logs --prefix
    Prefix(re.compile(r"([A-Za-z][\w.-]{0,200}): "), "{}"),  # pdsh, clush
    Prefix(re.compile(r"([A-Za-z][\w.-]{0,200}-\d+) +\| "), "{}"),  # docker compose
    # ts, kubectl logs --timestamps, and the logs of CI jobs.
    Prefix(
        re.compile(
            r"\[?((?:\d{4}[-/]\d\d[-/]\d\d[T ]|[A-Z][a-z]{2} +\d\d? )?"
            r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
            r"(?:Z|[-+]\d\d:?\d\d)?)\]? "
        ),
        None,
    ),
)


class FilePass(LogPass):
    """A pass over one file's lines, which follows the dates among them."""

    def __init__(self, name: str, log: LogPass | None = None) -> None:
        super().__init__(name, log)
        self._parser = TimeParser(None, [], self)
        self._fullness = 0
        self._time: float | None = None
        self.needs_dates = False

    def date(self) -> float | None:
        """The latest, for a row that has no time of its own."""
        self.needs_dates = True
        return self._time

    def read_date(self, text: str) -> bool:
        """Whether the line holds a time and nothing else."""
        found = _DATE_LINE.fullmatch(text) if len(text) < _LONGEST_DATE_LINE else None
        if not found or not _TIME.search(found[1]):
            return False
        words = _WORD.findall(found[1])
        if not all(is_calendar_word(word) or _ZONE.fullmatch(word) for word in words):
            return False
        # A job may print a time of day or a long number, which is no date beside real ones.
        fullness = 1 if ":" not in found[1] else 2 if _DATE.search(found[1]) else 0
        if fullness < self._fullness:
            return False
        self._fullness = fullness
        try:
            self._time = self._parser.parse(found[1])
        except CellError:
            return False
        return True


def cleaned(texts: Iterable[str], reading: LogPass) -> Iterator[Line]:
    """A line over the limit comes in pieces, which only JSON may do."""
    number = nuls = 0
    in_json = False
    for text in texts:
        number += not in_json
        if in_json or len(text) >= LONGEST_LINE_CHARACTERS or "\0" in text:
            is_cut = len(text) >= LONGEST_LINE_CHARACTERS and not text.endswith("\n")
            # A crash, or logrotate's copytruncate, leaves a run of NUL bytes of any length.
            if "\0" in text:
                nuls += text.count("\0")
                if nuls > _MOST_NULS_IN_A_PIPE and isinstance(texts, Iterator):
                    limit = f"{_MOST_NULS_IN_A_PIPE:,} NUL bytes in a pipe"
                    raise reading.error(None, f"over the limit of {limit}; give the file's name")
                reading.note_once("the file holds NUL bytes, which were left out")
                text = _without_nul(text)  # noqa: PLW2901
            if is_cut and text and not in_json and text.lstrip()[:1] not in ("{", "["):
                raise reading.error(
                    number, f"over the limit of {LONGEST_LINE_CHARACTERS:,} characters a line"
                )
            in_json = is_cut
        # Files that were joined end to end each bring their own byte-order mark.
        if "\x1b" in text or "\ufeff" in text:
            yield number, _COLOUR.sub("", text).removeprefix("\ufeff"), ""
        elif text:
            yield number, text, ""


def _without_nul(text: str) -> str:
    """Text before a run of them is a row that a crash cut short, and no part of the row after."""
    after = text.rpartition(_NUL_RUN)[2].replace("\0", "")
    return after if after.strip() else text.replace("\0", "")


def join_quoted_lines(lines: Iterator[Line]) -> Iterator[Line]:
    """Makes one line of a CSV row whose quoted cell has a line break in it.

    Amid a job's own output, one stray quote would make the csv module swallow the rest of the file.
    So lines are joined only if the quote opens a cell and a later one closes it.
    """
    held: list[Line] = []
    for line in lines:
        if not held and line[1].count('"') % 2 == 0:
            yield line
            continue
        held.append(line)
        while held:
            text, is_opened = "".join(each[1] for each in held), held[0][1].count('"') % 2
            if is_opened and len(held) < _MOST_LINES_IN_A_ROW and _OPEN_ROW.fullmatch(text):
                break
            if is_opened and _WHOLE_ROW.fullmatch(text):
                held = [(held[0][0], text, "")]
            yield held.pop(0)
    yield from held


def prefix_of(text: str) -> tuple[Prefix, str] | None:
    """The prefix that this line may have, and the line without it."""
    for prefix in _PREFIXES:
        if found := prefix.pattern.match(text):
            rest = text[found.end() :]
            # Both dmon tools begin a header with "#", and a time before it is read as a column.
            return None if prefix.host is None and rest.lstrip()[:1] == "#" else (prefix, rest)
    return None


def without_prefix(lines: Iterable[Line], prefix: Prefix | None) -> Iterator[Line]:
    """A time becomes a line of its own, as if `date` had written it."""
    if prefix is None:
        yield from lines
        return
    for number, text, _ in lines:
        found = prefix.pattern.match(text)
        if found and prefix.host is None:
            yield number, f"{found[1]}\n", ""
        host = prefix.host.format(found[1]) if found and prefix.host else ""
        yield number, text[found.end() :] if found else text, host


def taken(lines: Iterator[Line], characters: int) -> list[Line]:
    """The next lines, up to the one with which they pass this length."""
    some = []
    for line in lines:
        some.append(line)
        if (characters := characters - len(line[1])) < 0:
            break
    return some
