"""Counts a decoder from its config, as a stack of layers that each have a few blocks."""

from collections import ChainMap, Counter

from msgspec.structs import replace

from gpu_regime.core.roofline.models import Attention, Experts, Model, State, Weights
from gpu_regime.roofline.counting.blocks import Block, ModelPart, dense_mlp, expert_mlps, routing
from gpu_regime.roofline.counting.families import Family
from gpu_regime.roofline.counting.fields import BY_SIZE_HINT, Fields
from gpu_regime.roofline.counting.layouts import Layer
from gpu_regime.roofline.counting.quantisation import Format, Quantisation

# Eight times the deepest model in use. It bounds every loop over layers.
MOST_LAYERS = 1024
# Where a config has no count of its layers, one of these has an item for each.
_PER_LAYER_KEYS = ("layers_block_type", "hybrid_override_pattern", "block_configs")


def count(fields: Fields, family: Family, quantisation: Quantisation) -> Model:
    layers, unread = _layers(fields, family)
    # OPT-350M embeds into fewer dimensions than its layers have.
    head = fields.size("vocab_size") * fields.size("word_embed_proj_dim", default=fields.hidden)
    unread += 0 if fields.flag("tie_word_embeddings") else head
    if family.learned_positions:
        unread += fields.hidden * fields.size("max_position_embeddings", "n_positions")
    blocks = [block for layer in layers for block in layer]
    attention, states = _by_shape(blocks), [each.state for each in blocks if each.state]
    if not (attention or states):
        raise fields.error("num_hidden_layers", "includes no attention or state-space layer")
    dense: Counter[Format] = Counter()
    routed: Counter[Format] = Counter()
    for number, layer in enumerate(layers):
        for block in layer:
            parameters = routed if block.part is ModelPart.EXPERTS else dense
            parameters[quantisation.format_of(block.part, number)] += block.parameters
    usual = (dense + routed).most_common(1)[0][0]
    unrouted = unread + head + dense.total()
    experts, per_token = routing(fields) if routed else (1, 1)
    state = State(sum(each.bytes for each in states), sum(each.flops for each in states))
    return Model(
        parameters=unrouted + routed.total(),
        active_parameters=unrouted + routed.total() * per_token / experts,
        dtype=usual.name,
        arithmetic=usual.precision.arithmetic,
        dense=_weights(dense),
        head=_weights(Counter({quantisation.format_of(ModelPart.HEAD, None): head})),
        experts=Experts(_weights(routed), experts, per_token) if routed else None,
        attention=attention[0] if attention else None,
        more_attention=tuple(attention[1:]),
        state=state if states else None,
        router_parameters=sum(each.parameters for each in blocks if each.part is ModelPart.ROUTER),
    )


def _weights(parameters: Counter[Format]) -> Weights:
    bits = sum(number * each.precision.bits for each, number in parameters.items())
    return Weights(parameters.total(), bits / 8)


def _by_shape(blocks: list[Block]) -> list[Attention]:
    """One for each shape of cache, in the order in which the layers first have it."""
    groups: dict[Attention, Attention] = {}
    for cache in (cache for each in blocks for cache in each.caches):
        shape = replace(cache, layers=0, window_layers=0, window_tokens=0, chunked=False)
        group = groups.get(shape, shape)
        # The windows of one model all have the same length.
        groups[shape] = replace(
            cache if cache.window_layers else group,
            layers=group.layers + 1,
            window_layers=group.window_layers + cache.window_layers,
        )
    return list(groups.values())


def _layers(fields: Fields, family: Family) -> tuple[list[list[Block]], int]:
    """The blocks that each layer runs, and the layers' parameters that a step does not read."""
    # Gemma's small models embed each token once more for each layer.
    per_layer = fields.size("hidden_size_per_layer_input", default=0, least=0)
    overrides, common = _per_layer_config(fields), dict(fields.values)
    layers, unread = [], 0
    for number, layer in enumerate(family.layout(fields, _layer_count(fields))):
        own = ChainMap(overrides.get(number, {}), layer.fields, common)
        blocks = _blocks(Fields(own, fields.prefix), family, layer)
        if per_layer:
            blocks.append(Block(ModelPart.MLP, 3 * fields.hidden * per_layer))
            unread += fields.size("vocab_size_per_layer_input") * per_layer
        if layer.skipped:
            unread += sum(block.parameters for block in blocks)
        layers.append([] if layer.skipped else blocks)
    return layers, unread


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
        blocks.append(dense_mlp(fields, family.mlp_matrices))
    return blocks + (expert_mlps(fields, family.mlp_matrices) if sparse else [])


def _windowed(block: Block, fields: Fields) -> Block:
    if fields.has("use_sliding_window") and not fields.flag("use_sliding_window"):
        return block
    tokens = fields.size("attention_chunk_size", "sliding_window", default=0, least=0)
    if not tokens:
        return block
    chunked = fields.has("attention_chunk_size")
    cache = replace(block.caches[0], window_layers=1, window_tokens=tokens, chunked=chunked)
    return replace(block, caches=(cache, *block.caches[1:]))
