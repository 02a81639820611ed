"""Recurring waits between bursts of work, as when a job waits for its data."""

from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from gpu_regime.core.regime.records import Evidence
from gpu_regime.core.regime.rule import HOLD_RATIO, STARVED_RATIO
from gpu_regime.core.regime.window import Window

# A longer rest is idleness. The half second allows for ticks that come late.
LONGEST_WAIT_SECONDS = 10.5
# A health probe or a desktop runs kernels for less than this at a time, and is no workload.
LEAST_BURST_SECONDS = 0.3
# The share of waiting is that of the cycles in this much time, and of two at least.
_RECENT_SECONDS = 20.0


class _Cycle(NamedTuple):
    """A burst of work and the wait after it."""

    seconds: float
    work_seconds: float  # of the samples with work in them
    burst_seconds: float  # less the parts of the first and the last that belong to a wait
    kernel_seconds: float


class Waits:
    def __init__(self) -> None:
        self.ratio: float | None = None  # of the time, while waits recur
        self.starved: Evidence | None = None  # the mean over work and waits, while waits dominate
        self.suspected = False  # the latest cycle was mostly a wait
        self._cycles: deque[_Cycle] = deque()
        self._window = Window()
        self._now = 0.0  # stands still while there are no figures
        self._work_seconds = self._wait_seconds = self._kernel_seconds = 0.0
        # The length and the kernel time of the burst's first and latest samples.
        self._first = self._latest = (0.0, 0.0)
        self._forget_after_seconds = 0.0

    def add_work(self, evidence: Evidence, seconds: float) -> None:
        if self._wait_seconds:
            self._end_cycle()
        busy = evidence.busy_ratio
        # Busy time is not known on every GPU, and stays 0 on the parent of MIG instances.
        kernel_seconds = seconds * busy if busy else seconds
        self._latest = (seconds, kernel_seconds)
        if not self._work_seconds:
            self._first = self._latest
        self._now += seconds
        self._work_seconds += seconds
        self._kernel_seconds += kernel_seconds
        if self._work_seconds <= LONGEST_WAIT_SECONDS:
            self._window.add(evidence, self._now, seconds, seconds)
        elif self._cycles:
            self.starved, self.suspected = None, False
            if self._work_seconds > self._forget_after_seconds:
                self._forget()

    def add_rest(self, evidence: Evidence, seconds: float) -> None:
        if not self._work_seconds:
            return
        self._now += seconds
        self._wait_seconds += seconds
        if self._wait_seconds > LONGEST_WAIT_SECONDS or self._kernel_seconds < LEAST_BURST_SECONDS:
            self.reset()
        else:
            self._window.add(evidence, self._now, seconds, seconds)

    def reset(self) -> None:
        if self._work_seconds:
            self._forget()
            self._work_seconds = self._wait_seconds = self._kernel_seconds = 0.0

    def _forget(self) -> None:
        self._cycles.clear()
        self._window = Window()
        self.ratio, self.starved, self.suspected = None, None, False

    def _burst_seconds(self) -> float:
        """Gaps between the kernels of a burst are no waits. Its inner samples show their share."""
        inner_seconds = self._work_seconds - self._first[0] - self._latest[0]
        inner_kernel_seconds = self._kernel_seconds - self._first[1] - self._latest[1]
        if inner_kernel_seconds < 1e-6:
            return self._kernel_seconds
        return min(self._kernel_seconds * inner_seconds / inner_kernel_seconds, self._work_seconds)

    def _end_cycle(self) -> None:
        cycles, work = self._cycles, self._work_seconds
        cycles.append(
            _Cycle(work + self._wait_seconds, work, self._burst_seconds(), self._kernel_seconds)
        )
        self._work_seconds = self._wait_seconds = self._kernel_seconds = 0.0
        self._forget_after_seconds = 2 * work
        seconds = sum(each.seconds for each in cycles)
        while len(cycles) > 2 and seconds > _RECENT_SECONDS:
            seconds -= cycles.popleft().seconds
        # A little short of the cycles, so that rounding lets in no sample from before them.
        mean, _ = self._window.mean(self._now, seconds - 1e-4)
        ratio = 1 - sum(each.burst_seconds for each in cycles) / seconds
        self.suspected = ratio > STARVED_RATIO - (HOLD_RATIO if self.starved else 0.0)
        if len(cycles) > 1:
            self.ratio, self.starved = ratio, None
            if self.suspected and all(each.work_seconds <= LONGEST_WAIT_SECONDS for each in cycles):
                # Work and rest can come from different sources, and the mean is of one only.
                kernels = sum(each.kernel_seconds for each in cycles) / seconds
                busy = None if mean.busy_ratio is None else kernels
                self.starved = replace(mean, busy_ratio=busy, waiting_ratio=ratio, starved=True)
