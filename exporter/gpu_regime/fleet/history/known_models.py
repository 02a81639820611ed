"""The decode step of a workload whose model is known. Only recordings describe models."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpu_regime.core.ownership import owner_of
from gpu_regime.core.profile import totals as read
from gpu_regime.core.profile.records import Profile, ProfileKey
from gpu_regime.core.roofline.models import Deployment
from gpu_regime.core.snapshot import Snapshot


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


def mean_steps(
    profile: Profile, deployments: Mapping[ProfileKey, Deployment]
) -> dict[ProfileKey, MeanStep]:
    steps = {}
    for key, sums in read.grouped(profile, lambda part: part.key).items() if deployments else ():
        totals = read.token_totals(sums)
        waited, seconds = totals.request_seconds, read.step_seconds(totals)
        if key in deployments and seconds and waited and totals.seconds:
            context = totals.cached_token_seconds and totals.cached_token_seconds / waited
            batch = max(waited / totals.seconds, 1)
            steps[key] = MeanStep(replace(deployments[key], batch=batch, context=context), seconds)
    return steps
