"""What a pod says of itself: its options, its workload, and whether it is an inference engine.

Any tenant writes annotations and labels, so none is trusted. HTTP sent to a training job's
rendezvous can upset the job, so an engine is told by its spec, before anything is sent to it.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import TypeVar

from gpu_regime.collectors.engines.readers import ENGINE_WORD, SERVER_COMMAND
from gpu_regime.collectors.kubernetes.objects import APP_NAME, LEADER_WORKER_SET, Container, Pod
from gpu_regime.collectors.pod_names import WorkloadName, workload_of_controller
from gpu_regime.core.engines import Role
from gpu_regime.core.quantities import DAY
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
_DYNAMO_GRAPH = "nvidia.com/dynamo-graph-deployment-name"
_STACK_LABELS = (LLM_D_ROLE, _DYNAMO_GRAPH, "serving.kserve.io/inferenceservice", "ray.io/serve")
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
_SET = "disaggregatedset.x-k8s.io"
_GROUP_REVISION = f"{LEADER_WORKER_SET}/template-revision-hash"
# These operators make several controllers for one workload, or a new one for each revision. Each
# row has the labels that together give the name, and those that may hold the revision.
_OPERATORS: Sequence[tuple[list[str], list[str]]] = (
    (
        [_DYNAMO_GRAPH, "nvidia.com/dynamo-component"],
        ["nvidia.com/dynamo-worker-hash", "pod-template-hash", _GROUP_REVISION],
    ),
    ([f"{_SET}/name", f"{_SET}/role"], [f"{_SET}/revision"]),
    ([f"{LEADER_WORKER_SET}/name"], [_GROUP_REVISION]),
    (["serving.knative.dev/service"], ["serving.knative.dev/revision"]),
    (["jobset.sigs.k8s.io/jobset-name"], []),
)
# A CronJob names each Job for the minute since 1970 at which it was due.
_CRON_JOB_RUN = re.compile(r"(.+)-(\d{8})", re.ASCII)
# A run's pods start after that minute: soon, or later when it was queued or is being retried.
_LATEST_RUN_SECONDS = 7 * DAY
_CLOCK_SKEW_SECONDS = 60

T = TypeVar("T")


class KnownPod:
    def __init__(self, pod: Pod) -> None:
        self.pod = pod
        self.faults: dict[str, str] = {}  # by annotation
        given, read = pod.metadata.annotations, self._read
        llm_d_role = Role.PREFILL if pod.label(LLM_D_ROLE) in _LLM_D_PREFILL_ROLES else None
        self.role = read("role", given.role, _role) or llm_d_role
        self.model = read("model", given.model, model_from_text)
        self.threshold_ratio = read("threshold", given.threshold, lambda v: float(Ratio.parse(v)))
        self._workload = read("workload", given.workload, _name)
        self._revision = read("revision", given.revision, _name)
        self.port = read("port", given.port, lambda value: _port(value, pod))
        self.path = read("path", given.path, lambda value: _path(value, pod)) or ""
        scrape = read("scrape", given.scrape, _switch)
        self.scrape = scrape is not False
        # Only an engine has a use for these annotations, so any of them is a sign of one.
        signs = (scrape, given.port, given.path, given.role, given.model, given.threshold)
        self.is_engine = any(signs) or _is_engine(pod)  # so its ports may be tried
        hinted_port, self.hinted_path = _hints(pod)
        self.hinted_port = hinted_port if self.is_engine or not _is_training(pod) else None
        if given.clock_test is None:
            # Its group has pods on other nodes, and a test must never slow part of a group.
            self.allows_clock_test = not pod.lws_label("name")
        else:
            # People mostly write this one to opt out, so a misspelt value opts out too.
            self.allows_clock_test = bool(read("clock-test", given.clock_test, _switch))

    def workload_name(self) -> WorkloadName:
        """The top owner, unless the pod's annotations say otherwise."""
        name, revision = top_owner(self.pod)
        if self._workload and not revision and self.pod.controller:
            revision = name  # such an operator makes a new controller for each rollout
        return WorkloadName(self._workload or name, self._revision or revision)

    def _read(self, name: str, value: str | None, parse: Callable[[str], T]) -> T | None:
        if value is None:
            return None
        try:
            if name != "model" and len(value) > _LONGEST_VALUE_CHARACTERS:
                raise ValueError(f"over the limit of {_LONGEST_VALUE_CHARACTERS} characters")
            return parse(value.strip())
        # Any error, so that one pod's bad value cannot stop the discovery of the others.
        except Exception as error:  # noqa: BLE001
            self.faults[f"gpu-regime/{name}"] = str(error)[:_LONGEST_CAUSE_CHARACTERS]
            return None


def top_owner(pod: Pod) -> WorkloadName:
    """From the pod alone, so that we need no right to read ReplicaSets or Jobs."""
    for naming, revising in _OPERATORS:
        if all(map(pod.label, naming)):
            name = "-".join(map(pod.label, naming)).lower()
            return WorkloadName(name, next(filter(None, map(pod.label, revising)), None))
    if cluster := pod.label("ray.io/cluster"):
        return workload_of_controller("RayCluster", cluster)
    owner = pod.controller
    if owner is None:
        return WorkloadName(pod.metadata.name)
    if owner.kind == "RayCluster":
        return workload_of_controller(owner.kind, owner.name)
    if owner.kind == "ReplicaSet":
        revision = pod.label("pod-template-hash") or pod.label("rollouts-pod-template-hash")
        return WorkloadName(owner.name.removesuffix(f"-{revision}"), revision or None)
    if owner.kind == "Job":
        return WorkloadName(_cron_job(owner.name, pod.metadata.creation_timestamp) or owner.name)
    revision = pod.label("controller-revision-hash").removeprefix(f"{owner.name}-")
    return WorkloadName(owner.name, revision or None)


def _cron_job(job: str, pod_created: str | None) -> str | None:
    match = _CRON_JOB_RUN.fullmatch(job)
    if match is None or pod_created is None:
        return None
    late_seconds = datetime.fromisoformat(pod_created).timestamp() - 60 * int(match[2])
    return match[1] if -_CLOCK_SKEW_SECONDS <= late_seconds <= _LATEST_RUN_SECONDS else None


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
