"""Counts a decoder from its config, as a stack of layers that each have a few blocks."""

from collections import ChainMap

from msgspec import Struct
from msgspec.structs import replace

from gpu_regime.core.roofline.models import Attention, State
from gpu_regime.roofline.counting import mlp
from gpu_regime.roofline.counting.blocks import Block, ModelPart, hidden_size
from gpu_regime.roofline.counting.families import Family
from gpu_regime.roofline.counting.fields import BY_SIZE_HINT, Fields
from gpu_regime.roofline.counting.layouts import Layer

# Eight times the deepest model in use. It bounds every loop over layers.
MOST_LAYERS = 1024
# Where a config has no count of its layers, one of these has an item for each.
_PER_LAYER_KEYS = ("layers_block_type", "hybrid_override_pattern", "block_configs")


class Stack(Struct, frozen=True):
    layers: list[list[Block]]
    head: int
    unread: int  # stored, and not read in a step: the tables that are only indexed, mostly
    routing: tuple[int, int] | None  # as mlp.routing gives it

    def parameters(self, part: ModelPart) -> int:
        return sum(each.parameters for layer in self.layers for each in layer if each.part is part)

    def attention(self) -> list[Attention]:
        """One for each shape of cache, in the order in which the layers first have it."""
        groups: dict[Attention, Attention] = {}
        for cache in (cache for layer in self.layers for each in layer for cache in each.caches):
            shape = replace(cache, window_layers=0, window_tokens=0, chunked=False)
            if group := groups.get(shape):
                # The windows of one model all have the same length.
                groups[shape] = replace(
                    cache if cache.window_layers else group,
                    layers=group.layers + 1,
                    window_layers=group.window_layers + cache.window_layers,
                )
            else:
                groups[shape] = cache
        return list(groups.values())

    def state(self) -> State | None:
        states = [each.state for layer in self.layers for each in layer if each.state]
        size, flops = sum(each.bytes for each in states), sum(each.flops for each in states)
        return State(size, flops) if states else None


def count(fields: Fields, family: Family) -> Stack:
    hidden = hidden_size(fields)
    # OPT-350M embeds into fewer dimensions than its layers have.
    head = fields.size("vocab_size") * fields.size("word_embed_proj_dim", default=hidden)
    unread = 0 if fields.flag("tie_word_embeddings") else head
    if family.learned_positions:
        unread += hidden * fields.size("max_position_embeddings", "n_positions")
    # Gemma's small models embed each token once more for each layer.
    per_layer = fields.size("hidden_size_per_layer_input", default=0, least=0)
    overrides, common = _per_layer_config(fields), dict(fields.values)
    layers = []
    for number, layer in enumerate(family.layout(fields, _layer_count(fields))):
        own = ChainMap(overrides.get(number, {}), layer.fields, common)
        blocks = _blocks(Fields(own, fields.prefix), family, layer)
        if per_layer:
            blocks.append(Block(ModelPart.MLP, 3 * hidden * per_layer))
            unread += fields.size("vocab_size_per_layer_input") * per_layer
        if layer.skipped:
            unread += sum(block.parameters for block in blocks)
        layers.append([] if layer.skipped else blocks)
    if not any(block.caches or block.state for layer in layers for block in layer):
        raise fields.error("num_hidden_layers", "includes no attention or state-space layer")
    stack = Stack(layers, head, unread, None)
    return (
        replace(stack, routing=mlp.routing(fields))
        if stack.parameters(ModelPart.EXPERTS)
        else stack
    )


def _layer_count(fields: Fields) -> int:
    values = [fields.values.get(key) for key in _PER_LAYER_KEYS]
    listed = max((len(each) for each in values if isinstance(each, list | str)), default=0)
    layers = fields.size("num_hidden_layers", "n_layer", "num_layers", default=listed or None)
    if (most := max(layers, listed)) > MOST_LAYERS:
        raise fields.error("num_hidden_layers", f"is {most:,}, over the limit of {MOST_LAYERS:,}")
    return layers


def _per_layer_config(fields: Fields) -> dict[int, dict[str, object]]:
    """As transformers saves the fields in which a layer differs from the rest."""
    section = fields.section("per_layer_config") or Fields({})
    numbers = [key for key in section.values if key.isdecimal() and len(key) < len("10000")]
    return {int(key): dict(own.values) for key in numbers if (own := section.section(key))}


def _blocks(fields: Fields, family: Family, layer: Layer) -> list[Block]:
    blocks = []
    if layer.attention:
        block = family.attention(fields)
        blocks.append(_windowed(block, fields) if layer.windowed else block)
    if layer.recurrent:
        if family.recurrent is None:
            cause = f'has "linear_attention", which this model_type does not. {BY_SIZE_HINT}'
            raise fields.error("layer_types", cause)
        blocks.append(family.recurrent(fields))
    # The standard layout puts experts wherever the config does not rule them out.
    sparse = layer.experts and family.experts
    if layer.mlp or (layer.experts and not sparse):
        blocks.append(mlp.dense(fields, family.mlp_matrices))
    return blocks + (mlp.experts(fields, family.mlp_matrices) if sparse else [])


def _windowed(block: Block, fields: Fields) -> Block:
    if fields.has("use_sliding_window") and not fields.flag("use_sliding_window"):
        return block
    tokens = fields.size("attention_chunk_size", "sliding_window", default=0, least=0)
    if not tokens:
        return block
    chunked = fields.has("attention_chunk_size")
    cache = replace(block.caches[0], window_layers=1, window_tokens=tokens, chunked=chunked)
    return replace(block, caches=(cache, *block.caches[1:]))
