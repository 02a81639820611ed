"""A block is one part of one layer, counted. Norms and biases, under 0.1%, are left out."""

from collections.abc import Callable
from enum import Enum, auto
from typing import TypeAlias

from msgspec import Struct

from gpu_regime.core.roofline.models import Attention, State
from gpu_regime.roofline.counting.fields import Fields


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
