"""What `gpu-regime compare` takes and gives."""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from gpu_regime.core.profile.records import Profile, ProfileKey
from gpu_regime.core.regime.records import Regime


class Outcome(StrEnum):
    """From best to worst."""

    FASTER = "faster"
    SAME = "same"
    INCONCLUSIVE = "inconclusive"
    SLOWER = "slower"


class Side(NamedTuple):
    """A recording or a revision."""

    name: str
    profile: Profile  # kept by period
    period_seconds: float


class SideFigures(Struct, frozen=True):
    """Means over a whole side, whatever its load. What was not measured is None."""

    name: str
    owners: tuple[ProfileKey, ...]
    regime: Regime
    seconds: dict[Regime, float]  # GPU-seconds
    decode_seconds: float  # of wall time
    token_seconds: float | None
    step_seconds: float | None
    tokens_per_step: float | None  # for each request
    batch: float | None
    context_tokens: float | None
    dram_ratio: float | None
    joules_per_token: float | None
    tokens_per_gpu_second: float | None
    throttled_ratio: float  # of the working time, for a reason that is a fault
    token_seconds_by_batch: dict[str, float]


class Comparison(Struct, frozen=True):
    outcome: Outcome
    reason: str
    before: SideFigures
    after: SideFigures
    ratio: float | None = None  # time per token, after over before, at like load
    ratio_range: tuple[float, float] | None = None  # its 95% confidence interval
    like_load: bool | None = None  # False if the load's effect was allowed for, and not measured
    causes: tuple[str, ...] = ()  # of a slowdown: a row of the table, throttling, regime_change
    notes: tuple[str, ...] = ()
