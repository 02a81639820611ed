"""Blanks out the secrets that a server repeats in its errors and warnings."""

import re
from collections.abc import Iterable, Iterator

_RUN = re.compile(r"[A-Za-z0-9]+")
# Any other character may come back escaped, as in %2F, \u0026 or &quot;, in up to this many.
_LONGEST_ESCAPE = 12
# A server may cut a secret short or quote a part of it, so a run this long is a secret by itself.
_TELLING_LENGTH = 8
# A shorter secret, such as a tenant called 1, is blanked out only where it is a whole word.
_SHORTEST_INSIDE_A_WORD = 4


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    ordered = sorted(filter(None, secrets), key=len, reverse=True)
    for pattern in (*map(_whole, ordered), *(part for each in ordered for part in _parts(each))):
        text = re.sub(pattern, "***", text, flags=re.IGNORECASE)
    return text


def _whole(secret: str) -> str:
    pattern = re.escape(secret)
    if len(secret) < _SHORTEST_INSIDE_A_WORD:
        return rf"(?:(?<!\w)|(?<=%..)|(?<=%25..)){pattern}(?!\w)"
    pieces = _RUN.findall(secret)
    if sum(map(len, pieces)) < _SHORTEST_INSIDE_A_WORD:
        return pattern
    gaps = (rf".{{1,{_LONGEST_ESCAPE * len(gap)}}}?" for gap in _RUN.split(secret)[1:-1])
    return f"{pattern}|{pieces[0]}{''.join(map(str.__add__, gaps, pieces[1:]))}"


def _parts(secret: str) -> Iterator[str]:
    for run in (secret, *_RUN.findall(secret)):
        if len(run) >= _TELLING_LENGTH:
            yield rf"{re.escape(run[:_TELLING_LENGTH])}[^\s\"',;&]*"
