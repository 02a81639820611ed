"""Which kind each layer is. Most families' configs say so in the standard way.

A layout gives the Layer at position n. A Layer's `fields` take the place of the config's own.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpu_regime.roofline.counting.blocks import EXPERT_COUNT_KEYS
from gpu_regime.roofline.counting.fields import BY_SIZE_HINT, Fields, shown

_Kind = TypeVar("_Kind")


class Layer(Struct, frozen=True):
    attention: bool = False
    windowed: bool = False
    recurrent: bool = False
    mlp: bool = False
    experts: bool = False
    skipped: bool = False  # stored, and not run for text
    fields: dict[str, Any] = {}


_FULL, _WINDOWED = Layer(attention=True), Layer(attention=True, windowed=True)
_RECURRENT = Layer(recurrent=True)
_LAYER_TYPES = {
    **dict.fromkeys(("full_attention", "attention"), _FULL),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), _FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), _WINDOWED),
    **dict.fromkeys(("linear_attention", "mamba"), _RECURRENT),
}
_NEMOTRON_H_TYPES = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), _RECURRENT),
    **dict.fromkeys(("*", "attention", "full_attention"), _FULL),
    **dict.fromkeys(("-", "mlp"), Layer(mlp=True)),
    **dict.fromkeys(("E", "moe"), Layer(experts=True)),
}
_COMPRESS_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}


def standard(fields: Fields, n: int) -> Layer:
    """Attention or a recurrent block, then a dense MLP or experts."""
    return _with_mlp(_mixer(fields, n), _has_experts(fields, n))


def recurrent_only(_fields: Fields, _n: int) -> Layer:
    return _RECURRENT


def side_by_side(_fields: Fields, _n: int) -> Layer:
    return Layer(attention=True, recurrent=True, mlp=True)


def multi_query(fields: Fields, _n: int) -> Layer:
    """Falcon, StarCoder and BLOOM: a flag says that there is one KV head."""
    width = fields.size("ffn_hidden_size", "n_inner", default=4 * fields.hidden)
    heads = fields.size("num_attention_heads", "n_head")
    if fields.flag("new_decoder_architecture"):
        heads = fields.size("num_kv_heads", default=heads)
    elif fields.flag("multi_query"):
        heads = 1
    own = {"intermediate_size": width, "num_key_value_heads": heads}
    return Layer(attention=True, mlp=True, fields=own)


def bamba(fields: Fields, n: int) -> Layer:
    return replace(_FULL if n in fields.items("attn_layer_indices", int) else _RECURRENT, mlp=True)


def jamba(fields: Fields, n: int) -> Layer:
    attends, sparse = (
        n % fields.size(f"{kind}_layer_period") == fields.size(f"{kind}_layer_offset", least=0)
        for kind in ("attn", "expert")
    )
    return _with_mlp(_FULL if attends else _RECURRENT, fields.size("num_experts") > 1 and sparse)


def granite_hybrid(fields: Fields, n: int) -> Layer:
    """Without experts, the shared MLP is the only one."""
    sparse = fields.size(*EXPERT_COUNT_KEYS, default=0, least=0) > 0
    own = {"dense_intermediate_size": fields.size("shared_intermediate_size")}
    layer = _mixer(fields, n) if fields.has("layer_types") else _RECURRENT
    return _with_mlp(replace(layer, fields=own), sparse)


def nemotron_h(fields: Fields, n: int) -> Layer:
    return nemotron_h_layers(fields)[n]


def nemotron_h_layers(fields: Fields) -> list[Layer]:
    """Each is one block. transformers and vLLM build all of them, whatever num_hidden_layers is."""
    for key in ("layers_block_type", "layer_types"):
        if layers := _named(fields, key, fields.items(key, str), _NEMOTRON_H_TYPES):
            return layers
    key = "hybrid_override_pattern"
    if not (pattern := fields.text(key)):
        raise fields.error(key, "is missing")
    return _named(fields, key, pattern, _NEMOTRON_H_TYPES)


def nemotron_nas(fields: Fields, n: int) -> Layer:
    """Pruned from Llama: each layer has its own KV heads and MLP width, or lacks either part."""
    if n >= len(listed := fields.items("block_configs", dict)):
        raise fields.error(
            "block_configs", f"has {len(listed)} layers, fewer than num_hidden_layers"
        )
    block = Fields(listed[n], f"{fields.prefix}block_configs[{n}].")
    attention, mlp = (block.section(x) or Fields({}, block.prefix) for x in ("attention", "ffn"))
    for each in (attention, mlp):
        if each.flag("replace_with_linear"):
            raise each.error("replace_with_linear", f"cannot be counted. {BY_SIZE_HINT}")
    own = {}
    if not attention.flag("no_op"):
        heads = fields.size("num_attention_heads") // attention.size("n_heads_in_group")
        own["num_key_value_heads"] = heads
    if not mlp.flag("no_op"):
        width = int(2 * mlp.number("ffn_mult") * fields.size("hidden_size") / 3)
        own["intermediate_size"] = math.ceil(width / 256) * 256
    return Layer(attention=not attention.flag("no_op"), mlp=not mlp.flag("no_op"), fields=own)


def gemma4(fields: Fields, n: int) -> Layer:
    """Full layers have wider heads, the last may borrow a cache, and experts add to an MLP."""
    later = fields.size("num_hidden_layers") - 1 - n
    layer = _mixer(fields, n) if later else _FULL
    own = {} if layer.windowed else {"head_dim": fields.size("global_head_dim")}
    if fields.flag("attention_k_eq_v") and not layer.windowed:
        own["keys_are_values"] = True
        if fields.has("num_global_key_value_heads"):
            own["num_key_value_heads"] = fields.size("num_global_key_value_heads")
    if later < fields.size("num_kv_shared_layers", default=0, least=0):
        own["borrows_cache"] = True
        if fields.flag("use_double_wide_mlp"):
            own["dense_intermediate_size"] = 2 * fields.size("intermediate_size")
    return replace(layer, mlp=True, experts=fields.flag("enable_moe_block"), fields=own)


def deepseek_v4(fields: Fields, n: int) -> Layer:
    ratios = fields.items("compress_ratios", int) or _named(
        fields, "layer_types", fields.items("layer_types", str), _COMPRESS_RATIOS
    )
    if not ratios:
        raise fields.error("compress_ratios", "is missing")
    return Layer(attention=True, experts=True, fields={"compress_ratio": _at(ratios, n, 0)})


def glm_sparse(fields: Fields, n: int) -> Layer:
    """From GLM-5.2 on, most layers use the tokens that an earlier layer's indexer picked."""
    offset = fields.size("index_skip_topk_offset", default=2, least=0)
    shared = max(n - offset + 1, 0) % fields.size("index_topk_freq", default=1) > 0
    if kinds := fields.items("indexer_types", str):
        shared = _at(kinds, n, "full") == "shared"
    return replace(standard(fields, n), fields={"borrows_index": shared})


