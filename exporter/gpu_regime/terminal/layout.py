"""Tables, quantities and advice, as the roofline and kernels commands print them."""

import textwrap
from collections.abc import Sequence

from gpu_regime.core.advice.by_regime import Advice
from gpu_regime.core.quantities import duration, figure, scaled

__all__ = ["WIDTH", "advice_lines", "duration", "figure", "paragraph", "scaled", "table"]

WIDTH = 100


def table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Columns as wide as their cells. `alignments` has a < or a > for each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            f"{cell:{side}{width}}"
            for cell, side, width in zip(row, alignments, widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def paragraph(text: str, first: str = "") -> list[str]:
    return textwrap.wrap(
        text,
        WIDTH,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_on_hyphens=False,
    )


def advice_lines(advice: Advice) -> list[str]:
    return [
        advice.title,
        "  Helps:",
        *(f"    + {each}" for each in advice.helps),
        *(["  Will not help:"] if advice.will_not_help else []),
        *(f"    - {each}" for each in advice.will_not_help),
    ]
