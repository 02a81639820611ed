"""Makes a Model from a config.json, as a stack of layers that each have a few blocks."""

from collections import ChainMap, Counter
from collections.abc import Iterator

from msgspec.structs import replace

from gpu_regime.core.errors import InputError
from gpu_regime.core.roofline.models import (
    PRECISIONS,
    Attention,
    Experts,
    Model,
    Precision,
    State,
    Weights,
    canonical_dtype,
)
from gpu_regime.roofline.counting.blocks import Block, ModelPart, dense_mlp, expert_mlps, routing
from gpu_regime.roofline.counting.families import Family, family_of
from gpu_regime.roofline.counting.fields import BY_SIZE_HINT, MOST_LAYERS, Fields
from gpu_regime.roofline.counting.layouts import Layer, nemotron_h, nemotron_h_layers
from gpu_regime.roofline.counting.quantisation import (
    Quantisation,
    read_quantisation,
    stored_kv_dtype,
)


def count(
    outer: Fields, dtype: str | None, kv_dtype: str | None, beside: Fields | None = None
) -> Model:
    """The dtypes are those that the server converts to. `beside` is an hf_quant_config.json."""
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
    quantisation = Quantisation(PRECISIONS[base])
    if descriptions:
        try:
            expert_dtype = fields.text("expert_dtype")
            quantisation = read_quantisation(descriptions[0], quantisation.base, expert_dtype)
        except InputError:
            if not served:
                raise
    model = _added_up(fields, family, quantisation)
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


def _added_up(fields: Fields, family: Family, quantisation: Quantisation) -> Model:
    stack = list(_stack(fields, family))
    blocks = [block for _, block in stack]
    attention, states = _by_shape(blocks), [each.state for each in blocks if each.state]
    if not (attention or states):
        raise fields.error("num_hidden_layers", "includes no attention or state-space layer")
    dense, routed, head, unread = (Counter[Precision]() for _ in range(4))
    apart = {ModelPart.EXPERTS: routed, ModelPart.HEAD: head, ModelPart.UNREAD: unread}
    for number, block in stack:
        apart.get(block.part, dense)[quantisation.format_of(block.part, number)] += block.parameters
    usual = (dense + routed).most_common(1)[0][0]
    unrouted = (unread + head + dense).total()
    experts, per_token = routing(fields) if routed else (1, 1)
    state = State(sum(each.bytes for each in states), sum(each.flops for each in states))
    return Model(
        parameters=unrouted + routed.total(),
        active_parameters=unrouted + routed.total() * per_token / experts,
        dtype=usual.name,
        arithmetic=usual.arithmetic,
        dense=_weights(dense),
        head=_weights(head),
        experts=Experts(_weights(routed), experts, per_token) if routed else None,
        attention=attention[0] if attention else None,
        more_attention=tuple(attention[1:]),
        state=state if states else None,
        router_parameters=sum(each.parameters for each in blocks if each.part is ModelPart.ROUTER),
    )


def _weights(parameters: Counter[Precision]) -> Weights:
    return Weights(parameters.total(), sum(n * each.bits for each, n in parameters.items()) / 8)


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


def _stack(fields: Fields, family: Family) -> Iterator[tuple[int | None, Block]]:
    """Every block of the model, with the number of its layer."""
    # Gemma's small models embed each token once more for each layer.
    per_layer = fields.size("hidden_size_per_layer_input", default=0, least=0)
    # Here transformers saves the fields in which a layer differs from the rest.
    section, common = fields.section("per_layer_config") or Fields({}), dict(fields.values)
    numbers = [key for key in section.values if key.isdecimal() and len(key) < len("10000")]
    overrides = {int(key): dict(own.values) for key in numbers if (own := section.section(key))}
    for n in range(_layer_count(fields, family)):
        layer = family.layout(fields, n)
        values = ChainMap(overrides.get(n, {}), layer.fields, common)
        for block in _blocks(Fields(values, fields.prefix), family, layer):
            yield n, Block(ModelPart.UNREAD, block.parameters) if layer.skipped else block
        if per_layer:
            yield n, Block(ModelPart.MLP, 3 * fields.hidden * per_layer)
            yield n, Block(ModelPart.UNREAD, fields.size("vocab_size_per_layer_input") * per_layer)
    # OPT-350M embeds into fewer dimensions than its layers have.
    table = fields.size("vocab_size") * fields.size("word_embed_proj_dim", default=fields.hidden)
    yield None, Block(ModelPart.HEAD, table)
    if not fields.flag("tie_word_embeddings"):
        yield None, Block(ModelPart.UNREAD, table)
    if family.learned_positions:
        positions = fields.size("max_position_embeddings", "n_positions")
        yield None, Block(ModelPart.UNREAD, fields.hidden * positions)


def _layer_count(fields: Fields, family: Family) -> int:
    if family.layout is nemotron_h:
        layers = len(nemotron_h_layers(fields))
    else:
        layers = fields.size("num_hidden_layers", "n_layer", "num_layers")
    if layers > MOST_LAYERS:
        raise fields.error("num_hidden_layers", f"is {layers:,}, over the limit of {MOST_LAYERS:,}")
    return layers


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
