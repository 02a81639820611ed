"""The config file as settings. Every error gives the file, the line, the key and the cause."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias
from urllib.parse import urlsplit

import msgspec
from msgspec import inspect

from gpu_regime.core.engines import EngineTarget
from gpu_regime.core.errors import InputError, SettingError, did_you_mean
from gpu_regime.core.gpus import GpuSelector
from gpu_regime.core.roofline.models import Model, ModelSettings
from gpu_regime.core.settings import Settings
from gpu_regime.server.config.yaml_loader import Document, join_key
from gpu_regime.system.textfiles import display_name, read_text

LARGEST_CONFIG_CHARACTERS = 256 << 10

_UUID = re.compile(r"(GPU|MIG)-[\w/-]+", re.ASCII)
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


class Configuration(msgspec.Struct, frozen=True):
    settings: Settings = Settings()
    engines: tuple[EngineTarget, ...] = ()


_Finish: TypeAlias = Callable[[Settings], Configuration]


def load(path: str | None, engine_url: str | None = None) -> Configuration:
    """For the node itself: the models' files are read, the zones known and the engines named.

    `engine_url` is that of `serve --engine`. Its target names no GPU, and so is on all.
    """
    given = (EngineTarget(_default_name(engine_url), (str(engine_url),), ()),) if engine_url else ()

    def on_the_node(settings: Settings) -> Configuration:
        if given and settings.engines:
            raise SettingError("engines", "cannot be used with --engine: add that one to this list")
        for index, rule in enumerate(settings.gpus):
            _check_selectors(f"gpus[{index}].match", rule.match)
        if settings.perturbation.enabled or settings.perturbation.maintenance_windows:
            from gpu_regime.clock_test import windows

            windows.check(settings.perturbation, settings.interval)
        return Configuration(settings, given + _checked_engines(settings))

    return read_config(path, on_the_node)


def read_config(path: str | None, finish: _Finish = Configuration) -> Configuration:
    """`finish` is given the settings, and its SettingError gets the file and the line too."""
    if path is None:
        return finish(Settings())
    return parse_config(display_name(path), read_text(path, LARGEST_CONFIG_CHARACTERS), finish)


def lenient_settings(path: str | None) -> tuple[Settings, InputError | None]:
    """A mistake elsewhere in the config is reported after the restore, not instead of it."""
    try:
        return read_config(path or None).settings, None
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


def parse_config(name: str, text: str, finish: _Finish = Configuration) -> Configuration:
    document = Document(name, text)
    given = {} if document.value is None else document.value
    try:
        given = _strict(given, inspect.type_info(Settings), "")
        settings = msgspec.convert(given, Settings, dec_hook=lambda kind, raw: kind.parse(raw))
        return finish(settings)
    except SettingError as error:
        raise document.locate(error) from None
    except msgspec.ValidationError as error:
        located = _LOCATED.fullmatch(str(error))
        cause, key = located.groups() if located else (str(error), "")
        raise document.locate(SettingError(key, _WRONG_TYPE.sub(_in_words, cause))) from None


def _in_words(match: re.Match[str]) -> str:
    wanted = [_TYPE_WORDS.get(name, name) for name in match[1].split(" | ") if name != "null"]
    return f"expected {' or '.join(wanted)}, found {_TYPE_WORDS.get(match[2], match[2])}"


def _strict(value: object, kind: inspect.Type, key: str) -> object:
    """Refuse unknown keys and words with a hint, and take a known word in any letter case."""
    if isinstance(kind, inspect.UnionType):
        for member in kind.types:
            value = _strict(value, member, key)
    elif isinstance(kind, inspect.VarTupleType) and isinstance(value, list):
        return [_strict(item, kind.item_type, f"{key}[{at}]") for at, item in enumerate(value)]
    elif isinstance(kind, inspect.StructType) and isinstance(value, dict):
        return _strict_section(value, kind, key)
    elif isinstance(kind, inspect.EnumType | inspect.LiteralType) and isinstance(value, str):
        members = kind.values if isinstance(kind, inspect.LiteralType) else kind.cls
        words = {str(each).casefold(): str(each) for each in members}
        if value.casefold() not in words:
            raise SettingError(key, f'"{value}" is not one of {", ".join(words.values())}')
        return words[value.casefold()]
    return value


def _strict_section(value: dict[str, object], kind: inspect.StructType, key: str) -> object:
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
        name: _strict(item, fields[name].type, join_key(key, name))
        for name, item in value.items()
        if item is not None or getattr(fields[name].type, "includes_none", False)
    }


def _checked_engines(settings: Settings) -> tuple[EngineTarget, ...]:
    targets: dict[str, EngineTarget] = {}
    for index, engine in enumerate(settings.engines):
        key, name = f"engines[{index}]", engine.name or _default_name(engine.url)
        _check_selectors(f"{key}.gpus", engine.gpus)
        if name in targets:
            cause = f'another engine is "{name}" too: give each a name of its own'
            raise SettingError(f"{key}.name", cause)
        same_named = {*engine.__struct_fields__} & {*EngineTarget.__struct_fields__} - {"model"}
        targets[name] = EngineTarget(
            id=name,
            urls=(str(engine.url),),
            model=_model(f"{key}.model", engine.model) if engine.model else None,
            threshold_ratio=None if engine.threshold is None else float(engine.threshold),
            **{field: getattr(engine, field) for field in same_named},
        )
    return tuple(targets.values())


def _default_name(url: str) -> str:
    """The port, unlike the place in the list, stays the same when another engine is added."""
    address = urlsplit(url)
    return f"engine-{address.port or address.scheme}"


def _model(key: str, model: str | ModelSettings) -> Model:
    from gpu_regime.roofline.model_config import load_model

    try:
        return load_model(model)
    except InputError as error:
        raise SettingError(key, str(error)) from None


def _check_selectors(key: str, selectors: Sequence[GpuSelector]) -> None:
    if not selectors:
        raise SettingError(key, "names no GPU: list indexes or UUIDs, as in [0, 1]")
    for index, each in enumerate(selectors):
        if not (each >= 0 if isinstance(each, int) else _UUID.fullmatch(each)):
            cause = "is neither an index (an unquoted number) nor a UUID (GPU-..., MIG-...)"
            raise SettingError(f"{key}[{index}]", f"{each!r} {cause}")
