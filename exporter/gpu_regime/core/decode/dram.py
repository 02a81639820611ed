"""Decode's DRAM activity, from a reading that also covers prefill and idle time.

A step reads the weights once, whether or not it carries prompt tokens. The time that prompts add is
mostly arithmetic, and an idle GPU moves no memory. So a reading, less the little that prompts are
sure to move, is divided by the share of its time that went to steps. That errs on the high side.
"""

import math
from collections import deque

from gpu_regime.core.decode.periods import MOST_PREFILL_SHARE
from gpu_regime.core.decode.records import DecodeInput
from gpu_regime.core.decode.work import Interval, IntervalWork
from gpu_regime.core.gpus import DcgmSample
from gpu_regime.core.regime.records import Source

_LEAST_DECODE_SHARE = 1 - MOST_PREFILL_SHARE
# In the time that prompts add, their activations alone keep memory this busy: about 5% for a 70B
# model on an H100, and 10% for an 8B one. The lower figure is taken, to err on the high side.
PREFILL_DRAM_RATIO = 0.05
# NVML's utilisation looks back between 1/6 s and 1 s, depending on the product.
_NVML_PERIOD_SECONDS = 1.0
# We see a new DCGM value up to this share of its refresh period after it was taken.
_DCGM_LAG_SHARE = 0.25
_USUAL_DCGM_REFRESH_SECONDS = 30.0
# Of the time that a DCGM value covers, this much must have been fit to be judged by itself.
_LEAST_DCGM_JUDGED_SHARE = 0.5


class DecodeDram:
    """Each source's reading looks back some way, and counts only if all of that time is known."""

    def __init__(self) -> None:
        self._gpm_read_at = math.inf
        self._judged_since = math.inf  # and busy throughout
        # The start, end and work of the busy intervals in a row that a DCGM value can cover.
        self._busy: deque[tuple[float, float, IntervalWork]] = deque()
        self._dcgm_share: tuple[float, float | None] | None = None  # of the value taken then
        self._excess_seconds = 0.0

    def add(
        self, interval: Interval, gpu: DecodeInput, work: IntervalWork
    ) -> tuple[float, Source] | None:
        """Decode's DRAM activity in this interval, or None if the interval cannot be judged."""
        start, end, slack_seconds = interval
        gpm_start = min(start, self._gpm_read_at)
        if gpu.gpm_dram_ratio is not None:
            self._gpm_read_at = end
        self._remember(start, end, work, gpu)
        if gpu.under_test or not work.judged:
            return None
        # The shares of the reading's time that were busy, and that went to steps.
        busy = work.busy_seconds / work.known_seconds
        steps = work.reading_seconds / work.known_seconds
        since, dcgm = self._judged_since, gpu.dcgm
        nvml_start = end - _NVML_PERIOD_SECONDS + slack_seconds
        if gpu.gpm_dram_ratio is not None and min(start, since) <= gpm_start:
            ratio, source = gpu.gpm_dram_ratio, Source.GPM
        elif dcgm and dcgm.counters.dram is not None and (share := self._share_of(dcgm, end)):
            ratio, source, busy, steps = dcgm.counters.dram, Source.DCGM, 1.0, share
        elif gpu.estimated_dram_ratio is not None and since <= nvml_start:
            ratio, source = gpu.estimated_dram_ratio, Source.NVML
        else:
            return None
        if steps < _LEAST_DECODE_SHARE:
            return None
        ratio -= (busy - steps) * min(ratio, PREFILL_DRAM_RATIO)
        return self._at_most_one(ratio / steps, work.busy_seconds), source

    def _at_most_one(self, ratio: float, seconds: float) -> float:
        """A reading that is out of step with the scrapes is too high in one interval and too low
        in another. What is over 1 goes to the next interval, so that the mean stays right."""
        dram_seconds = ratio * seconds + self._excess_seconds
        self._excess_seconds = min(max(0.0, dram_seconds - seconds), seconds)
        return min(1.0, dram_seconds / seconds)

    def _remember(self, start: float, end: float, work: IntervalWork, gpu: DecodeInput) -> None:
        whole = work.whole and not gpu.under_test
        self._judged_since = min(self._judged_since, start) if whole and work.judged else math.inf
        if not whole:
            self._busy.clear()
            self._dcgm_share = None
            return
        self._busy.append((start, end, work))
        refresh = gpu.dcgm.refresh_seconds if gpu.dcgm else _USUAL_DCGM_REFRESH_SECONDS
        while self._busy[0][1] < end - (2 + _DCGM_LAG_SHARE) * refresh:
            self._busy.popleft()

    def _share_of(self, dcgm: DcgmSample, now: float) -> float | None:
        """The share that went to steps, of the time that the value on show may describe."""
        # A value that has not changed for a whole refresh period was taken again in that period.
        earliest = now - dcgm.refresh_seconds
        fresh = dcgm.changed_at is not None and dcgm.changed_at >= earliest
        taken_from, taken_to = (dcgm.changed_at or 0.0,) * 2 if fresh else (earliest, now)
        if self._dcgm_share is None or self._dcgm_share[0] != taken_from:
            start = taken_from - (1 + _DCGM_LAG_SHARE) * dcgm.refresh_seconds
            self._dcgm_share = (taken_from, self._share_between(start, taken_to))
        return self._dcgm_share[1]

    def _share_between(self, start: float, end: float) -> float | None:
        if not self._busy or self._busy[0][0] > start:
            return None
        seconds = judged = decode = 0.0
        for first, last, work in self._busy:
            overlap = min(end, last) - max(start, first)
            if overlap > 0:
                seconds += overlap
                judged += overlap * work.judged
                decode += overlap * work.reading_seconds / work.known_seconds
        return (
            decode / seconds if seconds and judged >= _LEAST_DCGM_JUDGED_SHARE * seconds else None
        )
