"""One forward pass on each GPU of a tensor-parallel group: its FLOPs, its bytes and its memory."""

import math
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from gpu_regime.core.regime.records import Regime
from gpu_regime.core.roofline.models import PRECISIONS, Attention, Deployment, Model, table_bits

_FLOPS_PER_WEIGHT = 2  # a multiplication and an addition, for each token
# The CUDA context and the activations need the rest. This is generous, so that "does not fit" can
# be trusted: an engine's default settings leave it somewhat less.
USABLE_MEMORY_RATIO = 0.95


class Step(Struct, frozen=True):
    """Activations are left out: good kernels keep most of them on the chip."""

    flops: float
    weight_bytes: float
    kv_bytes: float  # with the state of linear-attention and state-space layers

    @property
    def bytes(self) -> float:
        return self.weight_bytes + self.kv_bytes

    @property
    def intensity(self) -> float:
        return self.flops / self.bytes

    @property
    def kv_dominates(self) -> bool:
        return self.kv_bytes > self.weight_bytes


class Floor(NamedTuple):
    """The least time that a step can take, and which roof sets it."""

    seconds: float
    regime: Regime | None  # None for a GPU whose arithmetic peak is unknown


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


def decode_step(
    model: Model,
    batch: float,
    context: float,
    tp: int = 1,
    tokens_per_request: float = 1,
    ranks: int = 1,
) -> Step:
    """One step for `batch` requests that each have `context` tokens cached.

    Speculative decoding checks several tokens of each request against one read of its cache.
    Data-parallel `ranks`, each with a batch of its own, share the experts among them.
    """
    tokens = batch * tokens_per_request
    flops = _FLOPS_PER_WEIGHT * tokens * (_layer_parameters(model) + model.head.parameters)
    kv_bytes = 0.0
    for attention in model.all_attention:
        attended = _over_layers(
            attention, _entries_read(attention, context), _window_span(attention, context)
        )
        flops += tokens * attended * attention.heads * attention.decode_flops
        kv_bytes += batch * attended * _entry_bytes(attention, tp)
    if state := model.state:
        flops += tokens * state.flops
        kv_bytes += batch * 2 * state.bytes / tp  # read, and written back
    return Step(flops / tp, _weight_bytes(model, tokens, ranks) / tp, kv_bytes)


def prefill(model: Model, tokens: float, tp: int = 1) -> Step:
    """One prompt in one pass. Only its last token goes through the output head."""
    flops = _FLOPS_PER_WEIGHT * (tokens * _layer_parameters(model) + model.head.parameters)
    for attention in model.all_attention:
        ratio = attention.tokens_per_entry
        full = _sliding_pairs(tokens, attention.selected_entries * ratio) / ratio
        pairs = _over_layers(attention, full, _window_pairs(attention, tokens))
        flops += pairs * attention.heads * attention.prefill_flops
    if model.state:
        flops += tokens * model.state.flops
    return Step(flops / tp, _weight_bytes(model, tokens, 1) / tp, cache_bytes(model, tokens, tp))


def cache_bytes(model: Model, context: float, tp: int) -> float:
    """What one request keeps on each GPU."""
    stored = model.state.bytes / tp if model.state else 0.0
    for each in model.all_attention:
        if not each.borrowed:
            full, windowed = context / each.tokens_per_entry, min(context, each.window_tokens)
            stored += _over_layers(each, full, windowed) * _entry_bytes(each, tp)
    return stored


def fit(deployment: Deployment) -> Fit:
    model, context, memory = deployment.model, deployment.context, deployment.peaks.memory_bytes
    routed = model.experts.weights if model.experts else None
    # Stored, and not read in a step: the input embeddings, for the most part.
    unread = model.parameters - model.dense.parameters - model.head.parameters
    unread -= routed.parameters if routed else 0
    weights = model.dense.bytes + model.head.bytes + unread * table_bits(model.dtype) / 8
    weights = (weights + (routed.bytes / deployment.ranks if routed else 0)) / deployment.tp
    usable = None if memory is None else memory * USABLE_MEMORY_RATIO
    if context is None or not model.cache_known:
        return Fit(weights, None, usable, 0 if usable is not None and weights > usable else None)
    each = cache_bytes(model, context, deployment.tp)
    largest = None if usable is None or not each else max(math.floor((usable - weights) / each), 0)
    return Fit(weights, each * deployment.batch, usable, largest)


def decode_floor(deployment: Deployment) -> Floor:
    model, _, batch, context, tp, tokens_per_request, ranks = astuple(deployment)
    return floor(decode_step(model, batch, context or 0, tp, tokens_per_request, ranks), deployment)


def floor(step: Step, deployment: Deployment) -> Floor:
    memory_seconds = step.bytes / deployment.peaks.bandwidth_bytes_per_second
    flops_per_second = deployment.peaks.flops_per_second(deployment.model.arithmetic)
    if flops_per_second is None:
        return Floor(memory_seconds, None)
    compute_seconds = step.flops / flops_per_second
    if compute_seconds > memory_seconds:
        return Floor(compute_seconds, Regime.COMPUTE)
    return Floor(memory_seconds, Regime.MEMORY)


def _layer_parameters(model: Model) -> float:
    """Those that one token is multiplied by on its way to the head."""
    experts = model.experts
    routed = experts.weights.parameters * experts.per_token / experts.count if experts else 0
    return model.dense.parameters + routed


def _weight_bytes(model: Model, tokens: float, ranks: int) -> float:
    read = model.dense.bytes + model.head.bytes
    if experts := model.experts:
        # The chance that some token picks a given expert, if routing is even.
        touched = 1 - (1 - experts.per_token / experts.count) ** (tokens * ranks)
        read += experts.weights.bytes * touched / ranks
    return read


def _entry_bytes(attention: Attention, tp: int) -> float:
    """For one layer on one GPU. A KV head cannot be split, so further GPUs hold copies."""
    heads = max(attention.kv_heads / tp, 1)
    return heads * attention.kv_values * PRECISIONS[attention.kv_dtype].bits / 8


def _over_layers(attention: Attention, full: float, windowed: float) -> float:
    return (attention.layers - attention.window_layers) * full + attention.window_layers * windowed


def _entries_read(attention: Attention, context: float) -> float:
    return min(context / attention.tokens_per_entry, attention.selected_entries or math.inf)


def _window_span(attention: Attention, context: float) -> float:
    if context <= attention.window_tokens:
        return context
    # Past the first chunk, requests are on average half-way through theirs.
    return attention.window_tokens / 2 if attention.chunked else attention.window_tokens


def _causal_pairs(tokens: float) -> float:
    return tokens * (tokens + 1) / 2


def _sliding_pairs(tokens: float, span: int) -> float:
    """When no token attends to more than `span` others. A span of 0 sets no limit."""
    if not span or tokens <= span:
        return _causal_pairs(tokens)
    return _causal_pairs(span) + (tokens - span) * span


def _window_pairs(attention: Attention, tokens: float) -> float:
    window = attention.window_tokens
    if window and attention.chunked:
        return math.floor(tokens / window) * _causal_pairs(window) + _causal_pairs(tokens % window)
    return _sliding_pairs(tokens, window)
