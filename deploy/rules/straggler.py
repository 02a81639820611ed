"""One rank that the rest of its job waits for, across nodes."""

from deploy.rules import wording
from deploy.rules.gpus import NO_WORKLOAD, OWNER
from deploy.rules.spec import GPU, REVISION, Alert, Record, minutes, one_per
from gpu_regime.core.ownership import SHARED

# With two GPUs there is no majority to say which of them is the odd one.
_LEAST_GPUS = 3
_WAITING_SHARE = 0.75
# Ranks that wait for a slow one spin in a collective on a few SMs, and their links may be quiet.
_WAITS = 'gpu_regime_advice_info{advice=~"latency_communication|latency_few_sms"}'
_HELD_BACK = 'gpu_regime_advice_info{advice="throttled"}'
_WORKS = 'gpu_regime_state{regime=~"compute|memory|balanced"} == 1'

_OWNED = f'{OWNER}{{workload!="{NO_WORKLOAD}", workload!="{SHARED}"}}'
_ENGINES = f"""count by ({REVISION}) (group by ({REVISION}, node, engine_id)
    (gpu_regime_engine_info * on ({GPU}) group_left (node, workload_namespace, workload, revision,
    model, gpu_model) {one_per(GPU, OWNER)}))"""
_WAITING_JOBS = Record(
    "revision:gpu_regime_waiting:gpus",
    "Waiting GPUs, in jobs where most do. An engine's replicas do not wait for each other.",
    f"""count by ({REVISION}) ({_OWNED} and on ({GPU}) {_WAITS})
        >= {_WAITING_SHARE} * ((count by ({REVISION}) ({OWNER}) >= {_LEAST_GPUS}) - 1)
        unless {_ENGINES} > 1""",
)
_STRAGGLING = Record(
    "node_revision:gpu_regime_straggling:info",
    "The GPUs of such a job that work, or are throttled.",
    f"""group by ({REVISION}, node, gpu) ({OWNER} and on ({REVISION}) {_WAITING_JOBS}
        and on ({GPU}) ({_WORKS} or {_HELD_BACK}))""",
)
STRAGGLER = Alert(
    "GpuStraggler",
    "warning",
    "5m",
    # Ranks take turns at being last, and at writing checkpoints. A straggler is the same one.
    f"count by ({REVISION}, node) ({minutes(_STRAGGLING, '15m')} >= 9)",
    f"{wording.WORKLOAD_NAME} waits for {wording.NODE_NAME}",
    f"Most GPUs of {wording.WORKLOAD_IN_FULL} wait, while {{{{ $value }}}} on {wording.NODE_NAME} "
    "work or are throttled: GPU "
    + wording.listing(
        f"last_over_time({_STRAGGLING}%s[15m])", f"{REVISION}, node", "gpu", "{{ .Labels.gpu }}"
    )
    + ". Run gpu-regime status on that node, and compare its clocks with the others'.",
)

RULES = (_WAITING_JOBS, _STRAGGLING, STRAGGLER)
