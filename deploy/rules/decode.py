"""Decode time, dram% and steps by workload, revision, GPU model and batch bucket."""

from deploy.rules.gpus import HANDED_OVER, THRESHOLDS, owned
from deploy.rules.spec import GPU, JUDGED, RATE, WINDOW, Record, last, mean
from gpu_regime.core.decode.records import BATCH_BUCKETS
from gpu_regime.core.regime.rule import BALANCED_RATIO, LOW_RATIO
from gpu_regime.core.slowdown import LEAST_COMPUTE_BOUND_BATCH

# In GPUs' worth of judged time: 30 one-second samples in the five-minute window.
ENOUGH_DECODE_GPUS = 0.1
_SMALL_BATCHES = "|".join(
    label for label, largest in BATCH_BUCKETS.items() if largest < LEAST_COMPUTE_BOUND_BATCH
)

COMPUTE_BOUND = Record(
    "gpu:gpu_regime_compute_bound:ratio",
    "Pipe activity, where counters say compute or balanced. An estimate from power does not count.",
    f"""max by ({GPU}) (avg_over_time(gpu_regime_compute_active_ratio[{RATE}])
        > clamp(avg_over_time(gpu_regime_dram_active_ratio[{RATE}]),
        {LOW_RATIO}, {BALANCED_RATIO}))""",
)


def judged_rate(part: str) -> str:
    """For each GPU and bucket. It is 0 for a large batch that is compute-bound."""
    counter = f"gpu_regime_decode_{part}_total"
    large = f'{counter}{{batch!~"{_SMALL_BATCHES}"}}'
    return f"((0 * {large} and on ({GPU}) {COMPUTE_BOUND}) or rate({counter}[{RATE}]))"


def _by_batch(part: str, why: str) -> Record:
    counted = f"{judged_rate(part)} unless on ({GPU}) {HANDED_OVER}"
    return Record(
        f"batch:gpu_regime_decode_{part}:rate2m",
        why,
        f"sum by ({JUDGED}, batch) ({owned(counted)})",
    )


SECONDS = _by_batch("seconds", "Judged decode time, without large batches that are compute-bound.")
DRAM_SECONDS = _by_batch("dram_active_seconds", "That time, weighted by DRAM activity.")
STEPS = _by_batch("steps", "Engine steps in that time.")


def total(expr: object) -> str:
    return f"sum by ({JUDGED}) ({expr})"


DRAM = Record(
    "revision:gpu_regime_decode_dram_active:ratio5m",
    "Decode dram%, weighted by decode time.",
    f"{total(mean(DRAM_SECONDS))} / ({total(mean(SECONDS))} > 0)",
)
THRESHOLD = Record(
    "revision:gpu_regime_decode_dram_threshold:ratio",
    "The threshold, for as long as the revision has a GPU.",
    f"max by ({JUDGED}) ({owned(THRESHOLDS)})",
)
RECENT_THRESHOLD = last(THRESHOLD, WINDOW)
ENOUGH_DECODE = f"{total(mean(SECONDS))} >= {ENOUGH_DECODE_GPUS}"

RULES = (COMPUTE_BOUND, SECONDS, DRAM_SECONDS, STEPS, DRAM, THRESHOLD)
