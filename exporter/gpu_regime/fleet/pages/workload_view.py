"""One workload as the views show it: its row of a report, what its curves say, or both."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from gpu_regime.core.quantities import duration, percent
from gpu_regime.fleet.curve.load import WorkloadKey
from gpu_regime.fleet.curve.records import Assessment, Capacity, Ending, Outcome, Slowdown
from gpu_regime.fleet.pages.times import moment
from gpu_regime.fleet.report.records import WorkloadRow
from gpu_regime.fleet.report.wording import span


class Problem(NamedTuple):
    """Something that is wrong now."""

    label: str
    summary: str  # for a reader who does not run the service
    reason: str
    first_step: str
    severity: str = "warning"
    weight: float = 0.0  # orders those of one severity

    @property
    def rank(self) -> tuple[bool, float]:
        """The worst is least."""
        return self.severity != "critical", -self.weight


class Workload:
    def __init__(
        self,
        title: str,
        link: str,
        curves: tuple[tuple[WorkloadKey, Assessment], ...],
        row: WorkloadRow | None = None,
        *,
        is_stale: bool = False,
        is_snapshot: bool = False,
    ) -> None:
        self.title = title
        self.link = link
        self.curves = curves  # one for each model and GPU model
        self.row = row
        self.is_stale = is_stale
        self.is_snapshot = is_snapshot  # known from one reading, which holds no duration
        self.assessments = [each for _, each in curves]
        self.capacities: list[Capacity] = [a.capacity for a in self.assessments if a.capacity]

    @cached_property
    def problems(self) -> list[Problem]:
        found = (problem for each in self.assessments for problem in _problems(each))
        return sorted(found, key=lambda each: each.rank)

    @property
    def is_serving(self) -> bool:
        return any(each.revisions for each in self.assessments)

    @property
    def no_baseline(self) -> str | None:
        """Why a slowdown of this workload would go unseen."""
        return next(
            (a.no_baseline for a in self.assessments if a.revisions and a.no_baseline), None
        )

    @property
    def state(self) -> tuple[str, str] | None:
        """A label and its severity. None where no engine's series say anything."""
        if self.problems:
            return self.problems[0].label + " (stale)" * self.is_stale, self.problems[0].severity
        if not self.curves:
            return None
        if self.is_stale:
            return "Stale", "unknown"
        if not self.is_serving:
            return "No traffic", "unknown"
        if self.no_baseline:
            return "No baseline", "unknown"
        found = {each.against_baseline.outcome for a in self.assessments for each in a.revisions}
        if Outcome.SLOWER in found:
            return "May be slower", "unknown"
        return ("Cannot tell", "unknown") if Outcome.CANNOT_TELL in found else ("OK", "calm")

    @property
    def is_ok(self) -> bool:
        return self.state == ("OK", "calm")

    @property
    def inter_token_seconds(self) -> float | None:
        """Of its last minutes, on the model where that is longest."""
        return max(filter(None, (a.inter_token_seconds for a in self.assessments)), default=None)

    @property
    def used_ratio(self) -> float | None:
        known = (each.used_ratio for each in self.capacities if each.used_ratio is not None)
        return max(known, default=None)

    @property
    def replicas(self) -> int:
        return sum(revision.replicas for each in self.assessments for revision in each.revisions)

    @property
    def slower_since(self) -> float | None:
        """From then on, the replicas that it needs are the slowdown's and no advice on its size."""
        revisions = (revision for each in self.assessments for revision in each.revisions)
        return min((each.slowdown.since for each in revisions if each.slowdown), default=None)

    @property
    def replicas_needed(self) -> int | None:
        """None unless every model that it serves has a figure."""
        needed = [each.replicas_needed for each in self.capacities if each.replicas_needed]
        serving = [each for each in self.assessments if each.revisions]
        return sum(needed) if needed and len(needed) == len(serving) else None

    @property
    def replicas_needed_at_peak(self) -> int | None:
        known = self.capacities and len(self.capacities) == len(self.curves)
        return sum(each.replicas_needed_at_peak for each in self.capacities) if known else None

    @property
    def spare_gpu_hours(self) -> float | None:
        if self.row:
            return self.row.spare_gpu_hours
        known = [
            each.spare_gpu_hours for each in self.capacities if each.spare_gpu_hours is not None
        ]
        return sum(known) if known else None

    @property
    def saving_gpu_hours(self) -> float | None:
        return self.row.saving_gpu_hours if self.row else self.spare_gpu_hours


def _problems(assessment: Assessment) -> Iterator[Problem]:
    slowdowns = [each.slowdown for each in assessment.revisions if each.slowdown]
    yield from (_slower(each, assessment.at) for each in slowdowns)
    serving = {each.revision for each in assessment.revisions}
    # The latest slowdown of each revision.
    for slowdown in {each.revision: each for each in assessment.slowdowns}.values():
        if slowdown.ending is Ending.EXPIRED and slowdown.revision in serving:
            yield _stayed_slower(slowdown)
    capacity = assessment.capacity
    if queue := assessment.saturation:
        late = assessment.first_token_seconds
        wait = f"Answers start after {duration(late)}" if late else "Users wait"
        summary = f"{wait}, with {queue.waiting:,.0f} requests in the queue."
        yield Problem("Queueing", summary, queue.reason, queue.first_step, weight=math.inf)
    elif capacity and (capacity.used_ratio or 0) > 1 and not slowdowns:
        # Under a slowdown, the cure is to fix that and not to add replicas.
        yield Problem(
            "Over capacity",
            f"It has {percent(capacity.used_ratio)} of the traffic that it can take.",
            "Past its capacity, tokens take longer than the target, or requests start to queue.",
            f"Add replicas: it needs {capacity.replicas_needed}.",
            weight=capacity.used_ratio or 0,
        )
    for replica in assessment.slow_replicas:
        ratio = replica.judgement.ratio or 1.0
        node = f" on {replica.node}" if replica.node else ""
        yield Problem(
            "Slow replica",
            f"One replica's answers take {_times(ratio)} as long as the others'.",
            f"Replica {replica.name}{node}. {replica.judgement.reason}",
            replica.first_step,
            weight=ratio,
        )


def _slower(slowdown: Slowdown, now: float) -> Problem:
    ratio = slowdown.judgement.ratio or 1.0
    since = f"since {moment(slowdown.since)} UTC"
    revision = f"Revision {slowdown.revision}" if slowdown.revision else "It"
    start = "from its start" if slowdown.after_rollout else "with no rollout"
    return Problem(
        "Slower",
        f"Answers take {_times(ratio)} as long as they should, {since}.",
        f"{revision} has been slower for {span(now - slowdown.since)}, {start}. "
        + slowdown.judgement.reason,
        slowdown.first_step,
        "critical",
        ratio,
    )


def _stayed_slower(slowdown: Slowdown) -> Problem:
    """The alert has ended, since a slowdown counts as usual after a day, but nobody fixed it."""
    ratio = slowdown.judgement.ratio or 1.0
    revision = f"Revision {slowdown.revision}" if slowdown.revision else "It"
    return Problem(
        "Got slower",
        f"Answers began to take {_times(ratio)} as long on {moment(slowdown.since)} UTC.",
        f"{revision} had not recovered a day later, when that speed became its baseline and the "
        f"alert ended. {slowdown.judgement.reason}",
        slowdown.first_step,
        weight=ratio,
    )


def _times(ratio: float) -> str:
    return f"{ratio:.1f}\N{MULTIPLICATION SIGN}"
