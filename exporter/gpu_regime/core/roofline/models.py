"""Models and GPU peaks, as the roofline needs them."""

import math
import re
from typing import NamedTuple, Self

from msgspec import Struct, structs

from gpu_regime.core.regime.records import Regime
from gpu_regime.core.scalars import Section


class Precision(NamedTuple):
    name: str
    bits: float  # for each value, with its share of the scales
    arithmetic: str  # what the tensor cores multiply, on a GPU that can


_PRECISIONS = (
    Precision("fp32", 32, "fp32"),
    Precision("bf16", 16, "bf16"),
    Precision("fp16", 16, "fp16"),
    Precision("fp8", 8, "fp8"),
    Precision("int8", 8, "int8"),
    Precision("w8a16", 8, "fp16"),
    Precision("int4", 4 + 20 / 128, "fp16"),  # AWQ, GPTQ: a scale and a zero point for each 128
    Precision("mxfp4", 4 + 8 / 32, "bf16"),
    Precision("nvfp4", 4 + 8 / 16, "fp4"),
    # GGUF's block formats.
    Precision("q8_0", 8.5, "fp16"),
    Precision("q6_k", 6.5625, "fp16"),
    Precision("q5_k", 5.5, "fp16"),
    Precision("q4_k", 4.5, "fp16"),
    Precision("q4_0", 4.5, "fp16"),
)
PRECISIONS = {each.name: each for each in _PRECISIONS}
# As PyTorch and the engines' flags spell them.
_OTHER_SPELLINGS = {
    "fp32": "float32",
    "bf16": "bfloat16",
    "fp16": "float16 half f16",
    "fp8": "fp8_e4m3 fp8_e5m2 float8_e4m3fn",
    "int8": "w8a8",
    "int4": "w4a16 awq",
}

_COUNT = re.compile(r"(\d{1,15}(?:\.\d{1,15})?(?:e\+?\d{1,2})?) ?([mbt]?)", re.ASCII)
_COUNT_SCALES = {"": 1.0, "m": 1e6, "b": 1e9, "t": 1e12}
# A bare 70 surely means billions, and is refused rather than read either way.
_FEWEST_PARAMETERS = 1e6
_MOST_PARAMETERS = 1e15
# Wide of every GPU made, and narrow enough to catch TB/s for GB/s, or FLOPS for TFLOPS.
_BANDWIDTH_GB_PER_SECOND = (20, 200_000)
_TFLOPS = (0.1, 1_000_000)
_MEMORY_GIB = (1, 4000)


def canonical_dtype(name: str) -> str:
    """The key in PRECISIONS for any of its spellings. Raises ValueError."""
    folded = name.lower().removeprefix("torch.")
    dtype = next((x for x, others in _OTHER_SPELLINGS.items() if folded in others.split()), folded)
    if dtype not in PRECISIONS:
        raise ValueError(f'unknown dtype "{name[:40]}": use one of {", ".join(PRECISIONS)}')
    return dtype


def table_bits(dtype: str) -> float:
    """For each parameter of the head and the embeddings. Only GGUF's formats quantise them."""
    bits = PRECISIONS[dtype].bits if dtype in PRECISIONS else 16
    return bits if dtype.startswith("q") else max(bits, 16)


class ParameterCount(float):
    """Written as `70B`, `135M` or `7e10`."""

    @classmethod
    def parse(cls, value: object) -> Self:
        match = _COUNT.fullmatch(str(value).strip().lower())
        count = float(match[1]) * _COUNT_SCALES[match[2]] if match else math.nan
        if not _FEWEST_PARAMETERS <= count <= _MOST_PARAMETERS:
            raise ValueError(f"{str(value)[:40]} is not a parameter count such as 70B or 135M")
        return cls(count)


class ModelSettings(Section, frozen=True):
    """A model as it is served: its config.json or its size, and any dtype set at load."""

    config: str | None = None  # a config.json, or the folder that holds one
    parameters: ParameterCount | None = None
    dtype: str | None = None
    kv_dtype: str | None = None
    active_parameters: ParameterCount | None = None  # of a mixture of experts given by its size

    def __post_init__(self) -> None:
        if (self.config is None) == (self.parameters is None):
            raise ValueError("give either config (a config.json) or parameters (as in 70B)")
        if self.kv_dtype is not None and self.config is None:
            raise ValueError("kv_dtype needs config: a parameter count gives no KV cache size")
        if self.active_parameters is not None and self.active_parameters > (self.parameters or 0):
            raise ValueError("the active parameters need a total (parameters) at least as large")
        for dtype in (self.dtype, self.kv_dtype):
            if dtype is not None:
                canonical_dtype(dtype)


class GpuPeakSettings(Section, frozen=True):
    """A row of the table of GPU peaks. Rates are dense, without sparsity."""

    name: str  # as NVML gives it
    bandwidth_gb_per_second: float | None = None
    fp32_tflops: float | None = None
    fp16_tflops: float | None = None  # on tensor cores, and BF16 too
    fp8_tflops: float | None = None
    int8_tflops: float | None = None
    fp4_tflops: float | None = None
    memory_gib: float | None = None

    def __post_init__(self) -> None:
        if not self.figures:
            raise ValueError("give bandwidth_gb_per_second, fp16_tflops or another peak")
        limits = {"bandwidth_gb_per_second": _BANDWIDTH_GB_PER_SECOND, "memory_gib": _MEMORY_GIB}
        for key, value in self.figures.items():
            low, high = limits.get(key, _TFLOPS)
            if not low <= value <= high:
                raise ValueError(f"{key} is {value:g} and must be from {low:,} to {high:,}")

    @property
    def figures(self) -> dict[str, float]:
        return {k: v for k, v in structs.asdict(self).items() if k != "name" and v is not None}


