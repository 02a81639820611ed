"""What `doctor` finds, from a few seconds of watching a node."""

from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum

from msgspec import Struct

from gpu_regime.core.advice.guidance import is_held_back
from gpu_regime.core.cluster import OperatorMode
from gpu_regime.core.decode.records import Blindness
from gpu_regime.core.device_tracker import GPM_SILENT
from gpu_regime.core.engines import EngineSample, EngineStatus, EngineTarget, Role
from gpu_regime.core.quantities import counted
from gpu_regime.core.regime.evidence import is_gpm_silent
from gpu_regime.core.regime.records import Source, Verdict
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import GpuStatus, Observation, Snapshot
from gpu_regime.server.notices import XID, missing_gpus
from gpu_regime.server.words import SOURCES, throttled_by


class Level(StrEnum):
    OK = "ok"
    NOTE = "note"  # as configured, and worth knowing
    WARN = "warn"  # something works less well than it could
    FAIL = "fail"  # some GPU, or all of them, cannot be given a regime


class Check(Struct, frozen=True):
    level: Level
    text: str
    remedy: str | None = None


class Watched(Struct, frozen=True):
    settings: Settings
    observation: Observation  # also of GPUs that never gave a UUID, which no snapshot lists
    snapshot: Snapshot
    answers: dict[str, EngineSample]  # the latest of each engine, by id


_ENGINE_FLAGS = (
    "Check the address, and that the engine serves metrics: vLLM and TGI do by default, SGLang "
    "needs --enable-metrics, llama.cpp --metrics, and trtllm-serve return_perf_metrics and "
    "enable_iter_perf_stats."
)
_NAME_IN_CONFIG = "If one runs there, list its metrics URL under engines."
_NAME_IN_CLUSTER = (
    "Only a pod that shows a sign of being an engine is contacted. If one runs there, annotate its "
    "pod with gpu-regime/port."
)
_MORE_PIPES = (
    "Add DCGM_FI_PROF_SM_UTIL_RATIO and DCGM_FI_PROF_FP16_, FP32_ and FP64_UTIL_RATIO to "
    "dcgm-exporter's counters, so that work outside the tensor cores is seen. Before release 4.9 "
    "they are DCGM_FI_PROF_SM_ACTIVE and DCGM_FI_PROF_PIPE_FP16_, FP32_ and FP64_ACTIVE."
)
_DRAM_FIELD = "DCGM_FI_PROF_DRAM_UTIL_RATIO (before release 4.9, DCGM_FI_PROF_DRAM_ACTIVE)"
_NRI = (
    "install the chart with examples/gpu-operator-nri.yaml, in the operator's namespace or in one "
    "that its toolkit's NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES lists"
)
_DRA = (
    "install the chart with examples/gpu-operator-dra.yaml, in a namespace that has the label "
    "resource.kubernetes.io/admin-access=true"
)
_NO_DRIVER_IN_POD = {
    OperatorMode.NRI: f"The GPU Operator is in NRI mode on this node: {_NRI}.",
    OperatorMode.DRA: f"The GPU Operator is in DRA mode on this node: {_DRA}.",
    None: (
        "Set the chart's runtimeClassName to NVIDIA's runtime. Where the GPU Operator has "
        f"cdi.nriPluginEnabled, {_NRI}. In its DRA mode, {_DRA}."
    ),
}
_HIDDEN_MIG_IN_POD = (
    "If `nvidia-smi -L` on the node lists instances, this pod may not see them. Install the chart "
    "with privileged: true, or run dcgm-exporter, which names the instances and their pods."
)
_HIDDEN_MIG_ON_HOST = (
    "If `nvidia-smi -L` as root lists instances, this process may not see them. Let it read "
    "/dev/nvidia-caps (in a container: NVIDIA_MIG_MONITOR_DEVICES=all and SYS_ADMIN), or set "
    "dcgm.url, since dcgm-exporter names the instances."
)
_NO_POD_OWNERS = (
    "Run dcgm-exporter on this node with DCGM_EXPORTER_KUBERNETES=true, or set the chart's "
    "podAttribution.source to kubelet."
)


def checkup(watched: Watched, obstacles: Sequence[str]) -> dict[str, list[Check]]:
    """By heading. `obstacles` are those of this host and process to the clock test."""
    sections = {
        "Driver": _driver(watched),
        "GPUs": _gpus(watched),
        "Other sources": _sources(watched),
        "Engines": _engines(watched),
        "Clock test": _clock_test(watched, obstacles),
    }
    return {heading: found for heading, each in sections.items() if (found := list(each))}


def has_heard_from_all(watched: Watched) -> bool:
    """Whether every source has either answered or failed, so that more watching adds nothing."""
    snapshot, observation = watched.snapshot, watched.observation
    if _unheard_sources(watched):
        return False
    if any(not each.tentative and each.id not in watched.answers for each in observation.engines):
        return False
    if snapshot.source_faults.get("nvml"):
        return True
    if any(map(_awaits_gpm_verdict, snapshot.gpus)):
        return False
    heard = {gpu.key.uuid for gpu in snapshot.gpus if gpu.up} | observation.nvml.gpu_faults.keys()
    return len(heard) >= (snapshot.gpus_expected or 1)


