"""Has the daemon's own pipeline judge each point. Points that are alike are judged together."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gpu_regime.core.device_tracker import is_held_back
from gpu_regime.core.gpus import DcgmSample, Gpu, GpuKey, MigInstance, NvmlReport
from gpu_regime.core.pipeline import Pipeline
from gpu_regime.core.profile.records import Label
from gpu_regime.core.readings import counters_of, sample_of
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.regime.tracker import RegimeTracker
from gpu_regime.core.regime.verdict import label_of
from gpu_regime.core.settings import Settings, paced
from gpu_regime.core.signals import SIGNAL_NAMED, Unit
from gpu_regime.core.snapshot import Observation
from gpu_regime.fleet.arrays import Floats, Groups, Index, Mask
from gpu_regime.fleet.history.engine_work import IN_FLIGHT_RATIO, PodEngines
from gpu_regime.fleet.history.gpu_figures import Readings
from gpu_regime.fleet.history.holders import Claims, GpuId
from gpu_regime.fleet.history.ledger import Kind, Usage
from gpu_regime.fleet.history.records import Sum
from gpu_regime.fleet.history.time_steps import Steps

# The widths of the bins, of which the first that gives few enough is used. The rule's thresholds
# are multiples of a tenth, so they fall on the bins' edges.
_BIN_RATIOS = (0.01, 0.05, 0.1)
_MOST_BINS = 8000
# A figure that is no ratio is binned by its logarithm, this many times as widely.
_WIDER = {Unit.WATTS: 3, Unit.MHZ: 3, Unit.BYTES_PER_SECOND: 20}
_POINT_SECONDS = 30.0
_SETTINGS = paced(Settings(), _POINT_SECONDS)


class _Device(NamedTuple):
    gpu_model: str | None
    # Of a MIG instance: its own profile, and then each other profile on its GPU.
    mig_profiles: tuple[str | None, ...] = ()


def usage_of(readings: Readings, engines: PodEngines, steps: Steps) -> Usage:
    claims, holdings, frozen = readings.claims, readings.holdings, readings.frozen
    requests, rates = engines.in_steps(readings, steps)
    kinds, kind = _judged(claims, holdings.seconds > 0, readings.figures, requests)
    parts: list[tuple[Index | int, Floats]] = [
        (kind, (1 - frozen) * (1 - readings.resting)),
        (len(kinds), (1 - frozen) * readings.resting),
        (len(kinds) + 1, frozen),
    ]
    # It stands for idle time that no point describes.
    rest = _Judge(_Device(None)).judge({"graphics": 0, "dram": 0, "tensor": 0}, math.nan)
    kinds += [rest, Kind(Label(Regime.UNKNOWN))]
    rates |= {
        Sum.JOULES: np.where(frozen > 1 / 2, np.nan, readings.watts),
        Sum.FROZEN_SECONDS: frozen,
    }
    owners = [engines.key_of(each.owner) for each in claims]
    return Usage(claims, owners, holdings, kinds, parts, rates, readings.chosen)


def _judged(
    claims: Claims, cells: Mask, figures: Mapping[str, Floats], requests: Floats
) -> tuple[list[Kind], Index]:
    """The kinds of the points in these cells, and for each cell its place among them.

    `requests` is the share of the time in which an engine had requests, and NaN without an engine.
    """
    devices = Groups(_devices(claims))
    device, requests = devices.of_row[np.nonzero(cells)[0]], requests[cells]
    figures = {name: values[cells] for name, values in figures.items()}
    kind = np.zeros(cells.shape, np.intp)
    for width in _BIN_RATIOS:
        code = device * 131 + _bins(requests, Unit.RATIO, 0.05)
        for name, values in figures.items():
            # The product wraps round, which makes it a hash.
            code = code * 0x5851F42D4C957F2D + _bins(values, SIGNAL_NAMED[name].unit, width)
        _, first, kind[cells], sizes = np.unique_all(code)
        if len(first) <= _MOST_BINS:
            break
    means = (np.bincount(kind[cells], each) / sizes for each in (requests, *figures.values()))
    judges, kinds = [_Judge(each) for each in devices.keys], []
    for of, share, *mean in zip(device[first].tolist(), *(x.tolist() for x in means), strict=True):
        known = {name: x for name, x in zip(figures, mean, strict=True) if not math.isnan(x)}
        kinds.append(judges[of].judge(known, share))
    return kinds, kind


def _devices(claims: Claims) -> Iterator[_Device]:
    on_gpu: dict[GpuId, set[tuple[str, str | None]]] = {}
    for claim in claims:
        if claim.instance:
            on_gpu.setdefault(claim.gpu, set()).add(claim.instance)
    for gpu, own, _, model, *_ in claims:
        others = {profile for number, profile in on_gpu[gpu] if number != own[0]} if own else ()
        yield _Device(model, (own[1], *sorted(others, key=str)) if own else ())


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
    def __init__(self, device: _Device) -> None:
        instances = tuple(MigInstance(*each) for each in enumerate(device.mig_profiles))
        self._gpus = (
            Gpu("", 0, device.gpu_model, mig_enabled=bool(instances), mig_instances=instances),
        )
        self._keys = [GpuKey("", number) for number in range(len(instances))] or [GpuKey("")]
        self._pipeline = Pipeline()
        self._at = 0.0

    def judge(self, values: Mapping[str, float], requests: float) -> Kind:
        # The points are far apart, so the pipeline takes each by itself.
        at = self._at = self._at + 100 * _POINT_SECONDS
        counters = counters_of(values)
        dcgm = tuple(DcgmSample(x, counters, _POINT_SECONDS, at) for x in self._keys if counters)
        sample = sample_of("", values)
        nvml = NvmlReport(self._gpus, (sample,))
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
        return Kind(
            label, tracker.basis, tracker.regime is not Regime.IDLE and is_held_back(sample)
        )
