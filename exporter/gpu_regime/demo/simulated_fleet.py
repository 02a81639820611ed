"""A simulated Kubernetes fleet over days: which pod holds each GPU, and what it does with it.

Everything follows from the time alone, so any stretch can be asked for at any step.
"""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_regime.core.quantities import DAY, HOUR
from gpu_regime.core.regime.records import Regime
from gpu_regime.demo.fleet_traffic import Floats, Served, Server, noise, serve
from gpu_regime.demo.physics import GPU_NAME

Mask = NDArray[np.bool_]

GPUS_PER_NODE = 8
# How long before the end support-bot's slower revision is rolled out, and the summarizer's traffic
# begins to surge. In a short history it is this share of it.
_TROUBLE_SECONDS = 10 * HOUR
_TROUBLE_SHARE = 0.4
# Kubernetes makes up names from these characters alone.
_NAME_CHARACTERS = "bcdfghjklmnpqrstvwxz2456789"
_WOBBLE_RATIO = 0.005
_MIG_WATTS = 400.0


class Work(NamedTuple):
    """What a GPU's counters read, and the regime that the work was built to be in."""

    regime: Regime
    busy: float | Floats
    tensor: float | Floats
    dram: float | Floats
    watts: float | Floats


class Pod(NamedTuple):
    namespace: str
    workload: str
    name: str
    revision: str | None = None


class FleetGpu(NamedTuple):
    """A GPU or a MIG instance."""

    node: str
    number: int
    uuid: str
    instance: int | None = None
    profile: str | None = None


class Use(NamedTuple):
    pod: Pod | None
    when: Mask  # for each of the times that were asked for
    work: Work
    served: Served | None = None


class _Scene(NamedTuple):
    times: Floats
    trouble_at: float
    suffix: str  # of the namespaces in this copy of the fleet

    @property
    def hour(self) -> Floats:
        return self.times % DAY / HOUR

    @property
    def always(self) -> Mask:
        return np.ones(len(self.times), bool)

    def between(self, first_hour: int, last_hour: int) -> Mask:
        return (first_hour <= self.hour) & (self.hour < last_hour)

    def daily(self, at_night: float, at_peak: float) -> Floats:
        load: Floats = (1 - np.cos(2 * np.pi * (self.hour - 3) / 24)) / 2
        return at_night + (at_peak - at_night) * load

    def replica(self, namespace: str, deployment: str, number: int, revision: int = 1) -> Pod:
        digest = _made_up(f"{deployment} {revision}", 10, "456789bcdf")
        name = f"{deployment}-{digest}-{_made_up(f'{digest} {number}', 5)}"
        return Pod(namespace + self.suffix, deployment, name, digest)

    def member(self, namespace: str, stateful_set: str, number: int) -> Pod:
        return Pod(namespace + self.suffix, stateful_set, f"{stateful_set}-{number}")

    def serving(self, pod: Pod, server: Server, rate: Floats) -> Iterator[Use]:
        served = serve(server, self.times, rate, f"{pod.namespace}/{pod.name}")
        busy, tensor, dram = served.gpu_busy, served.tensor, served.dram
        watts = 110 + 590 * np.minimum(0.5 * dram + 0.9 * tensor, 1)
        regime = Regime.MEMORY if server.host_seconds < server.weight_seconds else Regime.LATENCY
        yield Use(pod, rate > 0, Work(regime, busy, tensor, dram, watts), served)
        yield Use(pod, rate == 0, IDLE, served)


IDLE = Work(Regime.IDLE, 0.0, 0.0, 0.0, 72.0)
_TRAINING = Work(Regime.COMPUTE, 0.98, 0.72, 0.34, 660.0)
_STARVED = Work(Regime.LATENCY, 0.38, 0.17, 0.12, 270.0)
_TINY_KERNELS = Work(Regime.LATENCY, 0.96, 0.02, 0.03, 150.0)
_BALANCED = Work(Regime.BALANCED, 0.97, 0.66, 0.67, 680.0)

# From the times, and a GPU's place among the workload's own.
_Schedule = Callable[[_Scene, int], Iterator[Use]]


