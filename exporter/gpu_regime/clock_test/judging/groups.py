"""Which GPUs must be tested together, and whether they may be tested now."""

from collections.abc import Container, Iterable, Sequence

from gpu_regime.clock_test.records import Exclusion, Reason, StopError
from gpu_regime.core.engines import EngineStatus
from gpu_regime.core.gpus import THROTTLE_FAULTS, GpuSelector
from gpu_regime.core.selectors import select
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import GpuStatus, Snapshot

Group = tuple[str, ...]  # of UUIDs

_OWNER_SOURCES = {"kubelet": "kubelet", "apiserver": "apiserver", "slurm": "Slurm job mapping"}
# These last until someone changes the node, a pod or the config.
_LASTING = (Reason.MIG, Reason.OPTED_OUT, Reason.PARTIAL_GROUP, Reason.UNSUPPORTED)


def groups(snapshot: Snapshot) -> list[Group]:
    """The node's GPUs by UUID, joined wherever they share an engine or a pod."""
    ties: dict[object, set[str]] = {}
    for status in snapshot.gpus:
        engines = [engine.id for engine in status.engines]
        pods = [(workload.namespace, workload.pod) for workload in status.workloads]
        for tie in (status.gpu.index, *engines, *pods):
            ties.setdefault(tie, set()).add(status.gpu.uuid)
    joined: list[set[str]] = []
    for tied in ties.values():
        union = tied.union(*(group for group in joined if group & tied))
        joined = [group for group in joined if not group & tied] + [union]
    index = {status.gpu.uuid: status.gpu.index for status in snapshot.gpus}
    ordered = [tuple(sorted(group, key=index.__getitem__)) for group in joined]
    return sorted(ordered, key=lambda group: index[group[0]])


def selected(selectors: Iterable[GpuSelector], snapshot: Snapshot) -> set[str]:
    return {key.uuid for key in select(selectors, [status.gpu for status in snapshot.gpus])}


def scheduled(snapshot: Snapshot, settings: Settings) -> list[Group]:
    """The selected part of each group. check_testable refuses one that is not the whole group."""
    chosen = selected(settings.perturbation.gpus or [x.gpu.uuid for x in snapshot.gpus], snapshot)
    parts = (tuple(uuid for uuid in group if uuid in chosen) for group in groups(snapshot))
    return [part for part in parts if part]


def exclusions(snapshot: Snapshot, settings: Settings) -> dict[str, Exclusion]:
    """The GPUs that no scheduled test would run on, by UUID."""
    unselected = Exclusion("not_selected", "it is not in perturbation.gpus")
    found = {status.gpu.uuid: unselected for status in snapshot.gpus}
    for uuids in scheduled(snapshot, settings):
        for uuid in uuids:
            del found[uuid]
        try:
            check_testable(uuids, snapshot, settings)
        except StopError as error:
            if error.reason in _LASTING:
                found |= dict.fromkeys(uuids, Exclusion(error.reason.value, str(error)))
    return found


def members(uuids: Container[str], snapshot: Snapshot) -> list[GpuStatus]:
    return [status for status in snapshot.gpus if status.gpu.uuid in uuids]


def engines_of(statuses: Iterable[GpuStatus]) -> list[EngineStatus]:
    return list({engine.id: engine for status in statuses for engine in status.engines}.values())


def check_testable(uuids: Sequence[str], snapshot: Snapshot, settings: Settings) -> None:
    """Raises StopError. All this must hold before a test, and at every tick of it."""
    if snapshot.driver_work:
        raise StopError(Reason.DRIVER_WORK, f"driver work is pending: {snapshot.driver_work}")
    statuses = members(uuids, snapshot)
    if absent := set(uuids) - {status.gpu.uuid for status in statuses}:
        raise StopError(Reason.SOURCE_LOST, f"{min(absent)} is gone")
    for status in statuses:
        _check_gpu(status)
    for engine in engines_of(statuses):
        if not engine.up:
            raise StopError(Reason.SOURCE_LOST, f"engine {engine.id} does not answer")
    for source, name in _OWNER_SOURCES.items():
        if snapshot.source_faults.get(source):
            detail = f"without the {name}, nobody knows whose GPUs these are"
            raise StopError(Reason.SOURCE_LOST, detail)
    _check_whole(uuids, snapshot, settings)


def check_engines(engines: Iterable[EngineStatus], max_queue: int) -> None:
    for engine in engines:
        if engine.stalled:
            raise StopError(Reason.LATENCY, f"engine {engine.id} has stalled")
        if engine.waiting is not None and engine.waiting > max_queue:
            raise StopError(
                Reason.QUEUE,
                f"engine {engine.id} has {engine.waiting:g} requests waiting, "
                f"and perturbation.max_queue is {max_queue}",
            )


def _check_gpu(status: GpuStatus) -> None:
    name = f"GPU {status.gpu.index}"
    if status.gpu.mig_enabled:
        raise StopError(Reason.MIG, f"{name} is in MIG mode, and a lock would slow every tenant")
    if not status.up:
        raise StopError(Reason.SOURCE_LOST, f"{name} does not answer")
    for workload in status.workloads:
        if not workload.allows_clock_test:
            raise StopError(Reason.OPTED_OUT, f"pod {workload.namespace}/{workload.pod} opts out")
    if status.sample is None:
        return
    if not status.sample.sm_clock_mhz or status.sample.gpu_busy_ratio is None:
        raise StopError(Reason.UNSUPPORTED, f"{name} does not report its clock and utilisation")
    if (status.sample.throttle_mask or 0) & THROTTLE_FAULTS:
        raise StopError(Reason.THERMAL, f"{name} is slowed by heat or by its power supply")


def _check_whole(uuids: Sequence[str], snapshot: Snapshot, settings: Settings) -> None:
    tested = set(uuids)
    for group in groups(snapshot):
        if tested & set(group) and not tested >= set(group):
            indexes = sorted({status.gpu.index for status in members(group, snapshot)})
            raise StopError(
                Reason.PARTIAL_GROUP,
                f"GPUs {', '.join(map(str, indexes))} share an engine or a pod, "
                "and are tested all together or not at all",
            )
    claims = [engine.gpus for engine in settings.engines]
    claims += [pod.gpus for status in members(uuids, snapshot) for pod in status.workloads]
    for claim in claims:
        unseen = [each for each in claim if not selected([each], snapshot)]
        if unseen and tested & selected(claim, snapshot):
            detail = f"the work also runs on GPU {unseen[0]}, which is not seen"
            raise StopError(Reason.PARTIAL_GROUP, detail)
