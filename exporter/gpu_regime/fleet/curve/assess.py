"""All that the curve says about one workload, from its history alone."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from gpu_regime.core.quantities import HOUR
from gpu_regime.fleet.curve import baseline, records
from gpu_regime.fleet.curve.baseline import Revision, Walk, baseline_seconds
from gpu_regime.fleet.curve.capacity import Model, NoCapacityError, capacity_of
from gpu_regime.fleet.curve.judge import FEWEST_WINDOWS, Reference, slower_than_siblings
from gpu_regime.fleet.curve.load import Expectations, Load, Replica, Steps, mean_of
from gpu_regime.fleet.curve.records import Assessment, Judgement, Outcome, RevisionVerdict
from gpu_regime.fleet.curve.saturation import saturation_of
from gpu_regime.fleet.curve.steady import mix_of, plot_of

_NO_BASELINE = "It has no baseline yet: that takes an hour of history with traffic in it."
_TOO_SHORT = "Capacity needs 20 minutes of history with traffic in it."
_REPLACE = "Replace this replica, on another node if you can. "
_LEAST_CAPACITY_SECONDS = 19 * 60.0
_RECENT_SECONDS = 300.0
_SIBLING_SECONDS = 900.0
# A gate does not rest on what a revision did longer ago than this, as it may have hung since.
_GATE_SECONDS = 180.0
_NO_TOKENS = "It has generated too few tokens in the last three minutes."


def assess(replicas: Sequence[Replica], now: float, expectations: Expectations) -> Assessment:
    """Every window of the last two hours should be there. Older ones may be a sample.

    A page keeps its time and ends only once if there is a window every five minutes for 36 hours.
    """
    replicas = _within(replicas, -math.inf, now)
    judged = _within(replicas, expectations.baseline_since or -math.inf, now)
    load = Load.joined(each.load for each in replicas)
    walk = Walk(judged, now)
    serving = [each for each in walk.revisions if each.serving]
    verdicts = [_verdict(walk, each, now) for each in serving]
    lasting = [each.slowdown for each in verdicts if each.slowdown]

    main = _main_revision(walk, serving)
    model = capacity = last_batch = plot = None
    no_capacity: str | None = _TOO_SHORT
    healthy = walk.steps[walk.healthy(main, now, with_new_loads=True) if main else slice(0)]
    if main and baseline_seconds(healthy) >= _LEAST_CAPACITY_SECONDS:
        known, since = Reference(healthy), main.slowdown.since if main.slowdown else None
        own = Load.joined(each.load for each in main.replicas)
        model = Model(known, since, own, load, expectations.token_time_target_seconds)
        try:
            (capacity, last_batch), no_capacity = capacity_of(model, replicas, load, now), None
        except NoCapacityError as error:
            no_capacity = str(error)
        last, names = walk.steps.end[-1], [each.revision for each in judged]
        mix = mix_of(load.between(last - HOUR, last))
        drawn = walk.steps.between(last - _SIBLING_SECONDS)
        plot = plot_of(main.reference or known, mix, drawn, names, last_batch)
    of_late = _within(replicas, now - _RECENT_SECONDS, now)
    saturation = saturation_of(of_late, model, lasting[0] if lasting else None)

    references = [each.reference for each in serving if each.reference]
    recent = load.between(now - _RECENT_SECONDS, now)
    slow = []
    for each in serving:
        steps = walk.steps[each.rows].between(now - _SIBLING_SECONDS)
        for position, found in slower_than_siblings(steps):
            replica, advice = judged[position], _REPLACE + found.first_step
            slow.append(records.SlowReplica(replica.name, each.name, replica.node, found, advice))
    rate = mean_of(recent.requests_per_second, recent.seconds)
    together = len(recent) / max(len(np.unique(recent.end)), 1)  # replicas at a time
    with np.errstate(all="ignore"):
        latency = mean_of(recent.decoding / recent.tokens_per_second, recent.tokens_per_second)
    return Assessment(
        at=now,
        baseline_seconds=max((baseline_seconds(each.steps) for each in references), default=0),
        no_baseline=None if references and len(references) == len(serving) else _NO_BASELINE,
        revisions=tuple(verdicts),
        slow_replicas=tuple(slow),
        slowdowns=tuple(sorted((*walk.ended, *lasting), key=lambda each: each.paged_at)),
        saturated=bool(saturation) if np.isfinite(recent.waiting).any() else None,
        saturation=saturation,
        capacity=capacity,
        no_capacity=no_capacity,
        inter_token_seconds=latency,
        first_token_seconds=mean_of(recent.first_token_seconds, recent.requests_per_second),
        requests_per_second=rate and rate * together,
        plot=plot,
    )


def _within(replicas: Sequence[Replica], start: float, end: float) -> list[Replica]:
    cut = (replace(each, load=each.load.between(start, end)) for each in replicas)
    return [each for each in cut if len(each.load)]


def _latest(reference: Reference, steps: Steps) -> Judgement:
    """Of the shorter stretch if that can tell. The longer one never outvotes slow last minutes."""
    times = np.unique(steps.end)
    lengths = baseline.SHORT, baseline.LONG
    short, long = (steps[steps.end >= times[-each:].min(initial=np.inf)] for each in lengths)
    found = reference.judge(short)
    if found.outcome is not Outcome.CANNOT_TELL or len(long) == len(short):
        return found
    longer = reference.judge(long)
    turning = (found.ratio or 1) >= baseline.FIXED_RATIO
    return found if turning and longer.outcome is not Outcome.SLOWER else longer


def _verdict(walk: Walk, revision: Revision, now: float) -> RevisionVerdict:
    steps, reference, slowdown = walk.steps, revision.reference, revision.slowdown
    start = max(
        now - HOUR, revision.returned_before(now), slowdown.since if slowdown else -math.inf
    )
    stretch = steps[revision.rows & (steps.end > start)]
    against_baseline = (
        _latest(reference, stretch) if reference else Judgement(Outcome.CANNOT_TELL, _NO_BASELINE)
    )
    if reference and slowdown and against_baseline.outcome is Outcome.SLOWER:
        # More windows tell the cause better than those that raised the page.
        against_baseline = reference.explained(against_baseline, stretch)
        slowdown = replace(slowdown, judgement=against_baseline)

    against_others = against_baseline
    beside = [each.rows for each in walk.revisions if each.serving and each is not revision]
    others = steps[np.any(beside, axis=0) & (steps.end > now - HOUR)]
    if len(others) >= FEWEST_WINDOWS:
        found = _latest(Reference(others), stretch)
        if found.outcome is not Outcome.CANNOT_TELL or not reference:
            against_others = found
    if not len(stretch) or stretch.end[-1] <= now - _GATE_SECONDS:
        against_others = Judgement(Outcome.CANNOT_TELL, _NO_TOKENS)
    serving = _within(revision.replicas, now - baseline.GONE_SECONDS, now)
    pods = {each.pod or each.name for each in serving}
    return RevisionVerdict(revision.name, len(pods), against_baseline, against_others, slowdown)


def _main_revision(walk: Walk, serving: Sequence[Revision]) -> Revision | None:
    """The one with the most windows of late, which capacity is worked out for."""
    if not len(walk.steps):
        return None
    late = walk.steps.end > walk.steps.end[-1] - _RECENT_SECONDS
    return max(serving or walk.revisions, key=lambda each: np.count_nonzero(each.rows & late))
