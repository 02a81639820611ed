"""Which kind each layer is. Most families' configs say so in the standard way.

A layout gives a Layer for each position. A Layer's `fields` take the place of the config's own.
"""

import math
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from gpu_regime.roofline.counting.blocks import EXPERT_COUNT_KEYS
from gpu_regime.roofline.counting.fields import BY_SIZE_HINT, Fields, shown


class Layer(Struct, frozen=True):
    attention: bool = False
    windowed: bool = False
    recurrent: bool = False
    mlp: bool = False
    experts: bool = False
    skipped: bool = False  # stored, and not run for text
    fields: dict[str, Any] = {}


Layout: TypeAlias = Callable[[Fields, int], list[Layer]]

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


def standard(fields: Fields, count: int) -> list[Layer]:
    """Attention or a recurrent block, then a dense MLP or experts."""
    return _with_mlps(_mixers(fields, count), _has_experts(fields, count))


def recurrent_only(_: Fields, count: int) -> list[Layer]:
    return [_RECURRENT] * count


def side_by_side(_: Fields, count: int) -> list[Layer]:
    return [Layer(attention=True, recurrent=True, mlp=True)] * count


def multi_query(fields: Fields, count: int) -> list[Layer]:
    """Falcon, StarCoder and BLOOM: a flag says that there is one KV head."""
    width = fields.size("ffn_hidden_size", "n_inner", default=4 * fields.hidden)
    heads = fields.size("num_attention_heads", "n_head")
    if fields.flag("new_decoder_architecture"):
        heads = fields.size("num_kv_heads", default=heads)
    elif fields.flag("multi_query"):
        heads = 1
    own = {"intermediate_size": width, "num_key_value_heads": heads}
    return [Layer(attention=True, mlp=True, fields=own)] * count


def bamba(fields: Fields, count: int) -> list[Layer]:
    full = fields.items("attn_layer_indices", int) or ()
    return _with_mlps([_FULL if n in full else _RECURRENT for n in range(count)], [False] * count)


def jamba(fields: Fields, count: int) -> list[Layer]:
    def every(kind: str) -> list[bool]:
        period = fields.size(f"{kind}_layer_period")
        return [n % period == fields.size(f"{kind}_layer_offset", least=0) for n in range(count)]

    several = fields.size("num_experts") > 1
    kinds = [_FULL if each else _RECURRENT for each in every("attn")]
    return _with_mlps(kinds, [several and each for each in every("expert")])


def granite_hybrid(fields: Fields, count: int) -> list[Layer]:
    """Without experts, the shared MLP is the only one."""
    sparse = fields.size(*EXPERT_COUNT_KEYS, default=0, least=0) > 0
    own = {"dense_intermediate_size": fields.size("shared_intermediate_size")}
    kinds = _mixers(fields, count) if fields.has("layer_types") else [_RECURRENT] * count
    return _with_mlps([replace(each, fields=own) for each in kinds], [sparse] * count)


def nemotron_h(fields: Fields, _: int) -> list[Layer]:
    """Each layer is one block."""
    for key in ("layers_block_type", "layer_types"):
        if names := fields.items(key, str):
            return _named(fields, key, names, _NEMOTRON_H_TYPES)
    key = "hybrid_override_pattern"
    if not (pattern := fields.text(key)):
        raise fields.error(key, "is missing")
    return _named(fields, key, list(pattern), _NEMOTRON_H_TYPES)


def nemotron_nas(fields: Fields, _: int) -> list[Layer]:
    """Pruned from Llama: each layer has its own KV heads and MLP width, or lacks either part."""
    layers = []
    for block in fields.sections("block_configs"):
        attention, mlp = (block.section(key) or Fields({}) for key in ("attention", "ffn"))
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
        layers.append(Layer("num_key_value_heads" in own, mlp=not mlp.flag("no_op"), fields=own))
    return layers


def gemma4(fields: Fields, count: int) -> list[Layer]:
    """Full layers have wider heads, the last may borrow a cache, and experts add to an MLP."""
    full: dict[str, Any] = {"head_dim": fields.size("global_head_dim")}
    if fields.flag("attention_k_eq_v"):
        full["keys_are_values"] = True
        if fields.has("num_global_key_value_heads"):
            full["num_key_value_heads"] = fields.size("num_global_key_value_heads")
    borrowing: dict[str, Any] = {"borrows_cache": True}
    if fields.flag("use_double_wide_mlp"):
        borrowing["dense_intermediate_size"] = 2 * fields.size("intermediate_size")
    own_caches = count - fields.size("num_kv_shared_layers", default=0, least=0)
    return [
        replace(
            layer,
            mlp=True,
            experts=fields.flag("enable_moe_block"),
            fields=({} if layer.windowed else full) | (borrowing if n >= own_caches else {}),
        )
        for n, layer in enumerate([*_mixers(fields, count)[:-1], _FULL])
    ]


def deepseek_v4(fields: Fields, count: int) -> list[Layer]:
    ratios = fields.items("compress_ratios", int)
    if ratios is None:
        ratios = _named(
            fields, "layer_types", fields.items("layer_types", str) or [], _COMPRESS_RATIOS
        )
    if not ratios:
        raise fields.error("compress_ratios", "is missing")
    return [
        Layer(attention=True, experts=True, fields={"compress_ratio": ratio})
        for ratio in _padded(ratios, count, 0)
    ]


