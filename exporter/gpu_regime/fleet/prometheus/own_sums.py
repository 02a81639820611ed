"""From the exporter's own metrics, added up, back to the sums of a profile."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

from gpu_regime.core.decode.records import BatchTotals, TokenTotals
from gpu_regime.core.gpus import DeviceTotals
from gpu_regime.core.profile.records import Label, LabelSums, Sums
from gpu_regime.core.regime.records import LatencyCause, Regime, Source

Entry: TypeAlias = tuple[str, ...]  # a metric's name after gpu_regime_, then its labels' values

_JUDGED = {
    "decode_seconds_total": "seconds",
    "decode_dram_active_seconds_total": "dram_seconds",
    "decode_steps_total": "steps",
}
_TOKENS = {f"engine_decode_{name}_total": name for name in TokenTotals.__struct_fields__}
DECODE_COUNTERS = frozenset((*_JUDGED, *_TOKENS))
_CAUSES = {f"latency_{cause}": cause for cause in LatencyCause}
_SOURCES = {str(source): source for source in Source}


def sums_from(entries: Mapping[Entry, float]) -> Sums:
    """Counters give their increase, and info metrics their number of samples."""
    advice, evidence = _of(entries, "advice_info"), _of(entries, "evidence_info")
    seconds = {regime: entries.get(("state_seconds_total", regime), 0.0) for regime in Regime}
    known = entries.get(("no_kernel_known",))
    busy = 1 - entries["no_kernel",] / known if known else None
    labels = {}
    for regime, whole in seconds.items():
        for cause, below_roof, kind_share in _kinds(regime, advice) if whole else ():
            for (source, confidence), share in _shares(evidence) or {("", ""): 1.0}.items():
                label = Label(regime, cause, below_roof, _SOURCES.get(source), confidence == "high")
                time = whole * kind_share * share
                labels[label] = LabelSums(time)
                if cause is LatencyCause.GAPS and busy is not None:
                    labels[label] = LabelSums(
                        time, {"busy_ratio": busy * time}, {"busy_ratio": time}
                    )
    throttled = dict(_shares(advice)).get(("throttled",), 0.0)
    work = sum(seconds.values()) - seconds[Regime.IDLE]
    return Sums(
        labels,
        DeviceTotals(entries.get(("joules",)), held_back_seconds=throttled * work),
        {batch: BatchTotals(**each) for batch, each in _by_batch(entries, _JUDGED).items()},
        {batch: TokenTotals(**each) for batch, each in _by_batch(entries, _TOKENS).items()},
        entries.get(("engine_generated_tokens_total",)),
    )


def _of(entries: Mapping[Entry, float], metric: str) -> dict[Entry, float]:
    return {entry[1:]: value for entry, value in entries.items() if entry[0] == metric}


def _shares(counts: Mapping[Entry, float]) -> list[tuple[Entry, float]]:
    whole = sum(counts.values())
    return [(entry, count / whole) for entry, count in counts.items()]


def _kinds(
    regime: Regime, advice: Mapping[Entry, float]
) -> Iterator[tuple[LatencyCause | None, bool, float]]:
    """No counter has the cause, so a regime's time is divided as its advice was."""
    own = {entry: count for entry, count in advice.items() if entry[0].startswith(regime)}
    kinds: dict[tuple[LatencyCause | None, bool], float] = {}
    for (name,), share in _shares(own) or [(("",), 1.0)]:
        kind = (_CAUSES.get(name), name.endswith("below_roof"))
        kinds[kind] = kinds.get(kind, 0.0) + share
    return ((*kind, share) for kind, share in kinds.items())


def _by_batch(
    entries: Mapping[Entry, float], fields: Mapping[str, str]
) -> dict[str, dict[str, float]]:
    batches: dict[str, dict[str, float]] = {}
    for metric, field in fields.items():
        for (batch,), value in _of(entries, metric).items():
            batches.setdefault(batch, {})[field] = value
    return batches
