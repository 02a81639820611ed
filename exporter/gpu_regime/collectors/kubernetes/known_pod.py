"""What a pod says of itself: its options, and whether it is an inference engine.

Any tenant writes annotations and labels, so none is trusted. HTTP sent to a training job's
rendezvous can upset the job, so an engine is told by its spec, before anything is sent to it.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from msgspec import Struct

from gpu_regime.collectors.engines.readers import ENGINE_WORD, SERVER_COMMAND
from gpu_regime.collectors.kubernetes.objects import APP_NAME, LEADER_WORKER_SET, Container, Pod
from gpu_regime.core.engines import Role
from gpu_regime.core.roofline.models import Model
from gpu_regime.core.scalars import Ratio
from gpu_regime.roofline.model_config import model_from_text

# Plain segments only: no dot segment, escape, query or anything else that could bend a URL.
_PATH = re.compile(r"(?:/[\w~-][\w.~-]*)+/?", re.ASCII)
_NAME = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)
_LONGEST_VALUE_CHARACTERS = 128  # for all but the model
_LONGEST_CAUSE_CHARACTERS = 300
_LAST_PORT = 65535
# The values of llm-d.ai/role whose pods never decode. Its `decode` is not our decode role: llm-d
# gives that to pods that also compute their own prompts.
_LLM_D_PREFILL_ROLES = frozenset({"prefill", "encode", "encode-prefill"})
LLM_D_ROLE = "llm-d.ai/role"
DYNAMO_GRAPH = "nvidia.com/dynamo-graph-deployment-name"
_STACK_LABELS = (LLM_D_ROLE, DYNAMO_GRAPH, "serving.kserve.io/inferenceservice", "ray.io/serve")
# A launcher, or a script or module with "train" in its name. A model's path may have that word too.
_TRAINING_COMMAND = re.compile(
    r"\b(?:torchrun|deepspeed|mpirun|accelerate\s+launch)\s|torch\.distributed|--rdzv"
    r"|train\w{0,40}\.(?:py|sh)\b|-m\s[\w.]{0,80}train"
)
_TRAINING_OWNERS = ("PyTorchJob", "MPIJob", "TFJob", "JAXJob", "PaddleJob", "XGBoostJob")
_RENDEZVOUS_VARIABLES = frozenset({"MASTER_ADDR", "MASTER_PORT", "PET_RDZV_ENDPOINT"})
# Many images' entrypoints run their first argument.
_PROGRAM = re.compile(r"(?:.*/)?(?:python[\d.]*|bash|sh|uv|ray|jupyter|sleep|tail)|.*\.(?:py|sh)")
_GPU_RESOURCE = re.compile(r"gpu|/mig-")

T = TypeVar("T")


class KnownPod(Struct, frozen=True):
    pod: Pod
    role: Role | None
    model: Model | None
    threshold_ratio: float | None
    workload: str | None
    revision: str | None
    scrape: bool
    is_engine: bool  # it shows a sign of being one, so its ports may be tried
    port: int | None
    path: str
    hinted_port: int | None  # from KServe's or Prometheus's annotations
    hinted_path: str
    allows_clock_test: bool
    faults: dict[str, str]  # by annotation


def read_pod(pod: Pod) -> KnownPod:
    given = pod.metadata.annotations
    faults: dict[str, str] = {}

    def read(name: str, value: str | None, parse: Callable[[str], T]) -> T | None:
        if value is None:
            return None
        try:
            if name != "model" and len(value) > _LONGEST_VALUE_CHARACTERS:
                raise ValueError(f"over the limit of {_LONGEST_VALUE_CHARACTERS} characters")
            return parse(value.strip())
        # Any error, so that one pod's bad value cannot stop the discovery of the others.
        except Exception as error:  # noqa: BLE001
            faults[f"gpu-regime/{name}"] = str(error)[:_LONGEST_CAUSE_CHARACTERS]
            return None

    hinted_port, hinted_path = _hints(pod)
    llm_d_role = Role.PREFILL if pod.label(LLM_D_ROLE) in _LLM_D_PREFILL_ROLES else None
    scrape = read("scrape", given.scrape, _switch)
    # Only an engine has a use for these annotations, so any of them is a sign of one.
    annotated = scrape or given.port or given.path or given.role or given.model or given.threshold
    engine = bool(annotated) or _is_engine(pod)
    return KnownPod(
        pod,
        role=read("role", given.role, _role) or llm_d_role,
        model=read("model", given.model, model_from_text),
        threshold_ratio=read("threshold", given.threshold, lambda v: float(Ratio.parse(v))),
        workload=read("workload", given.workload, _name),
        revision=read("revision", given.revision, _name),
        scrape=scrape is not False,
        is_engine=engine,
        port=read("port", given.port, lambda value: _port(value, pod)),
        path=read("path", given.path, lambda value: _path(value, pod)) or "",
        hinted_port=hinted_port if engine or not _is_training(pod) else None,
        hinted_path=hinted_path,
        allows_clock_test=(
            # Its group has pods on other nodes, and a test must never slow part of a group.
            not pod.label(f"{LEADER_WORKER_SET}/name")
            if given.clock_test is None
            # People mostly write this one to opt out, so a misspelt value opts out too.
            else bool(read("clock-test", given.clock_test, _switch))
        ),
        faults=faults,
    )


def gpu_containers(pod: Pod) -> list[Container]:
    """By what they request, since the kubelet of another node cannot be asked."""
    return [
        each
        for each in pod.spec.containers
        if each.resources.claims or any(map(_GPU_RESOURCE.search, each.resources.limits))
    ]


def _is_engine(pod: Pod) -> bool:
    """By a serving stack's labels, a server's command, or an engine's name outside training."""
    in_a_stack = any(map(pod.label, _STACK_LABELS)) or pod.metadata.annotations.kserve_port
    if in_a_stack or SERVER_COMMAND.search(pod.command_line):
        return True
    names = [pod.metadata.name, pod.label("app"), pod.label(APP_NAME), pod.command_line]
    names += [f"{each.name} {each.image}" for each in pod.containers]
    return ENGINE_WORD.search(" ".join(names)) is not None and not _may_train(pod)


