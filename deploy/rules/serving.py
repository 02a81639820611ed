"""Engines that are stalled, their latency-bound time, and decode that cannot be judged."""

from deploy.rules import wording
from deploy.rules.decode import ENOUGH_DECODE_GPUS
from deploy.rules.gpus import owned
from deploy.rules.spec import GPU, RATE, REVISION, WINDOW, Alert, Record, hysteresis, mean, minutes
from gpu_regime.core.decode.records import Blindness

# In GPUs' worth of time. A server that is mostly idle wastes little and has little to judge.
_AT_WORK_GPUS = 0.5
# A GPU that is always busy falls under this just as GpuDecodeDramLow stops judging it.
_RARE_RATIO = ENOUGH_DECODE_GPUS
_STILL_RARE_RATIO = 1.5 * _RARE_RATIO
# A GPU with no engine, or one that only does prefill, is blind as it should be.
_FAULTS = "|".join(sorted(set(Blindness) - {Blindness.NO_ENGINE, Blindness.PREFILL_ROLE}))

STALLED_GPUS = Record(
    "node_revision:gpu_regime_engine_stalled:gpus",
    "GPUs whose engine has requests in flight and makes no step.",
    f"count by ({REVISION}, node) ({owned('gpu_regime_engine_stalled == 1')})",
)
# A new exporter needs decode.stall_after to see the stall again.
_JUST_STALLED = f"last_over_time({STALLED_GPUS}%s[3m])"
_STALLED = f"sum by ({REVISION}) ({STALLED_GPUS})"
STALLED = Alert(
    "GpuEngineStalled",
    "critical",
    "2m",
    f"""{_STALLED} or (sum by ({REVISION}) ({_JUST_STALLED % ""})
        and {minutes(_STALLED, "10m")} > 2)""",
    f"An engine of {wording.WORKLOAD_NAME} has stalled",
    f"{wording.WORKLOAD_IN_FULL} has requests in flight and makes no step on "
    "{{ $value }} GPU(s). Nodes: "
    + wording.listing(_JUST_STALLED, REVISION, "node", "{{ .Labels.node }}")
    + ". Take a stack dump with py-spy, then restart the engine.",
)


def _rate(name: str, why: str, selector: str, only: str = "") -> Record:
    rate = f"rate({selector}[{RATE}]){only}"
    return Record(f"revision:gpu_regime_{name}:rate2m", why, f"sum by ({REVISION}) ({owned(rate)})")


def _share(name: str, why: str, part: Record, whole: Record) -> Record:
    expr = f"{mean(part)} / ({mean(whole)} > {_AT_WORK_GPUS / 2})"
    return Record(f"revision:gpu_regime_{name}:ratio5m", why, expr)


# Prefill workers and embedding servers are held to nothing here.
_SERVING = f""" and on ({GPU})
    (gpu_regime_engine_busy_seconds_total or gpu_regime_decode_observable == 1)
    unless on ({GPU}) gpu_regime_decode_unobservable_info{{reason="{Blindness.PREFILL_ROLE}"}}"""
LATENCY_SECONDS = _rate(
    "serving_latency_seconds",
    "Latency-bound time on GPUs that serve a model.",
    'gpu_regime_state_seconds_total{regime="latency"}',
    _SERVING,
)
WORKING_SECONDS = _rate(
    "serving_working_seconds",
    "Their time at work, in any known regime.",
    'gpu_regime_state_seconds_total{regime!~"idle|unknown"}',
    _SERVING,
)
LATENCY_SHARE = _share(
    "serving_latency", "The latency-bound share of that.", LATENCY_SECONDS, WORKING_SECONDS
)
AT_WORK = f"{mean(WORKING_SECONDS)} > {_AT_WORK_GPUS}"

BLIND_GPUS = Record(
    "revision:gpu_regime_decode_unobservable:gpus",
    "GPUs that serve a model and whose decode cannot be judged.",
    f"""count by ({REVISION}, reason)
        ({owned(f'gpu_regime_decode_unobservable_info{{reason=~"{_FAULTS}"}}')})""",
)
# A large model takes up to about a quarter of an hour to load, and its engine is down until then.
UNOBSERVABLE = Alert(
    "GpuDecodeNotObservable",
    "warning",
    "30m",
    f"last_over_time({BLIND_GPUS}[{WINDOW}])",
    f"Decode of {wording.WORKLOAD_NAME} cannot be judged",
    f"Decode of {wording.WORKLOAD_IN_FULL} cannot be judged on "
    "{{ $value }} GPU(s) ({{ $labels.reason }}), so the decode alerts are blind there. "
    "gpu-regime doctor on such a node gives the fix.",
)

_OBSERVED = f" and on ({GPU}) gpu_regime_decode_observable == 1"
JUDGED_SECONDS = _rate(
    "engine_judged_seconds",
    "Time judged as decode, on GPUs whose engine can be read.",
    "gpu_regime_decode_seconds_total",
    f"{_OBSERVED} and on ({GPU}) gpu_regime_engine_busy_seconds_total",
)
BUSY_SECONDS = _rate(
    "engine_busy_seconds",
    "Their time with requests in flight.",
    "gpu_regime_engine_busy_seconds_total",
    _OBSERVED,
)
JUDGED_SHARE = _share("engine_judged", "The judged share of that.", JUDGED_SECONDS, BUSY_SECONDS)
_RARE_DECIDED, _RARE = hysteresis(
    "revision:gpu_regime_engine_judged:decided",
    JUDGED_SHARE,
    f"{JUDGED_SHARE} < {_RARE_RATIO} and {mean(BUSY_SECONDS)} > {_AT_WORK_GPUS}",
    f"{JUDGED_SHARE} < {_STILL_RARE_RATIO:g}",
    for_minutes=60,
)
RARELY_JUDGED = Alert(
    "GpuDecodeRarelyJudged",
    "warning",
    "1h",
    f"({_RARE}) unless on ({REVISION}) {STALLED_GPUS}",
    f"Decode of {wording.WORKLOAD_NAME} is rarely judged",
    f"Only {wording.PERCENT} of the busy time of {wording.WORKLOAD_IN_FULL} can be judged as "
    "decode, so the decode alerts may miss a fault. Look at its phase shares: long prompts and "
    "very short requests are the usual causes.",
)

RULES = (
    *(STALLED_GPUS, STALLED),
    *(LATENCY_SECONDS, WORKING_SECONDS, LATENCY_SHARE),
    *(BLIND_GPUS, UNOBSERVABLE),
    *(JUDGED_SECONDS, BUSY_SECONDS, JUDGED_SHARE, _RARE_DECIDED, RARELY_JUDGED),
)
