"""Settings that have been checked against the world: files read, zones known, engines named."""

import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from msgspec import Struct

from gpu_regime.core.engines import EngineTarget
from gpu_regime.core.errors import InputError, SettingError
from gpu_regime.core.gpus import GpuSelector
from gpu_regime.core.roofline.models import Model, ModelSettings
from gpu_regime.core.settings import Settings
from gpu_regime.server.config.config_file import read_config

_UUID = re.compile(r"(GPU|MIG)-[\w/-]+", re.ASCII)


class Configuration(Struct, frozen=True):
    settings: Settings = Settings()
    engines: tuple[EngineTarget, ...] = ()


def load(path: str | None, engine_url: str | None = None) -> Configuration:
    """`engine_url` is that of `serve --engine`. Its target names no GPU, and so is on all."""
    given = (EngineTarget(_default_name(engine_url), (str(engine_url),), ()),) if engine_url else ()
    if path is None:
        return Configuration(engines=given)
    settings, document = read_config(path)
    try:
        if given and settings.engines:
            raise SettingError("engines", "cannot be used with --engine: add that one to this list")
        for index, rule in enumerate(settings.gpus):
            _check_selectors(f"gpus[{index}].match", rule.match)
        if settings.perturbation.enabled or settings.perturbation.maintenance_windows:
            from gpu_regime.clock_test import windows

            windows.check(settings.perturbation, settings.interval)
        return Configuration(settings, given + _checked_engines(settings))
    except SettingError as error:
        raise document.locate(error) from None


def load_settings(path: str | None) -> Configuration:
    """For a program that is not on the node, and so lacks the files that the engines name."""
    return Configuration() if path is None else Configuration(read_config(path).settings)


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
