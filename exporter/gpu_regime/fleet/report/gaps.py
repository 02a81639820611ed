"""What the profiles cannot show, and how to get it."""

from collections.abc import Callable, Iterator, Sequence

from gpu_regime.core.profile.records import Label, LabelSums
from gpu_regime.core.regime.records import LatencyCause, Regime, Source
from gpu_regime.fleet.history.ledger import NO_OWNER, Sum, Timeline
from gpu_regime.fleet.history.records import DataGap
from gpu_regime.fleet.report.prices import Prices
from gpu_regime.fleet.report.workload import WorkloadHistory, has_figures

# Of the working time. A smaller gap changes no decision.
_WORTH_TELLING_SHARE = 0.05
_NAMES_SHOWN = 3
_WORTH_TELLING_OF_ENERGY = 0.005


def data_gaps(
    workloads: Sequence[WorkloadHistory], fleet: Timeline, *, has_frozen: bool
) -> Iterator[DataGap]:
    labels = (item for each in workloads for item in each.sums.labels.items())
    work = [(label, each) for label, each in labels if label.regime is not Regime.IDLE]
    # A frozen exporter lacks no counter, and has a remark of its own.
    work = [each for each in work if not (has_frozen and each[0] == Label(Regime.UNKNOWN))]

    def share(counts: Callable[[Label, LabelSums], bool]) -> float:
        whole = sum(each.seconds for _, each in work)
        part = sum(each.seconds for label, each in work if counts(label, each))
        return part / whole if part > _WORTH_TELLING_SHARE * whole else 0.0

    if estimated := share(
        lambda label, each: label.source in (Source.NVML, None) or _lacks(each, "dram_ratio")
    ):
        yield DataGap(
            "no_dram",
            f"{estimated:.0%} of working hours have no usable DRAM counter, so their labels are "
            "estimates or unknown.",
            "Collect DCGM_FI_PROF_DRAM_UTIL_RATIO, _TENSOR_UTIL_RATIO and _SM_UTIL_RATIO (before "
            "dcgm-exporter 4.9: _DRAM_ACTIVE, _PIPE_TENSOR_ACTIVE and _SM_ACTIVE).",
        )
    if blind := share(
        lambda label, each: label.source is Source.DCGM and _lacks(each, "sm_active_ratio")
    ):
        yield DataGap(
            "no_sm_active",
            f"{blind:.0%} of working hours have no SM activity, so a latency label is never sure.",
            "Collect DCGM_FI_PROF_SM_UTIL_RATIO and _FP32_UTIL_RATIO (before dcgm-exporter 4.9: "
            "_SM_ACTIVE and _PIPE_FP32_ACTIVE).",
        )
    unowned = [each for each in workloads if each.key.namespace == NO_OWNER]
    if len(unowned) == len(workloads) or _is_much(unowned, workloads):
        yield DataGap(
            "no_owner",
            "Where GPUs have no owner label, work is listed by node or file, and all idle time "
            "counts as unallocated.",
            "Give dcgm-exporter --kubernetes or --hpc-job-mapping-dir.",
        )
    if unscraped := [each for each in workloads if _may_serve_unseen(each)]:
        names = _listed([each.key.workload for each in unscraped])
        yield DataGap(
            "no_engine",
            f"No engine's series were found for {names}, "
            "so there is no decode dram%, and light traffic can look like gaps.",
            "If they serve a model, scrape the engine's /metrics with namespace and pod labels.",
        )
    if unjudged := [each.key.workload for each in workloads if _is_mostly_unjudged(each)]:
        yield DataGap(
            "decode_not_judged",
            f"Most decode of {_listed(unjudged)} has no dram%: at this scrape interval it cannot "
            "be told from prefill or from pauses.",
            "gpu-regime serve reads the engine and the GPU together, every second.",
        )
    if young := [x.key.workload for x in workloads if any(y.no_baseline for _, y in x.assessments)]:
        yield DataGap(
            "no_baseline",
            f"Whether {_listed(young)} got slower cannot be told: that takes an hour of history "
            "with traffic in it.",
        )
    unmetered = 1 - fleet.total(Sum.METERED_SECONDS) / fleet.seconds.sum()
    if unmetered > _WORTH_TELLING_OF_ENERGY:
        yield DataGap(
            "no_power",
            f"{unmetered:.0%} of GPU-hours have no figure for power, so energy leaves them out.",
            "Collect DCGM_FI_DEV_BOARD_POWER_WATTS (before dcgm-exporter 4.9: _POWER_USAGE).",
        )


def unpriced(gpu_models: set[str | None], prices: Prices) -> Iterator[DataGap]:
    names = sorted(
        each or "GPUs of no known model" for each in gpu_models if prices.per_hour(each) is None
    )
    if prices and names:
        yield DataGap(
            "no_price",
            f"No --price matches {_listed(names)}, so the costs that include them are left out.",
            "Add one for each, or a price with no name for all other models.",
        )


def _is_much(some: Sequence[WorkloadHistory], workloads: Sequence[WorkloadHistory]) -> bool:
    whole = sum(each.gpu_seconds for each in workloads)
    return sum(each.gpu_seconds for each in some) > _WORTH_TELLING_SHARE * whole


def _lacks(sums: LabelSums, figure: str) -> bool:
    return has_figures(sums) and sums.known.get(figure, 0.0) < sums.seconds / 2


def _may_serve_unseen(work: WorkloadHistory) -> bool:
    looks_like_decode = (
        work.verdict.regime is Regime.MEMORY or work.verdict.cause is LatencyCause.GAPS
    )
    return looks_like_decode and not work.engine and work.key.namespace != NO_OWNER


def _is_mostly_unjudged(work: WorkloadHistory) -> bool:
    return work.timeline.total(Sum.JUDGED_SECONDS) < work.timeline.total(Sum.DECODE_SECONDS) / 2


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
