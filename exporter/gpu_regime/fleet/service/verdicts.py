"""Assesses every workload of a reading."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import structlog
from msgspec.structs import replace

from gpu_regime.core.settings import WorkloadSettings
from gpu_regime.fleet.curve.assess import assess
from gpu_regime.fleet.curve.baseline import GONE_SECONDS
from gpu_regime.fleet.curve.load import Expectations, Replica, WorkloadKey
from gpu_regime.fleet.curve.records import Assessment
from gpu_regime.fleet.service.history import known_until
from gpu_regime.fleet.serving.expectations import expectations_of
from gpu_regime.fleet.serving.replicas import Workloads

log = structlog.get_logger()

# Flagger runs a canary as one Deployment, beside another whose name ends in this.
_PRIMARY = "-primary"


def assess_all(
    workloads: Workloads,
    end: float,
    entries: Sequence[WorkloadSettings],
    earlier: Mapping[WorkloadKey, Assessment],
) -> dict[WorkloadKey, Assessment]:
    """A workload whose series have stopped is assessed as of its last window."""
    assessments = {}
    relatives: dict[tuple[str | None, ...], Workloads] = defaultdict(dict)
    for key, replicas in workloads.items():
        relatives[_family(key)][key] = replicas
    for key, replicas in sorted(workloads.items(), key=lambda each: str(each[0])):
        if (expected := expectations_of(key, entries)) is None:
            continue
        try:
            found = assess(replicas, known_until(replicas, end), expected)
            others = _predecessors(key, relatives[_family(key)])
            assessments[key] = _against(found, replicas, others, expected) if others else found
        except Exception:
            # One workload's odd series must not stop the others from paging. It shows as stale.
            log.exception("a workload cannot be assessed", workload=key.workload)
            assessments[key] = earlier.get(key) or assess([], end - GONE_SECONDS, expected)
    return assessments


def _family(key: WorkloadKey) -> tuple[str | None, ...]:
    return key.cluster, key.namespace, key.workload.removesuffix(_PRIMARY), key.gpu_model


def _predecessors(key: WorkloadKey, workloads: Workloads) -> list[Replica]:
    """What a canary is to replace, where that has another key."""
    if primary := workloads.get(key._replace(workload=key.workload + _PRIMARY)):
        return primary
    # A new revision may serve its model under a new name.
    revisions = {each.revision for each in workloads[key]}
    others = [
        each
        for other, replicas in workloads.items()
        if other.workload == key.workload and other != key
        for each in replicas
    ]
    if len(revisions) > 1 or any(each.revision in revisions for each in others):
        return []
    began = min(each.load.end[0] for each in workloads[key])
    return [each for each in others if each.load.end[0] < began]


def _against(
    found: Assessment, canary: list[Replica], others: list[Replica], expected: Expectations
) -> Assessment:
    """The same, but for the gate, which holds the canary to these other replicas."""
    others = [replace(each, revision=f"other/{each.revision}") for each in others]
    together = assess([*others, *canary], found.at, expected)
    gates = {each.revision: each.against_others for each in together.revisions}
    revisions = (
        replace(x, against_others=gates[x.revision]) for x in found.revisions if x.revision in gates
    )
    return replace(found, revisions=tuple(revisions))
