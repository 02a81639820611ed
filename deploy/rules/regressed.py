"""The page for a fall in dram% with slower steps. It needs no token counters from the engine."""

from deploy.rules import baseline, wording
from deploy.rules.decode import (
    DRAM,
    DRAM_SECONDS,
    ENOUGH_DECODE_GPUS,
    RECENT_THRESHOLD,
    SECONDS,
    STEPS,
    total,
)
from deploy.rules.replicas import BUCKET
from deploy.rules.slower import SLOWDOWN
from deploy.rules.spec import DAY, JUDGED, Alert, Record, hysteresis, last, mean
from gpu_regime.core.slowdown import ALIKE_RATIO

# Judgements, not fits: a quarter of the bandwidth gone is beyond what a batch's place within its
# bucket explains, and slower steps rule out an optimisation that simply reads less.
REGRESSED_DRAM_RATIO = 0.75
_REGRESSED_STEP_RATIO = 1.15
# With no step time to rule that out, the fall must be too deep for quantisation to explain.
_REGRESSED_WITHOUT_STEPS_DRAM_RATIO = 0.5
# Past these a firing alert holds.
_STILL_DRAM_RATIO = 0.85
_STILL_STEP_RATIO = 1.05


def _comparable(expr: str) -> str:
    return total(f"{expr} and on ({BUCKET}) {baseline.recent(baseline.DRAM)}")


def _change(name: str, actual: Record, weight: Record, usual: Record) -> tuple[Record, Record]:
    expected = total(f"{mean(weight)} * on ({BUCKET}) group_left () {baseline.recent(usual)}")
    now = Record(
        f"revision:gpu_regime_decode_{name}:over_baseline5m",
        "Over its baseline, bucket by bucket, while there is enough decode to compare.",
        f"""{_comparable(mean(actual))} / ({expected} > 0)
            and {_comparable(mean(SECONDS))} >= {ENOUGH_DECODE_GPUS}""",
    )
    return now, Record(
        f"revision:gpu_regime_decode_{name}:over_baseline",
        "The same. With nothing to compare, the last value stands while the revision does.",
        f"{last(now, DAY)} and {RECENT_THRESHOLD}",
    )


_DRAM_NOW, DRAM_CHANGE = _change("dram_active", DRAM_SECONDS, SECONDS, baseline.DRAM)
_STEP_NOW, STEP_CHANGE = _change("step", SECONDS, STEPS, baseline.STEP)


def _worse(dram_ratio: float, step_ratio: float, dram_ratio_without_steps: float) -> str:
    return f"""({DRAM_CHANGE} < {dram_ratio} and {STEP_CHANGE} > {step_ratio}
        or {DRAM_CHANGE} < {dram_ratio_without_steps} unless {total(mean(STEPS))})"""


# Where time per token is known, it has the last word.
_NO_SLOWER = f"{SLOWDOWN} < {ALIKE_RATIO}"
_FALLEN = Record(
    "revision:gpu_regime_decode_dram_active:fallen",
    "The ratio to the baseline, if it is past the page's line and load does not explain that.",
    f"""{_worse(REGRESSED_DRAM_RATIO, _REGRESSED_STEP_RATIO, _REGRESSED_WITHOUT_STEPS_DRAM_RATIO)}
        and {_DRAM_NOW} unless {_NO_SLOWER}""",
)
_STILL_FALLEN = Record(
    "revision:gpu_regime_decode_dram_active:still_fallen",
    "The same ratio, if it is past the line that holds the page.",
    f"{_worse(_STILL_DRAM_RATIO, _STILL_STEP_RATIO, _STILL_DRAM_RATIO)} unless {_NO_SLOWER}",
)
_DECIDED, _REGRESSED = hysteresis(
    "revision:gpu_regime_decode_dram_fall:decided",
    DRAM_CHANGE,
    _FALLEN.name,
    _STILL_FALLEN.name,
    for_minutes=10,
)
IS_REGRESSED = f"{last(_DECIDED, DAY)} > 0"
REGRESSED = Alert(
    "GpuDecodeDramRegressed",
    "critical",
    "10m",
    _REGRESSED,
    f"Decode of {wording.WORKLOAD_NAME} has regressed",
    f"Decode dram% of {wording.WORKLOAD_IN_FULL} is "
    + wording.figure(DRAM, JUDGED, "humanizePercentage")
    + f", which is {wording.PERCENT} of its baseline at the same batch size"
    + wording.figure(STEP_CHANGE, JUDGED, 'printf ", and its steps take %.1f times as long"')
    + ". If this revision is new, roll it back; if not, look at its regime.",
)

RULES = (
    *(_DRAM_NOW, DRAM_CHANGE, _STEP_NOW, STEP_CHANGE),
    *(_FALLEN, _STILL_FALLEN, _DECIDED, REGRESSED),
)
