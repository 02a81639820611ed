"""Which kind each layer is. This is how most families' configs say so.

A layout gives a Layer for each position. A Layer's `fields` take the place of the config's own.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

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

FULL, WINDOWED = Layer(attention=True), Layer(attention=True, windowed=True)
RECURRENT = Layer(recurrent=True)
_LAYER_TYPES = {
    **dict.fromkeys(("full_attention", "attention"), FULL),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), WINDOWED),
    **dict.fromkeys(("linear_attention", "mamba"), RECURRENT),
}


def standard(fields: Fields, count: int) -> list[Layer]:
    """Attention or a recurrent block, then a dense MLP or experts."""
    return with_mlps(mixers(fields, count), _has_experts(fields, count))


def with_mlps(layers: list[Layer], experts: list[bool]) -> list[Layer]:
    return [
        replace(layer, mlp=not sparse, experts=sparse)
        for layer, sparse in zip(layers, experts, strict=True)
    ]


def named(fields: Fields, key: str, names: list[str], kinds: dict[str, Any]) -> list[Any]:
    for name in names:
        if name not in kinds:
            raise fields.error(key, f"has {shown(name)}, which cannot be counted. {BY_SIZE_HINT}")
    return [kinds[name] for name in names]


def padded(values: list[Any], count: int, filler: object) -> list[Any]:
    """Lists may also cover the layers that draft tokens, which come last and are not counted."""
    return values[:count] + [filler] * (count - len(values))


def mixers(fields: Fields, count: int) -> list[Layer]:
    positions = range(count)
    if names := fields.items("layer_types", str):
        return padded(named(fields, "layer_types", names, _LAYER_TYPES), count, FULL)
    if fields.has("full_attention_interval"):
        interval = fields.size("full_attention_interval")
        return [RECURRENT if (n + 1) % interval else FULL for n in positions]
    if fields.has("attention_chunk_size"):
        interval = fields.size("no_rope_layer_interval", default=4)
        windowed = fields.items("no_rope_layers", int) or [(n + 1) % interval for n in positions]
    elif pattern := _window_pattern(fields):
        windowed = [(n + 1) % pattern for n in positions]
    else:
        first = fields.size("max_window_layers", default=0, least=0)
        windowed = [n >= first for n in positions]
    return [WINDOWED if each else FULL for each in padded(windowed, count, 0)]


def _window_pattern(fields: Fields) -> int:
    """Every so many layers, one attends to all tokens. EXAONE spells it out, as in LLLG."""
    pattern = fields.values.get("sliding_window_pattern")
    if isinstance(pattern, str):
        return len(pattern)
    return fields.size("sliding_window_pattern", default=0, least=0)


def _has_experts(fields: Fields, count: int) -> list[bool]:
    positions = range(count)
    if kinds := fields.items("mlp_layer_types", str):
        return [kind != "dense" for kind in padded(kinds, count, "dense")]
    if (listed := fields.items("moe_layers", int)) is not None:
        return [n in listed for n in positions]
    if isinstance(fields.values.get("moe_layer_freq"), list):
        return [bool(each) for each in padded(fields.items("moe_layer_freq", int) or [], count, 0)]
    first_keys = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    first = fields.size(*first_keys, default=0, least=0)
    frequency = fields.size("moe_layer_freq", default=1)
    step = fields.size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    dense = set(fields.items("mlp_only_layers", int) or ())
    return [
        n >= first and n % frequency == 0 and (n + 1) % step == 0 and n not in dense
        for n in positions
    ]
