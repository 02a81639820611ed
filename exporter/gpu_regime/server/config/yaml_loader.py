"""YAML as plain values and line numbers, without YAML 1.1's surprises.

PyYAML's safe loader reads 22:30 as 1350 and `no` as false, lets a repeated key win silently, and
expands aliases without limit. So PyYAML composes the nodes, and they are given values here.
"""

import re

import yaml
from msgspec import Struct

from gpu_regime.core.errors import InputError

# These count each use of an alias in full, and the characters of each value's key too.
DEEPEST_NESTING = 20
MOST_CHARACTERS = 1 << 20

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"[-+]?(?:0|[1-9]\d{0,17})", re.ASCII)
_FLOAT = re.compile(r"[-+]?(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d{1,2})?", re.ASCII)
# A quoted escape can spell these, and no file name or label can hold them.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_UNTAGGED = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map")}
_TOO_DEEP = f"nested deeper than the limit of {DEEPEST_NESTING}"


class Document(Struct, frozen=True):
    value: object
    lines: dict[str, int]  # by key, as in engines[0].url


def parse_yaml(name: str, text: str) -> Document:
    try:
        nodes = [each for each in yaml.compose_all(text, yaml.BaseLoader) if each.value != ""]
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{name}{line}: not valid YAML: {cause}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        # The last two are how PyYAML reports an escape such as "\UFFFFFFFF".
        raise InputError(f"{name}: not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"{name}: {_TOO_DEEP}") from None
    loader = _Loader(name)
    if len(nodes) > 1:
        raise loader.error(nodes[1], "a second YAML document; the config must be one")
    value = loader.value(nodes[0], "", 0) if nodes else None
    return Document({} if value is None else value, loader.lines)


def join_key(parent: str, key: str) -> str:
    return f"{parent}.{key}" if parent else key


class _Loader:
    def __init__(self, name: str) -> None:
        self.lines: dict[str, int] = {}
        self._name = name
        self._characters = 0

    def value(self, node: yaml.Node, key: str, depth: int) -> object:
        self.lines.setdefault(key, node.start_mark.line + 1)
        self._characters += len(key) + len(node.value)
        if depth > DEEPEST_NESTING:
            raise self.error(node, _TOO_DEEP)
        if self._characters > MOST_CHARACTERS:
            raise self.error(node, f"over {MOST_CHARACTERS:,} characters, counting aliases")
        if node.tag not in _UNTAGGED:
            raise self.error(node, f"tags such as {node.tag} are not supported")
        if isinstance(node, yaml.ScalarNode):
            if _NOT_TEXT.search(node.value):
                raise self.error(node, f"{key}: holds a character that is not text")
            return node.value if node.style else _plain(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [
                self.value(item, f"{key}[{at}]", depth + 1) for at, item in enumerate(node.value)
            ]
        return self._mapping(node, key, depth)

    def error(self, node: yaml.Node, cause: str) -> InputError:
        return InputError(f"{self._name}:{node.start_mark.line + 1}: {cause}")

    def _mapping(self, node: yaml.Node, key: str, depth: int) -> dict[str, object]:
        values: dict[str, object] = {}
        for name, item in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise self.error(name, "a key must be a plain word")
            child = join_key(key, name.value)
            if name.value in values:
                raise self.error(name, f"{child}: already set on line {self.lines[child]}")
            self.lines[child] = name.start_mark.line + 1
            values[name.value] = self.value(item, child, depth + 1)
        if isinstance(merged := values.get("<<"), dict):
            del values["<<"]
            return merged | values
        return values


def _plain(text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text
