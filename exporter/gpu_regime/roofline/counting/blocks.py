"""A block is one part of one layer, counted. Norms and biases, under 0.1%, are left out."""

from collections.abc import Callable
from enum import Enum, auto
from typing import TypeAlias

from msgspec import Struct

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


class ModelPart(Enum):
    """The parts that a quantised checkpoint may treat differently."""

    ATTENTION = auto()
    RECURRENT = auto()  # linear attention or a state-space layer
    MLP = auto()
    SHARED_EXPERTS = auto()
    EXPERTS = auto()
    ROUTER = auto()
    HEAD = auto()


class Block(Struct, frozen=True):
    part: ModelPart
    parameters: int
    caches: tuple[Attention, ...] = ()  # each of one layer
    state: State | None = None


# Counts a block from the fields that apply to its layer.
BlockReader: TypeAlias = Callable[[Fields], Block]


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