def glm_sparse(fields: Fields, count: int) -> list[Layer]:
    """From GLM-5.2 on, most layers use the tokens that an earlier layer's indexer picked."""
    period = fields.size("index_topk_freq", default=1)
    offset = fields.size("index_skip_topk_offset", default=2, least=0)
    kinds = fields.items("indexer_types", str) or [
        "shared" if max(n - offset + 1, 0) % period else "full" for n in range(count)
    ]
    return [
        replace(layer, fields={"borrows_index": kind == "shared"})
        for layer, kind in zip(standard(fields, count), _padded(kinds, count, "full"), strict=True)
    ]


def kimi_linear(fields: Fields, count: int) -> list[Layer]:
    layers, own = standard(fields, count), fields.section("linear_attn_config")
    if own is None:
        return layers
    linear = own.items("kda_layers", int) or ()
    return [
        replace(layer, attention=number not in linear, recurrent=number in linear)
        for number, layer in enumerate(layers, start=1)
    ]


def minimax_m3(fields: Fields, count: int) -> list[Layer]:
    own = fields.section("sparse_attention_config")
    indexed = (own and own.items("sparse_attention_freq", int)) or [
        kind == "indexed_attention" for kind in fields.items("layer_types", str) or ()
    ]
    return [
        replace(layer, fields={"has_indexer": bool(each)})
        for layer, each in zip(standard(fields, count), _padded(indexed, count, 0), strict=True)
    ]


def mimo_v2(fields: Fields, count: int) -> list[Layer]:
    """Windowed layers have more KV heads. They slide, whatever attention_chunk_size says."""
    layers = standard(fields, count)
    if pattern := fields.items("hybrid_layer_pattern", int):
        kinds = [_WINDOWED if each else _FULL for each in _padded(pattern, count, 0)]
        layers = _with_mlps(kinds, [layer.experts for layer in layers])
    twice = 2 * fields.size("num_key_value_heads")
    own = {
        "num_key_value_heads": fields.size("swa_num_key_value_heads", default=twice),
        "attention_chunk_size": None,
    }
    return [replace(layer, fields=own) if layer.windowed else layer for layer in layers]


def step3(fields: Fields, count: int) -> list[Layer]:
    """Windowed layers may have more query heads."""
    layers = standard(fields, count)
    if listed := fields.text("moe_layers_enum"):
        sparse = set(re.findall(r"\d+", listed))
        layers = _with_mlps(layers, [str(n) in sparse for n in range(count)])
    other = fields.section("attention_other_setting") or fields
    own = {"num_attention_heads": other.size("num_sliding_attention_heads", "num_attention_heads")}
    return [replace(layer, fields=own) if layer.windowed else layer for layer in layers]


def mllama(fields: Fields, count: int) -> list[Layer]:
    """The layers that attend to an image are skipped for text."""
    crossing = fields.items("cross_attention_layers", int) or ()
    return [replace(each, skipped=n in crossing) for n, each in enumerate(standard(fields, count))]


def _with_mlps(layers: list[Layer], experts: list[bool]) -> list[Layer]:
    return [
        replace(layer, mlp=not sparse, experts=sparse)
        for layer, sparse in zip(layers, experts, strict=True)
    ]


def _named(fields: Fields, key: str, names: list[str], kinds: dict[str, Any]) -> list[Any]:
    for name in names:
        if name not in kinds:
            raise fields.error(key, f"has {shown(name)}, which cannot be counted. {BY_SIZE_HINT}")
    return [kinds[name] for name in names]


def _padded(values: list[Any], count: int, filler: object) -> list[Any]:
    """Lists may also cover the layers that draft tokens, which come last and are not counted."""
    return values[:count] + [filler] * (count - len(values))


def _mixers(fields: Fields, count: int) -> list[Layer]:
    positions = range(count)
    if names := fields.items("layer_types", str):
        return _padded(_named(fields, "layer_types", names, _LAYER_TYPES), count, _FULL)
    if fields.has("full_attention_interval"):
        interval = fields.size("full_attention_interval")
        return [_RECURRENT if (n + 1) % interval else _FULL for n in positions]
    if fields.has("attention_chunk_size"):
        interval = fields.size("no_rope_layer_interval", default=4)
        windowed = fields.items("no_rope_layers", int) or [(n + 1) % interval for n in positions]
    elif pattern := _window_pattern(fields):
        windowed = [(n + 1) % pattern for n in positions]
    else:
        first = fields.size("max_window_layers", default=0, least=0)
        windowed = [n >= first for n in positions]
    return [_WINDOWED if each else _FULL for each in _padded(windowed, count, 0)]


def _window_pattern(fields: Fields) -> int:
    """Every so many layers, one attends to all tokens. EXAONE spells it out, as in LLLG."""
    pattern = fields.values.get("sliding_window_pattern")
    if isinstance(pattern, str):
        return len(pattern)
    return fields.size("sliding_window_pattern", default=0, least=0)


def _has_experts(fields: Fields, count: int) -> list[bool]:
    positions = range(count)
    if kinds := fields.items("mlp_layer_types", str):
        return [kind != "dense" for kind in _padded(kinds, count, "dense")]
    if (listed := fields.items("moe_layers", int)) is not None:
        return [n in listed for n in positions]
    if isinstance(fields.values.get("moe_layer_freq"), list):
        return [bool(each) for each in _padded(fields.items("moe_layer_freq", int) or [], count, 0)]
    first_keys = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    first = fields.size(*first_keys, default=0, least=0)
    frequency = fields.size("moe_layer_freq", default=1)
    step = fields.size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    dense = set(fields.items("mlp_only_layers", int) or ())
    return [
        n >= first and n % frequency == 0 and (n + 1) % step == 0 and n not in dense
        for n in positions
    ]
