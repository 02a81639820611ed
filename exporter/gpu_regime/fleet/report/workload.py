"""One workload's part of a history, and its row in the report."""

import math
from functools import cached_property

from gpu_regime.core.profile import totals as read
from gpu_regime.core.profile.records import LabelSums, Profile, Sums
from gpu_regime.core.regime.records import Confidence, Regime, Verdict
from gpu_regime.core.sums import total
from gpu_regime.fleet.report.prices import Prices
from gpu_regime.fleet.report.records import History, Period, RevisionRow, WorkloadKey, WorkloadRow

HOUR_SECONDS = 3600
_KWH_JOULES = 3.6e6
# Times 1 / sqrt(points): the 95% margin of a share at its worst, which is at one half.
_MARGIN = 0.98


class WorkloadHistory:
    def __init__(self, key: WorkloadKey, profile: Profile) -> None:
        self.key = key
        self.profile = profile
        self.by_gpu_model = read.grouped(profile, lambda part: part.key.gpu_model)
        self.sums = total(self.by_gpu_model.values(), Sums())
        self.seconds = read.regime_seconds(self.sums)
        self.gpu_seconds = sum(self.seconds.values())

    @cached_property
    def revisions(self) -> dict[str | None, "WorkloadHistory"]:
        """The oldest first."""
        profiles: dict[str | None, Profile] = {}
        for part, sums in self.profile.parts.items():
            profiles.setdefault(part.key.revision, Profile()).parts[part] = sums
        if len(profiles) == 1:
            return dict.fromkeys(profiles, self)
        found = {name: WorkloadHistory(self.key, each) for name, each in profiles.items()}
        return dict(sorted(found.items(), key=lambda item: item[1].seen))

    @cached_property
    def by_period(self) -> dict[float, Sums]:
        return dict(sorted(read.grouped(self.profile, lambda part: part.period or 0.0).items()))

    @cached_property
    def engine(self) -> str | None:
        """The kind of engine that it runs, if one was scraped."""
        return next(filter(None, (part.key.engine for part in reversed(self.profile.parts))), None)

    @property
    def seen(self) -> tuple[float, float]:
        """The starts of its first and last periods."""
        return min(self.by_period), max(self.by_period)

    @cached_property
    def verdict(self) -> Verdict:
        """Over hours, a little work does not make up for mostly holding the GPUs idle."""
        sums, idle = self.sums, self.seconds[Regime.IDLE]
        if idle > max((1 - read.LEAST_WORK_SHARE) * self.gpu_seconds, HOUR_SECONDS):
            sums = Sums({k: v for k, v in sums.labels.items() if k.regime is Regime.IDLE})
        if all(has_figures(each) for label, each in sums.labels.items() if label.source):
            return read.verdict_of(sums)
        return _from_labels_alone(sums)


def has_figures(sums: LabelSums) -> bool:
    """The exporter's counters hold its verdicts, and of the figures behind them only busy time."""
    return bool(sums.known.keys() - {"busy_ratio"})


def hours_of(sums: Sums) -> dict[Regime, float]:
    return {regime: each / HOUR_SECONDS for regime, each in read.regime_seconds(sums).items()}


def reclaimable_hours(sums: Sums) -> float:
    return (read.regime_seconds(sums)[Regime.IDLE] + read.gap_seconds(sums)) / HOUR_SECONDS


def energy_kwh(sums: Sums) -> float | None:
    return None if sums.device.joules is None else sums.device.joules / _KWH_JOULES


def row_of(
    work: WorkloadHistory, history: History, prices: Prices, first_step: str | None
) -> WorkloadRow:
    key, sums, verdict, by_model = work.key, work.sums, work.verdict, work.by_gpu_model
    gpu_hours = work.gpu_seconds / HOUR_SECONDS
    causes = read.seconds_by(sums, lambda label: label.cause)
    points = history.points.get(key) if history.step_seconds else None
    return WorkloadRow(
        cluster=key.cluster if len(history.profiles) > 1 else None,
        namespace=key.namespace,
        workload=key.workload,
        gpu_hours=gpu_hours,
        regime=verdict.regime,
        cause=verdict.cause,
        confidence=verdict.confidence,
        hours=hours_of(sums),
        latency_hours={cause: each / HOUR_SECONDS for cause, each in causes.items() if cause},
        gap_gpu_hours=read.gap_seconds(sums) / HOUR_SECONDS,
        reclaimable_gpu_hours=reclaimable_hours(sums),
        cost=prices.cost({model: sum(hours_of(each).values()) for model, each in by_model.items()}),
        reclaimable_cost=prices.cost({k: reclaimable_hours(v) for k, v in by_model.items()}),
        decode_dram_active_ratio=read.decode_dram_ratio(sums),
        token_seconds=read.token_seconds(read.token_totals(sums)),
        tokens_per_gpu_hour=_tokens_per_gpu_hour(work),
        energy_kwh=energy_kwh(sums),
        sampling_error_ratio=_MARGIN / math.sqrt(points) if points else None,
        first_step=first_step,
        gpu_models=tuple(sorted(filter(None, by_model))),
        models=tuple(sorted(filter(None, {part.key.model for part in work.profile.parts}))),
        revisions=tuple(_revision(name, each, history) for name, each in work.revisions.items()),
        periods=tuple(_period(start, each) for start, each in work.by_period.items()),
    )


def _tokens_per_gpu_hour(work: WorkloadHistory) -> float | None:
    """Over the periods in which an engine was scraped, and all of the workload's GPUs."""
    scraped = [each for each in work.by_period.values() if each.generated_tokens is not None]
    hours = sum(sum(hours_of(each).values()) for each in scraped)
    return sum(each.generated_tokens or 0.0 for each in scraped) / hours if hours else None


def _revision(name: str | None, work: WorkloadHistory, history: History) -> RevisionRow:
    tokens, (first, last) = read.token_totals(work.sums), work.seen
    waited = tokens.request_seconds
    return RevisionRow(
        name,
        max(first, history.start),
        min(last + history.period_seconds, history.end),
        work.gpu_seconds / HOUR_SECONDS,
        read.decode_dram_ratio(work.sums),
        read.token_seconds(tokens),
        waited / tokens.seconds if waited and tokens.seconds else None,
    )


def _period(start: float, sums: Sums) -> Period:
    return Period(
        start,
        {regime: each for regime, each in hours_of(sums).items() if each},
        decode_dram_active_ratio=read.decode_dram_ratio(sums),
        token_seconds=read.token_seconds(read.token_totals(sums)),
    )


def _from_labels_alone(sums: Sums) -> Verdict:
    regime = read.main_regime(sums)
    own = Sums({label: each for label, each in sums.labels.items() if label.regime is regime})
    kinds = read.seconds_by(own, lambda label: (label.cause, label.below_roof))
    cause, below_roof = max(kinds, key=kinds.__getitem__, default=(None, False))
    sure = read.seconds_by(own, lambda label: label.high_confidence)
    confidence = Confidence.HIGH if sure.get(True, 0) > sure.get(False, 0) else Confidence.LOW
    return Verdict(regime, confidence, "", cause=cause, below_roof=below_roof)
