"""The answers that the curve gives. Times are Unix times, and an unknown figure is None."""

from enum import StrEnum

from msgspec import Struct

from gpu_regime.core.traffic import Shortage
from gpu_regime.fleet.curve.causes import CAUSES, FIRST_STEPS, Cause

Range = tuple[float, float]


class Outcome(StrEnum):
    SLOWER = "slower"
    SAME = "same"
    FASTER = "faster"
    CANNOT_TELL = "cannot_tell"


class Judgement(Struct, frozen=True):
    """One stretch of load against a reference."""

    outcome: Outcome
    finding: str  # one sentence: what was found, or what is needed before anything can be
    ratio: float | None = None  # inter-token latency over the reference curve's, at the same load
    ratio_range: Range | None = None
    cause: Cause | None = None  # only where it is slower

    @property
    def reason(self) -> str:
        return f"{self.finding.rstrip('.')}: {CAUSES[self.cause]}." if self.cause else self.finding

    @property
    def first_step(self) -> str:
        return FIRST_STEPS[self.cause or Cause.SLOWER_STEPS]


class Ending(StrEnum):
    FIXED = "fixed"
    REMOVED = "removed"  # the revision stopped serving
    EXPIRED = "expired"  # it is a day old, and counts as normal from then on


class Slowdown(Struct, frozen=True):
    """A time for which `GpuDecodeSlower` fires, or would have."""

    revision: str | None
    since: float  # when the slow windows began
    paged_at: float
    judgement: Judgement  # the latest one that found it slower
    after_rollout: bool  # the revision has been slower from its start
    until: float | None = None  # None while it lasts
    ending: Ending | None = None

    @property
    def first_step(self) -> str:
        rollback = "Roll back this revision, which was slower from its start. "
        return rollback * self.after_rollout + self.judgement.first_step


class RevisionVerdict(Struct, frozen=True):
    """A revision that serves now."""

    revision: str | None
    replicas: int
    against_baseline: Judgement  # of its last minutes; CANNOT_TELL where there is no baseline
    # What a rollout gate reads: this revision against those that serve beside it, or else
    # against the baseline. SLOWER fails, CANNOT_TELL gives no result, and the others pass.
    against_others: Judgement
    # The page. It holds through lulls, when `against_baseline` cannot tell.
    slowdown: Slowdown | None = None


class SlowReplica(Struct, frozen=True):
    """A replica that is slower than its siblings."""

    name: str
    revision: str | None
    node: str | None
    judgement: Judgement
    first_step: str


class Limit(StrEnum):
    """What runs out first as the request rate grows."""

    LATENCY = "latency"
    KV_CACHE = "kv_cache"
    BATCH_LIMIT = "batch_limit"
    KNOWLEDGE = "knowledge"  # the loads that have been seen say nothing about higher rates


LIMITS = {
    Limit.LATENCY: "inter-token latency reaches its target",
    Limit.KV_CACHE: "the KV cache fills",
    Limit.BATCH_LIMIT: "the batch limit is reached",
    Limit.KNOWLEDGE: "the loads seen so far say nothing about more",
}


class HourlyNeed(Struct, frozen=True):
    start: float
    replicas: float  # the mean number that served
    replicas_needed: int
    spare_gpu_hours: float | None  # None where the number of GPUs is unknown
    idle: bool  # no request came, so the hour is an idle one and none of it is spare


class Capacity(Struct, frozen=True):
    """What one replica takes within the target, at the present mix of lengths."""

    token_time_target_seconds: float
    target_is_default: bool  # none was given, so it is twice the workload's median
    requests_per_second: float
    requests_per_second_range: Range
    limit: Limit
    burst_margin_ratio: float  # what the replicas needed allow for, above the measured rate
    used_ratio: float | None  # of all the replicas that serve now; above 1 under overload
    replicas_needed: int | None  # now, and never 0
    replicas_needed_at_peak: int
    spare_gpu_hours: float | None
    by_hour: tuple[HourlyNeed, ...]


class Saturation(Struct, frozen=True):
    shortage: Shortage
    reason: str
    first_step: str
    waiting: float  # requests, over all replicas


class Point(Struct, frozen=True):
    """One window in a plot of latency against load."""

    at: float
    batch: float
    inter_token_seconds: float
    revision: str | None = None


class Plot(Struct, frozen=True):
    """Latency against the batch. Points are scaled to the present mix of lengths."""

    curve: tuple[tuple[float, float, float, float], ...]  # batch, and low, likely and high seconds
    baseline: tuple[Point, ...]
    recent: tuple[Point, ...]
    capacity_batch: float | None  # where capacity ends


class Assessment(Struct, frozen=True):
    """All that the curve says about one workload at one time."""

    at: float
    baseline_seconds: float  # the span of the healthy history
    no_baseline: str | None  # one sentence, while the workload cannot page: what is needed
    revisions: tuple[RevisionVerdict, ...]
    slow_replicas: tuple[SlowReplica, ...]
    slowdowns: tuple[Slowdown, ...]  # over the whole history, with those that still last
    saturated: bool | None  # None where the engine shows no queue
    saturation: Saturation | None
    capacity: Capacity | None
    no_capacity: str | None  # one sentence: why there is no figure, and what is needed
    # Of the last minutes.
    inter_token_seconds: float | None
    first_token_seconds: float | None
    requests_per_second: float | None
    plot: Plot | None

    @property
    def is_slower(self) -> bool:
        """Whether any revision that serves has a page."""
        return any(each.slowdown for each in self.revisions)

    @property
    def unfixed(self) -> list[Slowdown]:
        """The pages, and those that ran out after a day while the slower revision still serves."""
        serving = {each.revision for each in self.revisions}
        lasting = (each for each in self.slowdowns if each.ending in (None, Ending.EXPIRED))
        return [each for each in lasting if each.revision in serving]
