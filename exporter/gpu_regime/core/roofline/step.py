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
    """A step on the GPUs of a deployment. What rests on an unknown arithmetic peak is None."""

    step: Step
    load: Deployment

    @property
    def memory_seconds(self) -> float:
        return self.step.bytes / self.load.peaks.bandwidth_bytes_per_second

    @property
    def compute_seconds(self) -> float | None:
        rate = self.load.peaks.flops_per_second(self.load.model.arithmetic)
        return rate and self.step.flops / rate

    @property
    def seconds(self) -> float:
        """The least time that the step can take."""
        return max(self.memory_seconds, self.compute_seconds or 0.0)

    @property
    def regime(self) -> Regime | None:
        if self.compute_seconds is None:
            return None
        return Regime.COMPUTE if self.compute_seconds > self.memory_seconds else Regime.MEMORY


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
    for each in model.all_attention:
        full = min(context / each.tokens_per_entry, each.selected_entries or math.inf)
        # Past the first chunk, requests are on average half-way through theirs.
        window = each.window_tokens / 2 if each.chunked else each.window_tokens
        attended = _over_layers(each, full, context if context <= each.window_tokens else window)
        flops += tokens * attended * each.heads * each.decode_flops
        kv_bytes += batch * attended * _entry_bytes(each, tp)
    if state := model.state:
        flops += tokens * state.flops
        kv_bytes += batch * 2 * state.bytes / tp  # read, and written back
    return Step(flops / tp, _weight_bytes(model, tokens, ranks) / tp, kv_bytes)


def prefill(model: Model, tokens: float, tp: int = 1) -> Step:
    """One prompt in one pass. Only its last token goes through the output head."""
    flops = _FLOPS_PER_WEIGHT * (tokens * _layer_parameters(model) + model.head.parameters)
    for each in model.all_attention:
        ratio, window = each.tokens_per_entry, each.window_tokens
        full = _pairs(tokens, each.selected_entries * ratio) / ratio
        chunks, rest = divmod(tokens, window) if window and each.chunked else (0, tokens)
        windowed = chunks * _pairs(window, window) + _pairs(rest, window)
        flops += _over_layers(each, full, windowed) * each.heads * each.prefill_flops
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
    # Stored, and not read in a step: the input embeddings, for the most part.
    unread = model.parameters - model.dense.parameters - model.head.parameters
    unread -= model.routed.parameters
    weights = model.dense.bytes + model.head.bytes + unread * table_bits(model.dtype) / 8
    weights = (weights + model.routed.bytes / deployment.ranks) / deployment.tp
    usable = None if memory is None else memory * USABLE_MEMORY_RATIO
    if context is None or not model.cache_known:
        return Fit(weights, None, usable, 0 if usable is not None and weights > usable else None)
    each = cache_bytes(model, context, deployment.tp)
    largest = None if usable is None or not each else max(math.floor((usable - weights) / each), 0)
    return Fit(weights, each * deployment.batch, usable, largest)


def decode_floor(deployment: Deployment) -> Floor:
    model, _, batch, context, tp, tokens_per_request, ranks = astuple(deployment)
    return Floor(decode_step(model, batch, context or 0, tp, tokens_per_request, ranks), deployment)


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


def _pairs(tokens: float, span: int) -> float:
    """Each token attends to itself and those before it: at most `span`, unless that is 0."""
    most = min(tokens, span or tokens)
    return most * (most + 1) / 2 + (tokens - most) * most
