"""What an hour of each GPU model costs."""

import math
import re
from collections.abc import Iterable, Mapping

from gpu_regime.core.errors import InputError

_WORD = re.compile(r"[^\W_]+")
_AMOUNT = re.compile(r"[$€£]?\s*(\d+\.?\d*|\.\d+)", re.ASCII)


class Prices:
    """Names match by whole words, since A10 is not an A100. The name with the most words wins."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._by_name = dict(map(_parse, texts))

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def per_hour(self, gpu_model: str | None) -> float | None:
        fitting = [name for name in self._by_name if _words(name) <= _words(gpu_model or "")]
        best = max(reversed(fitting), key=lambda name: len(_words(name)), default=None)
        return None if best is None else self._by_name[best]

    def cost(self, hours: Mapping[str | None, float]) -> float | None:
        """Of these hours by GPU model. None unless each has a price."""
        total = 0.0
        for gpu_model, each in hours.items():
            if (price := self.per_hour(gpu_model)) is None:
                return None
            total += price * each
        return total if self else None


def _parse(text: str) -> tuple[str, float]:
    name, _, amount = text.rpartition("=")
    found = _AMOUNT.fullmatch(amount.strip())
    if found is None or not math.isfinite(float(found[1])):
        raise InputError(
            f"--price {text}: give a GPU model and its price for an hour, as in H100=2.50, "
            "or 2.50 alone for any model"
        )
    return name, float(found[1])


def _words(name: str) -> frozenset[str]:
    return frozenset(_WORD.findall(name.casefold()))
