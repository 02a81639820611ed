"""Adds up what the pipeline judges, tick by tick, into a profile."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import astuple, replace

from gpu_regime.core.decode.records import DecodeHealth
from gpu_regime.core.device_tracker import DeviceTracker
from gpu_regime.core.engines import EngineStatus
from gpu_regime.core.gpus import Gpu, GpuKey
from gpu_regime.core.ownership import Owner, owner_among, users_of
from gpu_regime.core.pipeline import Pipeline, Slot
from gpu_regime.core.profile.records import Label, LabelSums, Part, Profile, Sums
from gpu_regime.core.regime.mig import mig_share
from gpu_regime.core.regime.records import EVIDENCE_FIGURES, Evidence, Regime
from gpu_regime.core.regime.timeline import JOIN_SECONDS, Timeline
from gpu_regime.core.regime.verdict import label_of
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation, Span
from gpu_regime.core.sums import added, increase, scaled

# A label's figures are means over a window of 10 s by default, so taking them this often is
# enough, and much cheaper than taking them in every tick.
_FIGURES_EVERY_SECONDS = 9.5


class Profiler:
    """Call `add` for each tick. `pipeline` can give a snapshot of the latest one.

    With `most_periods` it keeps periods, which grow longer whenever there would be more than that.
    """

    def __init__(self, most_periods: int | None = None) -> None:
        self.pipeline = Pipeline()
        self.gpus: dict[GpuKey, Gpu] = {}
        self.span_seconds = 0.0  # from the start of the first tick, with any gaps
        self.owned_seconds: dict[Owner, float] = {}  # with any GPU, as of the last `profile`
        self.period_seconds, self._most_periods = math.inf, most_periods
        self._parts: Profile = {}
        self._accounts: dict[GpuKey, _Account] = defaultdict(_Account)
        self._open: list[tuple[Slot, _Account]] = []
        self._opened_for: object = None
        self._start: float | None = None

    def add(self, observation: Observation, settings: Settings) -> None:
        self.pipeline.advance(observation, settings)
        if self._start is None:
            self._start = observation.at - settings.interval
            if self._most_periods:
                # An engine's counters are too coarse for less than a second.
                self.period_seconds = settings.interval * math.ceil(1 / settings.interval)
        if self._most_periods and self.span_seconds > self._most_periods * self.period_seconds:
            shorter, self._parts, self._opened_for = self.profile(), {}, None
            self.period_seconds *= 2
            for part, sums in shorter.items():
                self._enter(part._replace(period=part.period // 2), sums)
        pipeline, period = self.pipeline, math.floor(observation.wall_time / self.period_seconds)
        models = [(engine.id, engine.model_name) for engine in pipeline.engines.values()]
        if (subject := (pipeline.arrangements, period, models)) != self._opened_for:
            self._opened_for = subject
            self._reopen(period)
        end = self.span_seconds = observation.at - self._start
        for slot, account in self._open:
            account.add(slot, end)

    def add_all(self, ticks: Iterable[tuple[Observation, Settings]]) -> "Profiler":
        for observation, settings in ticks:
            self.add(observation, settings)
        return self

    def profile(self) -> Profile:
        self._collect()
        return dict(self._parts)

    def timeline(self, key: GpuKey) -> tuple[Span, ...]:
        """In seconds from the start."""
        account = self._accounts[key]
        account.end_stretch()
        return account.timeline.spans()

    def _enter(self, part: Part, sums: Sums) -> None:
        self._parts[part] = added(self._parts.get(part, Sums()), sums)

    def _collect(self) -> None:
        owned: dict[Owner, float] = {}
        for _, account in self._open:
            sums = account.take()
            if not sums.labels:
                continue
            # A time-sliced GPU is split evenly between its owners.
            share = scaled(sums, 1 / len(account.parts))
            seconds = sum(each.seconds for each in sums.labels.values())
            for part in account.parts:
                self._enter(part, share)
                owned[part.key] = max(owned.get(part.key, 0.0), seconds)
        for key, seconds in owned.items():
            self.owned_seconds[key] = self.owned_seconds.get(key, 0.0) + seconds

    def _reopen(self, period: int) -> None:
        """The sums so far go to the owners and the period that they were made under."""
        self._collect()
        self._open = []
        for key, slot in self.pipeline.slots.items():
            account, self.gpus[key], share = self._accounts[key], slot.gpu, 1.0
            if slot.instance:
                share = mig_share(slot.gpu.name, slot.instance.profile, len(slot.gpu.mig_instances))
            owners = _owners(slot, self.pipeline.engines_on(slot))
            account.follow(slot.device)
            account.parts = [Part(owner, key, period, share) for owner in owners]
            self._open.append((slot, account))


class _Account:
    """One GPU's or MIG instance's sums since they were last taken."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.timeline = Timeline()
        self._labels: dict[Label, LabelSums] = {}
        self._taken = Sums()
        self._tracker: DeviceTracker | None = None
        self._device, self._health = self._taken.device, DecodeHealth()
        # The stretch under one regime that has not been added to a label yet.
        self._regime = Regime.UNKNOWN
        self._basis: Evidence | None = None
        self._settled = False
        self._seconds = self._end = 0.0

    def follow(self, tracker: DeviceTracker) -> None:
        """A GPU that has left the list and come back has new totals, which start from 0."""
        if tracker is not self._tracker:
            self._tracker, self._taken = tracker, Sums()

    def add(self, slot: Slot, end: float) -> None:
        self._device, self._health = slot.device.totals, slot.health
        seconds = slot.judged_seconds
        if not seconds:
            return
        tracker = slot.regime
        if (
            tracker.regime is not self._regime
            or self._seconds >= _FIGURES_EVERY_SECONDS
            or end - seconds - self._end > JOIN_SECONDS
        ):
            self.end_stretch()
        self._regime, self._basis, self._settled = tracker.regime, tracker.basis, tracker.settled
        self._seconds += seconds
        self._end = end

    def end_stretch(self) -> None:
        seconds, self._seconds = self._seconds, 0.0
        if not seconds:
            return
        self.timeline.add(self._end - seconds, self._end, self._regime)
        label = label_of(self._regime, self._basis, settled=self._settled)
        sums = self._labels.get(label) or LabelSums()
        self._labels[label] = LabelSums(sums.seconds + seconds, sums.figures, sums.known)
        values = astuple(self._basis)[1:] if self._basis else ()
        for name, value in zip(EVIDENCE_FIGURES, values, strict=False):
            if value is not None:
                sums.figures[name] = sums.figures.get(name, 0.0) + value * seconds
                sums.known[name] = sums.known.get(name, 0.0) + seconds

    def take(self) -> Sums:
        self.end_stretch()
        health = self._health
        now = Sums(
            {}, self._device, health.by_batch, health.tokens_by_batch, health.generated_tokens
        )
        grown, self._taken = increase(self._taken, now), now
        labels, self._labels = self._labels, {}
        return replace(grown, labels=labels)


def _owners(slot: Slot, engines: Sequence[EngineStatus]) -> Iterator[Owner]:
    for pods in [[pod] for pod in users_of(slot.assignment.workloads)] or [[]]:
        owner = owner_among(pods, engines, slot.gpu)
        yield owner._replace(workload=owner.workload or (pods[0].pod if pods else None))
