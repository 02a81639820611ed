"""The one judge: it takes what the sources said in each tick, and gives a snapshot on demand.

There is no I/O and no clock here, so live GPUs, files and history get the same verdicts from the
same observations. The trackers change in place, and a snapshot never does.
"""

from collections.abc import AsyncIterator, Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from gpu_regime.core.decode.records import Blindness, DecodeHealth, DecodeInput
from gpu_regime.core.decode.tracker import NO_ENGINE, DecodeTracker
from gpu_regime.core.device_tracker import DeviceTracker
from gpu_regime.core.engines import EngineStatus
from gpu_regime.core.gpus import DcgmSample, Gpu, GpuKey, MigInstance, NvmlReport
from gpu_regime.core.ownership import Assignment, Placement, place
from gpu_regime.core.regime.evidence import (
    best_evidence,
    draws_working_power,
    estimated_dram_ratio,
    is_gpm_silent,
    is_working,
)
from gpu_regime.core.regime.mig import among_instances
from gpu_regime.core.regime.records import Evidence, Source
from gpu_regime.core.regime.timeline import RegimeHistory
from gpu_regime.core.regime.tracker import RegimeTracker
from gpu_regime.core.roofline.models import GpuPeaks
from gpu_regime.core.roofline.peaks import peaks_for
from gpu_regime.core.roofline.running_engine import live_roofline
from gpu_regime.core.selectors import keys_of, with_instances_from_dcgm
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import GpuStatus, Observation, Snapshot

_NO_ANSWER = (Blindness.NO_ENGINE, Blindness.ENGINE_DOWN)


class Slot(Struct):
    """A whole GPU or one MIG instance: the thing that gets a verdict."""

    key: GpuKey
    gpu: Gpu
    instance: MigInstance | None
    device: DeviceTracker
    assignment: Assignment
    peaks: GpuPeaks | None
    ridge: float | None
    regime: RegimeTracker
    history: RegimeHistory
    # Of the latest tick.
    evidence: Evidence | None = None
    health: DecodeHealth = NO_ENGINE
    judged_seconds: float | None = None  # None if the GPU did not answer, or its clock was locked


