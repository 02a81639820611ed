"""The service's metrics. A figure that is not known has no series."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from prometheus_client import Metric

from gpu_regime import __version__
from gpu_regime.fleet.curve.baseline import GONE_SECONDS
from gpu_regime.fleet.curve.judge import SLOWER_RATIO
from gpu_regime.fleet.curve.load import WorkloadKey
from gpu_regime.fleet.curve.records import (
    Assessment,
    Capacity,
    Cause,
    Judgement,
    Outcome,
    RevisionVerdict,
)
from gpu_regime.fleet.curve.wording import CAUSES
from gpu_regime.fleet.pages.live_views import LiveFleet
from gpu_regime.server.metrics.exposition import Series, family

_Labels: TypeAlias = dict[str, str | None]


class State(NamedTuple):
    fleet: LiveFleet
    end: float | None = None  # of the newest window that the latest good pass read
    pass_seconds: float | None = None
    config_is_good: bool = True

    @property
    def is_stale(self) -> bool:
        return self.fleet.fault is not None or self.end is None


class _Workload(NamedTuple):
    labels: _Labels
    found: Assessment
    is_stale: bool
    capacity: Capacity | None


_Rows: TypeAlias = Callable[[_Workload], Iterator[Series]]


def _once(value: Callable[[_Workload], float | None]) -> _Rows:
    return lambda each: iter([({}, value(each))])


def _by_revision(value: Callable[[RevisionVerdict, _Workload], float | None]) -> _Rows:
    return lambda each: (({"revision": x.revision}, value(x, each)) for x in each.found.revisions)


def _ratio(judgement: Judgement) -> float | None:
    return None if judgement.outcome is Outcome.CANNOT_TELL else judgement.ratio


def _slower(revision: RevisionVerdict, workload: _Workload) -> float | None:
    if revision.slowdown:
        return 1
    return 0 if workload.found.baseline_seconds else None


def _gate(revision: RevisionVerdict, workload: _Workload) -> float | None:
    ratio = _ratio(revision.against_others)
    if workload.is_stale or ratio is None:
        return None
    # A gate only compares this with the threshold, so rounding must not put it on the wrong side.
    is_slower = revision.against_others.outcome is Outcome.SLOWER
    return max(ratio, SLOWER_RATIO) if is_slower else min(ratio, SLOWER_RATIO - 0.001)


def _why(judgement: Judgement, first_step: str) -> _Labels:
    cause = judgement.cause or Cause.SLOWER_STEPS
    return {"cause": cause, "reason": CAUSES[cause], "first_step": first_step}


def _slower_info(workload: _Workload) -> Iterator[Series]:
    for each in workload.found.revisions:
        if page := each.slowdown:
            yield {"revision": each.revision, **_why(page.judgement, page.first_step)}, 1


def _replica_ratio(workload: _Workload) -> Iterator[Series]:
    for each in workload.found.slow_replicas:
        place = {"workload_pod": each.name.partition("/")[0], "node": each.node}
        yield {"revision": each.revision, "replica": each.name, **place}, each.judgement.ratio


def _replica_info(workload: _Workload) -> Iterator[Series]:
    for each in workload.found.slow_replicas:
        why = _why(each.judgement, each.first_step)
        yield {"revision": each.revision, "replica": each.name, **why}, 1


def _saturated_info(workload: _Workload) -> Iterator[Series]:
    if found := workload.found.saturation:
        yield {"shortage": found.shortage, "first_step": found.first_step}, 1


def _of_capacity(name: str) -> _Rows:
    return _once(lambda each: getattr(each.capacity, name) if each.capacity else None)


# Each name follows gpu_regime_workload_.
WORKLOAD_METRICS: dict[str, tuple[str, _Rows]] = {
    "judged": (
        "1 once the workload has a baseline and can page, and 0 until then.",
        _once(lambda each: each.found.no_baseline is None),
    ),
    "baseline_seconds": (
        "The span of the healthy history.",
        _once(lambda each: each.found.baseline_seconds),
    ),
    "stale": (
        "1 while the workload's verdicts rest on old samples.",
        _once(lambda each: each.is_stale),
    ),
    "replicas": ("The replicas that serve.", _by_revision(lambda each, _: each.replicas)),
    "slowdown_ratio": (
        "Inter-token latency over that of the baseline's curve, at the same load.",
        _by_revision(lambda each, _: _ratio(each.against_baseline)),
    ),
    "slower": (
        "1 while GpuDecodeSlower should fire, and 0 for every other revision that is judged.",
        _by_revision(_slower),
    ),
    "slower_info": ("Why it is slower, and the first step.", _slower_info),
    "slower_since_timestamp_seconds": (
        "When it became slower.",
        _by_revision(lambda each, _: each.slowdown.since if each.slowdown else None),
    ),
    "rollout_slowdown_ratio": (
        "The revision over those beside it, or else over the baseline. Only while conclusive.",
        _by_revision(_gate),
    ),
    "rollout_conclusive": (
        "Whether a rollout gate can pass or fail the revision now.",
        _by_revision(lambda each, workload: _gate(each, workload) is not None),
    ),
    "replica_slowdown_ratio": ("A slow replica's latency over its siblings'.", _replica_ratio),
    "replica_slow_info": ("Why the replica is slow, and the first step.", _replica_info),
    "saturated": (
        "1 while requests queue for want of capacity, and otherwise 0.",
        _once(lambda each: each.found.saturated),
    ),
    "saturated_info": ("What is short, and the first step.", _saturated_info),
    "waiting_requests": (
        "The requests in the queues of a saturated workload.",
        _once(lambda each: each.found.saturation.waiting if each.found.saturation else None),
    ),
    "capacity_used_ratio": (
        "The share of the replicas' capacity that is in use. It is above 1 under overload.",
        _of_capacity("used_ratio"),
    ),
    "replicas_needed": (
        "The replicas that keep the target at the present rate, with a margin for bursts.",
        _of_capacity("replicas_needed"),
    ),
    "capacity_requests_per_second": (
        "What one replica takes within the target.",
        _of_capacity("requests_per_second"),
    ),
    "token_time_target_seconds": (
        "The limit on mean inter-token latency.",
        _of_capacity("token_time_target_seconds"),
    ),
    "token_time_target_is_default": (
        "1 where no target is set, so that it is twice the workload's median.",
        _of_capacity("target_is_default"),
    ),
    "inter_token_seconds": (
        "Mean inter-token latency in the last minutes, with the prefill that interrupts it.",
        _once(lambda each: each.found.inter_token_seconds),
    ),
    "first_token_seconds": (
        "Mean time to first token in the last minutes.",
        _once(lambda each: each.found.first_token_seconds),
    ),
    "requests_per_second": (
        "Requests finished in the last minutes, over all replicas.",
        _once(lambda each: each.found.requests_per_second),
    ),
}


def families(state: State) -> Iterator[Metric]:
    fleet = state.fleet
    workloads = [_workload(state, *each) for each in fleet.assessments.items()]
    for name, (text, rows) in WORKLOAD_METRICS.items():
        series = (({**x.labels, **more}, value) for x in workloads for more, value in rows(x))
        yield family(f"gpu_regime_workload_{name}", text, series)
    for name, text, value in (
        ("fleet_stale", "1 while Prometheus cannot be read whole.", state.is_stale),
        ("fleet_last_success_timestamp_seconds", "When it last was.", fleet.read_at),
        ("fleet_pass_duration_seconds", "How long that pass took.", state.pass_seconds),
        ("fleet_workloads", "The workloads found.", len(workloads) if state.end else None),
        (
            "config_last_reload_successful",
            "0 while the config file is refused and older settings are in force.",
            state.config_is_good,
        ),
    ):
        yield family(f"gpu_regime_{name}", text, [({}, value)])
    build = {"version": __version__, "mode": "demo" if fleet.simulated else "live"}
    yield family("gpu_regime_fleet_build_info", "The service's version and mode.", [(build, 1)])


def _workload(state: State, key: WorkloadKey, found: Assessment) -> _Workload:
    labels = {"workload_namespace": key.namespace, **key._asdict()}
    del labels["namespace"]
    has_stopped = (state.end or 0) - found.at >= GONE_SECONDS
    # An autoscaler must not size a workload from traffic that it no longer sees.
    capacity = None if has_stopped else found.capacity
    return _Workload(labels, found, has_stopped or state.is_stale, capacity)
