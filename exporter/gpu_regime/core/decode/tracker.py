"""Joins what the engines say to what their GPUs read, once a tick."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpu_regime.core.decode.dram import DecodeDram
from gpu_regime.core.decode.engine_watch import Engine
from gpu_regime.core.decode.rank import Limits
from gpu_regime.core.decode.records import (
    BATCH_BUCKETS,
    PHASES,
    UNKNOWN_BATCH,
    BatchTotals,
    Blindness,
    DecodeHealth,
    DecodeInput,
    TokenTotals,
)
from gpu_regime.core.decode.work import Interval, IntervalWork, interval_between, of_engines
from gpu_regime.core.engines import EngineSample, EngineStatus, EngineTarget, Role
from gpu_regime.core.gpus import GpuKey
from gpu_regime.core.regime.records import Source
from gpu_regime.core.settings import Settings
from gpu_regime.core.sums import added

# Two missed ticks or one slow scrape are bridged. Anything longer, such as a suspended process,
# is left out of every counter.
_LONGEST_GAP_INTERVALS = 3.5
_LONGEST_GAP_SECONDS = 5.0
# With a declared role and no engine to ask. An idle GPU reads 0; launch-bound work reads over 20%.
_ACTIVE_RATIO = 0.05

NO_ENGINE = DecodeHealth(
    Blindness.NO_ENGINE,
    "No engine is known on this GPU: list its metrics URL under engines (in Kubernetes, "
    "annotate its pod with gpu-regime/port), or declare role: decode if it only decodes.",
)
_PREFILL_ROLE = "This GPU only does prefill or embeddings, which are not bound by memory bandwidth."
_CONTRADICTORY = (
    "The engine's counters jump, or go back and forth, so its figures are withheld. Its URL "
    "probably leads to several replicas: name the one that runs on this GPU."
)
_NO_DRAM = (
    "No source gives DRAM activity here: it needs GPM, dcgm-exporter "
    "or NVML's memory utilisation, which MIG instances lack. "
    "DCGM's figure is not used where it may be capped by a smaller MIG instance on the same GPU."
)


class DecodeTracker:
    def __init__(self) -> None:
        self._engines: dict[str, Engine] = {}
        self._counters: dict[GpuKey, GpuCounters] = {}
        self._last_tick = -math.inf

    def step(
        self,
        now: float,
        settings: Settings,
        targets: Sequence[EngineTarget],
        samples: Sequence[EngineSample],
        gpus: Sequence[DecodeInput],
    ) -> tuple[dict[GpuKey, DecodeHealth], dict[str, EngineStatus]]:
        """Whatever is not listed in `targets` or `gpus` is forgotten."""
        limits = Limits(
            settings.interval,
            max(_LONGEST_GAP_SECONDS, _LONGEST_GAP_INTERVALS * settings.interval),
            settings.decode.stall_after,
            settings.window,
        )
        before, self._engines = self._engines, {}
        statuses = {}
        for target in targets:
            name = target.id
            own = [each for each in samples if each.engine_id == name]
            if own or name in before or not target.tentative:
                engine = self._engines[name] = before.get(name) or Engine()
                its_gpus = [gpu for gpu in gpus if name in gpu.engine_ids]
                statuses[name] = engine.step(now, target, own, its_gpus, limits)
        is_watched = 0 < now - self._last_tick <= limits.longest_gap_seconds
        interval = interval_between(self._last_tick if is_watched else now, now)
        self._last_tick = now
        known, self._counters = self._counters, {}
        healths = {}
        for gpu in gpus:
            if gpu.role is None and self._engines.keys().isdisjoint(gpu.engine_ids):
                healths[gpu.key] = NO_ENGINE
            else:
                counters = self._counters[gpu.key] = known.get(gpu.key) or GpuCounters()
                healths[gpu.key] = counters.step(interval, gpu, self._engines, limits)
        return healths, statuses


class _Judged(NamedTuple):
    end: float
    seconds: float
    dram_ratio: float
    source: Source


class GpuCounters:
    """For a GPU with an engine or a role. Each interval waits until its engines can account for it.

    The dicts of counters are replaced and never changed, because snapshots hold them.
    """

    def __init__(self) -> None:
        # Each with the GPU's readings, and whether only its role says that it decodes.
        self._pending: deque[tuple[Interval, DecodeInput, bool]] = deque()
        self._recent: deque[_Judged] = deque()
        self._by_batch: dict[str, BatchTotals] = {}
        self._busy_seconds = self._tokens = 0.0
        self._tokens_by_batch: dict[str, TokenTotals] = {}
        self._phase_seconds: dict[str, float] = {}
        self._dram_seen_at = -math.inf
        self._dram = DecodeDram()
        self._was_active = False
        self._engine_ids: tuple[str, ...] = ()

    def step(
        self, interval: Interval, gpu: DecodeInput, engines: Mapping[str, Engine], limits: Limits
    ) -> DecodeHealth:
        now, own = interval.end, [engines[name] for name in gpu.engine_ids if name in engines]
        timed = [engine for engine in own if not engine.no_phase]
        by_role = not timed and Role.DECODE in (gpu.role, *(engine.role for engine in own))
        if gpu.engine_ids != self._engine_ids:
            # A new pod must not inherit the dram% of the one that it replaces.
            self._engine_ids = gpu.engine_ids
            self._recent.clear()
        if gpu.dram_ratio is not None or (gpu.dcgm and gpu.dcgm.counters.dram is not None):
            self._dram_seen_at = now
        blindness, reason = _blindness(gpu, own, by_role)
        if not blindness and now - self._dram_seen_at > limits.longest_gap_seconds:
            blindness, reason = Blindness.NO_DRAM, _NO_DRAM
        if interval.start < now:
            self._pending.append((interval, gpu, by_role))
        else:
            self._pending.append((interval, DecodeInput(gpu.key), False))
        self._count_pending(now, engines, limits)
        self._open_counters(blindness, timed, by_role)
        stalled, in_flight, requests_ratio = None, False, None
        for engine in timed:
            self._tokens += engine.new_tokens_per_gpu
            in_flight |= engine.in_flight
            if engine.stalled is not None:
                stalled = stalled or engine.stalled
            if engine.requests_ratio is not None:
                requests_ratio = max(requests_ratio or 0.0, engine.requests_ratio)
        seconds = dram_seconds = 0.0
        for each in () if blindness else self._recent:
            seconds += each.seconds
            dram_seconds += each.seconds * each.dram_ratio
        return DecodeHealth(
            blindness,
            reason,
            dram_seconds / seconds if seconds else None,
            self._recent[-1].source if seconds else None,
            self._by_batch,
            self._busy_seconds if self._phase_seconds else None,
            self._phase_seconds,
            stalled,
            in_flight,
            requests_ratio,
            self._tokens_by_batch,
            self._tokens if self._phase_seconds else None,
        )

    def _open_counters(
        self, blindness: Blindness | None, timed: Sequence[Engine], by_role: bool
    ) -> None:
        """They start at 0, so that a rate sees their first rise, and go when their engine goes."""
        if not timed:
            self._busy_seconds, self._phase_seconds = 0.0, {}
            self._tokens, self._tokens_by_batch = 0.0, {}
        elif not self._phase_seconds and any(engine.up for engine in timed):
            self._phase_seconds = dict.fromkeys(PHASES, 0.0)
        if blindness in (Blindness.PREFILL_ROLE, Blindness.NO_PHASE):
            self._by_batch, self._tokens_by_batch = {}, {}
            self._recent.clear()
        elif blindness is None and by_role:
            self._by_batch = {UNKNOWN_BATCH: self._by_batch.get(UNKNOWN_BATCH, BatchTotals())}
        elif blindness is None and self._by_batch.keys() != BATCH_BUCKETS.keys():
            zero = BatchTotals(steps=0.0)
            self._by_batch = {label: self._by_batch.get(label, zero) for label in BATCH_BUCKETS}

    def _count_pending(self, now: float, engines: Mapping[str, Engine], limits: Limits) -> None:
        while self._pending:
            interval, gpu, by_role = self._pending[0]
            if by_role:
                if len(self._pending) == 1:
                    break
                work = self._declared_work(interval.end - interval.start, gpu, self._pending[1][1])
            else:
                works = [engines[x].work_in(interval, now) for x in gpu.engine_ids if x in engines]
                if None in works:
                    break
                work, self._was_active = of_engines([each for each in works if each]), False
                self._count_phases(work)
            self._pending.popleft()
            self._count_decode(interval, gpu, work)
        horizon = (self._pending[0][0].start if self._pending else now) - limits.window_seconds
        while self._recent and self._recent[0].end <= horizon:
            self._recent.popleft()

    def _declared_work(self, seconds: float, gpu: DecodeInput, after: DecodeInput) -> IntervalWork:
        """The first and last intervals of a stretch of work are partly idle, and do not count."""
        was_active, self._was_active = self._was_active, _is_active(gpu)
        if not (was_active and self._was_active and _is_active(after)):
            return IntervalWork()
        return IntervalWork(seconds, seconds, seconds, seconds, whole=True, judged=True)

    def _count_phases(self, work: IntervalWork) -> None:
        if self._phase_seconds and work.known_seconds:
            self._busy_seconds += work.busy_seconds
            idle_seconds = max(0.0, work.known_seconds - work.busy_seconds)
            self._phase_seconds = {
                "decode": self._phase_seconds["decode"] + work.decode_seconds,
                "prefill": self._phase_seconds["prefill"] + work.prefill_seconds,
                "idle": self._phase_seconds["idle"] + idle_seconds,
            }

    def _count_decode(self, interval: Interval, gpu: DecodeInput, work: IntervalWork) -> None:
        label = work.batch_label
        # Steps are slower under a clock lock, and that is no regression.
        if work.totals and not gpu.under_test:
            totals = added(self._tokens_by_batch.get(label, TokenTotals()), work.totals)
            self._tokens_by_batch = self._tokens_by_batch | {label: totals}
        found = self._dram.add(interval, gpu, work)
        old = self._by_batch.get(label)
        if found is None or old is None or not work.decode_seconds:
            return
        dram, source = found
        # Judged time includes its prefill, so that it compares with busy time. Steps are scaled
        # likewise, so that the ratio of the two is the time of a decode step.
        seconds = work.busy_seconds
        scaled_steps = work.steps * seconds / work.decode_seconds
        steps = None if old.steps is None else old.steps + scaled_steps
        new = BatchTotals(old.seconds + seconds, old.dram_seconds + dram * seconds, steps)
        self._by_batch = self._by_batch | {label: new}
        if gpu.engine_ids == self._engine_ids:
            self._recent.append(_Judged(interval.end, seconds, dram, source))


def _blindness(
    gpu: DecodeInput, own: Sequence[Engine], by_role: bool
) -> tuple[Blindness | None, str | None]:
    if gpu.role is Role.PREFILL or {each.role for each in own} == {Role.PREFILL}:
        return Blindness.PREFILL_ROLE, _PREFILL_ROLE
    for engine in own:
        if not engine.up:
            cause = engine.fault or "no answer so far"
            return Blindness.ENGINE_DOWN, f"The engine's metrics cannot be read: {cause}."
        if engine.contradictory:
            return Blindness.CONTRADICTORY, _CONTRADICTORY
        if engine.no_phase and not by_role:
            return Blindness.NO_PHASE, engine.no_phase
    return None, None


def _is_active(gpu: DecodeInput) -> bool:
    ratio = gpu.gpm_dram_ratio if gpu.busy_ratio is None else gpu.busy_ratio
    return ratio is not None and ratio >= _ACTIVE_RATIO
