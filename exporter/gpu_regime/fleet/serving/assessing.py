"""Assesses a workload as its config says, and against what it replaces under another name."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpu_regime.core.engines import Role
from gpu_regime.core.settings import WorkloadSettings
from gpu_regime.fleet.curve.assess import assess
from gpu_regime.fleet.curve.load import Expectations, Replica, WorkloadKey, Workloads
from gpu_regime.fleet.curve.records import Assessment

# Flagger runs a canary as one Deployment, beside another whose name ends in this.
_PRIMARY = "-primary"


def expectations_of(key: WorkloadKey, entries: Sequence[WorkloadSettings]) -> Expectations | None:
    """Later entries win, key by key. None for a workload that is declared to only prefill."""
    role = target = since = None
    for each in entries:
        if each.matches(key.namespace, key.workload, key.model):
            role, target = each.role or role, each.token_time_target or target
            since = each.baseline_since or since
    return None if role is Role.PREFILL else Expectations(target, since)


def assess_among(
    key: WorkloadKey, workloads: Workloads, now: float, expected: Expectations
) -> Assessment:
    """A renamed model can page and fail its gate. Flagger's canary can only fail its gate."""
    found = assess(workloads[key], now, expected)
    primary = workloads.get(key._replace(workload=key.workload + _PRIMARY))
    others = primary or _under_other_names(key, workloads)
    if not others:
        return found
    others = [replace(each, revision=f"other/{each.revision}") for each in others]
    joint = assess([*others, *workloads[key]], now, expected)
    own = {each.revision for each in workloads[key]}
    verdicts = {each.revision: each for each in joint.revisions if each.revision in own}
    if primary:
        gated = (
            replace(each, against_others=verdicts[each.revision].against_others)
            for each in found.revisions
            if each.revision in verdicts
        )
        return replace(found, revisions=tuple(gated))
    return replace(
        found,
        revisions=tuple(verdicts.values()),
        slowdowns=tuple(each for each in joint.slowdowns if each.revision in own),
        no_baseline=joint.no_baseline,
        baseline_seconds=joint.baseline_seconds,
        plot=joint.plot,
    )


def _under_other_names(key: WorkloadKey, workloads: Workloads) -> list[Replica]:
    """The workload's earlier replicas, if a new revision serves its model under a new name."""
    revisions = {each.revision for each in workloads[key]}
    others = [
        each
        for other, replicas in workloads.items()
        if other[:3] == key[:3] and other.gpu_model == key.gpu_model and other != key
        for each in replicas
    ]
    if any(each.revision in revisions for each in others):
        return []
    began = min(each.load.end[0] for each in workloads[key])
    return [each for each in others if each.load.end[0] < began]