def _may_train(pod: Pod) -> bool:
    """Training uses engines' images too, for rollouts, and its script may have any name."""
    variables = {variable.name for each in pod.containers for variable in each.env}
    if pod.owned_by("Job") or _is_training(pod) or variables & _RENDEZVOUS_VARIABLES:
        return True
    return not any(_serves(each, pod) for each in gpu_containers(pod) or pod.spec.containers)


def _serves(container: Container, pod: Pod) -> bool:
    """Whether it has an HTTP probe, or runs its image's own program and is meant never to end."""
    probes = (container.readiness_probe, container.liveness_probe, container.startup_probe)
    if any(probe and probe.http_get for probe in probes):
        return True
    own_program = container.command or (container.args and _PROGRAM.fullmatch(container.args[0]))
    return not own_program and pod.spec.restart_policy == "Always"


def _is_training(pod: Pod) -> bool:
    return pod.owned_by(*_TRAINING_OWNERS) or bool(_TRAINING_COMMAND.search(pod.command_line))


def _hints(pod: Pod) -> tuple[int | None, str]:
    """These annotations are meant for Prometheus, so one that we cannot use is not reported."""
    given = pod.metadata.annotations
    # KServe's comes first: beside it, prometheus.io/port names a proxy that merges several pages.
    given_port = given.kserve_port or given.prometheus_port or ""
    given_path = given.kserve_path if given.kserve_port else given.prometheus_path
    port, path = None, ""
    with suppress(ValueError):
        port = _port(given_port[:_LONGEST_VALUE_CHARACTERS], pod)
        # /metrics is left to detection, which tries it last: reading trtllm-serve's empties it.
        if given_path is not None and given_path != "/metrics":
            path = _path(given_path[:_LONGEST_VALUE_CHARACTERS], pod)
    return port, path


def _role(value: str) -> Role:
    try:
        return Role(value.lower())
    except ValueError:
        raise ValueError(f"{value!r} is not a role: write decode or prefill") from None


def _name(value: str) -> str:
    if not _NAME.fullmatch(value):
        raise ValueError(
            f"{value!r} is not a name of letters, digits, dots, dashes and underscores"
        )
    return value


def _switch(value: str) -> bool:
    if value.lower() not in ("true", "false"):
        raise ValueError(f'{value!r} is neither "true" nor "false"')
    return value.lower() == "true"


def _port(value: str, pod: Pod) -> int:
    for container in pod.containers:
        for port in container.ports:
            if value and port.protocol == "TCP" and value in (port.name, str(port.container_port)):
                return port.container_port
    if not (value.isascii() and value.isdigit() and 0 < int(value) <= _LAST_PORT):
        raise ValueError(f"{value!r} is neither a port number nor the name of a container port")
    if pod.spec.host_network:
        raise ValueError(f"the pod shares the node's address, and does not declare port {value}")
    return int(value)


def _path(value: str, pod: Pod) -> str:
    if not _PATH.fullmatch(value):
        raise ValueError(f"{value!r} is not a plain path such as /metrics")
    if pod.spec.host_network:
        raise ValueError("the pod shares the node's address, so only engines' own paths are read")
    return value
