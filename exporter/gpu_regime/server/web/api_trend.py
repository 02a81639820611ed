"""The `trend` of a GPU in the /api/v1/gpus document."""

from collections.abc import Iterable

from gpu_regime.core.regime.records import Source
from gpu_regime.core.slowdown import MEANINGS
from gpu_regime.core.snapshot import GpuStatus
from gpu_regime.server.trend.change import TrendChange, change_of, means
from gpu_regime.server.trend.records import Trend, TrendPeriod


def trend(gpu: GpuStatus, kept: Trend | None) -> dict[str, object] | None:
    if kept is None:
        return None
    points, change = kept.points, change_of(kept)
    estimated = gpu.verdict is not None and gpu.verdict.source is Source.NVML
    # Columns of rounded figures, since the page asks for all of them every second.
    return {
        "time": _rounded((each.time for each in points), 1),
        "dram_active_ratio": _rounded((each.dram_ratio for each in points), 3),
        "token_seconds": _rounded((each.token_seconds for each in points), 5),
        "batch_size": _rounded((each.batch for each in points), 1),
        "change": change and _change(change, estimated),
    }


def _rounded(values: Iterable[float | None], digits: int) -> list[float | None]:
    return [None if each is None else round(each, digits) for each in values]


def _change(change: TrendChange, estimated: bool) -> dict[str, object]:
    finding = change.finding
    return {
        "since": change.now.start,
        "text": change.text(estimated=estimated),
        "finding": finding and finding.row,
        "meaning": finding and MEANINGS[finding.row],
        "before": _period(change.before),
        "now": _period(change.now),
    }


def _period(period: TrendPeriod) -> dict[str, object]:
    point = means(period)
    return {
        "revision": period.revision,
        "dram_active_ratio": point.dram_ratio,
        "token_seconds": point.token_seconds,
        "batch_size": point.batch,
    }
