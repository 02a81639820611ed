"""Has the daemon's own pipeline judge each point. Points that are alike are judged together."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple

from gpu_regime.core.gpus import DcgmSample, Gpu, GpuKey, MigInstance, NvmlReport
from gpu_regime.core.pipeline import Pipeline
from gpu_regime.core.profile.records import Label
from gpu_regime.core.profile.totals import gap_ratio_of
from gpu_regime.core.readings import counters_of, sample_of
from gpu_regime.core.regime.records import EVIDENCE_FIGURES, Evidence
from gpu_regime.core.regime.tracker import RegimeTracker
from gpu_regime.core.regime.verdict import label_of
from gpu_regime.core.settings import Settings, paced
from gpu_regime.core.signals import SIGNAL_NAMED, Unit
from gpu_regime.core.snapshot import Observation
from gpu_regime.fleet.history.ledger import Index, Kinds
from gpu_regime.fleet.prometheus.matrix import Floats

# An engine that had requests for this share of a window had them throughout.
IN_FLIGHT_RATIO = 0.95

# The widths of the bins, of which the first that gives few enough is used. The rule's thresholds
# are multiples of a tenth, so they fall on the bins' edges.
_BIN_RATIOS = (0.01, 0.05, 0.1)
_MOST_BINS = 8000
# A figure that is no ratio is binned by its logarithm, this many times as widely.
_WIDER = {Unit.WATTS: 3, Unit.MHZ: 3, Unit.BYTES_PER_SECOND: 20}
_POINT_SECONDS = 30.0
_SETTINGS = paced(Settings(), _POINT_SECONDS)
_NO_FIGURES = (math.nan,) * len(EVIDENCE_FIGURES)


class Device(NamedTuple):
    gpu_model: str | None
    # Of a MIG instance: its own profile, and then each other profile on its GPU.
    mig_profiles: tuple[str | None, ...] = ()


class Judged(NamedTuple):
    kind: Index  # of each point
    # These have a row for each kind.
    kinds: Kinds
    gap_ratio: Floats
    held_back: Floats


def judge_points(
    devices: Sequence[Device], device: Index, figures: Mapping[str, Floats], requests: Floats
) -> Judged:
    """The arrays have a value for each point.

    `device` is a place in `devices`. `requests` is the share of the time in which an engine had
    requests, and NaN where there was no engine.
    """
    for width in _BIN_RATIOS:
        code = device * 131 + _bins(requests, Unit.RATIO, 0.05)
        for name, values in figures.items():
            # The product wraps round, which makes it a hash.
            code = code * 0x5851F42D4C957F2D + _bins(values, SIGNAL_NAMED[name].unit, width)
        _, first, kind = np.unique(code, return_index=True, return_inverse=True)
        if len(first) <= _MOST_BINS:
            break
    sizes = np.bincount(kind)
    means = (np.bincount(kind, each) / sizes for each in (requests, *figures.values()))
    judges = [_Judge(each) for each in devices]
    labels, rows = [], []
    for of, share, *mean in zip(device[first].tolist(), *(x.tolist() for x in means), strict=True):
        known = {name: x for name, x in zip(figures, mean, strict=True) if not math.isnan(x)}
        label, evidence, held_back = judges[of].judge(known, share)
        labels.append(label)
        gaps = gap_ratio_of(label, evidence) if evidence else 0.0
        rows.append((gaps, held_back, *(astuple(evidence)[1:] if evidence else _NO_FIGURES)))
    table = np.array(rows, dtype=np.float64)
    return Judged(kind, Kinds(labels, table[:, 2:]), table[:, 0], table[:, 1])


def _bins(values: Floats, unit: Unit, width: float) -> Index:
    """Nothing measured, exactly 0, and the faintest trace of work each have a bin of their own."""
    known = np.nan_to_num(values)
    if unit is Unit.RATIO:
        place = np.floor(known / width + 1e-6) + (known > 0.0015) + (known > 0.004)
    elif unit is Unit.BITS:
        place = known
    else:
        place = np.floor(np.log1p(known) / (width * _WIDER[unit]))
    return np.where(np.isnan(values), -1, place + (known > 0)).astype(np.intp)


class _Judge:
    def __init__(self, device: Device) -> None:
        instances = tuple(MigInstance(*each) for each in enumerate(device.mig_profiles))
        self._gpus = (
            Gpu("", 0, device.gpu_model, mig_enabled=bool(instances), mig_instances=instances),
        )
        self._keys = [GpuKey("", number) for number in range(len(instances))] or [GpuKey("")]
        self._pipeline = Pipeline()
        self._at = 0.0

    def judge(
        self, values: Mapping[str, float], requests: float
    ) -> tuple[Label, Evidence | None, bool]:
        """The label, what it rests on, and whether a fault held the clocks down."""
        # The points are far apart, so the pipeline takes each by itself.
        at = self._at = self._at + 100 * _POINT_SECONDS
        counters = counters_of(values)
        dcgm = tuple(DcgmSample(x, counters, _POINT_SECONDS, at) for x in self._keys if counters)
        before = self._held_back_seconds()
        nvml = NvmlReport(self._gpus, (sample_of("", values),))
        self._pipeline.advance(Observation(at, at, nvml, dcgm=dcgm), _SETTINGS)
        slot = self._pipeline.slots[self._keys[0]]
        tracker = slot.regime
        if not math.isnan(requests):
            tracker = RegimeTracker()
            tracker.add(
                slot.evidence,
                _POINT_SECONDS,
                _SETTINGS.window,
                in_flight=requests >= IN_FLIGHT_RATIO,
                requests_ratio=requests or None,
                has_engine=True,
            )
        label = label_of(tracker.regime, tracker.basis, settled=tracker.settled)
        return label, tracker.basis, self._held_back_seconds() > before

    def _held_back_seconds(self) -> float:
        slot = self._pipeline.slots.get(self._keys[0])
        return slot.device.totals.held_back_seconds if slot else 0.0
