"""Reads how a checkpoint is quantised: the format of each part of each layer."""

import re
from typing import TypeAlias

from msgspec import Struct

from gpu_regime.core.roofline.models import PRECISIONS, Precision
from gpu_regime.roofline.counting.blocks import ModelPart
from gpu_regime.roofline.counting.fields import LARGEST_DIMENSION, Fields, shown

# A part in one layer, or in every layer where the number is None.
Place: TypeAlias = tuple[ModelPart, int | None]
# A format of None leaves a part in the base format.
Exceptions: TypeAlias = dict[Place, Precision | None]

_LONGEST_NAME = 200
_NOT_THE_DECODER = re.compile(r"vision|visual|audio|mtp")
_LAYER = re.compile(r"layers\.(\d{1,4})(?!\d)(.*)", re.ASCII)
# The end of a name that covers a part's matrices, and not only its norms or its router.
_WHOLE = (
    r"(?:\.\(?(?:[qo]_proj|qkv_proj|out_proj|up_proj|gate_up_proj|down_proj|q\||gate\|up).*"
    r"|[.*$]*)$"
)
_PARTS = {
    ModelPart.SHARED_EXPERTS: re.compile(f"shared_(?:experts?|mlp){_WHOLE}"),
    ModelPart.EXPERTS: re.compile(r"(?<!shared_)experts"),
    ModelPart.RECURRENT: re.compile(rf"(?:linear_attn|mamba){_WHOLE}|mixer\.out_proj"),
    ModelPart.ATTENTION: re.compile(rf"(?:self_attn|\battn){_WHOLE}|mixer\.o_proj"),
    ModelPart.MLP: re.compile(rf"(?:mlp|feed_forward){_WHOLE}|mixer\.down_proj"),
    ModelPart.HEAD: re.compile(r"lm_head[.*$]*$"),
}
_SCALE_BITS = 16
_OVERRIDE_HINT = "Give the dtype in which it is served"
_SPARED_KEYS = (
    "modules_to_not_convert",
    "ignore",
    "ignored_layers",
    "exclude_modules",
    "llm_int8_skip_modules",
)
# By ModelOpt's quant_algo or by quant_method, in lower case.
_FORMATS = {
    **{name: PRECISIONS[name] for name in ("fp8", "mxfp4", "nvfp4", "w8a16")},
    "mxfp8": Precision("mxfp8", 8 + 8 / 32, "fp8"),
    "nvfp4_awq": PRECISIONS["nvfp4"],
    "w4a16_nvfp4": PRECISIONS["nvfp4"]._replace(arithmetic="bf16"),
    "w4a16_awq": PRECISIONS["int4"],
    "w4a8_awq": PRECISIONS["int4"]._replace(arithmetic="fp8"),
    "w8a8_sq_per_channel": PRECISIONS["int8"],
}
# DeepSeek-V4's experts, which are multiplied with 8-bit activations.
_FP4_EXPERTS = PRECISIONS["mxfp4"]._replace(arithmetic="fp8")


class Quantisation(Struct, frozen=True):
    base: Precision
    usual: Precision | None = None
    exceptions: Exceptions = {}

    def format_of(self, part: ModelPart, layer: int | None) -> Precision:
        if part is ModelPart.ROUTER:
            return self.base
        usual = None if part is ModelPart.HEAD else self.usual
        found = self.exceptions.get((part, layer), self.exceptions.get((part, None), usual))
        return found or self.base


def read_quantisation(fields: Fields, base: Precision, expert_dtype: str | None) -> Quantisation:
    """From a quantization_config, or the `quantization` of an hf_quant_config.json."""
    exceptions: Exceptions = {}
    if expert_dtype == "fp4":
        exceptions[ModelPart.EXPERTS, None] = _FP4_EXPERTS
    method = (fields.text("quant_method") or "").lower()
    if listed := fields.section("quantized_layers"):
        # ModelOpt names what it quantised. The rest is as it was in the checkpoint that it read.
        for module in listed.values:
            if own := listed.section(module):
                exceptions |= dict.fromkeys(_places(module), _named_format(own))
        return Quantisation(base, _FORMATS.get(method), exceptions)
    if method == "compressed-tensors":
        usual = _compressed_tensors(fields, exceptions)
    else:
        usual = _whole_format(fields, method)
    for key in _SPARED_KEYS:
        for module in fields.items(key, str, LARGEST_DIMENSION):
            exceptions |= dict.fromkeys(_places(module))
    return Quantisation(base, usual, exceptions)


