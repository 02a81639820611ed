"""The kinds of attention: those that keep a KV cache, which grows with the context."""

from msgspec.structs import replace

from gpu_regime.core.roofline.models import Attention
from gpu_regime.roofline.counting.blocks import Block, ModelPart
from gpu_regime.roofline.counting.fields import Fields

# DeepSeek-V4 has an indexer, and overlapping groups of tokens, in the layers with this ratio.
_INDEXED_COMPRESSION = 4


def grouped(fields: Fields) -> Block:
    """MHA, GQA and MQA, which differ only in the number of KV heads."""
    hidden = fields.hidden
    heads = fields.size("num_attention_heads", "n_head")
    kv_heads = fields.size("num_key_value_heads", "num_attention_groups", default=heads)
    if heads % kv_heads:
        raise fields.error("num_key_value_heads", f"is {kv_heads} and must divide {heads} heads")
    key = fields.size("head_dim", default=hidden // heads or None)
    value = fields.size("v_head_dim", default=key)
    borrowed = fields.flag("borrows_cache")
    parameters = hidden * heads * (key + value)
    if not borrowed:
        parameters += hidden * kv_heads * (key if fields.flag("keys_are_values") else key + value)
    if fields.flag("attn_output_gate"):
        parameters += hidden * heads * value
    flops = 2 * (key + value)
    cache = Attention(1, heads, kv_heads, key + value, flops, flops, borrowed=borrowed)
    return Block(ModelPart.ATTENTION, parameters, (cache,))


def block_sparse(fields: Fields) -> Block:
    """MiniMax-M3: GQA over the blocks of tokens that a small indexer picks."""
    block = grouped(fields)
    if not fields.flag("has_indexer"):
        return block
    index = fields.section("sparse_attention_config") or fields
    heads = index.size("sparse_num_index_heads", "index_n_heads")
    width = index.size("sparse_index_dim", "index_head_dim")
    blocks = index.size("sparse_topk_blocks", "index_topk_blocks")
    selected = blocks * index.size("sparse_block_size", "index_block_size")
    return Block(
        ModelPart.ATTENTION,
        block.parameters + fields.hidden * width * (heads + 1),
        (
            replace(block.caches[0], selected_entries=selected),
            Attention(1, heads, 1, width, 2 * width, 2 * width),
        ),
    )


def latent(fields: Fields) -> Block:
    """MLA. Decode attends to the cached latent itself; prefill expands it to keys and values.

    With `index_topk` it is DeepSeek's sparse attention: only the tokens that an indexer picks.
    """
    hidden = fields.hidden
    heads = fields.size("num_attention_heads")
    rank = fields.size("kv_lora_rank")
    rope = fields.size("qk_rope_head_dim", least=0)
    plain = fields.size("qk_nope_head_dim")
    value = fields.size("v_head_dim")
    queries = heads * (plain + rope)
    query_rank = fields.size("q_lora_rank", default=0, least=0)
    parameters = (
        (query_rank * (hidden + queries) if query_rank else hidden * queries)
        + hidden * (rank + rope)
        + rank * heads * (plain + value)
        + heads * value * hidden * (2 if fields.flag("mla_use_output_gate") else 1)
    )
    selected = fields.size("index_topk", default=0, least=0)
    flops = 2 * (rank + rope) + 2 * rank, 2 * (plain + rope + value)
    cache = Attention(1, heads, 1, rank + rope, *flops, selected_entries=selected)
    if not selected or fields.flag("borrows_index"):
        return Block(ModelPart.ATTENTION, parameters, (cache,))
    index_parameters, index = _indexer(fields, query_rank or hidden, key_matrices=1)
    return Block(ModelPart.ATTENTION, parameters + index_parameters, (cache, index))


def compressed(fields: Fields) -> Block:
    """DeepSeek-V4: a short window, and beside it one cache entry for every few older tokens."""
    hidden = fields.hidden
    heads, width = fields.size("num_attention_heads"), fields.size("head_dim")
    query_rank, output_rank = fields.size("q_lora_rank"), fields.size("o_lora_rank")
    parameters = (
        query_rank * (hidden + heads * width)
        + hidden * width
        + output_rank * (heads * width + fields.size("o_groups") * hidden)
    )
    # One vector is both key and value.
    entries = Attention(1, heads, 1, width, 4 * width, 4 * width)
    window = replace(entries, window_layers=1, window_tokens=fields.size("sliding_window"))
    ratio = fields.size("compress_ratio", least=0)
    if not ratio:
        return Block(ModelPart.ATTENTION, parameters, (window,))
    entries = replace(entries, tokens_per_entry=ratio)
    if ratio != _INDEXED_COMPRESSION:
        return Block(ModelPart.ATTENTION, parameters + 2 * hidden * width, (window, entries))
    index_parameters, index = _indexer(fields, query_rank, key_matrices=4)
    entries = replace(entries, selected_entries=fields.size("index_topk"))
    return Block(
        ModelPart.ATTENTION,
        parameters + 4 * hidden * width + index_parameters,
        (window, entries, replace(index, tokens_per_entry=ratio)),
    )


def _indexer(fields: Fields, query_rank: int, key_matrices: int) -> tuple[int, Attention]:
    """DeepSeek's: it scores every entry, against one small FP8 key for each."""
    heads, width = fields.size("index_n_heads"), fields.size("index_head_dim")
    parameters = query_rank * heads * width + fields.hidden * (key_matrices * width + heads)
    return parameters, Attention(1, heads, 1, width, 2 * width, 2 * width, "fp8", fixed_dtype=True)
