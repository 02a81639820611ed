"""The config file as settings. Every error gives the file, the line, the key and the cause."""

import re
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import Struct, inspect

from gpu_regime.core.errors import InputError, SettingError, did_you_mean
from gpu_regime.core.settings import Settings
from gpu_regime.server.config.yaml_loader import join_key, parse_yaml
from gpu_regime.system.textfiles import display_name, read_text

LARGEST_CONFIG_CHARACTERS = 256 << 10

_Section = TypeVar("_Section", bound=Struct)
_LOCATED = re.compile(r"(.*) - at `\$\.?(.*)`", re.DOTALL)
_WRONG_TYPE = re.compile(r"Expected `([\w |]+)`, got `(\w+)`")
_TYPE_WORDS = {
    "array": "a list",
    "bool": "true or false",
    "float": "a number",
    "int": "a whole number",
    "null": "nothing",
    "object": "a mapping of keys",
    "str": "text",
}


class ConfigFile(Struct, frozen=True):
    name: str
    settings: Settings
    lines: dict[str, int]

    def locate(self, error: SettingError) -> InputError:
        return _locate(error, self.name, self.lines)


def read_config(path: str) -> ConfigFile:
    return parse_config(display_name(path), read_text(path, LARGEST_CONFIG_CHARACTERS))


def lenient_settings(config_path: str | None) -> tuple[Settings, InputError | None]:
    """A mistake elsewhere in the config is reported after the restore, not instead of it."""
    try:
        return (read_config(config_path).settings if config_path else Settings()), None
    except InputError as error:
        with suppress(InputError, yaml.YAMLError, RecursionError):
            text = read_text(config_path or "", LARGEST_CONFIG_CHARACTERS)
            for line in text.splitlines():
                if line.startswith("state_dir:"):
                    value = yaml.load(line, yaml.BaseLoader)
                    if isinstance(value, dict) and isinstance(value.get("state_dir"), str):
                        return Settings(state_dir=value["state_dir"]), error
        return Settings(), error


def parse_config(name: str, text: str) -> ConfigFile:
    document = parse_yaml(name, text)
    try:
        return ConfigFile(name, to_settings(document.value, Settings), document.lines)
    except SettingError as error:
        raise _locate(error, name, document.lines) from None


def to_settings(value: object, section: type[_Section]) -> _Section:
    """Plain values as a section of the settings. Raises SettingError."""
    value = _checked(value, inspect.type_info(section), "")
    try:
        return msgspec.convert(value, section, dec_hook=_parse_scalar)
    except msgspec.ValidationError as error:
        located = _LOCATED.fullmatch(str(error))
        cause, key = located.groups() if located else (str(error), "")
        raise SettingError(key, _WRONG_TYPE.sub(_in_words, cause)) from None


def _parse_scalar(kind: Any, value: object) -> object:
    return kind.parse(value)


def _in_words(match: re.Match[str]) -> str:
    wanted = [_TYPE_WORDS.get(name, name) for name in match[1].split(" | ") if name != "null"]
    return f"expected {' or '.join(wanted)}, found {_TYPE_WORDS.get(match[2], match[2])}"


def _checked(value: object, kind: inspect.Type, key: str) -> object:
    """Refuse unknown keys and words with a hint, and take a known word in any letter case."""
    if isinstance(kind, inspect.UnionType):
        for member in kind.types:
            value = _checked(value, member, key)
    elif isinstance(kind, inspect.VarTupleType) and isinstance(value, list):
        return [_checked(item, kind.item_type, f"{key}[{at}]") for at, item in enumerate(value)]
    elif isinstance(kind, inspect.StructType) and isinstance(value, dict):
        return _checked_section(value, kind, key)
    elif isinstance(kind, inspect.EnumType | inspect.LiteralType) and isinstance(value, str):
        members = kind.values if isinstance(kind, inspect.LiteralType) else kind.cls
        words = {str(each).casefold(): str(each) for each in members}
        if value.casefold() not in words:
            raise SettingError(key, f'"{value}" is not one of {", ".join(words.values())}')
        return words[value.casefold()]
    return value


def _checked_section(value: dict[str, object], kind: inspect.StructType, key: str) -> object:
    fields = {field.encode_name: field for field in kind.fields}
    for name in value:
        if name not in fields:
            hint = did_you_mean(name, fields) or f" (the keys here are {', '.join(fields)})"
            raise SettingError(join_key(key, name), f"unknown key{hint}")
    for name, field in fields.items():
        if field.required and value.get(name) is None:
            raise SettingError(join_key(key, name), "must be given")
    # A key with nothing under it, as when its lines are commented out, keeps its default.
    # Where a setting can be null, though, null is its value.
    return {
        name: _checked(item, fields[name].type, join_key(key, name))
        for name, item in value.items()
        if item is not None or _can_be_null(fields[name].type)
    }


def _can_be_null(kind: inspect.Type) -> bool:
    return isinstance(kind, inspect.UnionType) and kind.includes_none


def _locate(error: SettingError, name: str, lines: dict[str, int]) -> InputError:
    key = error.key
    while key and key not in lines:
        key = key[: max(key.rfind("."), key.rfind("["), 0)]
    place = f"{name}:{lines[key]}" if key else name
    return InputError(": ".join(filter(None, [place, error.key, error.cause])))