class Pipeline:
    def __init__(self) -> None:
        self.observation = Observation(0.0, 0.0, NvmlReport())  # of the latest tick
        self.settings = Settings()
        self.slots: dict[GpuKey, Slot] = {}
        self.engines: dict[str, EngineStatus] = {}
        self.arrangements = 0  # how often the GPUs, their owners or the settings have changed
        self._devices: dict[str, DeviceTracker] = {}
        self._decode = DecodeTracker()
        self._placement = Placement({}, {}, {})
        self._placed_from: object = None
        self._last_sample_time: float | None = None
        self._snapshot: Snapshot | None = None

    async def watch(
        self,
        observations: AsyncIterator[tuple[Observation, Settings]],
        sink: Callable[["Pipeline"], bool | None],
        locked: Callable[[], frozenset[str]],
    ) -> None:
        """The live loop. It calls `sink` after each tick, until that returns True.

        `locked` gives the UUIDs whose clock was locked at any time since it was last called.
        """
        async for observation, settings in observations:
            uuids = locked()
            self.advance(replace(observation, under_test=uuids) if uuids else observation, settings)
            if sink(self):
                return

    def step(self, observation: Observation, settings: Settings) -> Snapshot:
        self.advance(observation, settings)
        return self.snapshot()

    def advance(self, observation: Observation, settings: Settings) -> None:
        self.observation, self.settings, self._snapshot = observation, settings, None
        self._arrange(observation, settings)
        at, interval, under_test = observation.at, settings.interval, observation.under_test
        samples = {sample.uuid: sample for sample in observation.nvml.samples}
        dcgm = {sample.key: sample for sample in observation.dcgm}
        links = {each.key.uuid: each.links for each in observation.dcgm if each.links}
        for uuid, device in self._devices.items():
            device.add(samples.get(uuid), links.get(uuid), at, interval)
        if samples:
            self._last_sample_time = observation.wall_time
        inputs = [_measure(slot, dcgm.get(key), under_test) for key, slot in self.slots.items()]
        _doubt_resting_instances([slot for slot in self.slots.values() if slot.instance])
        health, self.engines = self._decode.step(
            at, settings, observation.engines, observation.engine_samples, [*filter(None, inputs)]
        )
        for key, slot in self.slots.items():
            slot.health = health.get(key, NO_ENGINE)
            _judge(slot, at, settings.window, key.uuid in under_test)

    def snapshot(self) -> Snapshot:
        """Of the latest tick. It is built when it is first asked for."""
        if self._snapshot:
            return self._snapshot
        observation, configured = self.observation, self.settings.gpus_expected
        nvml, cluster = observation.nvml, observation.cluster
        claims = [each for each in (nvml.gpus_expected, cluster.gpus_expected) if each is not None]
        self._snapshot = Snapshot(
            at=observation.at,
            wall_time=observation.wall_time,
            last_sample_time=self._last_sample_time,
            gpus=tuple(each for slot in self.slots.values() for each in self._statuses(slot)),
            engines=tuple(self.engines.values()),
            source_faults=observation.source_faults | self._gpm_fault(),
            unplaced_engines=self._placement.unplaced_engines,
            gpus_expected=max(claims, default=None) if configured is None else configured,
            driver_work=cluster.driver_work,
            restore_pending=cluster.restore_pending,
        )
        return self._snapshot

    def engines_on(self, slot: Slot) -> tuple[EngineStatus, ...]:
        return tuple(self.engines[x.id] for x in slot.assignment.engines if x.id in self.engines)

    def _gpm_fault(self) -> dict[str, str | None]:
        """GPM is a source only on a node where some GPU has it."""
        devices = {x.gpu.index: x.device for x in self.slots.values() if x.device.has_gpm}
        faults = [f"GPU {index}: {x.gpm_fault}" for index, x in devices.items() if x.gpm_fault]
        return {"gpm": "; ".join(faults) or None} if devices else {}

    def _arrange(self, observation: Observation, settings: Settings) -> None:
        """Follow a change of GPUs, pods or settings, and forget what has gone."""
        gpus = observation.nvml.gpus
        if observation.dcgm and any(gpu.mig_enabled for gpu in gpus):
            gpus = tuple([with_instances_from_dcgm(gpu, observation.dcgm) for gpu in gpus])
        models = {}
        if settings.workloads and any(entry.model for entry in settings.workloads):
            models = {name: engine.model_name for name, engine in self.engines.items()}
        given = (gpus, observation.engines, observation.cluster.workloads, settings, models)
        if given == self._placed_from:
            return
        self._placed_from = given
        self.arrangements += 1
        self._placement = place(*given)
        self._devices = {gpu.uuid: self._devices.get(gpu.uuid) or DeviceTracker() for gpu in gpus}
        before, self.slots = self.slots, {}
        for gpu in gpus:
            self._devices[gpu.uuid].gpu_name = gpu.name
            peaks = peaks_for(gpu, settings.gpu_peaks)
            for key, instance in zip(keys_of(gpu), gpu.mig_instances or [None], strict=True):
                old = before.get(key)
                # A new MIG layout may give an old id to another instance.
                kept = old if old and old.instance == instance else None
                assignment = self._placement.assignments[key]
                is_same_work = kept and not _has_changed_hands(kept.assignment, assignment)
                self.slots[key] = Slot(
                    key,
                    gpu,
                    instance,
                    self._devices[gpu.uuid],
                    assignment,
                    # An instance has a slice of the GPU's peaks, but about the same ridge.
                    peaks=None if instance else peaks,
                    ridge=peaks.ridge() if peaks else None,
                    regime=kept.regime if kept and is_same_work else RegimeTracker(),
                    history=kept.history if kept else RegimeHistory(),
                )

    def _statuses(self, slot: Slot) -> Iterator[GpuStatus]:
        """The slot's own, after that of the whole GPU if the slot is its first MIG instance."""
        uuid, device, nvml = slot.key.uuid, slot.device, self.observation.nvml
        up, assignment = device.sample is not None, slot.assignment
        base = whole = GpuStatus(GpuKey(uuid), slot.gpu, up, fresh=device.seconds is not None)
        if up:
            whole = replace(base, sample=device.sample, totals=device.totals, links=device.links)
        else:
            fault = nvml.gpu_faults.get(uuid) or nvml.fault or "the GPU has not answered"
            base = whole = replace(base, fault=fault)
        if slot.instance and slot.instance is slot.gpu.mig_instances[0]:
            yield whole
        engines, roofline = self.engines_on(slot), None
        # The floor assumes that an engine has the GPU to itself.
        if up and len(engines) == 1:
            gpus_per_rank = self._placement.gpu_counts[engines[0].id] // engines[0].ranks
            model = next(each.model for each in assignment.engines if each.id == engines[0].id)
            roofline = live_roofline(model, slot.peaks, engines[0], gpus_per_rank)
        yield replace(
            base if slot.instance else whole,
            key=slot.key,
            instance=slot.instance,
            evidence=slot.evidence,
            verdict=slot.regime.verdict() if up else None,
            state_seconds=dict(slot.history.seconds) if up else {},
            timeline=tuple(slot.history.spans),
            decode=slot.health if up else None,
            threshold_ratio=assignment.threshold_ratio,
            role=assignment.role,
            roofline=roofline,
            engines=engines,
            workloads=assignment.workloads,
            under_test=uuid in self.observation.under_test,
            gpm_fault=device.gpm_fault,
        )


