"""The service's metrics. A figure that is not known has no series."""

from collections import defaultdict
from collections.abc import Iterator

from gpu_regime import __version__
from gpu_regime.fleet.curve.causes import CAUSES, Cause
from gpu_regime.fleet.curve.judge import SLOWER_RATIO
from gpu_regime.fleet.curve.records import Assessment, Judgement, Outcome, RevisionVerdict
from gpu_regime.fleet.pages.live_views import LiveFleet
from gpu_regime.server.metrics.exposition import Family, Series, bounded

_Labels = dict[str, str | None]
_Rows = Iterator[tuple[str, _Labels, float | None]]  # a name, more labels, and the value

# Each name follows gpu_regime_workload_.
WORKLOAD_METRICS = {
    "judged": "1 once the workload has a baseline and can page, and 0 until then.",
    "baseline_seconds": "The span of the healthy history.",
    "stale": "1 while the workload's verdicts rest on old samples.",
    "replicas": "The replicas that serve.",
    "slowdown_ratio": "Inter-token latency over that of the baseline's curve, at the same load.",
    "slower": "1 while GpuDecodeSlower should fire, and 0 for every other revision that is judged.",
    "slower_info": "Why it is slower, and the first step.",
    "slower_since_timestamp_seconds": "When it became slower.",
    "rollout_slowdown_ratio": (
        "The revision over those beside it, or else over the baseline. Only while conclusive."
    ),
    "rollout_conclusive": "Whether a rollout gate can pass or fail the revision now.",
    "replica_slowdown_ratio": "A slow replica's latency over its siblings'.",
    "replica_slow_info": "Why the replica is slow, and the first step.",
    "saturated": "1 while requests queue for want of capacity, and otherwise 0.",
    "saturated_info": "What is short, and the first step.",
    "waiting_requests": "The requests in the queues of a saturated workload.",
    "capacity_used_ratio": (
        "The share of the replicas' capacity that is in use. It is above 1 under overload."
    ),
    "replicas_needed": (
        "The replicas that keep the target at the present rate, with a margin for bursts."
    ),
    "capacity_requests_per_second": "What one replica takes within the target.",
    "token_time_target_seconds": "The limit on mean inter-token latency.",
    "token_time_target_is_default": (
        "1 where no target is set, so that it is twice the workload's median."
    ),
    "inter_token_seconds": (
        "Mean inter-token latency in the last minutes, with the prefill that interrupts it."
    ),
    "first_token_seconds": "Mean time to first token in the last minutes.",
    "requests_per_second": "Requests finished in the last minutes, over all replicas.",
}


def families(fleet: LiveFleet) -> Iterator[Family]:
    series: dict[str, list[Series]] = defaultdict(list)
    for key, found in fleet.assessments.items():
        labels = key._asdict()
        labels["workload_namespace"] = labels.pop("namespace")
        for name, more, value in _of_workload(found, fleet):
            series[name].append((bounded(labels | more), value))
    for name, text in WORKLOAD_METRICS.items():
        yield Family(f"gpu_regime_workload_{name}", text, series[name])
    workloads = len(fleet.assessments) if fleet.read_at else None
    for name, text, value in (
        ("fleet_stale", "1 while Prometheus cannot be read whole.", fleet.is_stale),
        ("fleet_last_success_timestamp_seconds", "When it last was.", fleet.read_at),
        ("fleet_pass_duration_seconds", "How long that pass took.", fleet.pass_seconds),
        ("fleet_workloads", "The workloads found.", workloads),
        (
            "config_last_reload_successful",
            "0 while the config file is refused and older settings are in force.",
            fleet.config_is_good,
        ),
    ):
        yield Family(f"gpu_regime_{name}", text, [(bounded({}), value)])
    build = bounded({"version": __version__, "mode": "demo" if fleet.simulated else "live"})
    yield Family("gpu_regime_fleet_build_info", "The service's version and mode.", [(build, 1)])


def _of_workload(found: Assessment, fleet: LiveFleet) -> _Rows:
    has_stopped = found.at < fleet.end
    is_stale = has_stopped or fleet.is_stale
    yield "judged", {}, found.no_baseline is None
    yield "baseline_seconds", {}, found.baseline_seconds
    yield "stale", {}, is_stale
    yield "saturated", {}, found.saturated
    yield "inter_token_seconds", {}, found.inter_token_seconds
    yield "first_token_seconds", {}, found.first_token_seconds
    yield "requests_per_second", {}, found.requests_per_second
    for revision in found.revisions:
        yield from _of_revision(revision, found, None if is_stale else _gate(revision))
    for each in found.slow_replicas:
        replica = {"revision": each.revision, "replica": each.name}
        place = {"workload_pod": each.name.partition("/")[0], "node": each.node}
        yield "replica_slowdown_ratio", replica | place, each.judgement.ratio
        yield "replica_slow_info", replica | _why(each.judgement, each.first_step), 1
    if queue := found.saturation:
        yield "saturated_info", {"shortage": queue.shortage, "first_step": queue.first_step}, 1
        yield "waiting_requests", {}, queue.waiting
    # An autoscaler must not size a workload from traffic that it no longer sees.
    if (capacity := found.capacity) and not has_stopped:
        yield "capacity_used_ratio", {}, capacity.used_ratio
        yield "replicas_needed", {}, capacity.replicas_needed
        yield "capacity_requests_per_second", {}, capacity.requests_per_second
        yield "token_time_target_seconds", {}, capacity.token_time_target_seconds
        yield "token_time_target_is_default", {}, capacity.target_is_default


def _of_revision(revision: RevisionVerdict, found: Assessment, gate: float | None) -> _Rows:
    labels = {"revision": revision.revision}
    yield "replicas", labels, revision.replicas
    yield "slowdown_ratio", labels, _ratio(revision.against_baseline)
    yield "rollout_slowdown_ratio", labels, gate
    yield "rollout_conclusive", labels, gate is not None
    if page := revision.slowdown:
        yield "slower", labels, 1
        yield "slower_info", labels | _why(page.judgement, page.first_step), 1
        yield "slower_since_timestamp_seconds", labels, page.since
    elif found.baseline_seconds:
        yield "slower", labels, 0


def _ratio(judgement: Judgement) -> float | None:
    return None if judgement.outcome is Outcome.CANNOT_TELL else judgement.ratio


def _gate(revision: RevisionVerdict) -> float | None:
    if (ratio := _ratio(revision.against_others)) is None:
        return None
    # A gate only compares this with the threshold, so rounding must not put it on the wrong side.
    is_slower = revision.against_others.outcome is Outcome.SLOWER
    return max(ratio, SLOWER_RATIO) if is_slower else min(ratio, SLOWER_RATIO - 0.001)


def _why(judgement: Judgement, first_step: str) -> _Labels:
    cause = judgement.cause or Cause.SLOWER_STEPS
    return {"cause": cause, "reason": CAUSES[cause], "first_step": first_step}
