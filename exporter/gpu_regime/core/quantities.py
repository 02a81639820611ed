"""Figures and names as they are written for people, in every command, page and reason."""

from collections.abc import Iterable, Mapping

ABSENT = "-"

MINUTE, HOUR, DAY = 60, 3600, 86400
_SPANS = {"d": DAY, "h": HOUR, "min": MINUTE, "s": 1}


def percent(ratio: float | None, decimals: int = 0) -> str:
    """A share under 1% keeps a decimal, so that one busy SM of a whole GPU does not read as 0%."""
    if ratio is None:
        return ABSENT
    return f"{ratio:.{max(decimals, 1) if 0.0005 <= abs(ratio) < 0.0095 else decimals}%}"


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def scaled(value: float, units: Mapping[str, float]) -> str:
    """In the largest unit that the value reaches. `units` go from large to small."""
    name = next((name for name, size in units.items() if value >= size), [*units][-1])
    return f"{figure(value / units[name])} {name}"


def duration(seconds: float) -> str:
    """For a kernel, a step or a token."""
    return scaled(seconds, {"s": 1, "ms": 1e-3, "us": 1e-6})


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(names: Iterable[str], most: int = 3) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def span(seconds: float, decimals: int = 1) -> str:
    """For a length of time that a person would wait."""
    unit = next((unit for unit, size in _SPANS.items() if seconds >= 1.99 * size), "s")
    return f"{round(seconds / _SPANS[unit], decimals):g} {unit}"


def title_of(*names: str | None) -> str:
    return "/".join(filter(None, names))
