"""Tables, quantities and advice, as the roofline and kernels commands print them."""

import textwrap
from collections.abc import Sequence

from gpu_regime.core.advice.by_regime import Advice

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


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def scaled(value: float, units: dict[str, float]) -> str:
    """In the largest unit that the value reaches. `units` go from large to small."""
    name = next((name for name, size in units.items() if value >= size), [*units][-1])
    return f"{figure(value / units[name])} {name}"


def duration(seconds: float) -> str:
    return scaled(seconds, {"s": 1, "ms": 1e-3, "us": 1e-6})


def advice_lines(advice: Advice) -> list[str]:
    return [
        advice.title,
        "  Helps:",
        *(f"    + {each}" for each in advice.helps),
        *(["  Will not help:"] if advice.will_not_help else []),
        *(f"    - {each}" for each in advice.will_not_help),
    ]
