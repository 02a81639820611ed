"""Reads the model that an engine's settings name."""

import os
import re
from pathlib import Path

from msgspec.structs import replace

from gpu_regime.core.errors import InputError
from gpu_regime.core.roofline.models import PRECISIONS, Model, ModelSettings
from gpu_regime.roofline.counting.fields import Fields
from gpu_regime.roofline.counting.model import (
    LONGEST_CONFIG_CHARACTERS,
    model_from_config,
    model_from_size,
    parse_quant_config,
)
from gpu_regime.system.textfiles import display_name, read_text

_QUANTISED_NAME = re.compile(
    r"(?<![a-z])((?:nv|mx)?fp[48]|int[48]|awq|gptq)(?![a-z])", re.IGNORECASE
)
_UNQUANTISED = [name for name, each in PRECISIONS.items() if each.bits >= 16]


def load_model(model: str | ModelSettings) -> Model:
    """A bare string is the path of a config.json, or of the folder that holds one."""
    settings = ModelSettings(config=model) if isinstance(model, str) else model
    if settings.config is None:
        return model_from_size(settings.parameters or 0, settings.dtype, settings.active_parameters)
    path = _config_path(settings.config)
    text = read_text(path, LONGEST_CONFIG_CHARACTERS)
    quant_config = _quant_config(path)
    try:
        counted = model_from_config(text, settings.dtype, settings.kv_dtype, quant_config)
    except InputError as error:
        raise InputError(f"{display_name(path)}: {error}") from None
    return counted if settings.dtype else _noting_a_quantised_name(counted, Path(path))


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


def _quant_config(config_path: str) -> Fields | None:
    """Beside config.json, or NAME_hf_quant_config.json beside NAME_config.json."""
    prefix = config_path.removesuffix("config.json")
    path = f"{prefix}hf_quant_config.json"
    if prefix == config_path or not os.path.lexists(path):
        return None
    text = read_text(path, LONGEST_CONFIG_CHARACTERS)
    try:
        return parse_quant_config(text)
    except InputError as error:
        raise InputError(f"{display_name(path)}: {error}") from None


def _config_path(path: str) -> str:
    if path == "-":
        return path
    try:
        if Path(path).is_dir():
            return str(Path(path, "config.json"))
        missing = not Path(path).exists()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if missing:
        raise InputError(
            f"{path}: no such file. Give the path of a config.json or of its folder: "
            "nothing is downloaded"
        )
    return path