class Fleet:
    """48 GPUs for each copy. Its troubles begin some hours before `end`, and go on after it."""

    def __init__(self, start: float, end: float, copies: int = 1) -> None:
        self.start = start
        self.end = end
        self.copies = copies
        self.trouble_at = end - min(_TROUBLE_SECONDS, _TROUBLE_SHARE * (end - start))

    def uses(self, times: Floats) -> Iterator[tuple[FleetGpu, Use]]:
        for copy in range(self.copies):
            scene = _Scene(times, self.trouble_at, f"-{copy + 1}" if copy else "")
            for gpu, schedule, place in _slots(copy, scene.suffix):
                yield from ((gpu, use) for use in schedule(scene, place) if use.when.any())

    def dcgm_series(self, times: Floats) -> Iterator[tuple[str, dict[str, str], Floats]]:
        """dcgm-exporter's default fields, with kube-prometheus-stack's labels. NaN is absent."""
        found: dict[tuple[FleetGpu, Pod | None], Floats] = {}
        for gpu, (pod, when, (_, busy, tensor, dram, watts), _) in self.uses(times):
            wobble = 1 + _WOBBLE_RATIO * noise(times, gpu.uuid)
            # Each MIG instance repeats the whole GPU's power.
            rows = [x * wobble for x in (busy, tensor, dram, _MIG_WATTS if gpu.profile else watts)]
            if not gpu.profile:
                memory_busy = np.minimum(dram / 0.77, busy)
                rows += [np.round(100 * x) + 0 * times for x in (busy, memory_busy)]
            found[gpu, pod] = np.where(when, np.round(rows, 5), found.get((gpu, pod), np.nan))
        for (gpu, pod), values in found.items():
            for name, row in zip(DCGM_NAMES, values, strict=False):
                yield name, _labels(gpu, pod), row


DCGM_NAMES = (
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE",
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE",
    "DCGM_FI_PROF_DRAM_ACTIVE",
    "DCGM_FI_DEV_POWER_USAGE",
    "DCGM_FI_DEV_GPU_UTIL",
    "DCGM_FI_DEV_MEM_COPY_UTIL",
)


