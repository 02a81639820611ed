"""Sums up a log, a recording or a run as one verdict for each GPU and each workload."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpu_regime.collectors.engines.tips import advice_and_gains
from gpu_regime.core.advice.by_regime import Advice
from gpu_regime.core.errors import InputError
from gpu_regime.core.gpus import Gpu, GpuKey
from gpu_regime.core.ownership import Owner
from gpu_regime.core.profile.profiler import Profiler
from gpu_regime.core.profile.records import Sums
from gpu_regime.core.profile.totals import decode_dram_ratio, grouped, verdict_of, was_held_back
from gpu_regime.core.regime.records import Verdict
from gpu_regime.core.regime.stragglers import stragglers
from gpu_regime.core.snapshot import GpuStatus, Span
from gpu_regime.core.sums import added, scaled, total
from gpu_regime.files.played import play_all
from gpu_regime.system.textfiles import Progress


class GpuSummary(Struct, frozen=True):
    gpu: Gpu
    gpu_instance_id: int | None
    sums: Sums  # in its own seconds, also for a MIG instance
    verdict: Verdict
    advice: Advice | None
    timeline: tuple[Span, ...]
    owners: tuple[Owner, ...]
    straggler: str | None  # why it is the one that the others of its job wait for


class WorkloadSummary(Struct, frozen=True):
    key: Owner
    sums: Sums  # in GPU-seconds
    verdict: Verdict
    gpus: int
    seconds: float  # for which it held any of them

    @property
    def tokens_per_second(self) -> float | None:
        tokens = self.sums.generated_tokens
        return None if tokens is None else tokens / self.seconds


class Summary(Struct, frozen=True):
    span_seconds: float = 0.0  # from the first sample to the last, with any gaps
    gpus: tuple[GpuSummary, ...] = ()
    workloads: tuple[WorkloadSummary, ...] = ()


def analyze(
    paths: Sequence[str],
    sample_interval_seconds: float | None = None,
    progress: Progress | None = None,
    columns: str | None = None,
) -> tuple[Summary, list[str]]:
    """The summary of a log, and notes on what was assumed or left out. Raises InputError."""
    all_played = play_all(paths, sample_interval_seconds, progress, columns)
    played = next(all_played)
    if other := next(all_played, None):
        raise InputError(
            f"{played.name} and {other.name} are not different metrics of the same GPUs at the "
            "same time; analyze one at a time, or give them all to gpu-regime report"
        )
    summary = summarize(Profiler().add_all(played.ticks))
    if not summary.gpus:
        raise InputError(f"{played.name}: holds no samples of any GPU")
    return summary, played.notes_on_samples()


def summarize(profiler: Profiler) -> Summary:
    profile = profiler.profile()
    on_gpu: dict[GpuKey, dict[Owner, Sums]] = {key: {} for key in profiler.gpus}
    for part, sums in profile.items():
        owners = on_gpu[part.gpu]
        owners[part.key] = added(
            owners.get(part.key, Sums()), _with_its_share(sums, part.gpu_share)
        )
    gpus = _gpus(profiler, {key: on_gpu[key] for key in profiler.gpus if _counts(profiler, key)})
    gpus.sort(key=lambda each: (each.gpu.node or "", each.gpu.index, each.gpu_instance_id or 0))
    workloads = []
    for key, sums in grouped(profile, lambda part: part.key).items():
        if key.workload is not None:
            held = sum(key in owners for owners in on_gpu.values())
            seconds = profiler.owned_seconds[key]
            workloads.append(WorkloadSummary(key, sums, verdict_of(sums), held, seconds))
    workloads.sort(key=lambda each: (each.key.namespace or "", each.key.workload))
    return Summary(profiler.span_seconds, tuple(gpus), tuple(workloads))


def _counts(profiler: Profiler, key: GpuKey) -> bool:
    """A log may name a GPU before its MIG instances, and then only they get a verdict."""
    return key.gpu_instance_id is not None or not any(
        other.uuid == key.uuid and other != key for other in profiler.gpus
    )


def _gpus(profiler: Profiler, owners: dict[GpuKey, dict[Owner, Sums]]) -> list[GpuSummary]:
    latest = {status.key: status for status in profiler.pipeline.snapshot().gpus}
    sums = {key: total(each.values(), Sums()) for key, each in owners.items()}
    # Each GPU as it stood at the end, with the figures of the whole time. It then gets the advice
    # and the comparison with its job that a live one would.
    whole = {
        key: _with_sums(latest.get(key) or GpuStatus(key, profiler.gpus[key], False), each)
        for key, each in sums.items()
    }
    slow = stragglers((whole[key], was_held_back(each)) for key, each in sums.items())
    return [
        GpuSummary(
            profiler.gpus[key],
            key.gpu_instance_id,
            each,
            verdict_of(each),
            advice_and_gains(whole[key], was_held_back(each))[0],
            profiler.timeline(key),
            tuple(owner for owner in owners[key] if owner.workload is not None),
            slow[key].text if key in slow else None,
        )
        for key, each in sums.items()
    ]


def _with_sums(status: GpuStatus, sums: Sums) -> GpuStatus:
    decode = status.decode and replace(status.decode, dram_ratio=decode_dram_ratio(sums))
    return replace(status, verdict=verdict_of(sums), decode=decode)


def _with_its_share(sums: Sums, gpu_share: float) -> Sums:
    """Energy and traffic are measured for the whole GPU, and its MIG instances divide them."""
    device = sums.device
    joules, link_bytes = scaled(device.joules, gpu_share), scaled(device.link_bytes, gpu_share)
    return replace(sums, device=replace(device, joules=joules, link_bytes=link_bytes))
