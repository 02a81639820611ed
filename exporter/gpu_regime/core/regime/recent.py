"""What a GPU's labels add up to: seconds by regime, and the last minutes as a timeline."""

from collections import deque

from gpu_regime.core.regime.records import Regime
from gpu_regime.core.snapshot import Span

TIMELINE_SECONDS = 600.0
# Ticks follow on from each other to within rounding; a longer gap was not watched.
_JOIN_SECONDS = 1e-3


class RegimeHistory:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(Regime, 0.0)
        self._ended: deque[Span] = deque()
        # The span that goes on.
        self._regime: Regime | None = None
        self._start = self._end = 0.0

    def add(self, regime: Regime, seconds: float, now: float) -> None:
        self.seconds[regime] += seconds
        if regime is not self._regime or now - seconds - self._end >= _JOIN_SECONDS:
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
