"""One scheduler's recent past, as periods that become final once no late report can change them."""

import math
from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from gpu_regime.core.decode import preemption
from gpu_regime.core.decode.deltas import Deltas, deltas_between, in_flight, is_impossible
from gpu_regime.core.decode.late_prompts import UnreportedPrompts
from gpu_regime.core.decode.measurer import Measurer
from gpu_regime.core.decode.periods import ScrapePeriod, steps_and_batch
from gpu_regime.core.decode.traffic import TrafficMeter
from gpu_regime.core.engines import RankReading, When

# How long a period waits for the report of a prompt that ran in it: 3 s is some 45,000 tokens of a
# 7B model on an H100. One that shows signs of such a prompt waits up to the longer time.
_WAIT_SECONDS = 3.0
_SUSPECT_WAIT_SECONDS = 60.0
# With scrapes this far apart, few prompts are cut in two and no period waits.
_SPARSE_INTERVAL_SECONDS = 15.0
# A step that takes longer than this is not decode, however patient `decode.stall_after` is.
_LONGEST_STEP_SECONDS = 30.0
LONGEST_WAIT_SECONDS = _LONGEST_STEP_SECONDS + _SUSPECT_WAIT_SECONDS + _WAIT_SECONDS
# SGLang 0.5 shows its last batch as running for 30 s after it has gone idle.
_STALE_GAUGE_SECONDS = 35.0
# Counters that contradicted each other are believed again after this long without another fault.
# A balancer that picks one of two replicas at random does not keep to one for 30 scrapes.
_DISTRUST_SECONDS = 30.0


class Limits(NamedTuple):
    interval_seconds: float
    longest_gap_seconds: float  # what happened between two scrapes further apart is not counted
    stall_after_seconds: float
    window_seconds: float


class _Scrape(NamedTuple):
    at: float
    reading: RankReading


