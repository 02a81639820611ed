"""Which alerts a history would have set off, and the thresholds that may safely be lowered."""

import json
import math
from collections.abc import Iterable, Iterator

import numpy as np

from gpu_regime.core.ownership import SHARED
from gpu_regime.core.regime.records import Regime
from gpu_regime.fleet.arrays import Floats
from gpu_regime.fleet.curve.judge import SLOWER_RATIO
from gpu_regime.fleet.curve.records import Outcome
from gpu_regime.fleet.history.records import NO_OWNER, Sum, Timeline
from gpu_regime.fleet.report import wording
from gpu_regime.fleet.report.records import Alert, WorkloadRow
from gpu_regime.fleet.report.workload import WorkloadHistory

# The most urgent first.
_ORDER = ("GpuDecodeSlower", "GpuWorkloadSaturated", "GpuReplicaSlow", "GpuDecodeDramLow")
# The alert waits about this long, so less decode than this does not set it off.
_LEAST_DECODE_SECONDS = 600.0
# The extreme periods are left out, since a few points at the edge of a burst can make one.
_OUTLIER_SHARE = 0.05
# A suggested threshold is a round figure, at least this far under what the workload does.
_MARGIN_PERCENT = 3
_ROUND_PERCENT = 5


def would_have_fired(workloads: Iterable[tuple[WorkloadHistory, WorkloadRow]]) -> tuple[Alert, ...]:
    alerts = [
        Alert(name, row.cluster, row.namespace, row.workload, text, firing)
        for work, row in workloads
        for name, text, firing in _findings(work, row.end)
    ]
    return tuple(sorted(alerts, key=lambda each: (_ORDER.index(each.alert), not each.firing)))


def quiet_values(workloads: Iterable[WorkloadHistory]) -> str | None:
    """`workloads:` entries for those that are under the threshold, and have always been so."""
    percents: dict[tuple[str | None, str], int] = {}
    slowed = set()
    for work in workloads:
        # One config serves every cluster.
        name = work.key[1:]
        current = [each.timeline for each in work.revisions if work.is_current(each)]
        now = Timeline.joined(current)
        if _may_have_slowed(work, current):
            slowed.add(name)
        elif _low(now, work.threshold) and name[0] != NO_OWNER and name[1] != SHARED:
            percent = 100 * _quantile(*_judged(now), _OUTLIER_SHARE) - _MARGIN_PERCENT
            percent = max(math.floor(percent / _ROUND_PERCENT) * _ROUND_PERCENT, 0)
            percents[name] = min(percent, percents.get(name, percent))
    # Names are quoted, or YAML might read one as a number, a boolean or more YAML.
    lines = [
        "  - {"
        + (f"namespace: {json.dumps(namespace)}, " if namespace else "")
        + f"workload: {json.dumps(workload)}, threshold: {percent}%}}"
        for (namespace, workload), percent in percents.items()
        if (namespace, workload) not in slowed
    ]
    return "\n".join(["workloads:", *lines]) if lines else None


def _findings(work: WorkloadHistory, end: float) -> Iterator[tuple[str, str, bool]]:
    for _, assessment in work.assessments:
        for each in assessment.slowdowns:
            yield "GpuDecodeSlower", wording.slowdown(each), each in assessment.unfixed
        if saturation := assessment.saturation:
            yield "GpuWorkloadSaturated", saturation.reason, True
        for replica in assessment.slow_replicas:
            yield "GpuReplicaSlow", wording.slow_replica(replica), True
    if _low(work.timeline, threshold := work.threshold):
        ratios, seconds = _judged(work.timeline)
        low = seconds * (ratios < threshold)
        text = (
            f"Decode dram% was under {threshold:.0%} for {low.sum() / seconds.sum():.0%} of its "
            f"decode time, at {ratios @ low / low.sum():.0%} on average."
        )
        remains = work.last_seen > end - _LEAST_DECODE_SECONDS
        yield "GpuDecodeDramLow", text, bool(low[-1] and remains)


def _judged(timeline: Timeline) -> tuple[Floats, Floats]:
    """Each period's dram% and its seconds. Like the alert, it leaves out compute-bound decode."""
    seconds = timeline[Sum.JUDGED_SECONDS]
    arithmetic = timeline[Regime.COMPUTE] + timeline[Regime.BALANCED]
    kept = (seconds > 0) & (arithmetic <= (timeline.seconds - timeline[Regime.IDLE]) / 2)
    return timeline[Sum.DRAM_SECONDS][kept] / seconds[kept], seconds[kept]


def _low(timeline: Timeline, threshold: float) -> bool:
    ratios, seconds = _judged(timeline)
    # Two whole periods are no outlier, however long the range.
    outliers = min(_OUTLIER_SHARE * seconds.sum(), 2 * seconds.max(initial=0))
    return bool(seconds[ratios < threshold].sum() >= max(_LEAST_DECODE_SECONDS, outliers))


def _may_have_slowed(work: WorkloadHistory, current: list[Timeline]) -> bool:
    """By the curve, or by a dram% under its own earlier level, which needs no baseline."""
    for _, assessment in work.assessments:
        outcomes = [x.against_others.outcome for x in assessment.revisions]
        if assessment.unfixed or assessment.slow_replicas or Outcome.SLOWER in outcomes:
            return True
    levels = [_judged(each.timeline) for each in work.revisions]
    best = max((_quantile(*x, 1 - _OUTLIER_SHARE) for x in levels if len(x[0])), default=0)
    latest = [ratios[-1] for ratios, _ in map(_judged, current) if len(ratios)]
    return any(SLOWER_RATIO * each < best for each in latest)


def _quantile(values: Floats, weights: Floats, share: float) -> float:
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf"))
