"""What each claim's GPU and its pod's engine did in each step, from one point in the step.

The daemon's own pipeline judges each point. Points that are alike are judged together.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

import numpy as np

from gpu_regime.core.decode.dram import PREFILL_DRAM_RATIO
from gpu_regime.core.decode.periods import MOST_DOUBT_SHARE, MOST_PREFILL_SHARE
from gpu_regime.core.decode.prefill_cost import ASSUMED_ERROR_FACTOR, tokens_worth_a_step
from gpu_regime.core.device_tracker import is_held_back
from gpu_regime.core.gpus import DcgmSample, Gpu, MigInstance, NvmlReport, counters_of, sample_of
from gpu_regime.core.ownership import Owner
from gpu_regime.core.pipeline import Pipeline
from gpu_regime.core.profile.records import Label
from gpu_regime.core.regime.evidence import DRAM_PER_MEMORY_BUSY
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.regime.tracker import RegimeTracker
from gpu_regime.core.regime.verdict import label_of
from gpu_regime.core.selectors import keys_of
from gpu_regime.core.settings import Settings, paced
from gpu_regime.core.signals import SIGNAL_NAMED, Unit
from gpu_regime.core.snapshot import Observation
from gpu_regime.fleet.arrays import Floats, Groups, Index, Mask, first_known, grouped, over
from gpu_regime.fleet.curve.load import Load, Replica, WorkloadKey, Workloads
from gpu_regime.fleet.history.gpu_figures import Readings
from gpu_regime.fleet.history.holders import Claims, GpuId
from gpu_regime.fleet.history.ledger import Kind, Usage
from gpu_regime.fleet.history.records import Sum
from gpu_regime.fleet.prometheus.labels import PodKey
from gpu_regime.fleet.prometheus.pod_owners import PodOwners, of_pod

# The widths of the bins, of which the first that gives few enough is used. The rule's thresholds
# are multiples of a tenth, so they fall on the bins' edges.
_BIN_RATIOS = (0.01, 0.05, 0.1)
_MOST_BINS = 8000
# A figure that is no ratio is binned by its logarithm, this many times as widely.
_WIDER = {Unit.WATTS: 3, Unit.MHZ: 3, Unit.BYTES_PER_SECOND: 20}
_POINT_SECONDS = 30.0
_SETTINGS = paced(Settings(), _POINT_SECONDS)
# An engine that had requests for this share of a window had them throughout.
_IN_FLIGHT_RATIO = 0.95


class _Rates(NamedTuple):
    """For each window of one scheduler, or summed over a pod's schedulers for each step."""

    schedulers: Floats
    busy: Floats  # the share of the time with requests
    decode: Floats  # the same without prefill
    requests: Floats  # decoding at once, without prefill's share of their time
    tokens: Floats
    generated: Floats  # with each request's first token
    judged: Floats  # 1 if it was busy throughout, and the share of prefill is known well enough


class Points:
    def __init__(self, workloads: Workloads, owners: PodOwners) -> None:
        self._owners = owners
        self._engines = grouped(
            ((key, each) for key, replicas in workloads.items() for each in replicas),
            lambda x: PodKey(x[0].cluster, x[0].namespace or "", x[1].pod or ""),
        )

    def usage(self, readings: Readings) -> Usage:
        claims, holdings, frozen = readings.holdings.claims, readings.holdings, readings.frozen
        requests, rates = self._engines_work(readings)
        kinds, kind = _judged(claims, holdings.seconds > 0, readings.figures, requests)
        parts: list[tuple[Index | int, Floats]] = [
            (kind, (1 - frozen) * (1 - readings.resting)),
            (len(kinds), (1 - frozen) * readings.resting),
            (len(kinds) + 1, frozen),
        ]
        # It stands for idle time that no point describes.
        rest = _Judge(Gpu("", 0)).judge({"graphics": 0, "dram": 0, "tensor": 0}, math.nan)
        kinds += [rest, Kind(Label(Regime.UNKNOWN))]
        rates |= {
            Sum.JOULES: np.where(frozen > 1 / 2, np.nan, readings.watts),
            Sum.FROZEN_SECONDS: frozen,
        }
        owners = [self._key_of(each.owner) for each in claims]
        return Usage(holdings, owners, kinds, parts, rates)

    def _engines_of(self, owner: object) -> list[tuple[WorkloadKey, Replica]]:
        return (of_pod(self._engines, owner) or []) if isinstance(owner, PodKey) else []

    def _key_of(self, owner: PodKey | Owner | None) -> Owner:
        """A pod's workload, with the model and the kind of its engine."""
        if not isinstance(owner, PodKey):
            return owner or Owner()
        found = Owner(owner.namespace, *self._owners.name_of(owner))
        for key, replica in self._engines_of(owner):
            found = found._replace(model=key.model, engine=replica.engine)
        return found

    def _engines_work(self, readings: Readings) -> tuple[Floats, dict[Sum, Floats]]:
        """For each claim and step: the share of time with requests, and the engine's rates."""
        claims, steps, seconds, present, *_ = readings.holdings
        pods = Groups(each.owner for each in claims)
        ends = steps.edges[1:]
        table = np.zeros((len(_Rates._fields), len(pods.keys), len(ends)))
        for row, pod in enumerate(pods.keys):
            for _, replica in self._engines_of(pod):
                table[:, row] += _at(replica, ends, steps.step)
        pod_rates = _Rates(*table[:, pods.of_row])
        count, known = pod_rates.schedulers, pod_rates.schedulers > 0
        # A pod's tokens are divided between its GPUs, so that they are counted once.
        part = over(pods.max(present), pods.sum(seconds))[pods.of_row]

        figures, absent = readings.figures, np.full(seconds.shape, np.nan)
        estimate = DRAM_PER_MEMORY_BUSY * figures.get("memory_busy_ratio", absent)
        dram = first_known(figures.get("dram", absent), estimate)
        judged = known & (pod_rates.judged == count) & ~np.isnan(dram) & (readings.frozen == 0)
        decode = over(pod_rates.decode, pod_rates.busy)
        own = over(dram - (1 - decode) * np.minimum(dram, PREFILL_DRAM_RATIO), decode)
        return np.where(known, over(pod_rates.busy, count), np.nan), {
            Sum.GENERATED_TOKENS: np.where(known, pod_rates.generated * part, np.nan),
            Sum.DECODE_SECONDS: pod_rates.decode,
            Sum.REQUEST_SECONDS: pod_rates.requests,
            Sum.DECODE_TOKENS: pod_rates.tokens,
            Sum.JUDGED_SECONDS: 1.0 * judged,
            Sum.DRAM_SECONDS: judged * np.minimum(own, 1),
        }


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


