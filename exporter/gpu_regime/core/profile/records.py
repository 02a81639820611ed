"""A profile: what GPUs did over a stretch of time, as sums, so that profiles merge by adding."""

from typing import NamedTuple, TypeAlias

from msgspec import Struct

from gpu_regime.core.decode.records import BatchTotals, TokenTotals
from gpu_regime.core.gpus import DeviceTotals, GpuKey
from gpu_regime.core.ownership import Owner
from gpu_regime.core.regime.records import LatencyCause, Regime, Source


class Label(NamedTuple):
    """A verdict without its figures."""

    regime: Regime
    cause: LatencyCause | None = None
    below_roof: bool = False
    source: Source | None = None
    high_confidence: bool = False


class LabelSums(Struct, frozen=True):
    """The time under one label. A figure's mean is its entry in `figures` over that in `known`."""

    seconds: float = 0.0
    figures: dict[str, float] = {}  # by the name of a field of Evidence: its value times seconds
    known: dict[str, float] = {}  # by the same name: the seconds in which it was measured


class Sums(Struct, frozen=True):
    labels: dict[Label, LabelSums] = {}
    device: DeviceTotals = DeviceTotals()
    decode: dict[str, BatchTotals] = {}  # the judged decode time, by batch bucket
    tokens: dict[str, TokenTotals] = {}  # all decode time, by batch bucket
    generated_tokens: float | None = None


class Part(NamedTuple):
    """The finest division of a profile."""

    key: Owner
    gpu: GpuKey
    period: int  # its number since 1970, and 0 where the profile has no periods
    gpu_share: float  # under 1 for a MIG instance, whose sums are in its own seconds


Profile: TypeAlias = dict[Part, Sums]
