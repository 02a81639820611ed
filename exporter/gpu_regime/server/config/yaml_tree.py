"""YAML as plain values and line numbers, without YAML 1.1's surprises.

PyYAML's own loader reads 22:30 as 1350 and `no` as false, lets a repeated key win silently, and
expands aliases without limit. So only its parser is used, and the values are built here.
"""

import re
from collections.abc import Iterator

import yaml
from msgspec import Struct

from gpu_regime.core.errors import InputError

# These two count each use of an alias in full.
DEEPEST_NESTING = 20
MOST_VALUES = 50_000
# A message may quote a value, and so spell out every alias in it.
MOST_ALIASED_CHARACTERS = 1 << 20
# Every value under a key has that key in its path.
LONGEST_KEY_CHARACTERS = 100

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"[-+]?(?:0|[1-9]\d{0,17})", re.ASCII)
_FLOAT = re.compile(r"[-+]?(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d{1,2})?", re.ASCII)
# A quoted escape can spell these, and no file name or label can hold them.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_MERGE_KEY = "<<"


class Document(Struct, frozen=True):
    value: object
    lines: dict[str, int]  # by key, as in engines[0].url


def parse_yaml(name: str, text: str) -> Document:
    try:
        return _Builder(name, yaml.parse(text, Loader=yaml.BaseLoader)).document()
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{name}{line}: not valid YAML: {cause}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        # The last two are how PyYAML reports an escape such as "\UFFFFFFFF".
        raise InputError(f"{name}: not valid YAML: {str(error).splitlines()[0]}") from None


def join_key(parent: str, key: str) -> str:
    return f"{parent}.{key}" if parent else key


class _Builder:
    def __init__(self, name: str, events: Iterator[yaml.Event]) -> None:
        self._name = name
        self._events = events
        self._lines: dict[str, int] = {}
        self._anchors: dict[str | None, object] = {}
        self._values = 0
        self._characters = 0

    def document(self) -> Document:
        values: list[object] = []
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, "", 0)
                if value is not None and values:
                    raise self._error(event, "a second YAML document; the config must be one")
                values += [] if value is None else [value]
        return Document(values[0] if values else {}, self._lines)

    def _value(self, event: yaml.Event, key: str, depth: int) -> object:
        self._lines.setdefault(key, _line(event))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"*{event.anchor} names no anchor that ends above it")
            value = self._anchors[event.anchor]
            self._count(event, value, depth)
            return value
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        if event.tag:
            raise self._error(event, f"tags such as {event.tag} are not supported")
        self._count(event, None, depth)
        if isinstance(event, yaml.ScalarEvent):
            if _NOT_TEXT.search(event.value):
                raise self._error(event, f"{key}: holds a character that is not text")
            value = event.value if event.style else _plain(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = enumerate(self._children())
            value = [self._value(item, f"{key}[{index}]", depth + 1) for index, item in items]
        else:
            value = self._mapping(key, depth)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _mapping(self, key: str, depth: int) -> dict[str, object]:
        own: dict[str, object] = {}
        merged: dict[str, object] = {}
        seen: dict[str, int] = {}
        for event in self._children():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be a plain word")
            if len(event.value) > LONGEST_KEY_CHARACTERS:
                raise self._error(
                    event, f"a key is over the limit of {LONGEST_KEY_CHARACTERS} characters"
                )
            child = join_key(key, event.value)
            if child in seen:
                raise self._error(event, f"{child}: already set on line {seen[child]}")
            seen[child] = self._lines[child] = _line(event)
            value = self._value(next(self._events), child, depth + 1)
            if event.value == _MERGE_KEY and isinstance(value, dict):
                merged = value
            else:
                own[event.value] = value
        return merged | own

    def _children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count(self, event: yaml.Event, aliased: object, depth: int) -> None:
        """One more value, with all that is in it if an alias stands for it."""
        self._values += 1
        self._characters += len(aliased) if isinstance(aliased, str) else 0
        if depth > DEEPEST_NESTING:
            raise self._error(event, f"nested deeper than the limit of {DEEPEST_NESTING}")
        if self._values > MOST_VALUES:
            raise self._error(event, f"over the limit of {MOST_VALUES:,} values, counting aliases")
        if self._characters > MOST_ALIASED_CHARACTERS:
            raise self._error(
                event, f"aliases repeat over the limit of {MOST_ALIASED_CHARACTERS:,} characters"
            )
        if isinstance(aliased, dict | list):
            for each in aliased.values() if isinstance(aliased, dict) else aliased:
                self._count(event, each, depth + 1)

    def _error(self, event: yaml.Event, cause: str) -> InputError:
        return InputError(f"{self._name}:{_line(event)}: {cause}")


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1


def _plain(text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text
