"""One scheduler's recent past, as periods that become final once no late report can change them."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from gpu_regime.core.decode.deltas import Deltas, deltas_between
from gpu_regime.core.decode.late_prompts import LatePrompts
from gpu_regime.core.decode.periods import ScrapePeriod
from gpu_regime.core.decode.prefill_cost import PrefillCost
from gpu_regime.core.decode.traffic_meter import TrafficMeter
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
# For a page that counts no finished requests. An engine that is idle a third of the time shows
# requests at this many scrapes in a row under 2% of the time. A lone request could be a probe that
# keeps step with us.
_CROWDED_SCRAPES = 10
_CROWD_REQUESTS = 2
# A step counter is too fast when its steps overfill the time by this factor. It is believed again
# when its steps hold the whole of a large batch: a small one could be one API server's by chance.
_OVERCOUNT_FACTOR = 1.25
_LARGE_BATCH = 6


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
        self.contradictory = False
        self.in_flight = False  # throughout the time between the last two scrapes
        # The least share of that time that had requests in flight. None if it had none at all.
        self.requests_ratio: float | None = None
        self.meter = TrafficMeter()
        self.waiting_for_cost: Sequence[ScrapePeriod] = ()  # their steps and batch are known
        self._pending: deque[ScrapePeriod] = deque()
        self._final: deque[ScrapePeriod] = deque()
        self._last = _Scrape(-math.inf, RankReading())
        # Where the next period begins. It stays put while a step outlasts the time between scrapes.
        self._start: _Scrape | None = None
        self._fell_at = self._contradicted_at = -math.inf
        self._begin_run()

    def _begin_run(self) -> None:
        """Forget what was learnt of the engine, which has restarted."""
        self.cost = PrefillCost()
        self._prompts = LatePrompts()
        self._quiet_seconds = 0.0  # with requests on show and no sign of progress
        self._finished: float | None = None  # since the latest period with work in it began
        self._steps_overcounted = False
        self._unfilled_seconds = 0.0
        self._crowded_scrapes = 0

    @property
    def stuck_seconds(self) -> float | None:
        """How long requests have gone with no progress. None where the page could not show it."""
        gauges = self._last.reading.timing.gauges
        # Ray goes on showing the last figures of a replica that has been stopped.
        if self.contradictory or gauges in (When.AT_REQUEST_END, When.PERIODICALLY):
            return None
        may_be_stale = gauges is When.LATE and self._quiet_seconds < _STALE_GAUGE_SECONDS
        return 0.0 if may_be_stale else self._quiet_seconds

    def add(
        self, at: float, reading: RankReading, ridge: float | None, limits: Limits
    ) -> tuple[float, float]:
        """Take one scrape. Returns the steps and the tokens that it shows to have been made.

        `ridge` is None where prompts cost nothing.
        """
        last, start = self._last, self._start
        if at <= last.at:
            return 0.0, 0.0
        self._last = self._start = _Scrape(at, reading)
        deltas = self._believed_deltas(last, at - (start or last).at, limits)
        worked = deltas is not None and deltas.worked
        self.in_flight, self.requests_ratio = False, 0.0 if reading.in_flight or worked else None
        if deltas is None:
            self._prompts.lose_track(self._pending)
            self._begin_run()
            return 0.0, 0.0
        if at - last.at > limits.longest_gap_seconds:
            start = None
        else:
            self.meter.add(last.at, at, deltas)
        self._prompts.remove_cache_hits(deltas)
        is_crowded = (reading.running or 0.0) >= _CROWD_REQUESTS
        self._crowded_scrapes = self._crowded_scrapes + 1 if is_crowded else 0
        # vLLM counts no step while it works through a lone prompt, but its cache fills.
        filling = reading.timing.prompts is When.AT_FIRST_TOKEN and (
            (reading.kv_usage_ratio or 0.0) > (last.reading.kv_usage_ratio or 0.0)
        )
        if worked or filling or not (last.reading.in_flight and reading.in_flight):
            self._quiet_seconds = 0.0
        elif start:
            self._quiet_seconds += at - last.at
        period = ScrapePeriod((start or last).at, at)
        if worked:
            deltas.before = (start or last).reading
            period.count_steps(deltas, self._running(deltas))
        if start is None:
            self._prompts.lose_track(self._pending)
        elif worked:
            self._add_work(period, deltas, ridge)
        else:
            self._add_quiet(start, last.at, deltas, filling, limits)
        # Engines that count tokens only when a request ends have a gap for each, or their lengths.
        lengths = None if deltas.steps is not None else deltas.own(deltas.finished_output_tokens)
        counts = (deltas.generated_tokens, deltas.token_gaps, lengths, period.steps * period.batch)
        return deltas.steps or period.steps, next(each for each in counts if each is not None)

    def finalise(self, now: float, limits: Limits) -> float:
        """Make final what can be, and return the time before which nothing will change any more."""
        if now - self._last.at > limits.longest_gap_seconds:
            self._start, self.in_flight = None, False
        horizon = now - LONGEST_WAIT_SECONDS - limits.longest_gap_seconds
        while self._final and self._final[0].end < horizon:
            self._final.popleft()
        late = self._last.reading.timing.prompts is not When.EACH_STEP
        waits = late and limits.interval_seconds < _SPARSE_INTERVAL_SECONDS
        self.waiting_for_cost = ()
        while self._pending:
            period = self._pending[0]
            suspect = period.may_hide_prompt and self._prompts.suspected and period.judged
            is_young = now - period.end < (_SUSPECT_WAIT_SECONDS if suspect else _WAIT_SECONDS)
            if waits and (is_young or self.cost.is_awaited_by(period, now)):
                self.waiting_for_cost = () if is_young else self._pending
                return period.start
            self._prompts.note_final(period)
            self._final.append(self._pending.popleft())
        return self._start.at if self._start else now

    def since(self, start: float) -> list[ScrapePeriod]:
        """The final periods that end after `start`, latest first."""
        return list(takewhile(lambda period: period.end > start, reversed(self._final)))

    def _believed_deltas(self, last: _Scrape, seconds: float, limits: Limits) -> Deltas | None:
        """None at the start, after a restart, and for as long as the counters cannot be trusted."""
        if last.at == -math.inf:
            return None
        at, reading = self._last
        distrust_seconds = max(_DISTRUST_SECONDS, limits.longest_gap_seconds)
        deltas = deltas_between(seconds, last.reading, reading)
        if deltas is None:
            # One fall is a restart. No engine restarts twice in so short a time.
            wrong, self._fell_at = at - self._fell_at < distrust_seconds, at
        else:
            wrong = deltas.is_impossible(self._prompts.usual_step_seconds)
        if wrong:
            self._contradicted_at = at
            self._pending.clear()
        self.contradictory = at - self._contradicted_at < distrust_seconds
        return None if self.contradictory else deltas

    def _running(self, deltas: Deltas) -> float:
        """The mean of the running requests. A step count that is too high is dropped from `deltas`.

        Each of a vLLM's API servers counts the steps in which it had a request.
        """
        (first, last), seconds, timing = deltas.running, deltas.seconds, deltas.after.timing
        running = max(1.0, ((first or last) + (last or first)) / 2)
        steps, decoded, step_seconds = deltas.steps, deltas.request_steps, deltas.step_seconds
        # Figures that are not of the same moment cannot check each other.
        current = timing.token_gaps is timing.gauges is When.EACH_STEP
        if not (current and steps and decoded and step_seconds):
            return running
        fewest = min(first, last)
        # Busy time that the steps before did not fill may belong to these, if the page was behind.
        available = _OVERCOUNT_FACTOR * seconds + self._unfilled_seconds
        self._unfilled_seconds = max(0.0, seconds - steps * step_seconds) if fewest else 0.0
        if _LARGE_BATCH <= fewest <= _OVERCOUNT_FACTOR * decoded / steps:
            self._steps_overcounted = False
        elif (steps - 1) * step_seconds > available:
            self._steps_overcounted = True
        if not self._steps_overcounted:
            return running
        deltas.steps = None
        if max(first, last) >= _LARGE_BATCH:
            return running  # two looks give a large batch well, and a small one badly
        # The steps must fit in the time, and next to a rest the batch is one.
        least = 1.0 if deltas.never_empty else (max(1.0, first) + max(1.0, last)) / 2
        return max(least, decoded / steps, decoded * step_seconds / seconds)

    def _add_work(self, period: ScrapePeriod, deltas: Deltas, ridge: float | None) -> None:
        timing = deltas.after.timing
        finished_before, self._finished = self._finished or 0.0, deltas.finished
        # The requests that the scrape before showed may have left already.
        stale = timing.gauges is When.LATE and 0 < deltas.running[0] <= finished_before
        crowded = deltas.finished is None and self._crowded_scrapes >= _CROWDED_SCRAPES
        queued = bool(deltas.before.waiting and deltas.after.waiting)
        period.never_empty = queued or crowded or (deltas.never_empty and not stale)
        prefill = deltas.prefill_seconds or 0.0
        if ridge is not None and deltas.prefill_seconds is None:
            prefill = self.cost.seconds_of(period, self._pending, deltas, ridge)
        period.divide_time(deltas, prefill, self._prompts.usual_step_seconds)
        is_late = ridge is not None and timing.prompts in (When.LATE, When.AT_FIRST_TOKEN)
        self._prompts.charge(period, self._pending if is_late else (), deltas, prefill)
        if is_late and timing.prompts is When.AT_FIRST_TOKEN:
            self._prompts.note_work(period, deltas)
        if period.timed:
            self.requests_ratio = period.busy_seconds / period.seconds
        throughout = period.busy_seconds == period.seconds
        self.in_flight = bool(throughout and deltas.before.in_flight and deltas.after.in_flight)
        self._pending.append(period)

    def _add_quiet(
        self, start: _Scrape, last_at: float, deltas: Deltas, filling: bool, limits: Limits
    ) -> None:
        at, reading = self._last
        period = ScrapePeriod(start.at, at)
        self._prompts.note_quiet(deltas)
        if self._finished is not None:
            self._finished += deltas.finished or 0.0
        if self._gauges_are_stale(reading):
            self._start = _Scrape(at, replace(reading, running=0.0, waiting=0.0))
            if reading.timing.gauges is not When.LATE:
                return  # a lone request would not show, so this is not known to be idle either
        elif start.reading.in_flight and reading.in_flight:
            self.in_flight = True
            patience = min(limits.stall_after_seconds, _LONGEST_STEP_SECONDS)
            if not filling and self._quiet_seconds < patience:
                self._start = start
                return
            period.busy_seconds = period.seconds
            period.prefill_seconds = period.seconds if filling else 0.0
            # When work resumes, part of that period will still have gone to this wait.
            self._start = _Scrape(at, replace(reading, running=0.0, waiting=reading.in_flight))
        elif start.reading.in_flight or reading.in_flight:
            period.busy_seconds = last_at - start.at + (at - last_at) / 2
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
