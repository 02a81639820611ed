"""The labels of a log of any length, kept at a resolution that coarsens as the log grows."""

import math
from collections import defaultdict

from gpu_regime.core.regime.records import Regime
from gpu_regime.core.snapshot import Span

MOST_BINS = 512


class Timeline:
    def __init__(self) -> None:
        self._bin_seconds = 1.0
        self._bins: defaultdict[int, defaultdict[Regime, float]] = _no_bins()
        self._end = 0.0

    def add(self, start: float, end: float, regime: Regime) -> None:
        """Times count from the start of the log."""
        self._end = max(self._end, end)
        while end > MOST_BINS * self._bin_seconds:
            self._coarsen()
        width = self._bin_seconds
        for place in range(max(int(start / width), 0), math.ceil(end / width)):
            self._bins[place][regime] += min(end, (place + 1) * width) - max(start, place * width)

    def spans(self) -> tuple[Span, ...]:
        """Each bin's commonest label, with equal neighbours joined. Gaps in the log stay gaps."""
        joined: list[Span] = []
        for place, seconds in sorted(self._bins.items()):
            regime = max(seconds, key=seconds.__getitem__)
            start = place * self._bin_seconds
            end = min(start + self._bin_seconds, self._end)
            if joined and joined[-1].regime is regime and joined[-1].end == start:
                start = joined.pop().start
            joined.append(Span(start, end, regime))
        return tuple(joined)

    def _coarsen(self) -> None:
        fine, self._bins = self._bins, _no_bins()
        self._bin_seconds *= 2
        for place, seconds in fine.items():
            for regime, each in seconds.items():
                self._bins[place // 2][regime] += each


def _no_bins() -> defaultdict[int, defaultdict[Regime, float]]:
    return defaultdict(lambda: defaultdict(float))
