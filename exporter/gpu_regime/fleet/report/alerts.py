"""Which decode alerts a history would have set off, and the settings that would quiet them."""

import json
import math
import re
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from gpu_regime.core import slowdown
from gpu_regime.core.decode.records import BatchTotals
from gpu_regime.core.ownership import SHARED
from gpu_regime.core.profile import totals as read
from gpu_regime.core.profile.records import Sums
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.settings import DecodeSettings
from gpu_regime.fleet.report.records import WorkloadKey
from gpu_regime.fleet.report.unowned import NO_OWNER
from gpu_regime.fleet.report.workload import WorkloadHistory

THRESHOLD_RATIO = float(DecodeSettings().threshold)
# The alerts wait about this long, so less decode than this sets off neither.
_LEAST_DECODE_SECONDS = 600.0
# The lowest periods are left out, since a few points at the edge of a burst can make one.
_OUTLIER_SHARE = 0.05
# A suggested threshold is a round figure, at least this far under what the workload does.
_MARGIN_PERCENT = 3
_ROUND_PERCENT = 5
# Any other name is quoted, or YAML might read it as a number, a boolean or more YAML.
_PLAIN_NAME = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z][a-z0-9.-]*")


class Slower(NamedTuple):
    before: str | None
    after: str | None
    finding: slowdown.Finding
    is_current: bool

    @property
    def text(self) -> str:
        return (
            f"Revision {self.after} takes {self.finding.ratio:.1f}x as long per token as "
            f"{self.before} ({slowdown.MEANINGS[self.finding.row]})."
        )


class Low(NamedTuple):
    dram_ratio: float  # in the periods that were under the threshold
    share: float  # of its decode time

    @property
    def text(self) -> str:
        return (
            f"Decode dram% was under {THRESHOLD_RATIO:.0%} for {self.share:.0%} of its decode "
            f"time, at {self.dram_ratio:.0%} on average."
        )


def slower_revisions(work: WorkloadHistory) -> list[Slower]:
    """Each revision against the one before it, on the same GPU model."""
    revisions = [(name, each) for name, each in work.revisions.items() if _decoded(each.sums)]
    found = []
    for (old, before), (new, after) in pairwise(revisions):
        findings = [
            slowdown.against_baseline(_buckets(before.by_gpu_model[model]), _buckets(sums))
            for model, sums in after.by_gpu_model.items()
            if _decoded(sums) and _decoded(before.by_gpu_model.get(model, Sums()))
        ]
        if slower := [each for each in findings if each.slower]:
            is_current = after.seen[1] == work.seen[1]
            found.append(Slower(old, new, max(slower, key=lambda f: f.ratio or 0), is_current))
    return found


def low_dram(work: WorkloadHistory) -> Low | None:
    periods = _judged_periods(work)
    low = [each for each in periods if each.dram_seconds < THRESHOLD_RATIO * each.seconds]
    seconds, whole = (sum(each.seconds for each in some) for some in (low, periods))
    if seconds < max(_LEAST_DECODE_SECONDS, _OUTLIER_SHARE * whole):
        return None
    return Low(sum(each.dram_seconds for each in low) / seconds, seconds / whole)


def quiet_values(workloads: Iterable[tuple[WorkloadHistory, list[Slower]]]) -> str | None:
    """`workloads:` entries for the revisions that ran last."""
    entries: dict[tuple[str | None, str], tuple[int, bool]] = {}
    for work, slower in workloads:
        current = [each for each in work.revisions.values() if each.seen[1] == work.seen[1]]
        percents = [_quiet_percent(each) for each in current if low_dram(each)]
        if percents and _can_be_named(work.key):
            entry = (min(percents), any(each.is_current for each in slower))
            # One config serves every cluster.
            name = (work.key.namespace, work.key.workload)
            entries[name] = min(entry, entries.get(name, entry))
    lines = [
        "  - {"
        + (f"namespace: {_quoted(namespace)}, " if namespace else "")
        + f"workload: {_quoted(workload)}, threshold: {percent}%}}"
        + "  # accepts the slowdown" * is_slower
        for (namespace, workload), (percent, is_slower) in entries.items()
    ]
    return "\n".join(["workloads:", *lines]) if lines else None


def _decoded(sums: Sums) -> bool:
    return read.token_totals(sums).seconds >= _LEAST_DECODE_SECONDS


def _buckets(sums: Sums) -> dict[str, slowdown.Bucket]:
    buckets = {}
    for batch, tokens in sums.tokens.items():
        judged = sums.decode.get(batch, BatchTotals())
        buckets[batch] = slowdown.Bucket(tokens, judged.seconds, judged.dram_seconds)
    return buckets


def _judged_periods(work: WorkloadHistory) -> list[BatchTotals]:
    """Like the alert, it leaves out decode whose batch is large enough to be compute-bound."""
    periods = (
        read.decode_totals(sums)
        for sums in work.by_period.values()
        if read.main_regime(sums) not in (Regime.COMPUTE, Regime.BALANCED)
    )
    return [each for each in periods if each.seconds]


def _quiet_percent(work: WorkloadHistory) -> int:
    periods = sorted(_judged_periods(work), key=lambda each: each.dram_seconds / each.seconds)
    outliers = _OUTLIER_SHARE * sum(each.seconds for each in periods)
    for lowest in periods:
        outliers -= lowest.seconds
        if outliers < 0:
            break
    percent = 100 * lowest.dram_seconds / lowest.seconds - _MARGIN_PERCENT
    return max(math.floor(percent / _ROUND_PERCENT) * _ROUND_PERCENT, 0)


def _can_be_named(key: WorkloadKey) -> bool:
    return key.namespace != NO_OWNER and key.workload != SHARED


def _quoted(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else json.dumps(name)
