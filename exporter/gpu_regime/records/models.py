"""Models and GPU peaks, as the roofline needs them."""

from msgspec import Struct

from gpu_regime.records.regime import Regime
from gpu_regime.records.scalars import Section


class ModelSettings(Section, frozen=True):
    """A model given by size in config, where there is no config.json to hand."""

    parameters: float
    dtype: str = "bf16"


class GpuPeakSettings(Section, frozen=True):
    """A row that config adds to the table of GPU peaks."""

    name: str


class Model(Struct, frozen=True):
    """A model's shape."""

    parameters: float
    active_parameters: float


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
