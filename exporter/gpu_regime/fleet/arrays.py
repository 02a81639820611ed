"""Grouping, and the few other operations on tables that NumPy lacks."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpu_regime.fleet.curve import load

Floats: TypeAlias = load.Column
Mask: TypeAlias = load.Mask
Index: TypeAlias = NDArray[np.intp]

_Key = TypeVar("_Key", bound=Hashable)
_T = TypeVar("_T")


def grouped(items: Iterable[_T], by: Callable[[_T], _Key]) -> dict[_Key, list[_T]]:
    groups: dict[_Key, list[_T]] = {}
    for item in items:
        groups.setdefault(by(item), []).append(item)
    return groups


class Groups(Generic[_Key]):
    """Rows that share a key."""

    def __init__(self, keys: Iterable[_Key]) -> None:
        numbers: dict[_Key, int] = {}
        self.of_row = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)
        self.keys = list(numbers)
        self._order = np.argsort(self.of_row, kind="stable")
        self._starts = np.flatnonzero(np.diff(self.of_row[self._order], prepend=-1))
        self.first_row = self._order[self._starts]

    def sum(self, values: Floats) -> Floats:
        return np.add.reduceat(values[self._order], self._starts)

    def max(self, values: Floats) -> Floats:
        """NaN counts only where all are."""
        return np.fmax.reduceat(values[self._order], self._starts)


def over(above: Floats, below: Floats) -> Floats:
    """The ratio, or 0 where there is nothing to divide by."""
    return np.divide(above, below, out=np.zeros(np.broadcast(above, below).shape), where=below > 0)


def quotient(above: Floats, below: Floats) -> Floats:
    """The ratio, or NaN where there is nothing to divide by."""
    return above / np.where(below > 0, below, np.nan)


def added_up(one: Floats, other: Floats) -> Floats:
    """A term that is absent counts as 0, unless both are."""
    both = one + other
    return np.where(np.isnan(both), np.fmax(one, other), both)


def first_known(*choices: Floats | float) -> Floats:
    known = np.asarray(choices[0])
    for choice in choices[1:]:
        known = np.where(np.isnan(known), choice, known)
    return known