def stored_kv_dtype(fields: Fields) -> str | None:
    """The dtype of a KV cache for which the checkpoint carries scales."""
    if isinstance(fields.values.get("kv_cache_scheme"), dict):
        scheme = fields.section("kv_cache_scheme")
        return "nvfp4" if scheme and scheme.size("num_bits") == 4 else "fp8"
    algorithm = (fields.text("kv_cache_scheme", "kv_cache_quant_algo") or "").lower()
    return algorithm if algorithm in PRECISIONS else None


def _places(module: str) -> list[Place]:
    """What a checkpoint means by a module's name, glob or regular expression.

    The text is only searched for known words. Run as a pattern, it could take for ever.
    """
    if len(module) > _LONGEST_NAME or _NOT_THE_DECODER.search(module):
        return []
    name = module.replace("\\", "")
    layer = _LAYER.search(name)
    number = int(layer[1]) if layer else None
    if layer and not layer[2].strip(".*$"):
        return [(part, number) for part in ModelPart]
    return [(part, number) for part, words in _PARTS.items() if words.search(name)][:1]


def _whole_format(fields: Fields, method: str) -> Precision:
    if method in ("awq", "gptq", "auto-round"):
        bits = fields.size("bits", "w_bit")
        return Precision(f"int{bits}", bits + _group_bits(fields, _SCALE_BITS + bits), "fp16")
    if method == "bitsandbytes":
        # Its 4-bit blocks of 64 have a 32-bit scale, or an 8-bit one under double quantisation.
        scale_bits = 8 if fields.flag("bnb_4bit_use_double_quant") else 32
        four_bits = Precision("nf4", 4 + scale_bits / 64, "fp16")
        return four_bits if fields.flag("load_in_4bit") else PRECISIONS["int8"]
    return _named_format(fields)


def _named_format(fields: Fields) -> Precision:
    key = "quant_algo" if fields.has("quant_algo") else "quant_method"
    name = fields.text(key)
    if name is None:
        raise fields.error(key, f"is missing. {_OVERRIDE_HINT}")
    dtype = "fp8" if name.lower().startswith(("fp8", "fbgemm_fp8")) else name.lower()
    if dtype not in _FORMATS:
        raise fields.error(key, f"{shown(name)} is unknown. {_OVERRIDE_HINT}")
    return _FORMATS[dtype]


def _compressed_tensors(fields: Fields, exceptions: Exceptions) -> Precision | None:
    """Adds the groups that name their parts to `exceptions`, and returns the format of the rest."""
    section = fields.section("config_groups") or Fields({})
    groups = [group for key in section.values if (group := section.section(key))]
    usual = set()
    for group in groups:
        targets = group.items("targets", str, LARGEST_DIMENSION)
        named = [place for module in targets for place in _places(module)]
        exceptions |= dict.fromkeys(named, _scheme(group))
        if not named or "Linear" in targets:
            usual.add(_scheme(group))
    if len(usual) > 1 or not groups:
        raise fields.error("config_groups", f"has {len(usual)} formats, not 1. {_OVERRIDE_HINT}")
    return usual.pop() if usual else None


def _scheme(group: Fields) -> Precision:
    weights = group.section("weights")
    if weights is None:
        raise group.error("weights", f"is missing. {_OVERRIDE_HINT}")
    activations = group.section("input_activations")
    bits = weights.size("num_bits")
    name = _number_format(weights)
    scale_bits = 8 if name == "fp4" else _SCALE_BITS
    arithmetic = _number_format(activations) if activations else "fp16"
    return Precision(name, bits + _group_bits(weights, scale_bits), arithmetic)


def _number_format(fields: Fields) -> str:
    return f"{'fp' if fields.text('type') == 'float' else 'int'}{fields.size('num_bits')}"


def _group_bits(fields: Fields, bits_per_group: int) -> float:
    """Each weight's share of its group's scale. A size of -1 means one scale for a whole row."""
    group = fields.size("group_size", "q_group_size", default=-1, least=-1)
    return bits_per_group / group if group > 0 else 0
