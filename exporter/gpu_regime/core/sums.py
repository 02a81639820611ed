"""Arithmetic on records of sums: numbers, dicts of them and structs of them, nested at will.

None and a missing key both mean "not measured". They add as 0 and stay absent if all terms are.
"""

from collections.abc import Iterable
from functools import reduce
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

_Sums = TypeVar("_Sums")


def added(first: _Sums, second: _Sums) -> _Sums:
    one: Any = first
    other: Any = second
    if one is None or other is None:
        return second if one is None else first
    if isinstance(one, (float, int)):
        result: Any = one + other
    elif isinstance(one, dict):
        result = one | {key: added(one.get(key), value) for key, value in other.items()}
    else:
        result = type(one)(*map(added, astuple(one), astuple(other)))
    return result  # type: ignore[no-any-return]


def total(terms: Iterable[_Sums], zero: _Sums) -> _Sums:
    return reduce(added, terms, zero)


def scaled(sums: _Sums, factor: float) -> _Sums:
    value: Any = sums
    if value is None or factor == 1:
        return sums
    if isinstance(value, dict):
        result: Any = {key: scaled(each, factor) for key, each in value.items()}
    elif isinstance(value, Struct):
        result = type(value)(*(scaled(each, factor) for each in astuple(value)))
    else:
        result = value * factor
    return result  # type: ignore[no-any-return]


def increase(before: _Sums | None, now: _Sums) -> _Sums:
    """How much counters have grown. One that has fallen has started again from 0."""
    old: Any = before
    new: Any = now
    if old is None or new is None:
        return now
    if isinstance(new, dict):
        result: Any = {key: increase(old.get(key), value) for key, value in new.items()}
    elif isinstance(new, Struct):
        result = type(new)(*map(increase, astuple(old), astuple(new)))
    else:
        result = new - old if new >= old else new
    return result  # type: ignore[no-any-return]


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None
