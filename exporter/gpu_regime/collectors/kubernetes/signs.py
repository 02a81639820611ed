"""Tells an inference engine's pod from others by its spec, before anything is sent to it.

HTTP sent to a training job's rendezvous can upset the job, so other pods are left alone.
"""

import re

from gpu_regime.collectors.kubernetes.objects import Container, Pod

_SERVER_COMMAND = re.compile(
    r"""vllm[\s"']+serve|vllm\.entrypoints|sglang[\s"']+serve|sglang\.launch_server|trtllm-serve"""
    r"|tritonserver|text-generation-launcher|text-embeddings-router|llama-server"
    r"|dynamo\.(?:vllm|sglang|trtllm)|--served.model.name"
)
# An engine's name in an image, a name or a command. Training images have these too, for rollouts.
_ENGINE_WORD = re.compile(
    r"vllm|sglang|trtllm|tensorrt.?llm|triton.?(?:server|inference)|llama.?cpp|llm-d|ai-dynamo"
    r"|text-(?:generation|embeddings)|huggingfaceserver|ray-llm|\b(?:nim|tgi|tei)\b"
    r"|--(?:gpu.memory.utilization|max.model.len|mem-fraction-static)",
    re.IGNORECASE,
)
# A launcher, or a script or module with "train" in its name. A model's path may have that word too.
_TRAINING_COMMAND = re.compile(
    r"\b(?:torchrun|deepspeed|mpirun|accelerate\s+launch)\s|torch\.distributed|--rdzv"
    r"|train\w{0,40}\.(?:py|sh)\b|-m\s[\w.]{0,80}train"
)
_TRAINING_OWNERS = frozenset({"PyTorchJob", "MPIJob", "TFJob", "JAXJob", "PaddleJob", "XGBoostJob"})
_RENDEZVOUS_VARIABLES = frozenset({"MASTER_ADDR", "MASTER_PORT", "PET_RDZV_ENDPOINT"})
_GPU_RESOURCE = re.compile(r"gpu|/mig-")


def is_engine(pod: Pod) -> bool:
    """By a serving stack's labels, a server's command, or an engine's name outside training."""
    meta, labels = pod.metadata, pod.metadata.labels
    if labels.llm_d_role or labels.dynamo_graph or labels.kserve_service or labels.ray_serve:
        return True
    if meta.annotations.kserve_port or _SERVER_COMMAND.search(pod.command_line):
        return True
    names = [meta.name, labels.app, labels.app_name, pod.command_line]
    names += [f"{each.name} {each.image}" for each in pod.containers]
    return _ENGINE_WORD.search(" ".join(names)) is not None and not _may_train(pod)


def _may_train(pod: Pod) -> bool:
    """A training script may have any name, but it runs to completion or has a rendezvous."""
    in_job = any(each.kind == "Job" for each in pod.metadata.owner_references)
    variables = {variable.name for each in pod.containers for variable in each.env}
    return in_job or not variables.isdisjoint(_RENDEZVOUS_VARIABLES) or is_training(pod)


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
