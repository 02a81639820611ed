"""Who uses each GPU: one name for it, and the role and the threshold that it brings."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeVar

from msgspec import Struct

from gpu_regime.core.cluster import Workload
from gpu_regime.core.engines import EngineStatus, EngineTarget, Role
from gpu_regime.core.gpus import Gpu, GpuKey
from gpu_regime.core.quantities import title_of
from gpu_regime.core.selectors import keys_of, select
from gpu_regime.core.settings import GpuSettings, Settings
from gpu_regime.core.snapshot import GpuStatus

SHARED = "(shared)"

_T = TypeVar("_T")


class Owner(NamedTuple):
    """With no workload, the GPU is unallocated or its owner is unknown."""

    namespace: str | None = None
    workload: str | None = None
    revision: str | None = None
    model: str | None = None
    gpu_model: str | None = None
    engine: str | None = None  # its kind

    @property
    def title(self) -> str:
        return title_of(self.namespace, self.workload)


def owner_of(gpu: GpuStatus) -> Owner:
    """There is only ever one, so that a join on it never meets two."""
    return owner_among(gpu.workloads, gpu.engines, gpu.gpu)


def users_of(holders: Sequence[Workload]) -> Sequence[Workload]:
    """Where Slurm runs in Kubernetes, its daemon's pod holds every GPU, and the job is the user."""
    return [each for each in holders if each.is_job] or holders


def owner_among(holders: Sequence[Workload], engines: Sequence[EngineStatus], gpu: Gpu) -> Owner:
    pods = users_of(holders)
    namespace = _agreed(pod.namespace for pod in pods)
    # Where no scheduler names the workload, the engine's name in config does.
    workload = _agreed(pod.name for pod in pods) or _agreed(each.id for each in engines)
    if namespace == SHARED:
        workload = SHARED
    return Owner(
        namespace,
        workload,
        SHARED if workload == SHARED else _agreed(pod.revision for pod in pods),
        _agreed(engine.model_name for engine in engines if engine.model_name),
        gpu.name,
        _agreed(engine.kind for engine in engines if engine.kind),
    )


def _agreed(values: Iterable[str | None]) -> str | None:
    distinct = set(values)
    return SHARED if len(distinct) > 1 else next(iter(distinct), None)


class Assignment(Struct, frozen=True):
    engines: tuple[EngineTarget, ...]
    workloads: tuple[Workload, ...]
    role: Role | None
    threshold_ratio: float


class Placement(Struct, frozen=True):
    assignments: dict[GpuKey, Assignment]
    gpu_counts: dict[str, int]  # by engine id
    unplaced_engines: dict[str, str]  # by engine id: what is wrong with its list of GPUs


def place(
    gpus: Sequence[Gpu],
    engines: Sequence[EngineTarget],
    workloads: Sequence[Workload],
    settings: Settings,
    model_names: Mapping[str, str | None] = MappingProxyType({}),  # by engine id
) -> Placement:
    placed = [(engine, *_gpus_of(engine, gpus)) for engine in engines]
    held = [(workload, select(workload.gpus, gpus)) for workload in workloads]
    rules = [(rule, select(rule.match, gpus)) for rule in settings.gpus]
    assignments = {
        key: _assign(
            [engine for engine, keys, _ in placed if key in keys],
            [workload for workload, keys in held if key in keys],
            [rule for rule, keys in rules if key in keys],
            settings,
            model_names,
        )
        for gpu in gpus
        for key in keys_of(gpu)
    }
    gpu_counts = {engine.id: len(keys) + engine.gpus_elsewhere for engine, keys, _ in placed}
    unplaced = {engine.id: fault for engine, _, fault in placed if fault and gpus}
    return Placement(assignments, gpu_counts, unplaced)


def _gpus_of(engine: EngineTarget, gpus: Sequence[Gpu]) -> tuple[list[GpuKey], str | None]:
    keys: list[GpuKey] = []
    fault = None
    for selector in engine.gpus:
        found = select([selector], gpus)
        if len(found) == 1:
            keys += found
        elif found:
            # Judging every instance by this engine's traffic would alert on its neighbours.
            fault = f"GPU {selector} has several MIG instances: name one by its MIG-... UUID"
        else:
            fault = f"this node has no GPU {selector}"
    return list(dict.fromkeys(keys)), fault


def _assign(
    engines: list[EngineTarget],
    workloads: list[Workload],
    rules: list[GpuSettings],
    settings: Settings,
    model_names: Mapping[str, str | None],
) -> Assignment:
    roles, thresholds, overridden = set(), [], False
    users: Sequence[EngineTarget | Workload] = users_of(workloads) or engines
    for user in users:
        if isinstance(user, Workload):
            name = user.name or (engines[0].id if len(engines) == 1 else None)
            namespace, models = user.namespace, [model_names.get(x.id) for x in engines] or [None]
        else:
            namespace, name, models = None, user.id, [model_names.get(user.id)]
        entries = [
            entry
            for entry in settings.workloads
            if any(entry.matches(namespace, name, model) for model in models)
        ]
        configured = _last(entry.threshold for entry in entries)
        overridden |= configured is not None
        thresholds.append(user.threshold_ratio if configured is None else configured)
        roles.add(_last(entry.role for entry in entries) or user.role)
    if not overridden:
        # A pod's engine repeats the pod's annotation, which must not undo an entry in the config.
        thresholds += [each.threshold_ratio for each in engines]
        thresholds += [each.threshold_ratio for each in workloads]
    # A pod's word describes a shared GPU only if all of its pods say the same.
    role = _last(rule.role for rule in rules) or (roles.pop() if len(roles) == 1 else None)
    own = [each for each in thresholds if each is not None]
    by_rule = [rule.threshold for rule in rules if rule.threshold is not None]
    threshold = min(own, default=by_rule[-1] if by_rule else settings.decode.threshold)
    return Assignment(tuple(engines), tuple(workloads), role, float(threshold))


def _last(values: Iterable[_T | None]) -> _T | None:
    return next((value for value in reversed(list(values)) if value is not None), None)
