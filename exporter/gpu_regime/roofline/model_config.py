"""Reads the model that an engine's settings name."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from gpu_regime.core.errors import InputError
from gpu_regime.core.roofline.models import PRECISIONS, Model, ModelSettings
from gpu_regime.roofline.counting.model import (
    LONGEST_CONFIG_CHARACTERS,
    model_from_config,
    model_from_size,
    parse_quant_config,
)
from gpu_regime.system.textfiles import display_name, read_text

_Parsed = TypeVar("_Parsed")
_QUANTISED_NAME = re.compile(
    r"(?<![a-z])((?:nv|mx)?fp[48]|int[48]|awq|gptq)(?![a-z])", re.IGNORECASE
)
_UNQUANTISED = [name for name, each in PRECISIONS.items() if each.bits >= 16]


def load_model(model: str | ModelSettings) -> Model:
    """A bare string is the path of a config.json, or of the folder that holds one."""
    settings = ModelSettings(config=model) if isinstance(model, str) else model
    if settings.config is None:
        return model_from_size(settings.parameters or 0, settings.dtype, settings.active_parameters)
    path = settings.config
    if path != "-" and not os.access(path, os.F_OK):
        raise InputError(
            f"{path}: no such file, or no access to it. Give the path of a config.json "
            "or of its folder: nothing is downloaded"
        )
    if path != "-" and Path(path).is_dir():
        path = str(Path(path, "config.json"))
    # This is beside config.json, or NAME_hf_quant_config.json beside NAME_config.json.
    quant_path, beside = f"{path.removesuffix('config.json')}hf_quant_config.json", None
    if path.endswith("config.json") and os.path.lexists(quant_path):
        beside = _read(quant_path, parse_quant_config)
    dtypes = settings.dtype, settings.kv_dtype
    counted = _read(path, lambda text: model_from_config(text, *dtypes, beside))
    return counted if settings.dtype else _noting_a_quantised_name(counted, Path(path))


def _read(path: str, parse: Callable[[str], _Parsed]) -> _Parsed:
    text = read_text(path, LONGEST_CONFIG_CHARACTERS)
    try:
        return parse(text)
    except InputError as error:
        raise InputError(f"{display_name(path)}: {error}") from None


def _noting_a_quantised_name(model: Model, path: Path) -> Model:
    """The config.json of many of NVIDIA's quantised checkpoints is that of the 16-bit model."""
    named = _QUANTISED_NAME.search(path.parent.name if path.name == "config.json" else path.name)
    if named is None or model.dtype not in _UNQUANTISED:
        return model
    note = (
        f"The name says {named[1]}, and its config does not, so it counts as {model.dtype}. "
        "Give the dtype, or put the checkpoint's hf_quant_config.json beside its config.json."
    )
    return replace(model, notes=(note, *model.notes))