def _chat(scene: _Scene, place: int) -> Iterator[Use]:
    pod, server = scene.replica("inference", "chat", place // 2), Server("llama-3.1-70b", 0.024, 2)
    return scene.serving(pod, server._replace(kv_tokens=38_000), scene.daily(2.4, 4))


def _support_bot(scene: _Scene, place: int) -> Iterator[Use]:
    """Its second revision has CUDA graphs switched off, so each step waits for the host."""
    server, is_new = Server("llama-3.1-8b", 0.0058), scene.times > scene.trouble_at
    for revision, when, host_seconds in ((1, ~is_new, 0.0005), (2, is_new, 0.008)):
        pod = scene.replica("inference", "support-bot", place, revision)
        own = server._replace(host_seconds=host_seconds, kv_tokens=50_000)
        uses = scene.serving(pod, own, scene.daily(2.5, 5.5))
        yield from (each._replace(when=each.when & when) for each in uses)


def _summarizer(scene: _Scene, place: int) -> Iterator[Use]:
    """Its traffic surges, until its replicas can no longer keep up."""
    surge = np.clip((scene.times - scene.trouble_at) / (HOUR / 2), 0, 1)
    rate = scene.daily(2.5, 5) * (1 - surge) + 13 * surge
    server = Server("qwen2.5-14b", 0.011, prompt_tokens=900, kv_tokens=90_000, most_requests=512)
    return scene.serving(scene.replica("inference", "summarizer", place), server, rate)


def _translator(scene: _Scene, place: int) -> Iterator[Use]:
    """It has four replicas, where one or two would do."""
    pod, server = scene.replica("inference", "translator", place), Server("mistral-7b", 0.0055)
    return scene.serving(pod, server, scene.daily(2.2, 6))


def _autocomplete(scene: _Scene, place: int) -> Iterator[Use]:
    """A small model, healthy under 70%, that nobody uses at night."""
    pod = scene.replica("inference", "autocomplete", place)
    server = Server("qwen2.5-coder-1.5b", 0.0016, host_seconds=0.0007, kv_tokens=12_000)
    rate = scene.daily(5, 12) * scene.between(7, 21)
    return scene.serving(pod, server, rate)


def _pretrain(scene: _Scene, place: int) -> Iterator[Use]:
    """It stops for a checkpoint every two hours."""
    pod, stops = scene.member("training", "pretrain", place // GPUS_PER_NODE), scene.hour % 2 < 0.1
    yield from (Use(pod, stops, IDLE), Use(pod, ~stops, _TRAINING))


def _batch_jobs(scene: _Scene, _place: int) -> Iterator[Use]:
    """Two CronJobs take turns on the same GPUs. The fine-tune waits for its data loader."""
    days = scene.times // DAY
    for name, begins, ends, work in (("finetune", 0, 12, _STARVED), ("eval", 12, 17, _BALANCED)):
        for day in np.unique(days):
            job = f"{name}-{(int(day) * 24 + begins) * 60}"
            pod = Pod(f"training{scene.suffix}", name, f"{job}-{_made_up(job, 5)}")
            yield Use(pod, (days == day) & scene.between(begins, ends), work)
    yield Use(None, scene.between(17, 24), IDLE)


def _notebooks(scene: _Scene, place: int) -> Iterator[Use]:
    pod, works = scene.member("research", "notebook", place), scene.between(9 + place, 11 + place)
    yield from (Use(pod, works, _TRAINING), Use(pod, ~works, IDLE))


def _steady(work: Work, *deployments: str) -> _Schedule:
    """Several deployments share the GPU by time-slicing, and with none it is free."""

    def schedule(scene: _Scene, _place: int) -> Iterator[Use]:
        pods: list[Pod | None] = [scene.replica("search", name, 0) for name in deployments]
        return (Use(pod, scene.always, work) for pod in pods or [None])

    return schedule


_WHOLE_GPUS: tuple[tuple[_Schedule, int], ...] = (
    (_pretrain, 16),
    (_chat, 8),
    (_batch_jobs, 4),
    (_support_bot, 4),
    (_notebooks, 4),
    (_translator, 4),
    (_autocomplete, 2),
    (_summarizer, 2),
    (_steady(_TINY_KERNELS, "ranker", "spellcheck"), 1),
    (_steady(IDLE), 2),
)
_MIG_INSTANCES = ((_steady(_TRAINING, "embedder"), "4g.40gb"), (_steady(IDLE), "3g.40gb"))


def _slots(copy: int, suffix: str) -> Iterator[tuple[FleetGpu, _Schedule, int]]:
    def gpu(number: int) -> FleetGpu:
        node, index = divmod(number, GPUS_PER_NODE)
        uuid = f"GPU-{copy:08x}-0000-4000-8000-{number:012x}"
        return FleetGpu(f"gpu-node-{node}{suffix}", index, uuid)

    places = [(schedule, place) for schedule, count in _WHOLE_GPUS for place in range(count)]
    for number, (schedule, place) in enumerate(places):
        yield gpu(number), schedule, place
    for instance, (schedule, profile) in enumerate(_MIG_INSTANCES, 1):
        yield gpu(len(places))._replace(instance=instance, profile=profile), schedule, 0


def _labels(gpu: FleetGpu, pod: Pod | None) -> dict[str, str]:
    labels = {
        "Hostname": gpu.node,
        "UUID": gpu.uuid,
        "container": "nvidia-dcgm-exporter",
        "device": f"nvidia{gpu.number}",
        "endpoint": "gpu-metrics",
        "gpu": str(gpu.number),
        "instance": f"{gpu.node}:9400",
        "job": "nvidia-dcgm-exporter",
        "modelName": GPU_NAME,
        "namespace": "gpu-operator",
        "pod": f"nvidia-dcgm-exporter-{gpu.node}",
        "service": "nvidia-dcgm-exporter",
    }
    if gpu.profile:
        labels |= {"GPU_I_ID": str(gpu.instance), "GPU_I_PROFILE": gpu.profile}
    if pod:
        owner = {"container": "main", "namespace": pod.namespace, "pod": pod.name}
        labels |= {f"exported_{name}": value for name, value in owner.items()}
    return labels


def _made_up(seed: str, length: int, characters: str = _NAME_CHARACTERS) -> str:
    number = zlib.crc32(seed.encode())
    return "".join(
        characters[number // len(characters) ** place % len(characters)] for place in range(length)
    )
