"""Decode health of one GPU or MIG instance."""

from enum import StrEnum

from msgspec import Struct

from gpu_regime.core.engines import Role
from gpu_regime.core.gpus import DcgmSample, GpuKey
from gpu_regime.core.regime.records import Source

# The `batch` label, by the largest mean batch in it. Each bucket is four times the one before, and
# the edges lie between the powers of two at which servers cap their batch and so spend their time.
BATCH_BUCKETS = {"1-2": 2, "3-11": 11, "12-47": 47, "48-191": 191, "192+": float("inf")}
UNKNOWN_BATCH = "unknown"  # of a GPU that has only a declared role
PHASES = ("decode", "prefill", "idle")


class Blindness(StrEnum):
    """Why decode cannot be judged. The value is a metric label."""

    NO_ENGINE = "no_engine"
    ENGINE_DOWN = "engine_down"
    PREFILL_ROLE = "prefill_role"
    NO_PHASE = "no_phase"  # this release of the engine cannot show what it is doing
    NO_DRAM = "no_dram"
    CONTRADICTORY = "contradictory"  # its counters cannot all be true


class DecodeInput(Struct, frozen=True):
    """What the pipeline knows of one GPU or MIG instance for the interval that just ended."""

    key: GpuKey
    engine_ids: tuple[str, ...] = ()
    role: Role | None = None
    busy_ratio: float | None = None
    gpm_dram_ratio: float | None = None
    dcgm: DcgmSample | None = None
    estimated_dram_ratio: float | None = None  # from NVML's utilization.memory
    ridge: float | None = None  # at 16-bit precision; None for an unknown GPU
    under_test: bool = False

    @property
    def dram_ratio(self) -> float | None:
        """Of this very interval, which DCGM's is not."""
        return self.estimated_dram_ratio if self.gpm_dram_ratio is None else self.gpm_dram_ratio


class BatchTotals(Struct, frozen=True):
    """Counters over the judged time in one batch-size bucket.

    That time includes its prefill. The other two are scaled to it, so that their ratios with it
    are decode's own DRAM activity and step time.
    """

    seconds: float = 0.0
    dram_seconds: float = 0.0
    steps: float | None = None


class TokenTotals(Struct, frozen=True):
    """Counters over all of an engine's decode time in one batch-size bucket, judged or not.

    Prefill time is left out. Each GPU of a rank has the whole rank's figures, so only their ratios
    mean anything across GPUs. A figure that the engine cannot show is None.
    """

    seconds: float = 0.0
    tokens: float | None = None
    request_seconds: float | None = None  # over `seconds`: the batch; over `tokens`: time per token
    request_steps: float | None = None  # `tokens` over this: tokens that a request gains in a step
    cached_token_seconds: float | None = None  # over `request_seconds`: the context length


class DecodeHealth(Struct, frozen=True):
    blindness: Blindness | None = None  # None when decode is observable
    reason: str | None = None  # one sentence: why it is blind, and the fix
    dram_ratio: float | None = None  # over the judged time in the last window
    source: Source | None = None
    by_batch: dict[str, BatchTotals] = {}  # by the `batch` label
    busy_seconds: float | None = None  # counter: an engine had requests in flight
    phase_seconds: dict[str, float] = {}  # counters: decode, prefill and idle
    stalled: bool | None = None
    # An engine had requests in flight through the whole of the interval that just ended.
    in_flight: bool = False
    requests_ratio: float | None = None  # if one worked in it: the least share that had requests
    tokens_by_batch: dict[str, TokenTotals] = {}  # by the `batch` label
    generated_tokens: float | None = None  # counter: this GPU's share of its rank's tokens
