"""Reads the model that settings name: a config.json in a file or inline, or only a size."""

import os
import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpu_regime.core.errors import InputError
from gpu_regime.core.roofline.models import (
    Experts,
    Model,
    ModelSettings,
    ParameterCount,
    Weights,
    canonical_dtype,
)
from gpu_regime.roofline.counting.fields import LONGEST_CONFIG_CHARACTERS, Fields, parse
from gpu_regime.roofline.counting.model import count
from gpu_regime.system.textfiles import display_name, read_text

_QUANTISED_NAME = re.compile(
    r"(?<![a-z])((?:nv|mx)?fp[48]|int[48]|awq|gptq)(?![a-z])", re.IGNORECASE
)
_BY_SIZE_NOTE = (
    "A model given by size has no attention or KV cache: at long contexts and large batches the "
    "true floor is higher and the true intensity lower."
)
_DENSE_NOTE = "It counts as dense. For a mixture of experts, give the active parameters too."
_EXPERTS_NOTE = "Half of its active parameters count as routed experts, and routing as even."
# Sizes do not tell how many experts there are, and only the share that a token picks matters.
_NOMINAL_EXPERTS_PER_TOKEN = 64


def load_model(model: str | ModelSettings) -> Model:
    """A bare string is the path of a config.json, or of the folder that holds one."""
    settings = ModelSettings(config=model) if isinstance(model, str) else model
    if settings.config is None:
        return _by_size(settings)
    path = settings.config
    if path != "-" and not os.access(path, os.F_OK):
        raise InputError(
            f"{path}: no such file, or no access to it. Give the path of a config.json "
            "or of its folder: nothing is downloaded"
        )
    if path != "-" and Path(path).is_dir():
        path = str(Path(path, "config.json"))
    # ModelOpt describes a checkpoint in a file beside config.json, or in NAME_hf_quant_config.json
    # beside NAME_config.json.
    quant_path, beside = f"{path.removesuffix('config.json')}hf_quant_config.json", None
    if path.endswith("config.json") and os.path.lexists(quant_path):
        beside = _read(quant_path)
        beside = beside.section("quantization") or beside
    counted = count(_read(path), settings.dtype, settings.kv_dtype, beside)
    return counted if settings.dtype else _noting_a_quantised_name(counted, Path(path))


def model_from_text(text: str) -> Model:
    """From inline JSON: a config.json, or ModelSettings whose `config` is itself inline."""
    document = parse(text).values
    if "model_type" in document or not document.keys() & {"config", "parameters"}:
        return count(Fields(document), None, None)
    config = document.get("config")
    if config is not None and not isinstance(config, dict):
        raise InputError("config must hold the config.json itself: no file is read from here")
    try:
        settings = msgspec.convert(
            document if config is None else {**document, "config": "inline"},
            ModelSettings,
            dec_hook=lambda _, value: ParameterCount.parse(value),
        )
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from None
    if config is None:
        return _by_size(settings)
    return count(Fields(config, "config."), settings.dtype, settings.kv_dtype)


def _read(path: str) -> Fields:
    return parse(read_text(path, LONGEST_CONFIG_CHARACTERS), f"{display_name(path)}: ")


def _by_size(settings: ModelSettings) -> Model:
    total = float(settings.parameters or 0)
    active, dense, experts = float(settings.active_parameters or total), total, None
    if active < total:
        # Published models have a third to a half of their active parameters outside the experts.
        # The larger share gives the lower floor.
        dense = active / 2
        number = round(_NOMINAL_EXPERTS_PER_TOKEN * (total - dense) / (active - dense))
        routed = Weights(total - dense, 2 * (total - dense))
        experts = Experts(routed, number, _NOMINAL_EXPERTS_PER_TOKEN)
    note = f"{_BY_SIZE_NOTE} {_EXPERTS_NOTE if experts else _DENSE_NOTE}"
    weights = Weights(dense, 2 * dense)
    model = Model(total, active, "bf16", "bf16", weights, experts=experts, notes=(note,))
    return model.with_dtype(canonical_dtype(settings.dtype or "bf16"))


def _noting_a_quantised_name(model: Model, path: Path) -> Model:
    """The config.json of many of NVIDIA's quantised checkpoints is that of the 16-bit model."""
    named = _QUANTISED_NAME.search(path.parent.name if path.name == "config.json" else path.name)
    if named is None or model.dtype not in ("fp32", "bf16", "fp16"):
        return model
    note = (
        f"The name says {named[1]}, and its config does not, so it counts as {model.dtype}. "
        "Give the dtype, or put the checkpoint's hf_quant_config.json beside its config.json."
    )
    return replace(model, notes=(note, *model.notes))
