"""The decode step of a workload whose model is known. Only recordings describe models."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpu_regime.core.ownership import owner_of
from gpu_regime.core.profile import totals as read
from gpu_regime.core.profile.records import ProfileKey
from gpu_regime.core.roofline.models import Deployment
from gpu_regime.core.snapshot import Snapshot
from gpu_regime.fleet.report.workload import WorkloadHistory


class MeanStep(NamedTuple):
    deployment: Deployment  # at the mean batch and context
    seconds: float


def deployments_in(snapshot: Snapshot) -> dict[ProfileKey, Deployment]:
    """Of the GPUs that are decoding a known model."""
    found = {}
    for gpu in snapshot.gpus:
        if gpu.roofline and gpu.roofline.deployment and gpu.roofline.regime:
            who = owner_of(gpu)
            names = (who.namespace, who.workload, who.revision, who.model, gpu.gpu.name, who.engine)
            found[ProfileKey(*names)] = gpu.roofline.deployment
    return found


def mean_step(
    work: WorkloadHistory, deployments: Mapping[ProfileKey, Deployment]
) -> MeanStep | None:
    """Of the newest revision."""
    if not deployments:
        return None
    newest = list(work.revisions.values())[-1]
    known = {
        key: read.token_totals(sums)
        for key, sums in read.grouped(newest.profile, lambda part: part.key).items()
        if key in deployments
    }
    if not known:
        return None
    key = max(known, key=lambda each: known[each].seconds)  # the GPU model that decodes most
    totals, step_seconds = known[key], read.step_seconds(known[key])
    if not (step_seconds and totals.request_seconds and totals.seconds):
        return None
    batch = max(totals.request_seconds / totals.seconds, 1)
    context = totals.cached_token_seconds and totals.cached_token_seconds / totals.request_seconds
    return MeanStep(replace(deployments[key], batch=batch, context=context), step_seconds)
