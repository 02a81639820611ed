"""What `gpu-regime compare` takes and gives."""

from typing import NamedTuple

from msgspec import Struct

from gpu_regime.core.profile.records import Profile, ProfileKey
from gpu_regime.core.regime.records import Regime
from gpu_regime.fleet.curve.records import Outcome
from gpu_regime.fleet.serving.replicas import Workloads


class Side(NamedTuple):
    """A recording or a revision."""

    name: str
    workloads: Workloads
    profile: Profile  # kept by period; empty where our daemon did not watch


class SideFigures(Struct, frozen=True):
    """Means over a whole side, whatever its load. What was not measured is None."""

    name: str
    owners: tuple[ProfileKey, ...]
    regime: Regime
    seconds: dict[Regime, float]  # GPU-seconds
    decode_seconds: float  # of wall time
    inter_token_seconds: float | None  # with the prefill that interrupts it
    token_seconds: float | None  # this and the step are of decode alone
    step_seconds: float | None
    tokens_per_step: float | None  # for each request
    batch: float | None
    context_tokens: float | None
    dram_ratio: float | None
    joules_per_token: float | None
    tokens_per_gpu_second: float | None
    throttled_ratio: float | None  # of the working time, for a reason that is a fault
    token_seconds_by_batch: dict[str, float]


class Comparison(Struct, frozen=True):
    outcome: Outcome
    reason: str
    before: SideFigures
    after: SideFigures
    ratio: float | None = None  # inter-token latency, after over before, at like load
    ratio_range: tuple[float, float] | None = None
    like_load: bool | None = None  # False if the curve was used beyond the loads seen before
    causes: tuple[str, ...] = ()  # of a slowdown: the curve's, and then regime_change
    notes: tuple[str, ...] = ()
