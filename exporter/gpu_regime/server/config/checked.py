"""Settings that have been checked against the world: files read, zones known, engines named."""

import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from msgspec import Struct, structs

from gpu_regime.core.engines import EngineSettings, EngineTarget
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
    file = read_config(path)
    try:
        if given and file.settings.engines:
            raise SettingError("engines", "cannot be used with --engine: add that one to this list")
        _check(file.settings)
        return Configuration(file.settings, given + _checked_engines(file.settings))
    except SettingError as error:
        raise file.locate(error) from None


def load_settings(path: str | None) -> Configuration:
    """For a program that is not on the node, and so lacks the files that the engines name."""
    return Configuration() if path is None else Configuration(read_config(path).settings)


def _check(settings: Settings) -> None:
    for index, rule in enumerate(settings.gpus):
        _check_selectors(f"gpus[{index}].match", rule.match)
    if settings.perturbation.enabled or settings.perturbation.maintenance_windows:
        from gpu_regime.clock_test import windows

        windows.check(settings.perturbation, settings.interval)


def _checked_engines(settings: Settings) -> tuple[EngineTarget, ...]:
    targets: dict[str, EngineTarget] = {}
    for index, engine in enumerate(settings.engines):
        key = f"engines[{index}]"
        target = _target(key, engine)
        if target.id in targets:
            raise SettingError(
                f"{key}.name", f'another engine is "{target.id}" too: give each a name of its own'
            )
        targets[target.id] = target
    return tuple(targets.values())


def _target(key: str, engine: EngineSettings) -> EngineTarget:
    _check_selectors(f"{key}.gpus", engine.gpus)
    same_named = {
        name: value
        for name, value in structs.asdict(engine).items()
        if name in EngineTarget.__struct_fields__ and name != "model"
    }
    return EngineTarget(
        id=engine.name or _default_name(engine.url),
        urls=(str(engine.url),),
        model=_model(f"{key}.model", engine.model) if engine.model else None,
        threshold_ratio=None if engine.threshold is None else float(engine.threshold),
        **same_named,
    )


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
            raise SettingError(
                f"{key}[{index}]",
                f"{each!r} is neither an index (an unquoted number) nor a UUID (GPU-..., MIG-...)",
            )
