"""A GPU's labels over time: exactly for the last minutes, and more coarsely for a whole log."""

import math
from collections import deque

from gpu_regime.core.regime.records import Regime
from gpu_regime.core.snapshot import Span
from gpu_regime.core.sums import added

MOST_BINS = 512

TIMELINE_SECONDS = 600.0
# Ticks follow on from each other to within rounding; a longer gap was not watched.
JOIN_SECONDS = 1e-3


class RegimeHistory:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(Regime, 0.0)
        self.spans: deque[Span] = deque()

    def add(self, regime: Regime, seconds: float, now: float) -> None:
        self.seconds[regime] += seconds
        _extend(self.spans, now - seconds, now, regime)
        while self.spans[0].end < now - TIMELINE_SECONDS:
            self.spans.popleft()


class Timeline:
    """Of a log of any length. Its resolution coarsens as the log grows."""

    def __init__(self) -> None:
        self._bin_seconds = 1.0
        self._bins: dict[int, dict[Regime, float]] = {}
        self._end = 0.0

    def add(self, start: float, end: float, regime: Regime) -> None:
        """Times count from the start of the log."""
        self._end = max(self._end, end)
        while end > MOST_BINS * self._bin_seconds:
            self._coarsen()
        width = self._bin_seconds
        for place in range(max(int(start / width), 0), math.ceil(end / width)):
            self._enter(place, {regime: min(end, (place + 1) * width) - max(start, place * width)})

    def spans(self) -> tuple[Span, ...]:
        """Each bin's commonest label, with equal neighbours joined. Gaps in the log stay gaps."""
        joined: deque[Span] = deque()
        for place, seconds in sorted(self._bins.items()):
            regime = max(seconds, key=seconds.__getitem__)
            start = place * self._bin_seconds
            _extend(joined, start, min(start + self._bin_seconds, self._end), regime)
        return tuple(joined)

    def _enter(self, place: int, seconds: dict[Regime, float]) -> None:
        self._bins[place] = added(self._bins.get(place, {}), seconds)

    def _coarsen(self) -> None:
        fine, self._bins = self._bins, {}
        self._bin_seconds *= 2
        for place, seconds in fine.items():
            self._enter(place // 2, seconds)


def _extend(spans: deque[Span], start: float, end: float, regime: Regime) -> None:
    if spans and spans[-1].regime is regime and start - spans[-1].end < JOIN_SECONDS:
        start = spans.pop().start
    spans.append(Span(start, end, regime))
