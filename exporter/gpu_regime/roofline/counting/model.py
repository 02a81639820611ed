"""Makes a Model from the text of a config.json, or from a parameter count."""

import json
from typing import Any

import msgspec
from msgspec.structs import replace

from gpu_regime.core.errors import InputError
from gpu_regime.core.roofline.models import (
    PRECISIONS,
    Experts,
    Model,
    ModelSettings,
    ParameterCount,
    Weights,
    canonical_dtype,
)
from gpu_regime.roofline.counting.families import family_of
from gpu_regime.roofline.counting.fields import Fields
from gpu_regime.roofline.counting.quantisation import (
    Format,
    Quantisation,
    read_quantisation,
    stored_kv_dtype,
)
from gpu_regime.roofline.counting.stack import count

# Quantised checkpoints that list every expert of every layer reach several MB.
LONGEST_CONFIG_CHARACTERS = 16 << 20
DEEPEST_NESTING = 32
_BY_SIZE_NOTE = (
    "A model given by size has no attention or KV cache: at long contexts and large batches the "
    "true floor is higher and the true intensity lower."
)
_DENSE_NOTE = "It counts as dense. For a mixture of experts, give the active parameters too."
_EXPERTS_NOTE = "Half of its active parameters count as routed experts, and routing as even."
# Sizes do not tell how many experts there are, and only the share that a token picks matters.
_NOMINAL_EXPERTS_PER_TOKEN = 64


def model_from_text(text: str) -> Model:
    """From inline JSON: a config.json, or ModelSettings whose `config` is itself inline."""
    document = _parse(text)
    if "model_type" in document or not document.keys() & {"config", "parameters"}:
        return _model(Fields(document), None, None)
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
        return model_from_size(settings.parameters or 0, settings.dtype, settings.active_parameters)
    return _model(Fields(config, "config."), settings.dtype, settings.kv_dtype)


def model_from_config(
    text: str, dtype: str | None = None, kv_dtype: str | None = None, beside: Fields | None = None
) -> Model:
    """The dtypes are those that the server converts to. `beside` is from `parse_quant_config`."""
    return _model(Fields(_parse(text)), dtype, kv_dtype, beside)


def parse_quant_config(text: str) -> Fields:
    """An hf_quant_config.json, in which ModelOpt describes a checkpoint beside its config.json."""
    fields = Fields(_parse(text), "hf_quant_config.json: ")
    return fields.section("quantization") or fields


def model_from_size(
    parameters: float, dtype: str | None = None, active_parameters: float | None = None
) -> Model:
    total, active = float(parameters), float(active_parameters or parameters)
    dense, experts = total, None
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
    return model.with_dtype(canonical_dtype(dtype or "bf16"))


def _parse(text: str) -> dict[str, Any]:
    # Not msgspec: transformers writes Infinity and NaN, which only Python's own parser takes.
    if len(text) > LONGEST_CONFIG_CHARACTERS:
        raise InputError(f"over the limit of {LONGEST_CONFIG_CHARACTERS:,} characters")
    too_deep = InputError(f"nested deeper than the limit of {DEEPEST_NESTING} levels")
    try:
        document = json.loads(text.removeprefix("\ufeff"))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InputError("not a JSON object, as a Hugging Face config.json is")
    level: list[Any] = [document]
    for _ in range(DEEPEST_NESTING):
        level = [
            child
            for each in level
            for child in (each.values() if isinstance(each, dict) else each)
            if isinstance(child, dict | list)
        ]
    if level:
        raise too_deep
    return document


def _model(
    outer: Fields, dtype: str | None, kv_dtype: str | None, beside: Fields | None = None
) -> Model:
    nested = outer.section("text_config") or outer.section("llm_config")
    fields = nested or outer
    family = family_of(fields, outer)
    inherited = {key: outer.flag(key) for key in ["tie_word_embeddings"] if outer.has(key)}
    fields = Fields({**family.defaults, **inherited, **fields.values}, fields.prefix)
    if outer.text("model_type") == "qwen3_vl_moe":
        # Its text_config is saved as tied, and is overruled by the model that owns the head.
        fields = Fields({**fields.values, **inherited}, fields.prefix)
    notes = []
    if nested or outer.has("vision_config"):
        notes.append("Only the language model is counted.")

    base = _stored_dtype(fields, outer)
    if base == "fp32":
        base = "bf16"
        if dtype is None:
            notes.append("The float32 checkpoint counts as 16-bit, as engines serve it by default.")
    served = canonical_dtype(dtype) if dtype else None
    if served and PRECISIONS[served].bits >= 16:
        base = served

    stored = (
        outer.section("quantization_config")
        or fields.section("quantization_config")
        or outer.section("compression_config")  # as early compressed-tensors named it
    )
    descriptions = [each for each in (stored, beside) if each]
    stored_cache = next(filter(None, map(stored_kv_dtype, descriptions)), base)
    quantisation = Quantisation(Format(base, PRECISIONS[base]))
    if descriptions:
        try:
            expert_dtype = fields.text("expert_dtype")
            quantisation = read_quantisation(descriptions[0], quantisation.base, expert_dtype)
        except InputError:
            if not served:
                raise
    model = count(fields, family, quantisation)
    if model.experts:
        notes.append("Routing counts as even. Uneven routing touches fewer experts in a batch.")
    model = replace(model, notes=tuple(notes)).with_dtype(served or model.dtype)
    return model.with_kv_dtype(canonical_dtype(kv_dtype or stored_cache))


def _stored_dtype(fields: Fields, outer: Fields) -> str:
    """The dtype of activations and of whatever is not quantised."""
    for each in (fields, outer):
        for key in ("dtype", "torch_dtype"):
            if (name := each.text(key)) not in (None, "auto"):
                try:
                    return canonical_dtype(str(name))
                except ValueError as error:
                    raise each.error(key, f"has an {error}") from None
    return "bf16"
