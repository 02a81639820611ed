"""Low dram% and latency-bound serving: a warning if it is new, and info if it always was so."""

from deploy.rules import serving, wording
from deploy.rules.baseline import recent
from deploy.rules.decode import (
    DRAM,
    DRAM_SECONDS,
    ENOUGH_DECODE,
    ENOUGH_DECODE_GPUS,
    RECENT_THRESHOLD,
    SECONDS,
    STEPS,
    THRESHOLD,
    total,
)
from deploy.rules.regressed import IS_REGRESSED, REGRESSED_DRAM_RATIO
from deploy.rules.slower import IS_SLOWER
from deploy.rules.spec import (
    HISTORY,
    JUDGED,
    REVISION,
    WORKLOAD,
    Alert,
    Record,
    hysteresis,
    last,
    mean,
    minutes,
)
from gpu_regime.core.regime.rule import HOLD_RATIO
from gpu_regime.core.slowdown import ALIKE_RATIO

_LOW_MINUTES = 10
_LATENCY_MINUTES = 30
# Shares of working time: nearly all of it to fire, and under about half to clear.
_LATENCY_RATIO = 0.8
_STILL_LATENCY_RATIO = 0.6
# A workload that wavers around its line by less than this has not dropped.
_WAVER_RATIO = 2 * HOLD_RATIO
# Contexts and noise move dram% by nearly this much from its best half hour in one bucket.
_UNDER_BEST_RATIO = 0.8
# A half hour this close to the best one has much the same load.
_NEAR_BEST_RATIO = 0.95
# The info takes its `for` to come, and the warning stays until then. Together they make a day.
_AGE = "23h"
_OVERLAP = "40m"


def _half_hour(labels: str, part: Record, whole: Record, least: str = "") -> str:
    top, bottom = (f"sum by ({labels}) ({mean(each, '30m')})" for each in (part, whole))
    return f"{top} / ({bottom} {least or f'>= {ENOUGH_DECODE_GPUS}'})"


_DRAM_30M = Record(
    "bucket:gpu_regime_decode_dram_active:ratio30m",
    "Decode dram% over half an hour.",
    _half_hour(f"{WORKLOAD}, batch", DRAM_SECONDS, SECONDS),
)
_BEST_DRAM = Record(
    "bucket:gpu_regime_decode_dram_active:max14d",
    "The best of those.",
    f"max_over_time({_DRAM_30M}[{HISTORY}])",
)
_STEP_NEAR_BEST = Record(
    "bucket:gpu_regime_decode_step_near_best:seconds30m",
    "The step time over half an hour, while dram% is near its best.",
    f"""{_half_hour(f"{WORKLOAD}, batch", SECONDS, STEPS, "> 0")}
        and {_DRAM_30M} >= {_NEAR_BEST_RATIO} * {_BEST_DRAM}""",
)
_STEP_AT_BEST = Record(
    "bucket:gpu_regime_decode_step_near_best:last14d",
    "The last of those.",
    last(_STEP_NEAR_BEST, HISTORY),
)
_LATENCY_30M = Record(
    "workload:gpu_regime_serving_latency:ratio30m",
    "The latency-bound share of working time over half an hour.",
    _half_hour(WORKLOAD, serving.LATENCY_SECONDS, serving.WORKING_SECONDS),
)
_BEST_LATENCY = Record(
    "workload:gpu_regime_serving_latency:min14d",
    "The best of those.",
    f"min_over_time({_LATENCY_30M}[{HISTORY}])",
)
_OLD = Record(
    "workload:gpu_regime_serving:day_old",
    "Workloads that were already serving a day ago.",
    f"group by ({WORKLOAD}) (last_over_time({_LATENCY_30M}[{HISTORY}] offset {_AGE}))",
)
_DAYS_WORST = Record(
    "workload:gpu_regime_decode_dram_active:min1d",
    "The worst half hour of the last day, at any batch size, once there has been a day.",
    f"min by ({WORKLOAD}) (min_over_time({_DRAM_30M}[1d])) and {_OLD}",
)
_BEST_DAY = Record(
    "workload:gpu_regime_decode_dram_active:best_day",
    "The highest dram% that the workload has kept for a whole day.",
    f"max_over_time({_DAYS_WORST}[{HISTORY}])",
)