def _has_changed_hands(before: Assignment, now: Assignment) -> bool:
    """Whether other pods have the GPU now, so that its last seconds say nothing of them."""
    old, new = ({(each.namespace, each.pod) for each in one.workloads} for one in (before, now))
    return bool(old and new) and old.isdisjoint(new)


def _measure(slot: Slot, dcgm: DcgmSample | None, under_test: frozenset[str]) -> DecodeInput | None:
    """Sets this tick's evidence. Returns what decode needs, if the slot has an engine or a role."""
    sample, whole, gpm, evidence = slot.device.sample, None, None, None
    counters = dcgm.counters if dcgm else None
    if sample is None or slot.device.seconds is None:
        dcgm = None
    elif slot.instance:
        # The whole GPU's sample says nothing of an instance.
        gpm = sample.mig_gpm.get(slot.instance.gpu_instance_id)
        evidence = best_evidence(None, gpm, counters, None, slot.gpu)
        if counters and evidence and evidence.source is Source.DCGM:
            evidence = among_instances(evidence, counters, slot.instance, slot.gpu)
    else:
        whole, gpm = sample, None if sample.gpm is None or is_gpm_silent(sample) else sample.gpm
        evidence = best_evidence(whole, gpm, counters, slot.device.links, slot.gpu)
    slot.evidence, assignment = evidence, slot.assignment
    if not (assignment.engines or assignment.role):
        return None
    busy = whole.gpu_busy_ratio if whole else None
    return DecodeInput(
        key=slot.key,
        engine_ids=tuple([engine.id for engine in assignment.engines]),
        role=assignment.role,
        # NVML's figure is of this interval even when the best counters are DCGM's slow means.
        busy_ratio=evidence.busy_ratio if busy is None and evidence else busy,
        gpm_dram_ratio=gpm.dram if gpm else None,
        dcgm=None if evidence and evidence.may_be_capped else dcgm,
        estimated_dram_ratio=estimated_dram_ratio(whole) if whole else None,
        ridge=slot.ridge,
        under_test=slot.key.uuid in under_test,
    )


def _doubt_resting_instances(slots: list[Slot]) -> None:
    """If no MIG instance accounts for its GPU's power, the counters of any of them may be wrong."""
    explained = {
        slot.key.uuid
        for slot in slots
        if slot.evidence is None or slot.evidence.may_be_capped or is_working(slot.evidence)
    }
    for slot in slots:
        sample, evidence = slot.device.sample, slot.evidence
        if sample and evidence and slot.key.uuid not in explained:
            working = draws_working_power(sample, slot.gpu.name)
            slot.evidence = replace(evidence, draws_working_power=working)


def _judge(slot: Slot, at: float, window_seconds: float, under_test: bool) -> None:
    seconds, health = slot.device.seconds, slot.health
    if seconds is not None and slot.device.after_gap:
        slot.regime = RegimeTracker()
    # Under a clock lock the label stays as it was, and its time goes to no regime.
    seconds = slot.judged_seconds = None if under_test else seconds
    if seconds is not None:
        regime = slot.regime.add(
            slot.evidence,
            seconds,
            window_seconds,
            in_flight=health.in_flight,
            requests_ratio=health.requests_ratio,
            has_engine=bool(slot.assignment.engines) and health.blindness not in _NO_ANSWER,
        )
        slot.history.add(regime, seconds, at)
