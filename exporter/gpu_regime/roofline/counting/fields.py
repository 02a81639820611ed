"""Reads the fields of a config.json, each checked, with errors that name it."""

from collections.abc import Mapping
from typing import Any

from gpu_regime.core.errors import InputError

# Far above any real dimension, and low enough that no product of them overflows a float.
LARGEST_DIMENSION = 1 << 26
_PLURALS = {str: "names", int: "numbers", dict: "objects"}
BY_SIZE_HINT = (
    "Give the model by its size instead: its parameters if it is dense (70B), and both total and "
    "active parameters if it is a mixture of experts (235B-A22B)"
)


def shown(value: object) -> str:
    text = f'"{value}"' if isinstance(value, str) else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


class Fields:
    """One JSON object. A null counts as absent, but is not replaced by a default."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = values
        self.prefix = prefix

    @property
    def hidden(self) -> int:
        return self.size("hidden_size", "n_embd", "n_embed")

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, key: str, cause: str) -> InputError:
        return InputError(f"{self.prefix}{key} {cause}")

    def size(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        """A whole number, under the first of these spellings that is present."""
        key = next(filter(self.has, keys), None)
        if key is None:
            if default is None:
                raise self.error(keys[0], "is missing")
            return default
        value = self.values[key]
        if type(value) is not int or not least <= value <= LARGEST_DIMENSION:
            raise self._wrong(key, f"a whole number from {least} to {LARGEST_DIMENSION:,}")
        return value

    def number(self, key: str) -> float:
        value = self.values.get(key)
        if value is None:
            raise self.error(key, "is missing")
        if not isinstance(value, int | float) or not 0 < value <= LARGEST_DIMENSION:
            raise self._wrong(key, "a positive number")
        return value

    def flag(self, key: str) -> bool:
        return bool(self._typed(key, bool, "true or false"))

    def text(self, *keys: str) -> str | None:
        key = next(filter(self.has, keys), keys[0])
        value: str | None = self._typed(key, str, "text")
        return value

    def items(self, key: str, kind: type) -> list[Any] | None:
        values: list[Any] | None = self._typed(key, list, "a list")
        if values is not None and not all(isinstance(each, kind) for each in values):
            raise self._wrong(key, f"a list of {_PLURALS[kind]}")
        return values

    def section(self, key: str) -> "Fields | None":
        values = self._typed(key, dict, "an object")
        return None if values is None else Fields(values, f"{self.prefix}{key}.")

    def sections(self, key: str) -> "list[Fields]":
        items = self.items(key, dict)
        if not items:
            raise self.error(key, "is missing")
        return [Fields(each, f"{self.prefix}{key}[{n}].") for n, each in enumerate(items)]

    def _typed(self, key: str, kind: type, wanted: str) -> Any:
        value = self.values.get(key)
        if value is not None and not isinstance(value, kind):
            raise self._wrong(key, wanted)
        return value

    def _wrong(self, key: str, wanted: str) -> InputError:
        return self.error(key, f"is {shown(self.values[key])} and must be {wanted}")
