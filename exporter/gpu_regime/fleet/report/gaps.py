"""What the figures cannot show, and how to get it."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from gpu_regime.core.profile.records import Label, LabelSums
from gpu_regime.core.quantities import HOUR, listed
from gpu_regime.core.regime.records import LatencyCause, Regime, Source
from gpu_regime.fleet.history.records import NO_OWNER, DataGap, Sum, Timeline
from gpu_regime.fleet.report.workload import WorkloadHistory

# Of the working time. A smaller gap changes no decision.
_WORTH_TELLING_SHARE = 0.05
_WORTH_TELLING_OF_ENERGY = 0.005


def data_gaps(
    workloads: Sequence[WorkloadHistory], fleet: Timeline, unpriced: Iterable[str | None]
) -> Iterator[DataGap]:
    if frozen := fleet.total(Sum.FROZEN_SECONDS):
        yield DataGap(
            "frozen_exporter",
            f"For {frozen / HOUR:,.1f} GPU-hours no reading moved by a digit, so they are unknown.",
            "Restart dcgm-exporter on the nodes whose readings stand still.",
        )
    labels = (item for each in workloads for item in each.sums.labels.items())
    # A frozen exporter lacks no counter.
    yield from _of_counters([(x, sums) for x, sums in labels if x.source or not frozen])
    whole, held = fleet.seconds.sum(), sum(each.gpu_seconds for each in workloads)
    unowned = sum(each.gpu_seconds for each in workloads if each.key.namespace == NO_OWNER)
    if unowned > _WORTH_TELLING_SHARE * held or (whole and not held):
        yield DataGap(
            "no_owner",
            "Where GPUs have no owner label, work is listed by node or file, and all idle time "
            "counts as unallocated.",
            "Give dcgm-exporter --kubernetes or --hpc-job-mapping-dir.",
        )
    yield from _of_engines(workloads)
    if (unmetered := whole - fleet.total(Sum.METERED_SECONDS)) > _WORTH_TELLING_OF_ENERGY * whole:
        yield DataGap(
            "no_power",
            f"{unmetered / whole:.0%} of GPU-hours have no power figure, so energy omits them.",
            "Collect DCGM_FI_DEV_BOARD_POWER_WATTS (before dcgm-exporter 4.9: _POWER_USAGE).",
        )
    if names := listed(sorted(each or "GPUs of no known model" for each in unpriced)):
        yield DataGap(
            "no_price",
            f"No --price matches {names}, so the costs that include them are left out.",
            "Add one for each, or a price with no name for all other models.",
        )


def _of_counters(labels: list[tuple[Label, LabelSums]]) -> Iterator[DataGap]:
    work = no_dram = no_sm = 0.0
    for label, sums in (each for each in labels if each[0].regime is not Regime.IDLE):
        work += sums.seconds
        no_dram += sums.seconds * (
            label.source in (Source.NVML, None) or _lacks(sums, "dram_ratio")
        )
        no_sm += sums.seconds * (label.source is Source.DCGM and _lacks(sums, "sm_active_ratio"))
    if no_dram > _WORTH_TELLING_SHARE * work:
        yield DataGap(
            "no_dram",
            f"{no_dram / work:.0%} of working hours have no usable DRAM counter, so their labels "
            "are estimates or unknown.",
            "Collect DCGM_FI_PROF_DRAM_UTIL_RATIO, _TENSOR_UTIL_RATIO and _SM_UTIL_RATIO (before "
            "dcgm-exporter 4.9: _DRAM_ACTIVE, _PIPE_TENSOR_ACTIVE and _SM_ACTIVE).",
        )
    if no_sm > _WORTH_TELLING_SHARE * work:
        yield DataGap(
            "no_sm_active",
            f"{no_sm / work:.0%} of working hours have no SM activity, so a latency label is never "
            "sure.",
            "Collect DCGM_FI_PROF_SM_UTIL_RATIO and _FP32_UTIL_RATIO (before dcgm-exporter 4.9: "
            "_SM_ACTIVE and _PIPE_FP32_ACTIVE).",
        )


def _of_engines(workloads: Sequence[WorkloadHistory]) -> Iterator[DataGap]:
    def those(counts: Callable[[WorkloadHistory], bool]) -> str:
        return listed(each.key.workload for each in workloads if counts(each))

    if names := those(lambda each: not each.gpu_seconds):
        yield DataGap(
            "engines_not_joined",
            f"No GPU's series name the pods of {names}, so they have no hours, energy or regime.",
            "Scrape dcgm-exporter --kubernetes, and each engine with namespace and pod labels.",
        )
    if names := those(_may_serve_unseen):
        yield DataGap(
            "no_engine",
            f"No engine's series were found for {names}, so there is no decode dram%, and light "
            "traffic can look like gaps.",
            "If they serve a model, scrape the engine's /metrics with namespace and pod labels.",
        )
    if names := those(_is_mostly_unjudged):
        yield DataGap(
            "decode_not_judged",
            f"Most decode of {names} has no dram%: at this scrape interval it cannot be told from "
            "prefill or from pauses.",
            "gpu-regime serve reads the engine and the GPU together, every second.",
        )
    if names := those(lambda each: any(x.no_baseline for _, x in each.assessments)):
        yield DataGap(
            "no_baseline",
            f"Whether {names} got slower cannot be told: that takes an hour of traffic.",
        )


def _lacks(sums: LabelSums, figure: str) -> bool:
    return bool(sums.known) and sums.known.get(figure, 0.0) < sums.seconds / 2


def _may_serve_unseen(work: WorkloadHistory) -> bool:
    is_like_decode = work.verdict.regime is Regime.MEMORY or work.verdict.cause is LatencyCause.GAPS
    return is_like_decode and not work.engine and work.key.namespace != NO_OWNER


def _is_mostly_unjudged(work: WorkloadHistory) -> bool:
    return work.timeline.total(Sum.JUDGED_SECONDS) < work.timeline.total(Sum.DECODE_SECONDS) / 2
