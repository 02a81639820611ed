"""YAML as plain values and line numbers, without YAML 1.1's surprises.

PyYAML's safe loader reads 22:30 as 1350 and `no` as false, lets a repeated key win silently, and
expands aliases without limit. So PyYAML composes the nodes, and they are given values here.
"""

import re

import yaml

from gpu_regime.core.errors import InputError, SettingError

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


class Document:
    """Making one raises InputError if the text is not YAML, or is past the limits."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self._lines: dict[str, int] = {}  # by key, as in engines[0].url
        self._characters = 0
        nodes = _compose(name, text)
        if len(nodes) > 1:
            raise self._refusal(nodes[1], "a second YAML document; the config must be one")
        self.value = self._value(nodes[0], "", 0) if nodes else None

    def locate(self, error: SettingError) -> InputError:
        """With the file, and the line of the key or else of the section that lacks it."""
        key = error.key
        while key and key not in self._lines:
            key = key[: max(key.rfind("."), key.rfind("["), 0)]
        place = f"{self.name}:{self._lines[key]}" if key else self.name
        return InputError(": ".join(filter(None, [place, error.key, error.cause])))

    def _value(self, node: yaml.Node, key: str, depth: int) -> object:
        self._lines.setdefault(key, node.start_mark.line + 1)
        self._characters += len(key) + len(node.value)
        if depth > DEEPEST_NESTING:
            raise self._refusal(node, _TOO_DEEP)
        if self._characters > MOST_CHARACTERS:
            raise self._refusal(node, f"over {MOST_CHARACTERS:,} characters, counting aliases")
        if node.tag not in _UNTAGGED:
            raise self._refusal(node, f"tags such as {node.tag} are not supported")
        if isinstance(node, yaml.ScalarNode):
            if _NOT_TEXT.search(node.value):
                raise self._refusal(node, f"{key}: holds a character that is not text")
            return node.value if node.style else _plain(node.value)
        if isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            return [self._value(item, f"{key}[{at}]", depth + 1) for at, item in items]
        return self._mapping(node, key, depth)

    def _mapping(self, node: yaml.Node, key: str, depth: int) -> dict[str, object]:
        values: dict[str, object] = {}
        for name, item in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise self._refusal(name, "a key must be a plain word")
            child = join_key(key, name.value)
            if name.value in values:
                raise self._refusal(name, f"{child}: already set on line {self._lines[child]}")
            self._lines[child] = name.start_mark.line + 1
            values[name.value] = self._value(item, child, depth + 1)
        if isinstance(merged := values.get("<<"), dict):
            del values["<<"]
            return merged | values
        return values

    def _refusal(self, node: yaml.Node, cause: str) -> InputError:
        return InputError(f"{self.name}:{node.start_mark.line + 1}: {cause}")


def join_key(parent: str, key: str) -> str:
    return f"{parent}.{key}" if parent else key


def _compose(name: str, text: str) -> list[yaml.Node]:
    try:
        return [each for each in yaml.compose_all(text, yaml.BaseLoader) if each.value != ""]
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{name}{line}: not valid YAML: {cause}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        # The last two are how PyYAML reports an escape such as "\UFFFFFFFF".
        raise InputError(f"{name}: not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"{name}: {_TOO_DEEP}") from None


def _plain(text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text
