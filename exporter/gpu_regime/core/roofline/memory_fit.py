"""Whether the weights and the KV cache fit in a GPU's memory."""

import math

from msgspec import Struct

from gpu_regime.core.roofline.dtypes import table_bytes
from gpu_regime.core.roofline.models import Deployment
from gpu_regime.core.roofline.step import cache_bytes

# The CUDA context and the activations need the rest. This is generous, so that "does not fit" can
# be trusted: an engine's default settings leave it somewhat less.
USABLE_MEMORY_RATIO = 0.95


class Fit(Struct, frozen=True):
    """For each GPU. What rests on an unknown memory size or an unknown cache is None."""

    weight_bytes: float
    cache_bytes: float | None
    usable_bytes: float | None
    largest_batch: int | None

    @property
    def needed_bytes(self) -> float:
        return self.weight_bytes + (self.cache_bytes or 0)

    @property
    def fits(self) -> bool | None:
        """Of the weights alone, where the cache is unknown."""
        return None if self.usable_bytes is None else self.needed_bytes <= self.usable_bytes


def fit(deployment: Deployment) -> Fit:
    model, context, memory = deployment.model, deployment.context, deployment.peaks.memory_bytes
    routed = model.experts.weights if model.experts else None
    # Stored, and not read in a step: the input embeddings, for the most part.
    unread = model.parameters - model.dense.parameters - model.head.parameters
    unread -= routed.parameters if routed else 0
    weights = model.dense.bytes + model.head.bytes + unread * table_bytes(model.dtype)
    weights = (weights + (routed.bytes / deployment.ranks if routed else 0)) / deployment.tp
    usable = None if memory is None else memory * USABLE_MEMORY_RATIO
    if context is None or not model.cache_known:
        return Fit(weights, None, usable, 0 if usable is not None and weights > usable else None)
    each = cache_bytes(model, context, deployment.tp)
    largest = None if usable is None or not each else max(math.floor((usable - weights) / each), 0)
    return Fit(weights, each * deployment.batch, usable, largest)