class GpuPeaks(Struct, frozen=True):
    name: str
    bandwidth_bytes_per_second: float
    flops: dict[str, float] = {}  # each second, by arithmetic; empty for a GPU in no table
    memory_bytes: float | None = None

    def arithmetic(self, dtype: str) -> str:
        """What this GPU multiplies in. Engines unpack a format it lacks to 16 bits."""
        return dtype if dtype in self.flops or dtype in ("fp32", "bf16") else "fp16"

    def flops_per_second(self, dtype: str = "bf16") -> float | None:
        return self.flops.get(self.arithmetic(dtype))

    def ridge(self, dtype: str = "bf16") -> float | None:
        """The FLOPs per byte above which arithmetic, not memory, sets the pace."""
        flops = self.flops_per_second(dtype)
        return None if flops is None else flops / self.bandwidth_bytes_per_second


class Weights(Struct, frozen=True):
    parameters: float
    bytes: float

    def in_bits(self, bits: float) -> "Weights":
        return Weights(self.parameters, self.parameters * bits / 8)


class Experts(Struct, frozen=True):
    """The routed experts of all layers."""

    weights: Weights
    count: int  # in one layer
    per_token: int


class Attention(Struct, frozen=True):
    """The layers whose KV caches have the same shape."""

    layers: int
    heads: int
    kv_heads: int  # 1 under MLA, whose latent all heads share
    kv_values: int  # cached for one token in one KV head of one layer, keys and values together
    # For one head's query to attend to one token. They differ only under MLA.
    decode_flops: int
    prefill_flops: int
    kv_dtype: str = "bf16"
    window_layers: int = 0
    window_tokens: int = 0
    chunked: bool = False  # the window does not slide: it starts afresh every window_tokens
    tokens_per_entry: int = 1  # above 1 where several tokens are compressed into one cache entry
    selected_entries: int = 0  # sparse attention reads only this many, though it stores them all
    borrowed: bool = False  # these layers read another layer's cache and store none
    fixed_dtype: bool = False  # the server's KV dtype does not apply, as for an indexer's keys


class State(Struct, frozen=True):
    """What linear-attention and state-space layers keep for a request, whatever its length."""

    bytes: float
    flops: float  # to update it and read it out, for one token


class Model(Struct, frozen=True):
    """What the arithmetic needs to know of a model. Recordings store it."""

    parameters: float
    active_parameters: float
    dtype: str  # of most of the weights, for people to read
    arithmetic: str  # as in Precision
    dense: Weights  # what every token passes through, but for the head
    head: Weights = Weights(0, 0)  # the output projection. The input embedding is only indexed.
    experts: Experts | None = None
    attention: Attention | None = None
    notes: tuple[str, ...] = ()  # a sentence for each thing that was assumed or left out
    # Layers whose caches have other shapes. The first shape has its own field, as in recordings.
    more_attention: tuple[Attention, ...] = ()
    state: State | None = None
    router_parameters: float = 0  # the part of `dense` that is never quantised

    @property
    def all_attention(self) -> tuple[Attention, ...]:
        return (self.attention, *self.more_attention) if self.attention else ()

    @property
    def routed(self) -> Weights:
        return self.experts.weights if self.experts else Weights(0, 0)

    @property
    def cache_known(self) -> bool:
        """False for a model given by its size."""
        return self.attention is not None or self.state is not None

    def with_dtype(self, dtype: str) -> Self:
        """For a key of PRECISIONS. A checkpoint already in it keeps the parts that it spares."""
        if dtype == self.dtype:
            return self
        _, bits, arithmetic = PRECISIONS[dtype]
        dense, routers, experts = self.dense.parameters, self.router_parameters, self.experts
        return structs.replace(
            self,
            dtype=dtype,
            arithmetic=arithmetic,
            dense=Weights(dense, (routers * max(bits, 16) + (dense - routers) * bits) / 8),
            head=self.head.in_bits(table_bits(dtype)),
            experts=experts and structs.replace(experts, weights=self.routed.in_bits(bits)),
        )

    def with_kv_dtype(self, dtype: str) -> Self:
        shapes = [
            each if each.fixed_dtype else structs.replace(each, kv_dtype=dtype)
            for each in self.all_attention
        ]
        first = shapes[0] if shapes else None
        return structs.replace(self, attention=first, more_attention=tuple(shapes[1:]))


class Deployment(Struct, frozen=True):
    """A model on its GPUs, under a load: all that sets the floor of a decode step."""

    model: Model
    peaks: GpuPeaks
    batch: float
    context: float | None  # tokens cached for each request. None leaves the KV cache out
    tp: int = 1
    tokens_per_request: float = 1  # in a step: above 1 under speculative decoding
    ranks: int = 1  # data-parallel, each with a batch of its own

    @property
    def cache_known(self) -> bool:
        return self.model.cache_known and self.context is not None


class LiveRoofline(Struct, frozen=True):
    """A decode step at the engine's current batch and context, for each of its GPUs."""

    intensity: float | None = None  # FLOPs per byte
    ridge: float | None = None
    regime: Regime | None = None  # as the arithmetic predicts
    floor_step_seconds: float | None = None
    step_over_floor: float | None = None
    mbu_ratio: float | None = None
    mfu_ratio: float | None = None
    kv_dominates: bool | None = None
    note: str | None = None  # one sentence on what is missing, if anything is
    # For working out gains, which is left until someone asks for them.
    deployment: Deployment | None = None
    step_seconds: float | None = None
