"""Linear attention and state-space layers: those whose state has a fixed size."""

from gpu_regime.core.roofline.models import State
from gpu_regime.roofline.counting.blocks import Block, ModelPart
from gpu_regime.roofline.counting.fields import Fields

# For each value of the state: it decays, is added to, and is read out.
_FLOPS_PER_STATE_VALUE = 5
_CONVOLUTION_VALUE_BYTES = 2


def gated_delta_net(fields: Fields) -> Block:
    """Qwen3-Next and Qwen3.5."""
    heads, key = fields.size("linear_num_value_heads"), fields.size("linear_key_head_dim")
    keys = fields.size("linear_num_key_heads") * key
    values = heads * fields.size("linear_value_head_dim")
    parameters = fields.hidden * (2 * keys + 3 * values + 2 * heads)
    kernel = fields.size("linear_conv_kernel_dim")
    return _block(fields, parameters, key * values, 2 * keys + values, kernel)


def kimi_delta(fields: Fields) -> Block:
    hidden, own = fields.hidden, fields.section("linear_attn_config") or fields
    heads = own.size("linear_num_heads", "num_heads")
    width = own.size("linear_head_dim", "head_dim")
    inner = heads * width
    low_rank = width * (hidden + inner)
    gate = hidden * inner if own.flag("use_full_rank_gate") else low_rank
    parameters = hidden * (4 * inner + heads) + low_rank + gate
    kernel = own.size("linear_conv_kernel_dim", "short_conv_kernel_size")
    block = _block(fields, parameters, inner * width, 3 * inner, kernel)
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
    return _block(fields, parameters, inner * size, channels, _mamba_kernel(fields))


def mamba(fields: Fields) -> Block:
    hidden, inner = fields.hidden, _expanded(fields)
    size = fields.size("mamba_d_state", "state_size")
    rank = fields.size("mamba_dt_rank", "time_step_rank")
    parameters = inner * (3 * hidden + 2 * rank + 3 * size)
    return _block(fields, parameters, inner * size, inner, _mamba_kernel(fields))


def _expanded(fields: Fields) -> int:
    return fields.hidden * fields.size("mamba_expand", "expand")


def _mamba_kernel(fields: Fields) -> int:
    return fields.size("mamba_d_conv", "conv_kernel")


def _block(fields: Fields, parameters: int, values: int, channels: int, kernel: int) -> Block:
    """Each kind has a short convolution over its input, whose last inputs are state too."""
    is_wide = fields.text("mamba_ssm_dtype", "mamba_ssm_cache_dtype") == "float32"
    size = values * (4 if is_wide else 2) + channels * (kernel - 1) * _CONVOLUTION_VALUE_BYTES
    state = State(size, values * _FLOPS_PER_STATE_VALUE)
    return Block(ModelPart.RECURRENT, parameters + channels * kernel, state=state)