def _awaits_gpm_verdict(gpu: GpuStatus) -> bool:
    """GPM has begun to answer, and the label still rests on the samples from before."""
    if gpu.evidence is None or gpu.verdict is None:
        return False
    return gpu.evidence.source is Source.GPM and gpu.verdict.source is not Source.GPM


def _unheard_sources(watched: Watched) -> list[str]:
    cluster = watched.settings.kubernetes
    used = {
        "dcgm": watched.settings.dcgm.url,
        **dict.fromkeys(cluster.sources, cluster.enabled),
        "slurm": watched.settings.slurm.job_mapping_dir,
    }
    return [name for name, on in used.items() if on and name not in watched.snapshot.source_faults]


def _driver(watched: Watched) -> Iterator[Check]:
    snapshot = watched.snapshot
    fault = snapshot.source_faults.get("nvml")
    if fault or not snapshot.gpus:
        in_pod = fault and watched.settings.kubernetes.enabled and not snapshot.driver_work
        remedy = _NO_DRIVER_IN_POD[watched.observation.cluster.operator_mode] if in_pod else None
        yield Check(Level.FAIL, fault or "NVML has not answered", remedy)
        return
    count = len({gpu.key.uuid for gpu in snapshot.gpus})
    version = snapshot.gpus[0].gpu.driver or "of unknown version"
    yield Check(Level.OK, f"NVIDIA driver {version}, with {counted(count, 'GPU')}")
    if missing := missing_gpus(snapshot):
        remedy = f"{XID} If the count is wrong, set gpus_expected."
        yield Check(Level.FAIL, f"this node {missing}", remedy)


def _name(gpu: GpuStatus) -> str:
    if gpu.instance:
        profile = gpu.instance.profile or "instance that only dcgm-exporter shows"
        return f"GPU {gpu.gpu.index}/{gpu.instance.gpu_instance_id} (MIG {profile})"
    return f"GPU {gpu.gpu.index} ({gpu.gpu.name or gpu.key.uuid})"


def _gpus(watched: Watched) -> Iterator[Check]:
    faults = watched.observation.nvml.gpu_faults
    for name in sorted(faults.keys() - {gpu.key.uuid for gpu in watched.snapshot.gpus}):
        yield Check(Level.FAIL, f"GPU at {name}: {faults[name]}")
    hidden = _HIDDEN_MIG_IN_POD if watched.settings.kubernetes.enabled else _HIDDEN_MIG_ON_HOST
    for gpu in watched.snapshot.gpus:
        if not (gpu.up or gpu.instance):
            yield Check(Level.FAIL, f"{_name(gpu)}: {gpu.fault}")
        elif gpu.up and gpu.gpu.mig_enabled and not gpu.gpu.mig_instances:
            yield Check(Level.NOTE, f"{_name(gpu)}: MIG is on, with no instance to judge", hidden)
        elif gpu.verdict:
            yield _source(gpu, gpu.verdict, watched)
        if is_held_back(gpu):
            text = f"{_name(gpu)}: its clock is held down ({throttled_by(gpu)})"
            yield Check(Level.WARN, text, "Fix power or cooling before tuning anything.")


def _source(gpu: GpuStatus, verdict: Verdict, watched: Watched) -> Check:
    evidence = gpu.evidence or verdict.evidence
    if not evidence:
        text = f"{_name(gpu)}: no source gives any figure, so it has no regime"
        return Check(Level.FAIL, text, _better_source(gpu, watched))
    text = f"{_name(gpu)}: {SOURCES[evidence.source]}"
    # A label from the first samples may rest on a worse source than the present one.
    now = f"; regime now: {verdict.regime}" if verdict.source is evidence.source else ""
    if evidence.source is Source.NVML:
        lack = "is not reported" if evidence.dram_ratio is None else "is an estimate"
        text += f", so DRAM activity {lack} and confidence is low{now}"
        return Check(Level.WARN, text, _better_source(gpu, watched))
    if evidence.dram_ratio is None:
        remedy = f"Have dcgm-exporter export {_DRAM_FIELD}."
        return Check(Level.WARN, f"{text}, without DRAM activity{now}", remedy)
    if not evidence.all_pipes_measured:
        pipes = _MORE_PIPES if evidence.source is Source.DCGM else None
        return Check(Level.WARN, f"{text}, without some arithmetic pipes{now}", pipes)
    return Check(Level.OK, text + now)


