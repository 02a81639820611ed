"""Tells an inference engine's pod from others by its spec, before anything is sent to it.

HTTP sent to a training job's rendezvous can upset the job, so other pods are left alone.
"""

import re
from collections.abc import Iterable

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
_RENDEZVOUS_FLAG = re.compile(
    r"--(?:master.port|main.process.port|rdzv.endpoint|dist.init.addr|nccl.port"
    r"""|data.parallel.rpc.port)[\s="']++(?:[^\s:]{0,300}+:)?(\d{1,5})\b"""
)


def is_engine(pod: Pod) -> bool:
    """By a serving stack's labels, a server's command, or an engine's name outside training."""
    meta = pod.metadata
    labels = meta.labels
    if labels.llm_d_role or labels.dynamo_graph or labels.kserve_service or labels.ray_serve:
        return True
    command = command_of(pod.containers)
    if meta.annotations.kserve_port or _SERVER_COMMAND.search(command):
        return True
    names = [meta.name, labels.app, labels.app_name, command]
    names += [f"{each.name} {each.image}" for each in pod.containers]
    return _ENGINE_WORD.search(" ".join(names)) is not None and not _may_train(pod)


def _may_train(pod: Pod) -> bool:
    """A training script may have any name, but it runs to completion or has a rendezvous."""
    in_job = any(each.kind == "Job" for each in pod.metadata.owner_references)
    variables = {variable.name for each in pod.containers for variable in each.env}
    return in_job or not variables.isdisjoint(_RENDEZVOUS_VARIABLES) or is_training(pod)


def is_training(pod: Pod) -> bool:
    by_owner = any(each.kind in _TRAINING_OWNERS for each in pod.metadata.owner_references)
    return by_owner or _TRAINING_COMMAND.search(command_of(pod.containers)) is not None


def rendezvous_ports(container: Container) -> set[int]:
    """Those that its command line names. An engine on several nodes has them too."""
    return {int(port) for port in _RENDEZVOUS_FLAG.findall(command_of([container]))}


def command_of(containers: Iterable[Container]) -> str:
    return " ".join(word for each in containers for word in each.command + each.args)
