"""A GPU's labels over time: exactly for the last minutes, and more coarsely for a whole log."""

import math
from collections import defaultdict, deque

from gpu_regime.core.regime.records import Regime
from gpu_regime.core.snapshot import Span

MOST_BINS = 512

TIMELINE_SECONDS = 600.0
# Ticks follow on from each other to within rounding; a longer gap was not watched.
JOIN_SECONDS = 1e-3


class RegimeHistory:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(Regime, 0.0)
        self._ended: deque[Span] = deque()
        # The span that goes on.
        self._regime: Regime | None = None
        self._start = self._end = 0.0

    def add(self, regime: Regime, seconds: float, now: float) -> None:
        self.seconds[regime] += seconds
        if regime is not self._regime or now - seconds - self._end >= JOIN_SECONDS:
            if self._regime is not None:
                self._ended.append(Span(self._start, self._end, self._regime))
            self._regime, self._start = regime, now - seconds
        self._end = now
        while self._ended and self._ended[0].end < now - TIMELINE_SECONDS:
            self._ended.popleft()

    def timeline(self) -> tuple[Span, ...]:
        if self._regime is None:
            return ()
        return (*self._ended, Span(self._start, self._end, self._regime))


class Timeline:
    """Of a log of any length. Its resolution coarsens as the log grows."""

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
