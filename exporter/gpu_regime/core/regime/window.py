"""The mean of recent evidence, never mixing samples that measured different things."""

from collections import defaultdict, deque
from functools import lru_cache
from itertools import compress
from operator import add, is_not
from typing import Any, TypeAlias

from msgspec.structs import astuple

from gpu_regime.core.regime.records import EVIDENCE_FIGURES, EVIDENCE_FLAGS, Evidence, Source

# Counters are judged as soon as they cover a third of the work that NVML alone covers the rest of.
_PREFERENCE = {Source.GPM: 2.1, Source.DCGM: 2.0, Source.NVML: 1.0}
# Samples in which work began or ended are judged only when there is hardly anything else.
_EDGE_PREFERENCE = 0.1
# Samples that come very close together share a row, so that a mean costs the same at any pace.
_MOST_ROWS = 20
_NONES = (None,) * len(EVIDENCE_FIGURES)

# The source, whether they are edges, whether it has every pipe, and which figures it has.
_Kind: TypeAlias = tuple[Source, bool, bool, tuple[bool, ...]]
# When the sample ended, its length, its weight, then each figure that it has times the weight.
_Row: TypeAlias = list[float]


class Window:
    def __init__(self) -> None:
        self._rows: dict[_Kind, deque[_Row]] = defaultdict(deque)
        self._span_seconds = 0.0
        # The rows that the latest sample went to, and the row that it was added to, if any.
        self._latest: tuple[deque[_Row], _Row | None] = (deque(), None)

    def add(
        self, evidence: Evidence, end: float, seconds: float, weight: float, *, edge: bool = False
    ) -> None:
        figures: tuple[Any, ...] = astuple(evidence)[1:]
        present = tuple(map(is_not, figures, _NONES))
        rows = self._rows[evidence.source, edge, evidence.all_pipes_measured, present]
        row = [end, seconds, weight, *[each * weight for each in compress(figures, present)]]
        short = rows.pop() if rows and rows[-1][1] < self._span_seconds / _MOST_ROWS else None
        self._latest = (rows, short)
        rows.append([end, *map(add, short[1:], row[1:])] if short else row)

    def retract(self) -> None:
        """Take back the sample added last, so that a corrected one can be added."""
        (rows, short), self._latest = self._latest, (deque(), None)
        if rows:
            rows.pop()
            rows.extend([short] if short else [])

    def mean(self, now: float, span_seconds: float) -> tuple[Evidence, float]:
        """Forget what is older than the span; give the best mean of the rest, and its seconds.

        At least one sample must be left.
        """
        self._span_seconds = span_seconds
        best: tuple[_Kind, list[float]] | None = None
        best_score = covered = 0.0
        for kind, rows in tuple(self._rows.items()):
            while rows and rows[0][0] <= now - span_seconds:
                rows.popleft()
            if not rows:
                del self._rows[kind]
                continue
            # Summed afresh, since running totals would drift over months.
            sums: list[float] = [*map(sum, zip(*rows, strict=True))]
            covered += sums[1]
            score = sums[1] * _PREFERENCE[kind[0]] * (_EDGE_PREFERENCE if kind[1] else 1)
            if score >= best_score:
                best, best_score = (kind, sums), score
        assert best is not None
        (source, _, _, present), (_, seconds, weight, *sums) = best
        means: dict[str, Any] = {
            name: each / weight for name, each in zip(_names(present), sums, strict=True)
        }
        for name in EVIDENCE_FLAGS:
            means[name] = means[name] > 1 / 2
        means["fill_ratio"] = weight / seconds
        return Evidence(source, **means), covered


@lru_cache
def _names(present: tuple[bool, ...]) -> tuple[str, ...]:
    return tuple(compress(EVIDENCE_FIGURES, present))
