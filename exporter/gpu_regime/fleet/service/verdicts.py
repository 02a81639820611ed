"""Assesses every workload of a reading."""

from collections.abc import Mapping, Sequence

import structlog
from msgspec.structs import replace

from gpu_regime.core.settings import WorkloadSettings
from gpu_regime.fleet.curve.assess import assess
from gpu_regime.fleet.curve.load import Expectations, Replica, WorkloadKey
from gpu_regime.fleet.curve.records import Assessment
from gpu_regime.fleet.service.history import Reading
from gpu_regime.fleet.serving.expectations import expectations_of

log = structlog.get_logger()


def assess_all(
    reading: Reading,
    end: float,
    entries: Sequence[WorkloadSettings],
    earlier: Mapping[WorkloadKey, Assessment],
) -> dict[WorkloadKey, Assessment]:
    """A workload whose series have stopped is assessed as of its last window."""
    assessments = {}
    for key, replicas in sorted(reading.workloads.items(), key=lambda each: str(each[0])):
        if (expected := expectations_of(key, entries)) is None:
            continue
        at = reading.late.get(key, end)
        # Flagger runs a canary as one Deployment, beside another that is called NAME-primary.
        primary = reading.workloads.get(key._replace(workload=f"{key.workload}-primary"))
        try:
            found = assess(replicas, at, expected)
            assessments[key] = _against(found, replicas, primary, expected) if primary else found
        except Exception:
            # One workload's odd series must not stop the others from paging.
            log.exception("a workload cannot be assessed", workload=key.workload)
            if key in earlier:
                assessments[key] = earlier[key]
    return assessments


def _against(
    found: Assessment, canary: list[Replica], primary: list[Replica], expected: Expectations
) -> Assessment:
    """The same, but for the gate, which holds the canary to its primary."""
    others = [replace(each, revision=f"primary/{each.revision}") for each in primary]
    together = assess([*others, *canary], found.at, expected)
    gates = {each.revision: each.against_others for each in together.revisions}
    revisions = (
        replace(x, against_others=gates[x.revision]) for x in found.revisions if x.revision in gates
    )
    return replace(found, revisions=tuple(revisions))