def _devices(claims: Claims) -> Iterator[Gpu]:
    """A claim's own MIG instance comes first, and then one of each other profile on its GPU."""
    on_gpu: dict[GpuId, set[tuple[str, str | None]]] = {}
    for claim in claims:
        if claim.instance:
            on_gpu.setdefault(claim.gpu, set()).add(claim.instance)
    for gpu, own, _, model, *_ in claims:
        others = {profile for number, profile in on_gpu[gpu] if number != own[0]} if own else ()
        profiles = (own[1], *sorted(others, key=str)) if own else ()
        instances = tuple(MigInstance(*each) for each in enumerate(profiles))
        yield Gpu("", 0, model, mig_enabled=bool(own), mig_instances=instances)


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
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._keys = gpu, keys_of(gpu)
        self._pipeline = Pipeline()
        self._at = 0.0

    def judge(self, values: Mapping[str, float], requests: float) -> Kind:
        # The points are far apart, so the pipeline takes each by itself.
        at = self._at = self._at + 100 * _POINT_SECONDS
        counters = counters_of(values)
        dcgm = tuple(DcgmSample(x, counters, _POINT_SECONDS, at) for x in self._keys if counters)
        sample = sample_of("", values)
        nvml = NvmlReport((self._gpu,), (sample,))
        self._pipeline.advance(Observation(at, at, nvml, dcgm=dcgm), _SETTINGS)
        slot = self._pipeline.slots[self._keys[0]]
        tracker = slot.regime
        if not math.isnan(requests):
            tracker = RegimeTracker()
            tracker.add(
                slot.evidence,
                _POINT_SECONDS,
                _SETTINGS.window,
                in_flight=requests >= _IN_FLIGHT_RATIO,
                requests_ratio=requests or None,
                has_engine=True,
            )
        label = label_of(tracker.regime, tracker.basis, settled=tracker.settled)
        return Kind(
            label, tracker.basis, tracker.regime is not Regime.IDLE and is_held_back(sample)
        )


def _at(replica: Replica, ends: Floats, step: float) -> Floats:
    """The rates of the window that has most of each step's end, or else of its last one."""
    load, seconds = replica.load, replica.load.seconds.max()
    places = np.searchsorted(load.end, ends + seconds - min(step, seconds) / 2, side="right") - 1
    found = load[places.clip(0)]
    is_near = (places >= 0) & (found.end >= ends - step - found.seconds)
    return np.where(is_near, np.nan_to_num(_rates(found, replica.engine)), 0)


def _rates(load: Load, engine: str | None) -> Floats:
    decoding, tokens = load.decoding.astype(float), load.tokens_per_second.astype(float)
    step_seconds = over(decoding, tokens) * np.fmax(load.tokens_per_step, 1)
    busy = np.fmin(np.minimum(decoding, 1), load.steps_per_second * step_seconds)
    prompts = over(load.prompt_tokens_per_second * step_seconds, busy)
    # The daemon's formula is plain arithmetic, so it takes an array as well.
    assumed = over(prompts, prompts + tokens_worth_a_step(cast("float", over(decoding, busy))))
    is_timed = ~np.isnan(load.prefill_ratio)
    prefill = np.where(
        is_timed, np.fmin(load.prefill_ratio, ASSUMED_ERROR_FACTOR * assumed), assumed
    )
    # Evenly spaced prompts share no steps, so vLLM's figure may be off by the prompts in two steps.
    crowding = 2 * load.requests_per_second * step_seconds * (engine == "vllm")
    doubt = prefill * np.where(is_timed, np.nan_to_num(crowding), 1 / ASSUMED_ERROR_FACTOR)
    judged = (busy >= _IN_FLIGHT_RATIO) & (prefill <= MOST_PREFILL_SHARE)
    judged &= doubt <= MOST_DOUBT_SHARE * (1 - prefill)
    # After a burst, prompts can be timed at more than the window had. Its decode is then unknown.
    is_known = ~(load.prefill_ratio >= 1)
    decode = is_known * (1 - np.nan_to_num(prefill))
    generated = tokens + np.nan_to_num(load.requests_per_second)
    of_decode = busy * decode, decoding * decode, is_known * tokens
    return np.array(_Rates(np.ones(len(load)), busy, *of_decode, generated, is_known * judged))
