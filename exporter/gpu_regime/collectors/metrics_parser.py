"""Picks a few series out of a Prometheus text page.

prometheus_client's parser takes about 23 ms for an engine's 100 KB page, of which we want a dozen
lines, every second. Here one regular expression finds those lines, and only they are parsed.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

# These bound what a page within the size limit can cost us.
MOST_SERIES = 5000
LONGEST_LINE_BYTES = 8192
_LABEL_SETS_KEPT = 1024

_LABEL = re.compile(r'\s*([A-Za-z_]\w*)\s*=\s*"((?:[^"\\]|\\.)*+)"\s*(?:,|$)', re.ASCII)
_ESCAPE = re.compile(r"\\(.)")


class PageError(Exception):
    """The page is not usable metrics. The text is the same for as long as the fault is."""


class Series(NamedTuple):
    labels: Mapping[str, str]
    value: float


class Picker:
    def __init__(self, names: Iterable[str]) -> None:
        self._lines = re.compile(rb"\n(%s)([{ \t][^\n]*)" % _any_of(sorted(set(names))).encode())

    def pick(self, page: bytes) -> dict[str, list[Series]]:
        """The wanted series that the page has, by name. A value may be NaN. Raises PageError."""
        if page[:256].lstrip().startswith(b"<"):
            raise PageError("the page is HTML, not Prometheus metrics")
        found: dict[str, list[Series]] = {}
        for count, match in enumerate(self._lines.finditer(b"\n" + page)):
            if count == MOST_SERIES:
                raise PageError(f"the page has over {MOST_SERIES} series of the kinds we read")
            name = match[1].decode()
            found.setdefault(name, []).append(_series(name, match[2]))
        return found


def _any_of(names: list[str]) -> str:
    """A pattern for sorted names with their shared beginnings factored out, as `re` does not."""
    branches: dict[str, list[str]] = {}
    for name in names:
        branches.setdefault(name[:1], []).append(name[1:])
    parts = [
        re.escape(first) + _any_of(rests) if first else "" for first, rests in branches.items()
    ]
    return parts[0] if len(parts) == 1 else f"(?:{'|'.join(parts)})"


def _series(name: str, rest: bytes) -> Series:
    if len(rest) > LONGEST_LINE_BYTES:
        raise PageError(f"a line of {name} is over the limit of {LONGEST_LINE_BYTES} bytes")
    # An OpenMetrics exemplar has braces of its own, after the value.
    head, exemplar, tail = rest.rpartition(b" # {")
    if exemplar and head.count(b'"') % 2 == head.count(b'\\"') % 2 and b"}" in tail:
        rest = head
    labels, _, figures = rest.rpartition(b"}")
    try:
        return Series(_labels(labels), float(figures.split()[0]))
    except (ValueError, IndexError):
        raise PageError(f"a line of {name} is malformed") from None


@functools.lru_cache(_LABEL_SETS_KEPT)
def _labels(raw: bytes) -> Mapping[str, str]:
    text = raw.decode(errors="replace").strip().removeprefix("{")
    labels = {}
    position = 0
    while position < len(text):
        match = _LABEL.match(text, position)
        if match is None:
            raise ValueError(text)
        labels[match[1]] = _ESCAPE.sub(lambda each: "\n" if each[1] == "n" else each[1], match[2])
        position = match.end()
    return MappingProxyType(labels)
