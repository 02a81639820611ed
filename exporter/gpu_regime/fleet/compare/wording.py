"""The sentences of a comparison. Names go in backticks, where Markdown shows them as text."""

from collections.abc import Iterable

from gpu_regime.fleet.curve.records import Outcome

# From best to worst.
VERDICTS = {
    Outcome.FASTER: "faster",
    Outcome.SAME: "same",
    Outcome.CANNOT_TELL: "inconclusive",
    Outcome.SLOWER: "slower",
}
_MOST_NAMES = 20


def quoted(name: str) -> str:
    return "`" + name.replace("`", "'") + "`"


def listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MOST_NAMES
    text = ", ".join(map(quoted, distinct[:_MOST_NAMES])) or "none"
    return f"{text} and {more} more" if more > 0 else text


def length(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
