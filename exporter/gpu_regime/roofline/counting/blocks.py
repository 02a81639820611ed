"""Counts each kind of block, which is one part of one layer: MLPs, attention and recurrent ones.

Attention keeps a KV cache that grows with the context, and a recurrent block a state of fixed size.
Norms and biases, under 0.1%, are left out.
"""

from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from gpu_regime.core.roofline.models import Attention, State
from gpu_regime.roofline.counting.fields import Fields

EXPERT_COUNT_KEYS = ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
_PER_TOKEN_KEYS = (
    "num_experts_per_tok",
    "experts_per_token",
    "num_experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_k",
)
_SHARED_COUNT_KEYS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_SHARED_WIDTH_KEYS = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
    "share_expert_dims",
)
_MAMBA_KERNEL_KEYS = ("mamba_d_conv", "conv_kernel")
# DeepSeek-V4 has an indexer, and overlapping groups of tokens, in the layers with this ratio.
_INDEXED_COMPRESSION = 4
# For each value of the state: it decays, is added to, and is read out.
_FLOPS_PER_STATE_VALUE = 5
_CONVOLUTION_VALUE_BYTES = 2


class ModelPart(Enum):
    """The parts that a quantised checkpoint may treat differently."""

    ATTENTION = auto()
    RECURRENT = auto()  # linear attention or a state-space layer
    MLP = auto()
    SHARED_EXPERTS = auto()
    EXPERTS = auto()
    ROUTER = auto()
    HEAD = auto()
    UNREAD = auto()  # stored, and not read in a step


class Block(Struct, frozen=True):
    part: ModelPart
    parameters: int
    caches: tuple[Attention, ...] = ()  # each of one layer
    state: State | None = None


def dense_mlp(fields: Fields, matrices: int) -> Block:
    """`matrices` is 3 where it has a gate, and else 2."""
    hidden = fields.hidden
    gpt2_width = 4 * hidden if fields.has("n_embd") else None
    # Where the first two are present, intermediate_size is that of the experts.
    keys = ("intermediate_size_mlp", "dense_intermediate_size")
    width = fields.size(*keys, default=0) or fields.size(
        "intermediate_size", "n_inner", "ffn_dim", default=gpt2_width
    )
    return Block(ModelPart.MLP, matrices * hidden * width)


def routing(fields: Fields) -> tuple[int, int]:
    """The experts of a layer, and how many of them a token picks."""
    count, per_token = fields.size(*EXPERT_COUNT_KEYS), fields.size(*_PER_TOKEN_KEYS)
    if per_token > count:
        raise fields.error("num_experts_per_tok", f"is {per_token}, of only {count} experts")
    return count, per_token


def expert_mlps(fields: Fields, matrices: int) -> list[Block]:
    hidden, (count, _) = fields.hidden, routing(fields)
    width = fields.size("moe_intermediate_size", "intermediate_size")
    shared = width * fields.size(*_SHARED_COUNT_KEYS, default=0, least=0)
    shared = fields.size(*_SHARED_WIDTH_KEYS, default=shared, least=0)
    # Latent experts work in fewer dimensions, with a projection down before them and up after.
    latent = fields.size("moe_latent_size", "routed_expert_hidden_size", default=0)
    return [
        Block(ModelPart.ROUTER, hidden * count),
        Block(ModelPart.SHARED_EXPERTS, hidden * (matrices * shared + 2 * latent)),
        Block(ModelPart.EXPERTS, matrices * (latent or hidden) * width * count),
    ]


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
    keys = Attention(1, heads, 1, width, 2 * width, 2 * width)
    caches = replace(block.caches[0], selected_entries=selected), keys
    parameters = block.parameters + fields.hidden * width * (heads + 1)
    return Block(ModelPart.ATTENTION, parameters, caches)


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
    caches = window, entries, replace(index, tokens_per_entry=ratio)
    return Block(ModelPart.ATTENTION, parameters + 4 * hidden * width + index_parameters, caches)


def _indexer(fields: Fields, query_rank: int, key_matrices: int) -> tuple[int, Attention]:
    """DeepSeek's: it scores every entry, against one small FP8 key for each."""
    heads, width = fields.size("index_n_heads"), fields.size("index_head_dim")
    parameters = query_rank * heads * width + fields.hidden * (key_matrices * width + heads)
    return parameters, Attention(1, heads, 1, width, 2 * width, 2 * width, "fp8", fixed_dtype=True)


def gated_delta_net(fields: Fields) -> Block:
    """Qwen3-Next and Qwen3.5."""
    heads, key = fields.size("linear_num_value_heads"), fields.size("linear_key_head_dim")
    keys = fields.size("linear_num_key_heads") * key
    values = heads * fields.size("linear_value_head_dim")
    parameters = fields.hidden * (2 * keys + 3 * values + 2 * heads)
    kernel = fields.size("linear_conv_kernel_dim")
    return _recurrent(fields, parameters, key * values, 2 * keys + values, kernel)


def kimi_delta(fields: Fields) -> Block:
    hidden, own = fields.hidden, fields.section("linear_attn_config") or fields
    heads = own.size("linear_num_heads", "num_heads")
    width = own.size("linear_head_dim", "head_dim")
    inner = heads * width
    low_rank = width * (hidden + inner)
    gate = hidden * inner if own.flag("use_full_rank_gate") else low_rank
    parameters = hidden * (4 * inner + heads) + low_rank + gate
    kernel = own.size("linear_conv_kernel_dim", "short_conv_kernel_size")
    block = _recurrent(fields, parameters, inner * width, 3 * inner, kernel)
    # Checkpoints name it self_attn, and so quantise or spare it with the attention.
    return Block(ModelPart.ATTENTION, block.parameters, state=block.state)


def mamba2(fields: Fields) -> Block:
    hidden = fields.hidden
    heads = fields.size("mamba_num_heads", "mamba_n_heads", "num_heads")
    if fields.has("mamba_head_dim"):
        inner = heads * fields.size("mamba_head_dim")
    else:
        inner = fields.size("mamba_d_ssm", default=0) or _expanded(fields)
    size = fields.size("ssm_state_size", "mamba_d_state", "state_size")
    channels = inner + 2 * fields.size("mamba_n_groups", "n_groups") * size
    parameters = hidden * (2 * inner + channels + heads)
    return _recurrent(fields, parameters, inner * size, channels, fields.size(*_MAMBA_KERNEL_KEYS))


def mamba(fields: Fields) -> Block:
    hidden, inner = fields.hidden, _expanded(fields)
    size = fields.size("mamba_d_state", "state_size")
    rank = fields.size("mamba_dt_rank", "time_step_rank")
    parameters = inner * (3 * hidden + 2 * rank + 3 * size)
    return _recurrent(fields, parameters, inner * size, inner, fields.size(*_MAMBA_KERNEL_KEYS))


def _expanded(fields: Fields) -> int:
    return fields.hidden * fields.size("mamba_expand", "expand")


def _recurrent(fields: Fields, parameters: int, values: int, channels: int, kernel: int) -> Block:
    """Each kind has a short convolution over its input, whose last inputs are state too."""
    is_wide = fields.text("mamba_ssm_dtype", "mamba_ssm_cache_dtype") == "float32"
    size = values * (4 if is_wide else 2) + channels * (kernel - 1) * _CONVOLUTION_VALUE_BYTES
    state = State(size, values * _FLOPS_PER_STATE_VALUE)
    return Block(ModelPart.RECURRENT, parameters + channels * kernel, state=state)
