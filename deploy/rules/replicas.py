"""The sums from which time per token, batch and context follow, for each replica."""

from deploy.rules.decode import ENOUGH_DECODE_GPUS, judged_rate
from deploy.rules.gpus import HANDED_OVER, OWNER, OWNER_LABELS, owned
from deploy.rules.spec import GPU, JUDGED, RATE, WORKLOAD, Record, one_per, or_else
from gpu_regime.core.ownership import SHARED
from gpu_regime.core.slowdown import QUOTIENTS

# Outside Kubernetes there is no pod, and the workload is one engine on its node.
REPLICA = f"{JUDGED}, node, workload_pod"
BUCKET = f"{WORKLOAD}, threshold, batch"
# A shared GPU's figures change with its tenants.
NOT_SHARED = f'workload!="{SHARED}", model!="{SHARED}"'

_ONLY_POD = f"(gpu_regime_pod_info and on ({GPU}) count by ({GPU}) (gpu_regime_pod_info) == 1)"
_SERVING = f"""({OWNER}{{{NOT_SHARED}}}
    and on ({GPU}) gpu_regime_engine_decode_seconds_total unless on ({GPU}) {HANDED_OVER})"""
GPUS = Record(
    "gpu:gpu_regime_replica:info",
    "GPUs whose engine counts its decode, with their pod if they have just one.",
    f"""{_SERVING} * on ({GPU}) group_left (workload_pod)
        {or_else(GPU, _ONLY_POD, f"group by ({GPU}) ({OWNER})")}""",
)


def _sum(name: str, why: str, rate: str = "") -> Record:
    rate = rate or f"rate(gpu_regime_engine_decode_{name}_total[{RATE}])"
    return Record(
        f"replica_batch:gpu_regime_decode_{name}:rate2m",
        why,
        f"""sum by ({REPLICA}, batch) (({rate} > 0)
            * on ({GPU}) group_left (node, workload_pod, {OWNER_LABELS}) {one_per(GPU, GPUS)})""",
    )


SUMS = {
    name: _sum(name, *rest)
    for name, *rest in (
        ("seconds", "Time in decode, without prefill."),
        ("tokens", "Tokens made in that time."),
        ("request_seconds", "That time, weighted by the batch."),
        ("request_steps", "Steps, weighted by the batch."),
        ("cached_token_seconds", "That time, weighted by the batch's cached tokens."),
        ("judged_seconds", "Time in which dram% is judged.", judged_rate("seconds")),
        ("dram_seconds", "That time, weighted by dram%.", judged_rate("dram_active_seconds")),
    )
}


def parts(figure: str) -> tuple[Record, Record]:
    top, bottom = getattr(QUOTIENTS, figure)
    return SUMS[top], SUMS[bottom]


def figure_by(labels: str, figure: str) -> str:
    top, bottom = parts(figure)
    return f"sum by ({labels}) ({top}) / sum by ({labels}) ({bottom})"


def enough_decode(labels: str) -> str:
    return f"sum by ({labels}) ({SUMS['seconds']}) >= {ENOUGH_DECODE_GPUS}"


TOKEN_TIME = Record(
    "revision:gpu_regime_decode_token_time:seconds",
    "The time that a request waits for each token, without prefill.",
    figure_by(JUDGED, "token_time"),
)
TOKENS_PER_GPU = Record(
    "revision:gpu_regime_generated_tokens_per_gpu:rate2m",
    "Tokens a second for each GPU.",
    f"avg by ({JUDGED}) ({owned(f'rate(gpu_regime_engine_generated_tokens_total[{RATE}])')})",
)

RULES = (GPUS, *SUMS.values(), TOKEN_TIME, TOKENS_PER_GPU)
