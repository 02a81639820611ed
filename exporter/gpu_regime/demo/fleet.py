"""A simulated Kubernetes fleet over days: which pod holds each GPU, and what it does with it."""

import functools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpu_regime.core.regime.records import Regime

GPUS_PER_NODE = 8
CONTEXT_TOKENS = 900
_DAY_SECONDS = 86400
_HOUR_SECONDS = 3600
# When support-bot's slower revision is rolled out, as a share of the history.
_ROLLOUT_SHARE = 0.6
# Kubernetes makes up names from these characters alone.
_NAME_CHARACTERS = "bcdfghjklmnpqrstvwxz2456789"
# Of peak bandwidth, while a decode step's kernels run.
_KERNEL_DRAM_RATIO = 0.84


class FleetServing(NamedTuple):
    model: str
    batch: int = 0
    step_seconds: float = 0.0
    prefill_share: float = 0.0  # of the engine's time
    decode_dram_ratio: float = 0.0


class FleetActivity(NamedTuple):
    """What a GPU's counters read, and the regime that the work was built to be in."""

    regime: Regime
    busy: float
    tensor: float
    dram: float
    watts: float
    serving: FleetServing | None = None


class Pod(NamedTuple):
    namespace: str
    workload: str
    name: str
    owner_kind: str
    owner_name: str


class FleetGpu(NamedTuple):
    """A GPU or a MIG instance."""

    node: str
    number: int
    uuid: str
    instance: int | None = None
    profile: str | None = None


class Use(NamedTuple):
    pods: tuple[Pod, ...]
    activity: FleetActivity


class Moment(NamedTuple):
    at: float  # Unix time
    share: float  # of the history that has passed


IDLE = FleetActivity(Regime.IDLE, 0.0, 0.0, 0.0, 72.0)
_UNALLOCATED = Use((), IDLE)
_TRAINING = FleetActivity(Regime.COMPUTE, 0.98, 0.72, 0.34, 660.0)
_STARVED = FleetActivity(Regime.LATENCY, 0.38, 0.17, 0.12, 270.0)
_TINY_KERNELS = FleetActivity(Regime.LATENCY, 0.96, 0.02, 0.03, 150.0)
_BALANCED = FleetActivity(Regime.BALANCED, 0.97, 0.66, 0.67, 680.0)

# From a moment, the copy of the fleet and a GPU's place among the workload's own.
_Schedule = Callable[[Moment, str, int], Use]


class Fleet:
    """48 GPUs for each copy, with their history from `start` to `end`."""

    def __init__(self, start: float, end: float, copies: int = 1) -> None:
        self.start = start
        self.end = end
        self._slots = [each for copy in range(copies) for each in _slots(copy)]

    def uses(self, at: float) -> Iterator[tuple[FleetGpu, Use]]:
        moment = Moment(at, (at - self.start) / (self.end - self.start))
        for slot, schedule, suffix, place in self._slots:
            yield slot, schedule(moment, suffix, place)


