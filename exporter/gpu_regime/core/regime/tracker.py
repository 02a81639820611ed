"""The label of one GPU over time: a sliding window over its busy samples, with hysteresis."""

import math

from msgspec.structs import replace

from gpu_regime.core.regime.evidence import is_working, with_shares_times
from gpu_regime.core.regime.records import Evidence, Regime, Source, Verdict
from gpu_regime.core.regime.rule import HOLD_RATIO, WORKING_BUSY_RATIO, decide, is_rest_in_doubt
from gpu_regime.core.regime.verdict import explain
from gpu_regime.core.regime.waits import Waits
from gpu_regime.core.regime.window import Window

# Shares of the window. With the default 10 s, any change shows within 13 s.
START_SHARE = 0.2  # this much work ends idleness, so a lone blip does not
CHANGE_SHARE = 0.3  # the window must contradict a label this long to change it
REST_SHARE = 0.4  # a pause or a blind spell this long ends a label; stalls of 2 s are common
# Taking the window's mean is most of the cost of a tick. While each sample agrees with a settled
# label, it is taken only this often, and when a verdict is asked for.
STEADY_SHARE = 0.5

# Without busy time, the share of an interval that work filled is guessed from SM activity, and is
# taken to be at least this.
LEAST_GUESSED_FILL_RATIO = 0.25
# An interval this full is taken as it is.
FULL_RATIO = 0.9

# A sample with another label casts doubt on the window's if an axis is this far from its mean.
DEPARTURE_RATIO = 0.10

# DCGM's means may show work for two of its refresh periods after the work has ended.
COUNTERS_LAG_SECONDS = 65.0

# Ticks are never exactly an interval long, and three of 0.999 s must count as 3 s.
_JITTER = 0.97
_LEAST_SECONDS = 1e-3