class Rank:
    def __init__(self) -> None:
        self.reading = RankReading()
        self.contradictory = False
        self.in_flight = False  # throughout the time between the last two scrapes
        # The least share of that time that had requests in flight. None if it had none at all.
        self.requests_ratio: float | None = None
        # The periods that wait for a better cost. Their steps and batch are known already.
        self.waiting_for_cost: tuple[ScrapePeriod, ...] = ()
        self.meter = TrafficMeter()
        self._measurer = Measurer()
        self._final: deque[ScrapePeriod] = deque()
        self._pending: deque[ScrapePeriod] = deque()
        self._last: _Scrape | None = None
        # Where the next period begins. It stays put while a step outlasts the time between scrapes.
        self._start: _Scrape | None = None
        self._quiet_seconds = 0.0  # with requests on show and no sign of progress
        self._finished: float | None = None  # since the latest period with work in it began
        self._fell_at = self._contradicted_at = -math.inf

    @property
    def prefill_cost(self) -> float | None:
        return self._measurer.cost.seconds_per_token

    @property
    def stuck_seconds(self) -> float | None:
        """How long requests have gone with no progress. None where the page could not show it."""
        gauges = self.reading.timing.gauges
        # Ray goes on showing the last figures of a replica that has been stopped.
        if self.contradictory or gauges in (When.AT_REQUEST_END, When.PERIODICALLY):
            return None
        may_be_stale = gauges is When.LATE and self._quiet_seconds < _STALE_GAUGE_SECONDS
        return 0.0 if may_be_stale else self._quiet_seconds

    def add(
        self, at: float, reading: RankReading, ridge: float | None, limits: Limits
    ) -> tuple[float, float]:
        """Take one scrape. Returns the steps and the tokens that it shows to have been made."""
        last, start = self._last, self._start
        if last and at <= last.at:
            return 0.0, 0.0
        self._last = self._start = scrape = _Scrape(at, reading)
        self.reading, self.in_flight = reading, False
        deltas = self._believed_deltas(last, start or last, scrape, limits)
        self.requests_ratio = 0.0 if in_flight(reading) or (deltas and deltas.worked) else None
        if last is None or deltas is None:
            self._drop_suspects()
            self._measurer, self._quiet_seconds, self._finished = Measurer(), 0.0, None
            return 0.0, 0.0
        worked = deltas.worked
        self._measurer.correct(at - (start or last).at, last.reading, reading, deltas)
        watched = start is not None and at - last.at <= limits.longest_gap_seconds
        if at - last.at <= limits.longest_gap_seconds:
            self.meter.add(last.at, at, last.reading, reading)
        # vLLM counts no step while it works through a lone prompt, but its cache fills.
        filling = reading.timing.prompts is When.AT_FIRST_TOKEN and (
            (reading.kv_usage_ratio or 0.0) > (last.reading.kv_usage_ratio or 0.0)
        )
        if worked or filling or not (in_flight(last.reading) and in_flight(reading)):
            self._quiet_seconds = 0.0
        elif watched:
            self._quiet_seconds += at - last.at
        self._count_finished(last.reading, deltas, worked)
        if start is None or not watched:
            self._drop_suspects()
        elif worked:
            self._add_work(start, scrape, deltas, ridge)
        else:
            self._measurer.prompts.note_quiet(last.reading, reading, deltas)
            self._add_quiet(start, last.at, scrape, filling, limits)
        return _steps_and_tokens(last.reading, reading, deltas)

    def finalise(self, now: float, limits: Limits) -> float:
        """Make final what can be, and return the time before which nothing will change any more."""
        if self._last and now - self._last.at > limits.longest_gap_seconds:
            self._start, self.in_flight = None, False
        horizon = now - LONGEST_WAIT_SECONDS - limits.longest_gap_seconds
        while self._final and self._final[0].end < horizon:
            self._final.popleft()
        waits = (
            self.reading.timing.prompts is not When.EACH_STEP
            and limits.interval_seconds < _SPARSE_INTERVAL_SECONDS
        )
        self.waiting_for_cost = ()
        while self._pending:
            period = self._pending[0]
            suspect = period.may_hide_prompt and self._measurer.prompts.suspected and period.judged
            if waits and now - period.end < (_SUSPECT_WAIT_SECONDS if suspect else _WAIT_SECONDS):
                return period.start
            if waits and self._measurer.awaits_cost(period, now):
                self.waiting_for_cost = tuple(self._pending)
                return period.start
            self._measurer.note_final(period)
            self._final.append(self._pending.popleft())
        return self._start.at if self._start else now

    def since(self, start: float) -> list[ScrapePeriod]:
        """The final periods that end after `start`, latest first."""
        periods = []
        for period in reversed(self._final):
            if period.end <= start:
                break
            periods.append(period)
        return periods

    def _believed_deltas(
        self, last: _Scrape | None, start: _Scrape | None, scrape: _Scrape, limits: Limits
    ) -> Deltas | None:
        """None after a restart, and for as long as the counters cannot be trusted."""
        if last is None or start is None:
            return None
        at, reading = scrape
        distrust_seconds = max(_DISTRUST_SECONDS, limits.longest_gap_seconds)
        deltas = deltas_between(last.reading, reading)
        if deltas is None:
            # One fall is a restart. No engine restarts twice in so short a time.
            wrong, self._fell_at = at - self._fell_at < distrust_seconds, at
        else:
            preemption.remove_waits(at - start.at, last.reading, reading, deltas)
            usual = self._measurer.usual_step_seconds
            wrong = is_impossible(at - start.at, last.reading, reading, deltas, usual)
        if wrong:
            self._contradicted_at = at
            self._pending.clear()
        self.contradictory = at - self._contradicted_at < distrust_seconds
        return None if self.contradictory else deltas

    def _count_finished(self, before: RankReading, deltas: Deltas, worked: bool) -> None:
        if worked:
            earlier, self._finished = self._finished or 0.0, deltas.finished
            if before.timing.gauges is When.LATE and 0 < (before.running or 0) <= earlier:
                # The requests that the scrape before showed may have left already.
                deltas.finished = (deltas.finished or 0.0) + earlier
        elif self._finished is not None:
            self._finished += deltas.finished or 0.0

    def _drop_suspects(self) -> None:
        """A missed scrape hides whether these periods held prefill, so they are not judged."""
        if self._measurer.prompts.suspected:
            for period in self._pending:
                period.exact &= not period.may_hide_prompt
        self._measurer.prompts = UnreportedPrompts()

    def _add_work(self, start: _Scrape, end: _Scrape, deltas: Deltas, ridge: float | None) -> None:
        period = ScrapePeriod(start.at, end.at)
        self._measurer.measure(period, self._pending, start.reading, end.reading, deltas, ridge)
        if period.timed:
            self.requests_ratio = period.busy_seconds / period.seconds
        throughout = period.busy_seconds == period.seconds
        self.in_flight = throughout and in_flight(start.reading) and in_flight(end.reading)
        self._pending.append(period)

    def _add_quiet(
        self, start: _Scrape, last_at: float, end: _Scrape, filling: bool, limits: Limits
    ) -> None:
        period = ScrapePeriod(start.at, end.at)
        if self._gauges_are_stale(end.reading):
            self._start = _Scrape(end.at, replace(end.reading, running=0.0, waiting=0.0))
            if end.reading.timing.gauges is not When.LATE:
                return  # a lone request would not show, so this is not known to be idle either
        elif in_flight(start.reading) and in_flight(end.reading):
            self.in_flight = True
            patience = min(limits.stall_after_seconds, _LONGEST_STEP_SECONDS)
            if not filling and self._quiet_seconds < patience:
                self._start = start
                return
            period.busy_seconds = period.seconds
            period.prefill_seconds = period.seconds if filling else 0.0
            # When work resumes, part of that period will still have gone to this wait.
            waiting = (end.reading.running or 0.0) + (end.reading.waiting or 0.0)
            self._start = _Scrape(end.at, replace(end.reading, running=0.0, waiting=waiting))
        elif in_flight(start.reading) or in_flight(end.reading):
            period.busy_seconds = last_at - start.at + (end.at - last_at) / 2
        self._pending.append(period)

    def _gauges_are_stale(self, reading: RankReading) -> bool:
        """Whether the requests on show, for which nothing was done, may all have finished."""
        gauges = reading.timing.gauges
        if gauges is When.LATE:
            return self._finished != 0 and self._quiet_seconds < _STALE_GAUGE_SECONDS
        if gauges is When.AT_REQUEST_END:
            emptied = self._finished is None or self._finished >= (reading.running or 0.0)
            return emptied or self._quiet_seconds >= _LONGEST_STEP_SECONDS
        return gauges is When.PERIODICALLY and self._quiet_seconds >= _LONGEST_STEP_SECONDS


def _steps_and_tokens(
    before: RankReading, after: RankReading, deltas: Deltas
) -> tuple[float, float]:
    if deltas.steps and deltas.tokens is not None:
        return deltas.steps, deltas.tokens
    steps, batch = steps_and_batch(before, after, deltas)
    if deltas.tokens is not None:
        return steps, deltas.tokens
    # Engines that count tokens only when a request ends have a gap for each of them.
    return steps, steps * batch if deltas.gaps is None else deltas.gaps
