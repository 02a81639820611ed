"""Who owns each GPU, and its time by regime. Everything about workloads starts from here."""

from deploy.rules.spec import GPU, NODE, RATE, SCOPE, Record, one_per, with_node

NO_WORKLOAD = "(none)"
OWNER_LABELS = "workload_namespace, workload, revision, model, gpu_model, threshold"


def _owner() -> str:
    parent = f"{SCOPE}, instance, uuid"
    newest = one_per(
        f"{NODE}, uuid, gpu_instance_id", with_node("timestamp(gpu_regime_workload_info)")
    )
    profile = one_per(GPU, f"gpu_regime_mig_info or on ({GPU}) gpu_regime_workload_info")
    threshold = f'count_values by ({GPU}) ("threshold", gpu_regime_decode_dram_threshold_ratio)'
    expr = f"""{newest}
        * on ({parent}) group_left (name) {one_per(parent, "gpu_regime_gpu_info")}
        * on ({GPU}) group_left (profile) {profile}
        * on ({GPU}) group_left (threshold) {one_per(GPU, threshold)}"""
    expr = f'label_join({expr}, "gpu_model", " ", "name", "profile")'
    expr = f'label_replace({expr}, "gpu_model", "$1", "gpu_model", "(.*) ")'
    expr = f'label_replace({expr}, "workload", "{NO_WORKLOAD}", "workload", "")'
    return f"group by ({GPU}, node, gpu, {OWNER_LABELS}) ({expr})"


OWNER = Record(
    "gpu:gpu_regime_owner:info",
    "One series for each GPU or MIG instance, with its node, GPU model and workload.",
    _owner(),
)


def owned(expr: str) -> str:
    """Adds the node and the owner's labels to a per-GPU expression."""
    newest = one_per(GPU, f"timestamp({OWNER})")
    return f"({expr}) * on ({GPU}) group_left (node, {OWNER_LABELS}) sgn({newest})"


_PLACE = f"{NODE}, uuid, gpu_instance_id"
HANDED_OVER = Record(
    "gpu:gpu_regime_handed_over:info",
    "GPUs whose rates still hold some of the previous owner's work.",
    f"""{OWNER} and on ({_PLACE})
        ({OWNER} offset {RATE} unless on ({_PLACE}, {OWNER_LABELS}) {OWNER})""",
)

GPUS_BY_REGIME = Record(
    "node_workload:gpu_regime_state_seconds:rate2m",
    "GPUs in each regime. A MIG instance counts as one.",
    f"""sum by ({NODE}, workload_namespace, workload, regime)
        ({owned(f"rate(gpu_regime_state_seconds_total[{RATE}]) > 0")})""",
)

RULES = (OWNER, HANDED_OVER, GPUS_BY_REGIME)
