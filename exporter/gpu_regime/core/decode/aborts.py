"""Sees through gauges that stay up after every client has aborted, as some releases of vLLM's do.

Such gauges look like a stall. But an idle engine stopped because its clients left, so their
connections closed at that moment. The clients of a hung engine leave later, as they time out.
"""

from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from gpu_regime.core.engines import EngineSample, RankReading

# The connections must close within this many scrapes of the one that shows the last token.
_SCRAPES_TO_CLOSE = 2


class _Counts(NamedTuple):
    tokens: float
    aborted: float  # connections that closed, less requests that finished


class AbortWatch:
    def __init__(self) -> None:
        self._recent: deque[_Counts] = deque(maxlen=_SCRAPES_TO_CLOSE + 2)
        self._abandoned: tuple[tuple[RankReading, ...], float] | None = None

    def true_ranks(self, sample: EngineSample) -> tuple[RankReading, ...]:
        """With nothing in flight for as long as the page stays as the last client left it."""
        ranks, closed = sample.ranks, sample.closed_requests_total
        if closed is None:
            return ranks
        tokens = sum(each.generated_tokens_total or 0.0 for each in ranks)
        now = _Counts(tokens, closed - sum(each.finished_total or 0.0 for each in ranks))
        self._recent.append(now)
        if self._abandoned != (ranks, closed):
            shown = sum(each.in_flight for each in ranks)
            self._abandoned = (ranks, closed) if 0 < shown <= self._aborted_lately(now) else None
        if self._abandoned is None:
            return ranks
        return tuple(replace(each, running=0.0, waiting=0.0, kv_usage_ratio=0.0) for each in ranks)

    def _aborted_lately(self, now: _Counts) -> float:
        """Since the scrape before the last token, if the tokens have just stopped."""
        working = [each for each in self._recent if each.tokens < now.tokens]
        has_stopped = len(working) < len(self._recent) - 1
        return now.aborted - working[-1].aborted if working and has_stopped else 0.0
