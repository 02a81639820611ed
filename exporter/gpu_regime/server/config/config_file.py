"""The config file as settings. Every error gives the file, the line, the key and the cause."""

import re
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import inspect

from gpu_regime.core.errors import InputError, SettingError, did_you_mean
from gpu_regime.core.settings import Settings
from gpu_regime.server.config.yaml_loader import Document, join_key
from gpu_regime.system.textfiles import display_name, read_text

LARGEST_CONFIG_CHARACTERS = 256 << 10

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


class ConfigFile(NamedTuple):
    settings: Settings
    document: Document


def read_config(path: str) -> ConfigFile:
    return parse_config(display_name(path), read_text(path, LARGEST_CONFIG_CHARACTERS))


def lenient_settings(path: str | None) -> tuple[Settings, InputError | None]:
    """A mistake elsewhere in the config is reported after the restore, not instead of it."""
    try:
        return (read_config(path).settings if path else Settings()), None
    except InputError as error:
        text = ""
        with suppress(InputError):
            text = read_text(path or "", LARGEST_CONFIG_CHARACTERS)
        # Where the file as a whole is not YAML, that one line still may be.
        for part in (text, *re.findall("^state_dir:.*", text, re.MULTILINE)):
            with suppress(InputError):
                match Document("", part).value:
                    case {"state_dir": str(folder)}:
                        return Settings(state_dir=folder), error
        return Settings(), error


def parse_config(name: str, text: str) -> ConfigFile:
    document = Document(name, text)
    given = {} if document.value is None else document.value
    try:
        given = _checked(given, inspect.type_info(Settings), "")
        settings = msgspec.convert(given, Settings, dec_hook=lambda kind, raw: kind.parse(raw))
    except SettingError as error:
        raise document.locate(error) from None
    except msgspec.ValidationError as error:
        located = _LOCATED.fullmatch(str(error))
        cause, key = located.groups() if located else (str(error), "")
        raise document.locate(SettingError(key, _WRONG_TYPE.sub(_in_words, cause))) from None
    return ConfigFile(settings, document)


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
        if item is not None or getattr(fields[name].type, "includes_none", False)
    }