def _better_source(gpu: GpuStatus, watched: Watched) -> str:
    faults = watched.snapshot.source_faults
    if "dcgm" not in faults:
        dcgm = "Run dcgm-exporter on this node, and set dcgm.url."
    elif faults["dcgm"]:
        dcgm = "Fix dcgm-exporter, which cannot be read."
    else:
        dcgm = f"dcgm-exporter has no current {_DRAM_FIELD} for it: check its counters."
    # `doctor` may end before zeros have lasted long enough to count as a fault.
    silent = GPM_SILENT if gpu.sample and is_gpm_silent(gpu.sample) else None
    if fault := gpu.gpm_fault or silent:
        return f"Its GPM counters fail ({fault}): a new container may help. {dcgm}"
    if watched.settings.gpm.enabled:
        return f"It gives no GPM counters, which need Hopper or later. {dcgm}"
    return f"On Hopper or later, set gpm.enabled to true. Otherwise: {dcgm}"


def _sources(watched: Watched) -> Iterator[Check]:
    for source, fault in watched.snapshot.source_faults.items():
        if source != "nvml" and (fault or source != "gpm"):
            yield Check(Level.WARN if fault else Level.OK, f"{source}: {fault or 'answers'}")
    for source in _unheard_sources(watched):
        yield Check(Level.WARN, f"{source}: no answer yet")
    cluster = watched.settings.kubernetes
    needs_dcgm = cluster.enabled and cluster.read_pods and not cluster.pod_resources_socket
    if needs_dcgm and "dcgm" not in watched.snapshot.source_faults:
        text = "the kubelet is not read and no dcgm-exporter was found, so no GPU has a workload"
        yield Check(Level.WARN, text, _NO_POD_OWNERS)


def _engines(watched: Watched) -> Iterator[Check]:
    statuses = {engine.id: engine for engine in watched.snapshot.engines}
    for target in watched.observation.engines:
        if target.fault:
            level = Level.NOTE if target.tentative else Level.WARN
            yield Check(level, f"{target.id}: {target.fault}")
        elif target.id in statuses:
            yield from _engine(target, statuses[target.id], watched)
        else:
            text = f"{target.id}: holds a GPU, and has not answered as an engine"
            yield Check(Level.NOTE, text, f"If it is one: {_ENGINE_FLAGS}")
    gpus = watched.snapshot.gpus
    blind = _places(x for x in gpus if x.decode and x.decode.blindness is Blindness.NO_ENGINE)
    if blind or not (watched.observation.engines or gpus):
        text = f"no engine is known{blind and f' on {blind}'}, so there is no decode dram%"
        in_pod = watched.settings.kubernetes.enabled
        yield Check(Level.NOTE, text, _NAME_IN_CLUSTER if in_pod else _NAME_IN_CONFIG)


def _places(gpus: Iterable[GpuStatus]) -> str:
    """As in "GPU 0, 1", or empty."""
    indexes = ", ".join(dict.fromkeys(str(gpu.gpu.index) for gpu in gpus))
    return indexes and f"GPU {indexes}"


def _engine(target: EngineTarget, engine: EngineStatus, watched: Watched) -> Iterator[Check]:
    answer = watched.answers.get(target.id)
    if not engine.up:
        fault = engine.fault or "no answer yet"
        yield Check(Level.WARN, f"{target.id}: {', '.join(target.urls)}: {fault}", _ENGINE_FLAGS)
    else:
        serving = f" serving {engine.model_name}" if engine.model_name else ""
        places = _places(gpu for gpu in watched.snapshot.gpus if engine in gpu.engines)
        text = f"{target.id}: {engine.kind}{serving} on {places or 'no GPU'}"
        if answer and answer.no_phase:
            yield Check(Level.WARN, f"{text}; decode cannot be judged", answer.no_phase)
        else:
            wants_model = target.model is None and target.role is not Role.PREFILL
            remedy = "Give it its model (a config.json) to get the roofline too."
            yield Check(Level.OK, text, remedy if wants_model else None)
    if misplaced := watched.snapshot.unplaced_engines.get(target.id):
        yield Check(Level.WARN, f"{target.id}: {misplaced}")


def _clock_test(watched: Watched, obstacles: Sequence[str]) -> Iterator[Check]:
    settings, gpus = watched.settings.perturbation, watched.snapshot.gpus
    found = list(obstacles)
    if not any(gpu.up for gpu in gpus):
        found.append("no GPU answers")
    elif all(gpu.gpu.mig_enabled for gpu in gpus):
        found.append("every GPU is under MIG")
    state = "off" if not settings.enabled else "on, as a dry run" if settings.dry_run else "on"
    if found:
        level = Level.WARN if settings.enabled else Level.NOTE
        yield Check(Level.NOTE, f"it is {state}")
        yield from (Check(level, f"obstacle: {each}") for each in found)
    else:
        # Only a lock would tell, and this must change nothing.
        yield Check(Level.OK, f"it is {state}, and could run if the driver accepts a clock lock")
        if split := _places(gpu for gpu in gpus if gpu.gpu.mig_enabled):
            yield Check(Level.NOTE, f"{split} would be skipped, being under MIG")
    for uuid in sorted(watched.snapshot.restore_pending):
        text = f"the cluster has a clock lock on record for {uuid}"
        yield Check(Level.WARN, text, "Unless a test is running, run gpu-regime restore-clocks.")
