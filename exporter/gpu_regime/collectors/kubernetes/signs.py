"""Tells an inference engine's pod from others by its spec, before anything is sent to it.

HTTP sent to a training job's rendezvous can upset the job, so other pods are left alone.
"""

import re

from gpu_regime.collectors.engines.readers import ENGINE_WORD, SERVER_COMMAND
from gpu_regime.collectors.kubernetes.objects import Container, Pod

# A launcher, or a script or module with "train" in its name. A model's path may have that word too.
_TRAINING_COMMAND = re.compile(
    r"\b(?:torchrun|deepspeed|mpirun|accelerate\s+launch)\s|torch\.distributed|--rdzv"
    r"|train\w{0,40}\.(?:py|sh)\b|-m\s[\w.]{0,80}train"
)
_TRAINING_OWNERS = frozenset({"PyTorchJob", "MPIJob", "TFJob", "JAXJob", "PaddleJob", "XGBoostJob"})
_RENDEZVOUS_VARIABLES = frozenset({"MASTER_ADDR", "MASTER_PORT", "PET_RDZV_ENDPOINT"})
# Many images' entrypoints run their first argument.
_PROGRAM = re.compile(r"(?:.*/)?(?:python[\d.]*|bash|sh|uv|ray|jupyter|sleep|tail)|.*\.(?:py|sh)")
_GPU_RESOURCE = re.compile(r"gpu|/mig-")


def is_engine(pod: Pod) -> bool:
    """By a serving stack's labels, a server's command, or an engine's name outside training."""
    meta, labels = pod.metadata, pod.metadata.labels
    if labels.llm_d_role or labels.dynamo_graph or labels.kserve_service or labels.ray_serve:
        return True
    if meta.annotations.kserve_port or SERVER_COMMAND.search(pod.command_line):
        return True
    names = [meta.name, labels.app, labels.app_name, pod.command_line]
    names += [f"{each.name} {each.image}" for each in pod.containers]
    return ENGINE_WORD.search(" ".join(names)) is not None and not _may_train(pod)


def _may_train(pod: Pod) -> bool:
    """Training uses engines' images too, for rollouts, and its script may have any name."""
    in_job = any(each.kind == "Job" for each in pod.metadata.owner_references)
    variables = {variable.name for each in pod.containers for variable in each.env}
    if in_job or is_training(pod) or not variables.isdisjoint(_RENDEZVOUS_VARIABLES):
        return True
    return not any(_serves(each, pod) for each in gpu_containers(pod) or pod.spec.containers)


def _serves(container: Container, pod: Pod) -> bool:
    """Whether it has an HTTP probe, or runs its image's own program and is meant never to end."""
    probes = (container.readiness_probe, container.liveness_probe, container.startup_probe)
    if any(probe and probe.http_get for probe in probes):
        return True
    own_program = container.command or (container.args and _PROGRAM.fullmatch(container.args[0]))
    return not own_program and pod.spec.restart_policy == "Always"


def is_training(pod: Pod) -> bool:
    by_owner = any(each.kind in _TRAINING_OWNERS for each in pod.metadata.owner_references)
    return by_owner or _TRAINING_COMMAND.search(pod.command_line) is not None


def gpu_containers(pod: Pod) -> list[Container]:
    """By what they request, since the kubelet of another node cannot be asked."""
    return [
        each
        for each in pod.spec.containers
        if each.resources.claims or any(map(_GPU_RESOURCE.search, each.resources.limits))
    ]
