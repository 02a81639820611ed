"""What the figures cannot show, and how to get it."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from gpu_regime.core.profile.records import Label, LabelSums
from gpu_regime.core.regime.records import LatencyCause, Regime, Source
from gpu_regime.core.time_units import HOUR
from gpu_regime.fleet.history.ledger import NO_OWNER, Sum, Timeline
from gpu_regime.fleet.history.records import DataGap
from gpu_regime.fleet.report.workload import WorkloadHistory

# Of the working time. A smaller gap changes no decision.
_WORTH_TELLING_SHARE = 0.05
_WORTH_TELLING_OF_ENERGY = 0.005
_NAMES_SHOWN = 3
# Each text is given a figure or some names.
_GAPS = (
    DataGap(
        "frozen_exporter",
        "For {:,.1f} GPU-hours no reading moved by a digit, so they count as unknown.",
        "Restart dcgm-exporter on the nodes whose readings stand still.",
    ),
    DataGap(
        "engines_not_joined",
        "No GPU's series name the pods of {}, so their hours, energy and regime are in no figure.",
        "Scrape dcgm-exporter with --kubernetes, and each engine with namespace and pod labels.",
    ),
    DataGap(
        "no_dram",
        "{:.0%} of working hours have no usable DRAM counter, so their labels are estimates or "
        "unknown.",
        "Collect DCGM_FI_PROF_DRAM_UTIL_RATIO, _TENSOR_UTIL_RATIO and _SM_UTIL_RATIO (before "
        "dcgm-exporter 4.9: _DRAM_ACTIVE, _PIPE_TENSOR_ACTIVE and _SM_ACTIVE).",
    ),
    DataGap(
        "no_sm_active",
        "{:.0%} of working hours have no SM activity, so a latency label is never sure.",
        "Collect DCGM_FI_PROF_SM_UTIL_RATIO and _FP32_UTIL_RATIO (before dcgm-exporter 4.9: "
        "_SM_ACTIVE and _PIPE_FP32_ACTIVE).",
    ),
    DataGap(
        "no_owner",
        "Where GPUs have no owner label, work is listed by node or file, and all idle time counts "
        "as unallocated.",
        "Give dcgm-exporter --kubernetes or --hpc-job-mapping-dir.",
    ),
    DataGap(
        "no_engine",
        "No engine's series were found for {}, so there is no decode dram%, and light traffic can "
        "look like gaps.",
        "If they serve a model, scrape the engine's /metrics with namespace and pod labels.",
    ),
    DataGap(
        "decode_not_judged",
        "Most decode of {} has no dram%: at this scrape interval it cannot be told from prefill or "
        "from pauses.",
        "gpu-regime serve reads the engine and the GPU together, every second.",
    ),
    DataGap(
        "no_baseline",
        "Whether {} got slower cannot be told: that takes an hour of history with traffic in it.",
    ),
    DataGap(
        "no_power",
        "{:.0%} of GPU-hours have no figure for power, so energy leaves them out.",
        "Collect DCGM_FI_DEV_BOARD_POWER_WATTS (before dcgm-exporter 4.9: _POWER_USAGE).",
    ),
    DataGap(
        "no_price",
        "No --price matches {}, so the costs that include them are left out.",
        "Add one for each, or a price with no name for all other models.",
    ),
)


def data_gaps(
    workloads: Sequence[WorkloadHistory], fleet: Timeline, unpriced: Iterable[str | None]
) -> Iterator[DataGap]:
    frozen, whole = fleet.total(Sum.FROZEN_SECONDS), fleet.seconds.sum()
    labels = (item for each in workloads for item in each.sums.labels.items())
    # A frozen exporter lacks no counter, and has a remark of its own.
    work = [
        (x, each) for x, each in labels if x.regime is not Regime.IDLE and (x.source or not frozen)
    ]

    def share(counts: Callable[[Label, LabelSums], bool]) -> float:
        part = sum(each.seconds for label, each in work if counts(label, each))
        return _notable(part, sum(each.seconds for _, each in work))

    def names(counts: Callable[[WorkloadHistory], bool]) -> str:
        return _listed(each.key.workload for each in workloads if counts(each))

    held = sum(each.gpu_seconds for each in workloads)
    unowned = sum(each.gpu_seconds for each in workloads if each.key.namespace == NO_OWNER)
    found = {
        "frozen_exporter": frozen / HOUR,
        "engines_not_joined": names(lambda each: not each.gpu_seconds),
        "no_dram": share(
            lambda x, sums: x.source in (Source.NVML, None) or _lacks(sums, "dram_ratio")
        ),
        "no_sm_active": share(
            lambda x, sums: x.source is Source.DCGM and _lacks(sums, "sm_active_ratio")
        ),
        "no_owner": _notable(unowned, held) if held else whole,
        "no_engine": names(_may_serve_unseen),
        "decode_not_judged": names(_is_mostly_unjudged),
        "no_baseline": names(lambda each: any(x.no_baseline for _, x in each.assessments)),
        "no_power": _notable(
            whole - fleet.total(Sum.METERED_SECONDS), whole, _WORTH_TELLING_OF_ENERGY
        ),
        "no_price": _listed(sorted(each or "GPUs of no known model" for each in unpriced)),
    }
    return (replace(x, text=x.text.format(found[x.id])) for x in _GAPS if found[x.id])


def _notable(part: float, whole: float, least_share: float = _WORTH_TELLING_SHARE) -> float:
    return part / whole if part > least_share * whole else 0.0


def _lacks(sums: LabelSums, figure: str) -> bool:
    return bool(sums.known) and sums.known.get(figure, 0.0) < sums.seconds / 2


def _may_serve_unseen(work: WorkloadHistory) -> bool:
    is_like_decode = work.verdict.regime is Regime.MEMORY or work.verdict.cause is LatencyCause.GAPS
    return is_like_decode and not work.engine and work.key.namespace != NO_OWNER


def _is_mostly_unjudged(work: WorkloadHistory) -> bool:
    return work.timeline.total(Sum.JUDGED_SECONDS) < work.timeline.total(Sum.DECODE_SECONDS) / 2


def _listed(names: Iterable[str]) -> str:
    names = list(dict.fromkeys(names))
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