_BEST = Record(
    "revision:gpu_regime_decode_dram_active:best",
    "The best dram% that the workload has had at the batch sizes that it has now.",
    f"""{total(f"{mean(SECONDS)} * on ({WORKLOAD}, batch) group_left () {recent(_BEST_DRAM)}")}
        / ({total(f"{mean(SECONDS)} and on ({WORKLOAD}, batch) {recent(_BEST_DRAM)}")} > 0)""",
)
_NO_LONGER_STEPS = Record(
    "revision:gpu_regime_decode_step:no_longer_than_at_best",
    "Revisions whose steps take no longer than they did then. If their dram% is lower, a step "
    "reads fewer bytes, as at a lighter load. Gaps would have made it longer.",
    f"""{total(f"{mean(SECONDS)} and on ({WORKLOAD}, batch) {recent(_STEP_AT_BEST)}")}
        / {total(f"{mean(STEPS)} * on ({WORKLOAD}, batch) group_left () {recent(_STEP_AT_BEST)}")}
        < {ALIKE_RATIO}""",
)
_PAGED = f"{IS_SLOWER} or {IS_REGRESSED}"


def _two_severities(
    name: str, for_minutes: int, now: Record, dropped: Record, summary: str, texts: tuple[str, str]
) -> tuple[Alert, Alert]:
    duration = f"{for_minutes}m"
    settled = f"({now} and on ({WORKLOAD}) last_over_time({_OLD}[15m] offset {_OVERLAP}))"
    # Until the warning is about to fire, so that a drop that comes and goes silences neither.
    warned = f"{minutes(dropped, duration)} >= {for_minutes - 1}"
    return (
        Alert(
            name,
            "warning",
            duration,
            f"{now} unless ({settled} unless {dropped})",
            summary,
            texts[0],
        ),
        Alert(
            name,
            "info",
            duration,
            f"{now} and on ({WORKLOAD}) {recent(_OLD)} unless {warned}",
            summary,
            texts[1],
        ),
    )


# The `unless` stops the long window from stretching a short dip to the alert's duration.
_UNDER = Record(
    "revision:gpu_regime_decode_dram_active:under_threshold",
    "Decode dram%, if it is under the threshold over both five and two minutes.",
    f"""{DRAM} < {RECENT_THRESHOLD} and {ENOUGH_DECODE}
        unless {total(DRAM_SECONDS)} / {total(SECONDS)} >= {THRESHOLD}""",
)
_LOW_DECIDED, _IS_LOW = hysteresis(
    "revision:gpu_regime_decode_dram_low:decided",
    DRAM,
    _UNDER.name,
    f"""{DRAM} < {RECENT_THRESHOLD} + {HOLD_RATIO}
        and min_over_time({DRAM}[{_LOW_MINUTES}m]) < {RECENT_THRESHOLD}""",
    _LOW_MINUTES,
)
_LOW_NOW = Record(
    "revision:gpu_regime_decode_dram_active:low",
    "That, or just above the threshold after having been under it.",
    _IS_LOW,
)
_DRAM_DROPPED = Record(
    "revision:gpu_regime_decode_dram_active:dropped",
    "Revisions that are slower, or were above the threshold: for a day and are now clearly under "
    "that, or for half an hour and are now far under that with longer steps.",
    f"""{DRAM} < (({RECENT_THRESHOLD} * 0 + on ({WORKLOAD}) group_left () {recent(_BEST_DAY)})
            >= {RECENT_THRESHOLD}) - {_WAVER_RATIO}
        or ({DRAM} < {_UNDER_BEST_RATIO} * ({_BEST} >= {RECENT_THRESHOLD})
            unless {_NO_LONGER_STEPS})
        or {_PAGED}""",
)
_LOW_FIGURE = (
    f"Decode dram% of {wording.WORKLOAD_IN_FULL} is {wording.PERCENT}, against a threshold of "
    "{{ $labels.threshold | humanizePercentage }}. "
)
_SUGGESTED = wording.answer(
    f"clamp_min(floor(100 * quantile_over_time(0.05, {DRAM}%s[1d])) - 5, 0)",
    JUDGED,
    'printf " A threshold of %.0f%% would suit it."',
)
LOW, ALWAYS_LOW = _two_severities(
    "GpuDecodeDramLow",
    _LOW_MINUTES,
    _LOW_NOW,
    _DRAM_DROPPED,
    f"Decode of {wording.WORKLOAD_NAME} uses too little memory bandwidth",
    (
        _LOW_FIGURE + "Look at its regime with gpu-regime status: if that is latency, look for "
        "gaps between kernels, since quantising will not help.",
        _LOW_FIGURE + "It has been no better at this load, which is usual for small, MoE, "
        f"speculative and tensor-parallel models.{_SUGGESTED} Set one in the config's workloads.",
    ),
)