class RegimeTracker:
    def __init__(self) -> None:
        self._window = Window()
        self._now = 0.0
        self.regime = Regime.UNKNOWN
        self.basis: Evidence | None = None  # the latest figures that supported the label
        self.settled = False
        self._contradicted_seconds = 0.0
        self._worked_at = -math.inf
        self._seen_at = -math.inf
        self._engine_at = -math.inf
        self._worked_seconds = 0.0  # in the window, when it was last judged
        self._judged_at = self._judge_by = self._span_seconds = 0.0
        self._waits = Waits()
        self._rested = False  # in the sample before
        self._doubted_seconds = 0.0  # for which the present rest has shown signs of work
        self._whole: tuple[Evidence, float, float] | None = None  # that sample, if all work

    def add(
        self,
        evidence: Evidence | None,
        seconds: float,
        window_seconds: float,
        *,
        in_flight: bool = False,
        requests_ratio: float | None = None,
        has_engine: bool = False,
    ) -> Regime:
        """Take the next interval.

        `in_flight` says that an engine had requests all through it, so that any idle time is a
        gap. Otherwise `requests_ratio` is the share of it that a working engine is known to have
        had requests for: idle time within that share is a gap, and the rest is a pause.
        `has_engine` says that an engine answers, so that a rest means that it had no requests.
        """
        if seconds < _LEAST_SECONDS:
            seconds = _LEAST_SECONDS
        now = self._now = self._now + seconds
        self._span_seconds = window_seconds * _JITTER
        if in_flight or requests_ratio is not None:
            self._engine_at, has_engine = now, True
        if has_engine:
            self._waits.reset()

        working = None if evidence is None else in_flight or is_working(evidence)
        if evidence is None or working is None:
            self._add_blind()
        elif working or self._is_light_work_going_on(evidence):
            if not has_engine:
                self._waits.add_work(evidence, seconds)
            least_fill = (requests_ratio or 0.0) if now - self._engine_at < window_seconds else None
            self._add_work(evidence, seconds, in_flight, least_fill)
            agrees = self.settled and decide(evidence, self.regime) is self.regime
            if not agrees or self._waits.ratio is not None or now >= self._judge_by:
                self._judge(seconds)
                self.settled &= agrees or not self._departs(evidence)
        else:
            self._waits.add_rest(evidence, seconds)
            self._add_rest(evidence, seconds)
        return self.regime

    def verdict(self) -> Verdict:
        basis = self.basis
        if self._worked_at == self._now > self._judged_at:
            mean, _ = self._window.mean(self._now, self._span_seconds)
            basis = mean if decide(mean, self.regime) is self.regime else basis
        return explain(self.regime, basis, settled=self.settled)

    def _is_light_work_going_on(self, evidence: Evidence) -> bool:
        """Work near the threshold between work and rest does not end by dipping under it."""
        if self.regime is Regime.IDLE or self.basis is None:
            return False
        busy = (self.basis.busy_ratio or 0.0, evidence.busy_ratio or 0.0)
        return all(round(abs(each - WORKING_BUSY_RATIO), 3) <= HOLD_RATIO for each in busy)

    def _add_blind(self) -> None:
        self._rested, self._whole = False, None
        self.settled = False
        if self._now - self._seen_at >= REST_SHARE * self._span_seconds:
            self.regime, self.basis = Regime.UNKNOWN, None
            self._waits.reset()

    def _add_rest(self, evidence: Evidence, seconds: float) -> None:
        span = self._span_seconds
        doubted = self._is_doubted(evidence)
        self._doubted_seconds = (self._doubted_seconds * self._rested + seconds) * doubted
        if self._whole is not None:
            self._window.retract()
            self._add_edge(*self._whole)
            if not self._waits.starved:
                mean, _ = self._window.mean(self._worked_at, span)
                if decide(mean, self.regime) is self.regime:
                    self.basis = self._with_waits(mean)
        self._rested, self._whole = True, None
        self._seen_at = self._now
        if self._waits.ratio is not None:
            return  # a recurring wait is not idleness, unless it lasts too long
        rested = self._now - self._worked_at >= REST_SHARE * span
        blip = self._worked_seconds < START_SHARE * span
        if rested or blip or self.regime is Regime.IDLE or self.basis is None:
            # One stray reading does not end idleness.
            stray = self.regime is Regime.IDLE and self._doubted_seconds < START_SHARE * span
            if not (doubted and stray):
                self.regime = Regime.UNKNOWN if doubted else Regime.IDLE
                self.basis, self.settled = evidence, True

    def _is_doubted(self, rest: Evidence) -> bool:
        recent = self._now - self._worked_at < COUNTERS_LAG_SECONDS
        may_lag = recent and rest.busy_ratio is not None and rest.source is not Source.GPM
        return is_rest_in_doubt(rest) and (rest.draws_working_power or not may_lag)

    def _add_work(
        self, evidence: Evidence, seconds: float, in_flight: bool, least_fill: float | None
    ) -> None:
        """`least_fill` is None unless an engine has lately shown when it had requests."""
        now = self._worked_at = self._seen_at = self._now
        self._whole = None
        if in_flight:
            self._window.add(replace(evidence, in_flight=True), now, seconds, seconds)
        elif least_fill is not None:
            # The engine shows that the idle part of this interval was a pause between requests.
            fill = max(_fill_ratio(evidence), least_fill)
            fill = fill if fill < FULL_RATIO else 1.0
            self._window.add(_filled(evidence, fill), now, seconds, seconds * fill)
        elif self._rested:
            self._add_edge(evidence, now, seconds)
        else:
            self._window.add(evidence, now, seconds, seconds)
            self._whole = (evidence, now, seconds)
        self._rested = False

    def _add_edge(self, evidence: Evidence, end: float, seconds: float) -> None:
        """Work began or ended in this sample, so its figures may be those of a part of it."""
        partial = _fill_ratio(evidence) < FULL_RATIO
        doubted = replace(evidence, doubtful=True) if partial else evidence
        self._window.add(doubted, end, seconds, seconds, edge=partial)

    def _judge(self, seconds: float) -> None:
        span = self._span_seconds
        self._judged_at = self._now
        if starved := self._waits.starved:
            self.regime, self.basis, self.settled = Regime.LATENCY, starved, True
            self._contradicted_seconds = 0.0
            if self._now >= self._judge_by:
                self._window.mean(self._now, span)  # only to drop its old samples
                self._judge_by = self._now + span
            return
        mean, worked_seconds = self._window.mean(self._now, span)
        held, self._worked_seconds = self.regime, worked_seconds
        self._judge_by = self._now + STEADY_SHARE * span
        if held is Regime.IDLE and worked_seconds < START_SHARE * span:
            self.settled = False
            return
        regime = decide(mean, held)
        if regime is not held and self._is_worth_holding(mean):
            self._contradicted_seconds += seconds
            if self._contradicted_seconds < CHANGE_SHARE * span:
                self.settled = False
                return
        self.regime, self.basis = regime, self._with_waits(mean)
        self._contradicted_seconds = 0.0
        self.settled = worked_seconds >= CHANGE_SHARE * span and not self._waits.suspected

    def _departs(self, latest: Evidence) -> bool:
        """Whether the latest sample shows other work, which the window's mean will only later."""
        mean = self.basis
        if mean is None or mean.starved:
            return False
        dram = abs((latest.dram_ratio or 0.0) - (mean.dram_ratio or 0.0))
        compute = abs((latest.compute_ratio or 0.0) - (mean.compute_ratio or 0.0))
        far = dram > DEPARTURE_RATIO or compute > DEPARTURE_RATIO
        return far and decide(latest, self.regime) is not self.regime

    def _is_worth_holding(self, mean: Evidence) -> bool:
        """A label from NVML's estimates gives way to counters at once."""
        if self.basis is None or self.regime is Regime.IDLE or is_rest_in_doubt(self.basis):
            return False
        return self.basis.source is not Source.NVML or mean.source is Source.NVML

    def _with_waits(self, mean: Evidence) -> Evidence:
        ratio = self._waits.ratio
        return mean if ratio is None else replace(mean, waiting_ratio=ratio)


def _fill_ratio(evidence: Evidence) -> float:
    """How much of its interval the work took."""
    busy, sm_active = evidence.busy_ratio, evidence.sm_active_ratio
    if busy:
        return max(busy, sm_active or 0.0, WORKING_BUSY_RATIO)
    return 1.0 if sm_active is None else max(sm_active, LEAST_GUESSED_FILL_RATIO)


def _filled(evidence: Evidence, fill: float) -> Evidence:
    """The figures as they were while the work ran."""
    if fill == 1:
        return evidence
    return replace(with_shares_times(evidence, 1 / fill), doubtful=True)
