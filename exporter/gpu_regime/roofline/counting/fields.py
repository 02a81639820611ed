"""Reads the fields of a config.json, each checked, with errors that name it."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from gpu_regime.core.errors import InputError

_Item = TypeVar("_Item")
# Quantised checkpoints that list every expert of every layer reach several MB.
LONGEST_CONFIG_CHARACTERS = 16 << 20
DEEPEST_NESTING = 32
# Eight times the deepest model in use. It bounds every loop over layers.
MOST_LAYERS = 1024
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
        key = next(filter(self.has, keys), keys[0])
        value = self.values.get(key)
        if value is None and default is not None:
            return default
        if type(value) is not int or not least <= value <= LARGEST_DIMENSION:
            raise self._wrong(key, f"a whole number from {least} to {LARGEST_DIMENSION:,}")
        return value

    def number(self, key: str) -> float:
        value = self.values.get(key)
        if not isinstance(value, int | float) or not 0 < value <= LARGEST_DIMENSION:
            raise self._wrong(key, "a positive number")
        return value

    def flag(self, key: str) -> bool:
        return bool(self._typed(key, bool, "true or false"))

    def text(self, *keys: str) -> str | None:
        key = next(filter(self.has, keys), keys[0])
        value: str | None = self._typed(key, str, "text")
        return value

    def items(self, key: str, kind: type[_Item], most: int = 2 * MOST_LAYERS) -> list[_Item]:
        """An absent list is an empty one. Most are of layers, with some more that draft tokens."""
        values: list[_Item] = self._typed(key, list, "a list") or []
        if len(values) > most or not all(isinstance(each, kind) for each in values):
            raise self._wrong(key, f"a list of at most {most:,} {_PLURALS[kind]}")
        return values

    def section(self, key: str) -> "Fields | None":
        values = self._typed(key, dict, "an object")
        return None if values is None else Fields(values, f"{self.prefix}{key}.")

    def _typed(self, key: str, kind: type, wanted: str) -> Any:
        value = self.values.get(key)
        if value is not None and not isinstance(value, kind):
            raise self._wrong(key, wanted)
        return value

    def _wrong(self, key: str, wanted: str) -> InputError:
        if not self.has(key):
            return self.error(key, "is missing")
        return self.error(key, f"is {shown(self.values[key])} and must be {wanted}")


def parse(text: str, prefix: str = "") -> Fields:
    """Errors begin with `prefix`, both here and when a field is read."""
    # Not msgspec: transformers writes Infinity and NaN, which only Python's own parser takes.
    if len(text) > LONGEST_CONFIG_CHARACTERS:
        raise InputError(f"{prefix}over the limit of {LONGEST_CONFIG_CHARACTERS:,} characters")
    too_deep = InputError(f"{prefix}nested deeper than the limit of {DEEPEST_NESTING} levels")
    try:
        document = json.loads(text.removeprefix("\ufeff"))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{prefix}not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{prefix}not a JSON object, as a Hugging Face config.json is")
    level: list[Any] = [document]
    for _ in range(DEEPEST_NESTING):
        level = [
            child
            for each in level
            for child in (each.values() if isinstance(each, dict) else each)
            if isinstance(child, dict | list)
        ]
    if level:
        raise too_deep
    return Fields(document, prefix)
