"""Reads a number as tools, spreadsheets and people write it."""

import math
import re
import unicodedata
from contextlib import suppress

from gpu_regime.files.logs.rows import CellError, quoted

_ABSENT = frozenset(
    {"", "-", "--", "\u2013", "\u2014", "n/a", "na", "#n/a", "nan", "null", "none", "err!", "error"}
    | {"not supported", "not available", "unknown error", "gpu is lost", "gpu requires reset"}
    | {"insufficient permissions", "no data", "not found", "deprecated", "unknown", "undefined"}
    | {"#div/0!", "#value!", "#num!", "#ref!", "#null!"}
    | {"-nan", "inf", "+inf", "-inf", "infinity", "-infinity"}
)
_NUMBER = re.compile(r"([-+]?[0-9.,][0-9.,' ]{0,80}(?:e[-+]?[0-9]+)?) ?(\D{0,12})")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:[,.][0-9]{3})+")


def is_absent(cell: str) -> bool:
    return cell.strip().strip("[]<>").casefold() in _ABSENT


def number(cell: str, *, grouped: bool = False) -> tuple[float, str] | None:
    """A cell's number and unit, or None if it is absent. With `grouped`, 1,410 is not 1.41."""
    text = " ".join(unicodedata.normalize("NFKC", cell).split())
    text = text.strip("'\"").casefold().replace("\u2212", "-")
    if is_absent(text):
        return None
    if match := _NUMBER.fullmatch(text):
        digits = match[1].replace(" ", "").replace("'", "")
        if grouped and _GROUPED.fullmatch(digits):
            digits = digits.replace(",", "").replace(".", "")
        elif digits.rfind(",") > digits.rfind(".") and digits.count(",") == 1:
            digits = digits.replace(".", "").replace(",", ".")
        with suppress(ValueError):
            if math.isfinite(value := float(digits.replace(",", "") if "." in digits else digits)):
                return value, match[2]
    raise CellError(f"{quoted(cell)} is not a number")


def is_number(cell: str) -> bool:
    """An absent value, such as N/A, counts as one."""
    try:
        number(cell)
    except CellError:
        return False
    return True


def size(cell: str) -> float:
    """A cell's number whatever its unit, or NaN."""
    try:
        return (number(cell) or (math.nan,))[0]
    except CellError:
        return math.nan
