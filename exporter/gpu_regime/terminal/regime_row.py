"""A GPU's regimes over time, as a row of letters, which a pipe or a pasted report keeps."""

import math
from collections import defaultdict
from collections.abc import Iterable

from rich.text import Text

# The terminal's own colours, which suit its background, nearest to those of the page.
COLOURS = {"compute": "yellow", "memory": "blue", "balanced": "green", "latency": "magenta"}
LEGEND = "C compute, M memory, B balanced, L latency, . idle, ? unknown"
_LETTERS = {"compute": "C", "memory": "M", "balanced": "B", "latency": "L", "idle": ".", "": " "}


def timeline(spans: Iterable[tuple[float, float, str]], cells: int, cell_seconds: float) -> Text:
    """Each letter is the regime that took most of its cell. Spans count from the first cell."""
    seconds: list[dict[str, float]] = [defaultdict(float) for _ in range(cells)]
    for start, end, regime in spans:
        first, last = int(start / cell_seconds), math.ceil(end / cell_seconds)
        for cell in range(max(first, 0), min(last, cells)):
            overlap = min(end, (cell + 1) * cell_seconds) - max(start, cell * cell_seconds)
            seconds[cell][regime] += overlap
    letters = Text()
    for each in seconds:
        regime = max(each, key=each.__getitem__, default="")
        letters.append(_LETTERS.get(regime, "?"), COLOURS.get(regime))
    return letters
