"""One workload as the views show it: its row of a report, what its curves say, or both."""

import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from gpu_regime.core.quantities import duration, percent, title_of
from gpu_regime.core.regime.records import Regime
from gpu_regime.fleet.curve.records import Assessment, Outcome, Slowdown
from gpu_regime.fleet.report import wording
from gpu_regime.fleet.report.records import Curves, WorkloadRow

# Every workload pauses now and then, so a smaller share of its time is worth no action.
_LEAST_WORTH_SHARE = 0.02


class Action(NamedTuple):
    """Against the largest kind of waste."""

    kind: Literal["idle", "gaps", "spare"]
    share: float  # of the workload's time
    text: str  # for a reader who does not run the workload
    why: str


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
        self, curves: Curves, row: WorkloadRow | None = None, *, is_stale: bool = False
    ) -> None:
        self.curves, self.row = curves, row
        self.name = (row.cluster, row.namespace, row.workload) if row else curves[0][0][:3]
        self.title = title_of(*self.name)
        self.gpu_row = row if row and row.gpu_hours else None  # where its GPUs' time is known
        self.is_stale = is_stale
        self.assessments = found = [each for _, each in curves]
        problems = (problem for each in found for problem in _problems(each))
        self.problems = sorted(problems, key=lambda each: each.rank)
        serving = [each for each in found if each.revisions]
        self.revisions = [revision for each in serving for revision in each.revisions]
        self.replicas = sum(each.replicas for each in self.revisions)
        # Why a slowdown of this workload would go unseen.
        self.no_baseline = next(filter(None, (each.no_baseline for each in serving)), None)
        # From then on, the replicas that it needs are the slowdown's and no advice on its size.
        slowdowns = (each.slowdown for each in self.revisions if each.slowdown)
        self.slower_since = min((each.since for each in slowdowns), default=None)
        self.is_ok = self.state == ("OK", "calm")

        # Of several models, the worst one's latency and share in use stand for all.
        self.capacities = sized = [each.capacity for each in found if each.capacity]
        self.inter_token_seconds = max(_known(x.inter_token_seconds for x in found), default=None)
        self.used_ratio = max(_known(each.used_ratio for each in sized), default=None)
        # A count of replicas is given only if every model has one.
        needed = _known(each.replicas_needed for each in sized)
        self.replicas_needed = sum(needed) if 0 < len(needed) == len(serving) else None
        peaks = [each.replicas_needed_at_peak for each in sized]
        self.replicas_needed_at_peak = sum(peaks) if 0 < len(peaks) == len(found) else None
        spare = _known(each.spare_gpu_hours for each in sized)
        self.spare_gpu_hours = sum(spare) if spare else None
        self.saving_gpu_hours = row.saving_gpu_hours if row else self.spare_gpu_hours

    @property
    def state(self) -> tuple[str, str] | None:
        """A label and its severity. None where no engine's series say anything."""
        if self.problems:
            return self.problems[0].label + " (stale)" * self.is_stale, self.problems[0].severity
        outcomes = {each.against_baseline.outcome for each in self.revisions}
        doubts = {
            "Stale": self.is_stale,
            "No traffic": not self.revisions,
            "No baseline": self.no_baseline,
            "May be slower": Outcome.SLOWER in outcomes,
            "Cannot tell": Outcome.CANNOT_TELL in outcomes,
        }
        unknown = ((label, "unknown") for label, holds in doubts.items() if holds)
        return next(unknown, ("OK", "calm")) if self.curves else None

    @property
    def action(self) -> Action | None:
        if row := self.gpu_row:
            parts = row.hours.get(Regime.IDLE), row.gap_gpu_hours, row.spare_gpu_hours
            idle, gaps, spare = ((each or 0) / (row.gpu_hours or 1) for each in parts)
        else:
            # The number of GPUs may be unknown, so these are shares of its replicas' hours.
            hours = [hour for each in self.capacities for hour in each.by_hour]
            whole = sum(each.replicas for each in hours) or 1
            idle, gaps = sum(each.replicas for each in hours if each.idle) / whole, 0.0
            spare = sum(max(x.replicas - x.replicas_needed, 0) for x in hours if not x.idle) / whole
        if max(idle, gaps, spare) <= _LEAST_WORTH_SHARE:
            return None
        if spare > max(idle, gaps):
            peak = self.replicas_needed_at_peak
            if peak and peak < self.replicas and not self.problems:
                why = f"It runs {self.replicas}, and its busiest hour needs {peak}."
                return Action("spare", spare, "Run fewer replicas", why)
            text = f"{'Fix it, then scale' if self.problems else 'Scale'} it with its traffic"
            return Action("spare", spare, text, f"About {percent(spare)} of its hours are spare.")
        if gaps > idle:
            why = f"Its GPUs wait for work {percent(gaps)} of the time."
            return Action("gaps", gaps, "Fix what makes it wait", why)
        serves = row is None or row.models or self.curves
        text = "Scale it down when it has no traffic" if serves else "Release its idle GPUs"
        return Action("idle", idle, text, f"It is idle {percent(idle)} of the time.")


def _known(figures: Iterable[float | None]) -> list[float]:
    return [each for each in figures if each is not None]


def _problems(assessment: Assessment) -> Iterator[Problem]:
    yield from map(_slower, assessment.unfixed)
    capacity = assessment.capacity
    if queue := assessment.saturation:
        late = assessment.first_token_seconds
        wait = f"Answers start after {duration(late)}" if late else "Users wait"
        summary = f"{wait}, with {queue.waiting:,.0f} requests in the queue."
        yield Problem("Queueing", summary, queue.reason, queue.first_step, weight=math.inf)
    elif capacity and (used := capacity.used_ratio or 0) > 1 and not assessment.is_slower:
        # Under a slowdown, the cure is to fix that and not to add replicas.
        summary = f"It has {percent(used)} of the traffic that it can take."
        reason = "Past its capacity, tokens take longer than the target, or requests queue."
        advice = f"Add replicas: it needs {capacity.replicas_needed}."
        yield Problem("Over capacity", summary, reason, advice, weight=used)
    for replica in assessment.slow_replicas:
        ratio = replica.judgement.ratio or 1.0
        summary = f"One replica's answers take {_times(ratio)} as long as the others'."
        reason = wording.slow_replica(replica)
        yield Problem("Slow replica", summary, reason, replica.first_step, weight=ratio)


def _slower(slowdown: Slowdown) -> Problem:
    ratio, since = slowdown.judgement.ratio or 1.0, wording.brief_moment(slowdown.since)
    label, severity = "Slower", "critical"
    summary = f"Answers take {_times(ratio)} as long as they should, since {since} UTC."
    if slowdown.ending:
        # The alert has ended, as a slowdown counts as usual after a day, but nobody fixed it.
        label, severity = "Got slower", "warning"
        summary = f"Answers began to take {_times(ratio)} as long on {since} UTC."
    return Problem(label, summary, wording.slowdown(slowdown), slowdown.first_step, severity, ratio)


def _times(ratio: float) -> str:
    return f"{ratio:.1f}\N{MULTIPLICATION SIGN}"