def kimi_linear(fields: Fields, n: int) -> Layer:
    layer, own = standard(fields, n), fields.section("linear_attn_config")
    if own is None:
        return layer
    linear = n + 1 in own.items("kda_layers", int)
    return replace(layer, attention=not linear, recurrent=linear)


def minimax_m3(fields: Fields, n: int) -> Layer:
    indexed = _at(fields.items("layer_types", str), n, "") == "indexed_attention"
    own = fields.section("sparse_attention_config")
    if own and (listed := own.items("sparse_attention_freq", int)):
        indexed = _at(listed, n, 0) != 0
    return replace(standard(fields, n), fields={"has_indexer": indexed})


def mimo_v2(fields: Fields, n: int) -> Layer:
    """Windowed layers have more KV heads. They slide, whatever attention_chunk_size says."""
    layer = standard(fields, n)
    if pattern := fields.items("hybrid_layer_pattern", int):
        layer = _with_mlp(_WINDOWED if _at(pattern, n, 0) else _FULL, layer.experts)
    heads = fields.size("swa_num_key_value_heads", default=2 * fields.size("num_key_value_heads"))
    own = {"num_key_value_heads": heads, "attention_chunk_size": None}
    return replace(layer, fields=own) if layer.windowed else layer


def step3(fields: Fields, n: int) -> Layer:
    """Windowed layers may have more query heads."""
    layer = standard(fields, n)
    if listed := fields.text("moe_layers_enum"):
        layer = _with_mlp(layer, re.search(rf"{n}(?<!\d{n})(?!\d)", listed) is not None)
    other = fields.section("attention_other_setting") or fields
    own = {"num_attention_heads": other.size("num_sliding_attention_heads", "num_attention_heads")}
    return replace(layer, fields=own) if layer.windowed else layer


def mllama(fields: Fields, n: int) -> Layer:
    """The layers that attend to an image are skipped for text."""
    return replace(standard(fields, n), skipped=n in fields.items("cross_attention_layers", int))


def _with_mlp(layer: Layer, sparse: bool) -> Layer:
    return replace(layer, mlp=not sparse, experts=sparse)


def _named(fields: Fields, key: str, names: Sequence[str], kinds: dict[str, _Kind]) -> list[_Kind]:
    try:
        return [kinds[name] for name in names]
    except KeyError as unknown:
        cause = f"has {shown(unknown.args[0])}, which cannot be counted. {BY_SIZE_HINT}"
        raise fields.error(key, cause) from None


def _at(values: list[_Kind], n: int, filler: _Kind) -> _Kind:
    return values[n] if n < len(values) else filler


def _mixer(fields: Fields, n: int) -> Layer:
    if names := fields.items("layer_types", str):
        return _at(_named(fields, "layer_types", names, _LAYER_TYPES), n, _FULL)
    if fields.has("full_attention_interval"):
        return _RECURRENT if (n + 1) % fields.size("full_attention_interval") else _FULL
    if fields.has("attention_chunk_size"):
        interval = fields.size("no_rope_layer_interval", default=4)
        listed = fields.items("no_rope_layers", int)
        return _WINDOWED if (_at(listed, n, 0) if listed else (n + 1) % interval) else _FULL
    if pattern := _window_pattern(fields):
        return _WINDOWED if (n + 1) % pattern else _FULL
    return _WINDOWED if n >= fields.size("max_window_layers", default=0, least=0) else _FULL


def _window_pattern(fields: Fields) -> int:
    """Every so many layers, one attends to all tokens. EXAONE spells it out, as in LLLG."""
    pattern = fields.values.get("sliding_window_pattern")
    if isinstance(pattern, str):
        return len(pattern)
    return fields.size("sliding_window_pattern", default=0, least=0)


def _has_experts(fields: Fields, n: int) -> bool:
    if kinds := fields.items("mlp_layer_types", str):
        return _at(kinds, n, "dense") != "dense"
    if fields.has("moe_layers"):
        return n in fields.items("moe_layers", int)
    if isinstance(fields.values.get("moe_layer_freq"), list):
        return _at(fields.items("moe_layer_freq", int), n, 0) != 0
    first_keys = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    first = fields.size(*first_keys, default=0, least=0)
    frequency = fields.size("moe_layer_freq", default=1)
    step = fields.size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    is_dense = n in fields.items("mlp_only_layers", int)
    return n >= first and n % frequency == 0 and (n + 1) % step == 0 and not is_dense
