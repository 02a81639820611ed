"""Engines that are stalled or latency-bound, and decode that cannot be judged."""

from deploy.rules import wording
from deploy.rules.decode import ENOUGH_DECODE_GPUS
from deploy.rules.gpus import owned
from deploy.rules.spec import GPU, RATE, REVISION, WINDOW, Alert, Record, while_firing
from gpu_regime.records.decode import Blindness

# In GPUs' worth of time. A server that is mostly idle wastes little and has little to judge.
_AT_WORK_GPUS = 0.5
# Shares of working time: nearly all of it to fire, and under about half to clear.
_LATENCY_RATIO = 0.8
_STILL_LATENCY_RATIO = 0.6
# A GPU that is always busy falls under this just as GpuDecodeDramLow stops judging it.
_RARE_RATIO = ENOUGH_DECODE_GPUS
_STILL_RARE_RATIO = 1.5 * _RARE_RATIO
# A GPU with no engine, or one that only does prefill, is blind as it should be.
_FAULTS = "|".join((Blindness.ENGINE_DOWN, Blindness.NO_PHASE, Blindness.NO_DRAM))

STALLED_GPUS = Record(
    "node_revision:gpu_regime_engine_stalled:gpus",
    "GPUs whose engine has requests in flight and makes no step.",
    f"count by ({REVISION}, node) ({owned('gpu_regime_engine_stalled == 1')})",
)
# A new exporter needs decode.stall_after to see the stall again.
_JUST_STALLED = f"last_over_time({STALLED_GPUS}%s[3m])"
STALLED = Alert(
    "GpuEngineStalled",
    "critical",
    "2m",
    f"""sum by ({REVISION}) ({STALLED_GPUS}) or
    {while_firing("GpuEngineStalled", REVISION, f"sum by ({REVISION}) ({_JUST_STALLED % ''})")}""",
    f"An engine of {wording.WORKLOAD_NAME} has stalled",
    f"{wording.WORKLOAD_IN_FULL} has requests in flight and makes no step on "
    "{{ $value }} GPU(s). Nodes: "
    + wording.listing(_JUST_STALLED, REVISION, "node", "{{ .Labels.node }}")
    + ". Take a stack dump with py-spy, then restart the engine.",
)


def _rate(name: str, why: str, selector: str, only: str = "") -> Record:
    rate = f"rate({selector}[{RATE}]){only}"
    return Record(f"revision:gpu_regime_{name}:rate2m", why, f"sum by ({REVISION}) ({owned(rate)})")


def _share(part: Record, whole: Record, least_gpus: float) -> str:
    return f"avg_over_time({part}[{WINDOW}]) / (avg_over_time({whole}[{WINDOW}]) > {least_gpus})"


_SERVING = (
    f" and on ({GPU}) (gpu_regime_engine_busy_seconds_total or gpu_regime_decode_observable == 1)"
)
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
_STILL_LATENCY = (
    f"{_share(LATENCY_SECONDS, WORKING_SECONDS, _AT_WORK_GPUS / 2)} > {_STILL_LATENCY_RATIO}"
)
LATENCY_BOUND = Alert(
    "GpuServingLatencyBound",
    "warning",
    "30m",
    f"""{_share(LATENCY_SECONDS, WORKING_SECONDS, _AT_WORK_GPUS)} > {_LATENCY_RATIO}
        or {while_firing("GpuServingLatencyBound", REVISION, _STILL_LATENCY)}""",
    f"{wording.WORKLOAD_NAME} is latency-bound",
    f"{wording.WORKLOAD_IN_FULL} is latency-bound for {wording.PERCENT} of its working time: its "
    "GPUs mostly wait. gpu-regime status names the likely cause.",
)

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
JUDGED_SHARE = _share(JUDGED_SECONDS, BUSY_SECONDS, _AT_WORK_GPUS)
_STILL_RARE = f"{_share(JUDGED_SECONDS, BUSY_SECONDS, _AT_WORK_GPUS / 2)} < {_STILL_RARE_RATIO:g}"
RARELY_JUDGED = Alert(
    "GpuDecodeRarelyJudged",
    "warning",
    "1h",
    f"""({JUDGED_SHARE} < {_RARE_RATIO}
        or {while_firing("GpuDecodeRarelyJudged", REVISION, _STILL_RARE)})
        unless on ({REVISION}) {STALLED_GPUS}""",
    f"Decode of {wording.WORKLOAD_NAME} is rarely judged",
    f"Only {wording.PERCENT} of the busy time of {wording.WORKLOAD_IN_FULL} can be judged as "
    "decode, so the decode alerts may miss a fault. Look at its phase shares: long prompts and "
    "very short requests are the usual causes.",
)

RULES = (
    *(STALLED_GPUS, STALLED),
    *(LATENCY_SECONDS, WORKING_SECONDS, LATENCY_BOUND),
    *(BLIND_GPUS, UNOBSERVABLE),
    *(JUDGED_SECONDS, BUSY_SECONDS, RARELY_JUDGED),
)
