"""One GPU's counters. Each interval waits here until its engines can say what they did in it."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpu_regime.core.decode.dram import DecodeDram
from gpu_regime.core.decode.engine_watch import Engine
from gpu_regime.core.decode.rank import LONGEST_WAIT_SECONDS, Limits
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
from gpu_regime.core.decode.work import IntervalWork, of_engines
from gpu_regime.core.engines import Role
from gpu_regime.core.regime.records import Source
from gpu_regime.core.sums import added

# A scrape lands up to about 100 ms from the GPU's sample (llama.cpp answers between two steps).
_SLACK_SHARE = 0.1
_MOST_SLACK_SECONDS = 0.25
# With a declared role and no engine to ask. An idle GPU reads 0; launch-bound work reads over 20%.
_ACTIVE_RATIO = 0.05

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


class _Interval(NamedTuple):
    start: float
    end: float
    gpu: DecodeInput
    by_role: bool


class _Judged(NamedTuple):
    end: float
    seconds: float
    dram_seconds: float


class GpuCounters:
    def __init__(self) -> None:
        self._pending: deque[_Interval] = deque()
        self._recent: deque[_Judged] = deque()
        self._source: Source | None = None
        self._by_batch: dict[str, BatchTotals] = {}
        self._busy_seconds = self._tokens = 0.0
        self._tokens_by_batch: dict[str, TokenTotals] = {}
        self._phase_seconds: dict[str, float] = {}
        self._dram_seen_at: float | None = None
        self._dram = DecodeDram()
        self._was_active = False
        self._engine_ids: tuple[str, ...] = ()

    def step(
        self,
        start: float | None,
        now: float,
        gpu: DecodeInput,
        engines: Mapping[str, Engine],
        limits: Limits,
    ) -> DecodeHealth:
        """For a GPU with an engine or a role. `start` is None after time that was not watched."""
        own = [engines[name] for name in gpu.engine_ids if name in engines]
        timed = [engine for engine in own if not engine.no_phase]
        by_role = not timed and Role.DECODE in (gpu.role, *(engine.role for engine in own))
        if gpu.engine_ids != self._engine_ids:
            # A new pod must not inherit the dram% of the one that it replaces.
            self._engine_ids = gpu.engine_ids
            self._recent.clear()
        if _has_dram(gpu):
            self._dram_seen_at = now
        blindness, reason = self._blindness(now, gpu, own, by_role, limits)
        if start is None:
            self._pending.append(_Interval(now, now, DecodeInput(gpu.key), False))
        else:
            self._pending.append(_Interval(start, now, gpu, by_role))
        self._count_pending(now, engines, limits)
        self._open_counters(blindness, timed, by_role)
        self._tokens += sum(engine.new_tokens_per_gpu for engine in timed)
        stalls = [engine.stalled for engine in own if engine.stalled is not None]
        requests = [engine.requests_ratio for engine in own if engine.requests_ratio is not None]
        seconds = 0.0 if blindness else sum([each.seconds for each in self._recent])
        dram_seconds = sum([each.dram_seconds for each in self._recent])
        return DecodeHealth(
            blindness,
            reason,
            dram_seconds / seconds if seconds else None,
            self._source if seconds else None,
            self._by_batch,
            self._busy_seconds if self._phase_seconds else None,
            self._phase_seconds,
            any(stalls) if stalls else None,
            any(engine.in_flight for engine in own),
            max(requests, default=None),
            self._tokens_by_batch,
            self._tokens if self._phase_seconds else None,
        )

    def _blindness(
        self, now: float, gpu: DecodeInput, own: Sequence[Engine], by_role: bool, limits: Limits
    ) -> tuple[Blindness | None, str | None]:
        if gpu.role is Role.PREFILL or (own and all(each.role is Role.PREFILL for each in own)):
            return Blindness.PREFILL_ROLE, _PREFILL_ROLE
        for engine in own:
            if not engine.up:
                cause = (engine.latest and engine.latest.fault) or "no answer so far"
                return Blindness.ENGINE_DOWN, f"The engine's metrics cannot be read: {cause}."
            if engine.contradictory:
                return Blindness.CONTRADICTORY, _CONTRADICTORY
            if engine.no_phase and not by_role:
                return Blindness.NO_PHASE, engine.no_phase
        if self._dram_seen_at is None or now - self._dram_seen_at > limits.longest_gap_seconds:
            return Blindness.NO_DRAM, _NO_DRAM
        return None, None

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
            interval = self._pending[0]
            slack = min(_SLACK_SHARE * (interval.end - interval.start), _MOST_SLACK_SECONDS)
            own = [engines[name] for name in interval.gpu.engine_ids if name in engines]
            if interval.by_role:
                if len(self._pending) == 1:
                    break
                work = self._declared_work(interval, self._pending[1].gpu)
            else:
                waiting = any(engine.final_until < interval.end - slack for engine in own)
                if waiting and now - interval.end < LONGEST_WAIT_SECONDS:
                    break
                start, end = interval.start, interval.end
                work = of_engines([engine.work_between(start, end, slack) for engine in own])
                self._was_active = False
                self._count_phases(work)
            self._pending.popleft()
            self._count_decode(interval, work, slack)
        horizon = (self._pending[0].start if self._pending else now) - limits.window_seconds
        while self._recent and self._recent[0].end <= horizon:
            self._recent.popleft()

    def _declared_work(self, interval: _Interval, following: DecodeInput) -> IntervalWork:
        """The first and last intervals of a stretch of work are partly idle, and do not count."""
        was_active, self._was_active = self._was_active, _is_active(interval.gpu)
        if not (was_active and self._was_active and _is_active(following)):
            return IntervalWork()
        seconds = interval.end - interval.start
        return IntervalWork(
            seconds, seconds, seconds, reading_seconds=seconds, whole=True, judged=True
        )

    def _count_phases(self, work: IntervalWork) -> None:
        if self._phase_seconds and work.known_seconds:
            self._busy_seconds += work.busy_seconds
            idle_seconds = max(0.0, work.known_seconds - work.busy_seconds)
            # Each of these dicts is replaced and never changed, because snapshots hold them.
            self._phase_seconds = {
                "decode": self._phase_seconds["decode"] + work.decode_seconds,
                "prefill": self._phase_seconds["prefill"] + work.prefill_seconds,
                "idle": self._phase_seconds["idle"] + idle_seconds,
            }

    def _count_decode(self, interval: _Interval, work: IntervalWork, slack: float) -> None:
        start, end, gpu, _ = interval
        label = _bucket(work.totals)
        # Steps are slower under a clock lock, and that is no regression.
        if work.totals and not gpu.under_test:
            totals = added(self._tokens_by_batch.get(label) or TokenTotals(), work.totals)
            self._tokens_by_batch = self._tokens_by_batch | {label: totals}
        found = self._dram.add(start, end, slack, gpu, work)
        old = self._by_batch.get(label)
        if found is None or old is None or not work.decode_seconds:
            return
        dram, self._source = found
        # Judged time includes its prefill, so that it compares with busy time. Steps are scaled
        # likewise, so that the ratio of the two is the time of a decode step.
        seconds = work.busy_seconds
        scaled_steps = work.steps * seconds / work.decode_seconds
        steps = None if old.steps is None else old.steps + scaled_steps
        new = BatchTotals(old.seconds + seconds, old.dram_seconds + dram * seconds, steps)
        self._by_batch = self._by_batch | {label: new}
        if gpu.engine_ids == self._engine_ids:
            self._recent.append(_Judged(end, seconds, dram * seconds))


def _bucket(totals: TokenTotals | None) -> str:
    if totals is None:
        return UNKNOWN_BATCH
    batch = (totals.request_seconds or 0.0) / totals.seconds
    return next(label for label, largest in BATCH_BUCKETS.items() if batch < largest + 0.5)


def _has_dram(gpu: DecodeInput) -> bool:
    dcgm_ratio = gpu.dcgm.counters.dram if gpu.dcgm else None
    return (gpu.gpm_dram_ratio, dcgm_ratio, gpu.estimated_dram_ratio) != (None, None, None)


def _is_active(gpu: DecodeInput) -> bool:
    ratio = gpu.gpm_dram_ratio if gpu.busy_ratio is None else gpu.busy_ratio
    return ratio is not None and ratio >= _ACTIVE_RATIO
