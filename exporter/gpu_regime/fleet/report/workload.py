"""One workload's part of a history, and what the curve says about it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gpu_regime.core.profile import totals as read
from gpu_regime.core.profile.records import Sums
from gpu_regime.core.regime.records import Confidence, Regime, Verdict
from gpu_regime.core.time_units import HOUR
from gpu_regime.fleet.curve.load import Replica, WorkloadKey
from gpu_regime.fleet.curve.records import Assessment, Ending, Slowdown
from gpu_regime.fleet.history.arrays import grouped
from gpu_regime.fleet.history.records import EARLIEST_DATE, Account, Timeline, WorkloadId

# The pods of a workload that is removed do not all go at once.
_SAME_TIME_SECONDS = 90


def on_one_axis(accounts: Sequence[Account]) -> Sequence[Account]:
    """Logs with no dates cannot share a timeline with those that have them."""
    return [each for each in accounts if each.first_seen >= EARLIEST_DATE] or accounts


class WorkloadHistory:
    def __init__(self, key: WorkloadId, accounts: Sequence[Account]) -> None:
        self.key = key
        self.accounts = accounts
        whole = Account.joined(accounts)
        self.sums, self.timeline = whole.sums, whole.timeline
        self.gpu_seconds = float(self.timeline.seconds.sum())
        self.replicas: list[Replica] = []
        self.assessments: list[tuple[WorkloadKey, Assessment]] = []  # the busiest first

    @cached_property
    def by_gpu_model(self) -> dict[str | None, Timeline]:
        groups = grouped((x for x in self.accounts if x.labels), lambda x: x.holder.key.gpu_model)
        return {model: Timeline.joined(x.timeline for x in some) for model, some in groups.items()}

    @cached_property
    def revisions(self) -> dict[str | None, Account]:
        """The oldest first, and the current ones last."""
        groups = grouped(self.accounts, lambda each: each.holder.key.revision)
        found = sorted(
            map(Account.joined, groups.values()), key=lambda x: (self.is_current(x), x.first_seen)
        )
        return {each.holder.key.revision: each for each in found}

    def is_current(self, revision: Account) -> bool:
        return revision.last_seen > max(x.last_seen for x in self.accounts) - _SAME_TIME_SECONDS

    @cached_property
    def engine(self) -> str | None:
        """The kind of engine that it runs, if one was scraped."""
        kinds = [x.engine for x in self.replicas] + [x.holder.key.engine for x in self.accounts]
        return next(filter(None, kinds), None)

    @cached_property
    def verdict(self) -> Verdict:
        """Over hours, a little work does not make up for mostly holding the GPUs idle."""
        sums, idle = self.sums, self.timeline.total(Regime.IDLE)
        if idle > max((1 - read.LEAST_WORK_SHARE) * self.gpu_seconds, HOUR):
            sums = Sums({k: v for k, v in sums.labels.items() if k.regime is Regime.IDLE})
        # The exporter's counters hold its verdicts, and not the figures behind them.
        if all(x.known or label.regime is Regime.UNKNOWN for label, x in sums.labels.items()):
            return read.verdict_of(sums)
        return _from_labels_alone(sums)

    @cached_property
    def live_slowdowns(self) -> list[Slowdown]:
        """With those whose page has run out after a day, while the slower revision still serves."""
        return [
            slowdown
            for _, assessment in self.assessments
            for slowdown in assessment.slowdowns
            if slowdown.ending in (None, Ending.EXPIRED)
            and slowdown.revision in (each.revision for each in assessment.revisions)
        ]

    @cached_property
    def spare_seconds(self) -> dict[str | None, float]:
        """By GPU model, where the curve knows. What is idle in an hour is not spare as well."""
        needs: dict[str | None, list[tuple[float, float]]] = {}
        for key, assessment in self.assessments:
            if assessment.capacity and assessment.capacity.spare_gpu_hours is not None:
                only = next(iter(self.by_gpu_model)) if len(self.by_gpu_model) == 1 else None
                needs.setdefault(only or key.gpu_model, []).extend(
                    (hour.start, (hour.spare_gpu_hours or 0.0) * HOUR)
                    for hour in assessment.capacity.by_hour
                )
        spare = {}
        for model in needs.keys() & self.by_gpu_model.keys():
            held = Timeline.joined([self.by_gpu_model[model]], HOUR)
            unneeded = held.by_period(*np.array(needs[model]).reshape(-1, 2).T)
            left = np.minimum(unneeded, held.seconds) - held.reclaimable_seconds
            spare[model] = float(np.maximum(left, 0).sum())
        return spare


def _from_labels_alone(sums: Sums) -> Verdict:
    regime = read.main_regime(sums)
    own = Sums({label: each for label, each in sums.labels.items() if label.regime is regime})
    kinds = read.seconds_by(own, lambda label: (label.cause, label.below_roof))
    cause, below_roof = max(kinds, key=kinds.__getitem__, default=(None, False))
    sure = read.seconds_by(own, lambda label: label.high_confidence)
    confidence = Confidence.HIGH if sure.get(True, 0) > sure.get(False, 0) else Confidence.LOW
    return Verdict(regime, confidence, "", cause=cause, below_roof=below_roof)
