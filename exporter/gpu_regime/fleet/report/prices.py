"""What an hour of each GPU model costs."""

import math
import re
from collections.abc import Iterable, Mapping

from gpu_regime.core.errors import InputError

_WORD = re.compile(r"[^\W_]+")
# A sign such as $ or R$, or a code such as EUR.
_CURRENCY = r"[A-Za-z]{0,2}[$€£¥₹₩₪₺]|[A-Za-z]{3}"
_AMOUNT = re.compile(rf"({_CURRENCY})?\s*(\d+\.?\d*|\.\d+)\s*({_CURRENCY})?", re.ASCII)


class Prices:
    """Names match by whole words, since A10 is not an A100. The name with the most words wins."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        prices = list(map(_parse, texts))
        self._by_name = {name: amount for name, amount, _ in prices}
        currencies = sorted({currency for *_, currency in prices if currency})
        if len(currencies) > 1:
            raise InputError(f"--price: give one currency, and not {' and '.join(currencies)}")
        self.currency = currencies[0] if currencies else None

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def per_hour(self, gpu_model: str | None) -> float | None:
        fitting = [name for name in self._by_name if _words(name) <= _words(gpu_model or "")]
        best = max(reversed(fitting), key=lambda name: len(_words(name)), default=None)
        return None if best is None else self._by_name[best]

    def cost(self, hours: Mapping[str | None, float]) -> float | None:
        """Of these hours by GPU model. None unless each has a price."""
        costs = [x * each for name, each in hours.items() if (x := self.per_hour(name)) is not None]
        return sum(costs, 0.0) if self and len(costs) == len(hours) else None


def _parse(text: str) -> tuple[str, float, str]:
    name, _, amount = text.rpartition("=")
    found = _AMOUNT.fullmatch(amount.strip())
    if found is None or not math.isfinite(float(found[2])) or (found[1] and found[3]):
        raise InputError(
            f"--price {text}: give a GPU model and its price for an hour, as in H100=2.50, "
            "'H100=2.50 EUR', or 2.50 alone for any model"
        )
    return name, float(found[2]), (found[1] or found[3] or "").upper()


def _words(name: str) -> frozenset[str]:
    return frozenset(_WORD.findall(name.casefold()))