def _chat(moment: Moment, suffix: str, place: int) -> Use:
    pod = _replica(f"inference{suffix}", "chat", 1, place // 2)
    return Use((pod,), _decode("llama-3.1-70b", _batch(moment, 14, 40), 0.024, 0.001, 0.04))


def _support_bot(moment: Moment, suffix: str, place: int) -> Use:
    """Its second revision has CUDA graphs switched off, so each step waits for the host."""
    revision = 1 if moment.share < _ROLLOUT_SHARE else 2
    host_seconds = 0.0005 if revision == 1 else 0.017
    pod = _replica(f"inference{suffix}", "support-bot", revision, place)
    return Use((pod,), _decode("llama-3.1-8b", _batch(moment, 4, 10), 0.0058, host_seconds, 0.03))


def _summarizer(moment: Moment, suffix: str, place: int) -> Use:
    pod = _replica(f"inference{suffix}", "summarizer", 1, place)
    return Use((pod,), _decode("qwen2.5-14b", _batch(moment, 20, 36), 0.011, 0.0008, 0.25))


def _autocomplete(moment: Moment, suffix: str, place: int) -> Use:
    """A small model, healthy under 70%, that nobody uses at night."""
    pod = _replica(f"inference{suffix}", "autocomplete", 1, place)
    if not 7 <= _hour(moment) < 21:
        return Use((pod,), IDLE._replace(serving=FleetServing("qwen2.5-coder-1.5b")))
    return Use((pod,), _decode("qwen2.5-coder-1.5b", _batch(moment, 3, 9), 0.0016, 0.0007, 0.05))


def _pretrain(moment: Moment, suffix: str, place: int) -> Use:
    """It stops for a checkpoint every two hours."""
    pod = _member(f"training{suffix}", "pretrain", place // GPUS_PER_NODE)
    return Use((pod,), IDLE if _hour(moment) % 2 < 0.1 else _TRAINING)


def _batch_jobs(moment: Moment, suffix: str, _place: int) -> Use:
    """Two CronJobs take turns on the same GPUs. The fine-tune waits for its data loader."""
    midnight = int(moment.at - moment.at % _DAY_SECONDS)
    for name, begins, ends, activity in (
        ("finetune", 0, 12, _STARVED),
        ("eval", 12, 17, _BALANCED),
    ):
        if begins <= _hour(moment) < ends:
            job = f"{name}-{(midnight + begins * _HOUR_SECONDS) // 60}"
            pod = Pod(f"training{suffix}", name, f"{job}-{_made_up(job, 5)}", "Job", job)
            return Use((pod,), activity)
    return _UNALLOCATED


def _notebooks(moment: Moment, suffix: str, place: int) -> Use:
    pod = _member(f"research{suffix}", "notebook", place)
    return Use((pod,), _TRAINING if 9 + place <= _hour(moment) < 11 + place else IDLE)


def _rankers(_moment: Moment, suffix: str, _place: int) -> Use:
    """Two workloads share the GPU by time-slicing."""
    pods = tuple(_replica(f"search{suffix}", name, 1, 0) for name in ("ranker", "spellcheck"))
    return Use(pods, _TINY_KERNELS)


def _embedder(_moment: Moment, suffix: str, place: int) -> Use:
    """On the first of two MIG instances."""
    pod = _replica(f"search{suffix}", "embedder", 1, 0)
    return _UNALLOCATED if place else Use((pod,), _TRAINING)


def _nobody(_moment: Moment, _suffix: str, _place: int) -> Use:
    return _UNALLOCATED


_WHOLE_GPUS: tuple[tuple[_Schedule, int], ...] = (
    (_pretrain, 16),
    (_chat, 8),
    (_batch_jobs, 4),
    (_support_bot, 4),
    (_notebooks, 4),
    (_autocomplete, 3),
    (_summarizer, 2),
    (_rankers, 1),
    (_nobody, 5),
)
_MIG_INSTANCES = ((1, "4g.40gb"), (2, "3g.40gb"))


def _slots(copy: int) -> Iterator[tuple[FleetGpu, _Schedule, str, int]]:
    suffix = f"-{copy + 1}" if copy else ""

    def slot(number: int) -> FleetGpu:
        node, index = divmod(number, GPUS_PER_NODE)
        return FleetGpu(
            f"gpu-node-{node}{suffix}", index, f"GPU-{copy:08x}-0000-4000-8000-{number:012x}"
        )

    places = [(schedule, place) for schedule, count in _WHOLE_GPUS for place in range(count)]
    for number, (schedule, place) in enumerate(places):
        yield slot(number), schedule, suffix, place
    for place, (instance, profile) in enumerate(_MIG_INSTANCES):
        yield (
            slot(len(places))._replace(instance=instance, profile=profile),
            _embedder,
            suffix,
            place,
        )


@functools.cache
def _decode(
    model: str, batch: int, weight_seconds: float, host_seconds: float, prefill_share: float
) -> FleetActivity:
    """Each request adds its KV cache to a step's reads, and prefill adds arithmetic."""
    kernel_seconds = weight_seconds * (1 + 0.004 * batch)
    step_seconds = kernel_seconds + host_seconds
    busy = kernel_seconds / step_seconds
    decode_dram = _KERNEL_DRAM_RATIO * busy
    dram = (1 - prefill_share) * decode_dram + prefill_share * 0.06
    tensor = (1 - prefill_share) * busy * 0.003 * batch + prefill_share * 0.75
    return FleetActivity(
        Regime.MEMORY if dram > 0.5 else Regime.LATENCY,
        (1 - prefill_share) * busy + prefill_share,
        tensor,
        dram,
        110 + 590 * min(0.5 * dram + 0.9 * tensor, 1.0),
        FleetServing(model, batch, step_seconds, prefill_share, decode_dram),
    )


def _hour(moment: Moment) -> float:
    return moment.at % _DAY_SECONDS / _HOUR_SECONDS


def _batch(moment: Moment, at_night: int, at_peak: int) -> int:
    load = (1 - math.cos(2 * math.pi * (_hour(moment) - 3) / 24)) / 2
    return round(at_night + load * (at_peak - at_night))


@functools.cache
def _replica(namespace: str, deployment: str, revision: int, number: int) -> Pod:
    replica_set = f"{deployment}-{_made_up(f'{deployment} {revision}', 10, '456789bcdf')}"
    name = f"{replica_set}-{_made_up(f'{replica_set} {number}', 5)}"
    return Pod(namespace, deployment, name, "ReplicaSet", replica_set)


@functools.cache
def _member(namespace: str, stateful_set: str, number: int) -> Pod:
    return Pod(namespace, stateful_set, f"{stateful_set}-{number}", "StatefulSet", stateful_set)


@functools.cache
def _made_up(seed: str, length: int, characters: str = _NAME_CHARACTERS) -> str:
    number = zlib.crc32(seed.encode())
    return "".join(
        characters[number // len(characters) ** place % len(characters)] for place in range(length)
    )
