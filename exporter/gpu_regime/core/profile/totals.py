"""Reads a profile: its sums by owner, GPU or period, and what follows from sums."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from gpu_regime.core.decode.records import BatchTotals, TokenTotals
from gpu_regime.core.profile.records import Label, LabelSums, Part, Profile, Sums
from gpu_regime.core.regime.records import EVIDENCE_FLAGS, Evidence, LatencyCause, Regime, Verdict
from gpu_regime.core.regime.rule import decide, gap_ratio
from gpu_regime.core.regime.verdict import explain
from gpu_regime.core.sums import added, ratio, scaled, total

_Key = TypeVar("_Key", bound=Hashable)

# A GPU was idle when its work is under both of these: loading a model is not a workload.
LEAST_WORK_SHARE = 0.20
LEAST_WORK_SECONDS = 30.0
# A fault that holds the clocks down comes before other advice once it lasts this share of the work.
HELD_BACK_SHARE = 0.25


def grouped(profile: Profile, by: Callable[[Part], _Key]) -> dict[_Key, Sums]:
    """In whole GPUs: an hour of a 3g instance of an H100 is 3/7 of a GPU-hour."""
    groups: dict[_Key, Sums] = {}
    for part, sums in profile.items():
        key, share = by(part), part.gpu_share
        # An instance's engine is its own, so tokens are not shared out.
        whole = replace(sums, labels=scaled(sums.labels, share), device=scaled(sums.device, share))
        groups[key] = added(groups[key], whole) if key in groups else whole
    return groups


def seconds_by(sums: Sums, by: Callable[[Label], _Key]) -> dict[_Key, float]:
    seconds: dict[_Key, float] = {}
    for label, each in sums.labels.items():
        seconds[by(label)] = seconds.get(by(label), 0.0) + each.seconds
    return seconds


def regime_seconds(sums: Sums) -> dict[Regime, float]:
    return dict.fromkeys(Regime, 0.0) | seconds_by(sums, lambda label: label.regime)


def gap_ratio_of(label: Label, evidence: Evidence) -> float:
    """The time in which no kernel ran, in recurring waits or in gaps that the label rests on."""
    if label.regime is Regime.IDLE:
        return 0.0
    if label.cause is LatencyCause.GAPS and evidence.busy_ratio is not None:
        return 1 - evidence.busy_ratio
    gaps = gap_ratio(evidence) if label.below_roof else None
    return max(evidence.waiting_ratio or 0.0, gaps or 0.0)


def gap_seconds(sums: Sums) -> float:
    judged = ((label, each) for label, each in sums.labels.items() if label.source and each.known)
    return sum(gap_ratio_of(x, _mean(x, [each])) * each.seconds for x, each in judged)


def decode_totals(sums: Sums) -> BatchTotals:
    return total(sums.decode.values(), BatchTotals())


def decode_dram_ratio(sums: Sums) -> float | None:
    judged = decode_totals(sums)
    return ratio(judged.dram_seconds, judged.seconds)


def token_totals(sums: Sums) -> TokenTotals:
    return total(sums.tokens.values(), TokenTotals())


def token_seconds(totals: TokenTotals) -> float | None:
    """The time that one request waits for each token."""
    return ratio(totals.request_seconds or None, totals.tokens)


def step_seconds(totals: TokenTotals) -> float | None:
    return ratio(totals.request_seconds or None, totals.request_steps)


def main_regime(sums: Sums) -> Regime:
    """The commonest label that is not idle, unless there was hardly anything but idleness."""
    others = regime_seconds(sums)
    idle, work = others.pop(Regime.IDLE), sum(others.values())
    if work < LEAST_WORK_SECONDS and work < LEAST_WORK_SHARE * (work + idle):
        return Regime.IDLE
    return max(others, key=others.__getitem__) if work else Regime.UNKNOWN


def verdict_of(sums: Sums) -> Verdict:
    """The verdict on the mean figures of the time spent in the main regime."""
    regime = main_regime(sums)
    own = {k: v for k, v in sums.labels.items() if k.regime is regime and k.source is not None}
    if not own:
        return explain(Regime.UNKNOWN, None)
    commonest = max(own, key=lambda label: own[label].seconds)
    # An estimate and a measurement do not mix.
    mean = _mean(commonest, (v for k, v in own.items() if k.source is commonest.source))
    # Windows that got one label on different grounds can have a mean that gets another.
    if regime is not Regime.IDLE and decide(mean, regime) is not regime:
        mean = _mean(commonest, [own[commonest]])
    seconds = regime_seconds(sums)
    dominant = regime is Regime.IDLE or seconds[regime] > work_seconds(sums) / 2
    sure_seconds = sum(each.seconds for label, each in own.items() if label.high_confidence)
    return explain(regime, mean, settled=dominant and sure_seconds > seconds[regime] / 2)


def was_held_back(sums: Sums) -> bool:
    return sums.device.held_back_seconds > HELD_BACK_SHARE * work_seconds(sums)


def work_seconds(sums: Sums) -> float:
    return sum(v.seconds for k, v in sums.labels.items() if k.regime is not Regime.IDLE)


def _mean(label: Label, alike: Iterable[LabelSums]) -> Evidence:
    sums = total(alike, LabelSums())
    means = {name: sums.figures[name] / known for name, known in sums.known.items() if known}
    fields: dict[str, Any] = {
        name: mean > 1 / 2 if name in EVIDENCE_FLAGS else mean for name, mean in means.items()
    }
    # Time with no recurring waits has no such figure, and counts as time without waiting.
    if "waiting_ratio" in fields:
        fields["waiting_ratio"] = sums.figures["waiting_ratio"] / sums.seconds
    assert label.source is not None
    return Evidence(label.source, **fields)
