"""How a GPU's decode differs from what it was before, as figures and in words."""

from typing import NamedTuple

from gpu_regime.core import slowdown
from gpu_regime.core.decode.records import BatchTotals
from gpu_regime.server.trend.keeper import (
    BLOCK_SECONDS,
    LEAST_BEFORE_SECONDS,
    decode_seconds,
    point_of,
    sums_of,
)
from gpu_regime.server.trend.records import DecodeSums, Trend, TrendPeriod, TrendPoint


class TrendChange(NamedTuple):
    before: TrendPeriod
    now: TrendPeriod
    finding: slowdown.Finding | None  # None while there is too little decode to judge
    is_settled: bool  # both sides have a full block of decode

    def text(self, *, estimated: bool) -> str:
        sides = (("Before", self.before), ("Now", self.now))
        revised = self.before.revision != self.now.revision
        return " ".join(
            when
            + f", on {period.revision or 'no known revision'}" * revised
            + f": {_figures(means(period), estimated)}."
            for when, period in sides
        )


def means(period: TrendPeriod) -> TrendPoint:
    return point_of(sums_of(period), period.end)


def change_of(trend: Trend | None) -> TrendChange | None:
    if trend is None or trend.before is None or trend.now is None:
        return None
    before, now = sums_of(trend.before), sums_of(trend.now)
    seconds = min(decode_seconds(before), decode_seconds(now))
    finding = None
    if seconds >= LEAST_BEFORE_SECONDS and before.tokens and now.tokens:
        finding = slowdown.against_baseline(_buckets(before), _buckets(now))
    return TrendChange(trend.before, trend.now, finding, seconds >= BLOCK_SECONDS)


def _buckets(sums: DecodeSums) -> dict[str, slowdown.Bucket]:
    buckets = {}
    for label, totals in sums.tokens.items():
        judged = sums.judged.get(label, BatchTotals())
        buckets[label] = slowdown.Bucket(totals, judged.seconds, judged.dram_seconds)
    return buckets


def _figures(point: TrendPoint, estimated: bool) -> str:
    parts = (
        point.dram_ratio is not None and f"dram% {'about ' * estimated}{point.dram_ratio:.0%}",
        point.token_seconds and f"{_figure(point.token_seconds * 1000)} ms a token",
        point.batch and f"batch {_figure(point.batch)}",
    )
    return ", ".join(each for each in parts if each) or "no figure"


def _figure(value: float) -> str:
    return f"{value:.1f}".removesuffix(".0") if value < 10 else f"{value:.0f}"