_LATENCY_DECIDED, _IS_LATENCY_BOUND = hysteresis(
    "revision:gpu_regime_serving_latency:decided",
    serving.LATENCY_SHARE,
    f"{serving.LATENCY_SHARE} > {_LATENCY_RATIO} and {serving.AT_WORK}",
    f"{serving.LATENCY_SHARE} > {_STILL_LATENCY_RATIO}",
    _LATENCY_MINUTES,
)
_LATENCY_NOW = Record(
    "revision:gpu_regime_serving_latency:high",
    "The latency-bound share, while it is past the alert's line.",
    _IS_LATENCY_BOUND,
)
_LATENCY_DROPPED = Record(
    "revision:gpu_regime_serving_latency:dropped",
    "Revisions that are slower, or were not always latency-bound. A batch size whose dram% was "
    "never much better explains that, and so do steps that are no longer than at its best.",
    f"""group by ({REVISION}) ({_PAGED}
        or {_LATENCY_NOW} and on ({WORKLOAD}) {recent(_BEST_LATENCY)} < {_STILL_LATENCY_RATIO}
        unless on ({REVISION}) ({DRAM} >= {REGRESSED_DRAM_RATIO} * {_BEST}
            or {_NO_LONGER_STEPS}))""",
)
_LATENCY_FIGURE = (
    f"{wording.WORKLOAD_IN_FULL} is latency-bound for {wording.PERCENT} of its working time: its "
    "GPUs mostly wait. "
)
LATENCY_BOUND, ALWAYS_LATENCY_BOUND = _two_severities(
    "GpuServingLatencyBound",
    _LATENCY_MINUTES,
    _LATENCY_NOW,
    _LATENCY_DROPPED,
    f"{wording.WORKLOAD_NAME} is latency-bound",
    (
        _LATENCY_FIGURE + "gpu-regime status names the likely cause.",
        _LATENCY_FIGURE + "It has been no better at this load. Fewer replicas, a smaller "
        "GPU or a MIG instance would cost less.",
    ),
)

HISTORY_RULES = (
    *(_DRAM_30M, _BEST_DRAM, _STEP_NEAR_BEST, _STEP_AT_BEST),
    *(_LATENCY_30M, _BEST_LATENCY, _OLD, _DAYS_WORST, _BEST_DAY),
)
RULES = (
    *(_BEST, _NO_LONGER_STEPS, _UNDER, _LOW_DECIDED, _LOW_NOW, _DRAM_DROPPED, LOW, ALWAYS_LOW),
    *(_LATENCY_DECIDED, _LATENCY_NOW, _LATENCY_DROPPED, LATENCY_BOUND, ALWAYS_LATENCY_BOUND),
)
