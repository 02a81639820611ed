"""Who owns each GPU, and its time by regime. Everything about workloads starts from here."""

from deploy.rules.spec import GPU, NODE, RATE, SCOPE, Record, one_per, or_else, with_node
from gpu_regime.core.settings import DecodeSettings

NO_WORKLOAD = "(none)"
OWNER_LABELS = "workload_namespace, workload, revision, model, gpu_model, threshold"

DECODES = Record(
    "gpu:gpu_regime_decodes:info",
    "GPUs whose decode is counted.",
    with_node(f"group by ({GPU}, node, gpu) (gpu_regime_decode_seconds_total)"),
)
# Relabelling may drop any series, and an alert must not go silent for want of a name. So a GPU is
# known by the first of these that it has, and each join below has something to fall back on.
_SIGNS = ("gpu_regime_workload_info", DECODES.name)
_KNOWN = f" or on ({GPU}) ".join(_SIGNS)
THRESHOLDS = f"""gpu_regime_decode_dram_threshold_ratio
    or on ({GPU}) {float(DecodeSettings().threshold)} * group by ({GPU}) ({_KNOWN})"""


def _model() -> str:
    parent = f"{SCOPE}, instance, uuid"
    name = one_per(parent, f"gpu_regime_gpu_info or on ({parent}) ({_KNOWN})")
    expr = f"(gpu_regime_mig_info or on ({GPU}) {_KNOWN}) * on ({parent}) group_left (name) {name}"
    expr = f'label_join({expr}, "gpu_model", " ", "name", "profile")'
    expr = f'label_replace({expr}, "gpu_model", "$1", "gpu_model", " ?(.*?) ?")'
    expr = f'label_replace({expr}, "gpu_model", "(unknown)", "gpu_model", "")'
    return f"group by ({GPU}, gpu_model) ({expr})"


MODEL = Record("gpu:gpu_regime_model:info", "Each GPU's model, with its MIG profile.", _model())

_PLACE = f"{NODE}, uuid, gpu_instance_id"
_SEEN = or_else(GPU, *(f"timestamp({each})" for each in _SIGNS))
_NEWEST = Record(
    "gpu:gpu_regime_newest:info",
    "Each GPU once. While an exporter is replaced, two of them report on it.",
    f"""group by ({GPU}, node, gpu, workload_namespace, workload, revision, model)
        ({one_per(_PLACE, with_node(_SEEN))})""",
)


def _owner() -> str:
    threshold = one_per(GPU, f'count_values by ({GPU}) ("threshold", {THRESHOLDS})')
    # Nothing says that two nameless GPUs do the same work, and their mean would hide a bad one.
    nameless = f'{_NEWEST}{{workload=""}}'
    named = f"""{_NEWEST}{{workload!=""}}
        or label_join({nameless} and on ({GPU}) {DECODES}, "workload", " GPU ", "node", "gpu")
        or label_replace({nameless} unless on ({GPU}) {DECODES},
            "workload", "{NO_WORKLOAD}", "", "")"""
    return f"""group by ({GPU}, node, gpu, {OWNER_LABELS}) (({named})
        * on ({GPU}) group_left (gpu_model) {one_per(GPU, MODEL)}
        * on ({GPU}) group_left (threshold) {threshold})"""


OWNER = Record(
    "gpu:gpu_regime_owner:info",
    "One series for each GPU or MIG instance, with its node, GPU model and workload.",
    _owner(),
)


def owned(expr: str) -> str:
    """Adds the node and the owner's labels to a per-GPU expression."""
    newest = one_per(GPU, f"timestamp({OWNER})")
    return f"({expr}) * on ({GPU}) group_left (node, {OWNER_LABELS}) clamp_max({newest}, 1)"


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

GPUS_BY_CAUSE = Record(
    "node_workload:gpu_regime_advice:gpus",
    "GPUs that wait or are throttled, by the likely cause.",
    f"""count by ({NODE}, workload_namespace, workload, advice)
        ({owned('gpu_regime_advice_info{advice=~"latency.*|throttled"}')})""",
)


def _over_all_nodes(record: Record) -> Record:
    why = "The same over all nodes, which a large fleet's timelines can afford to read."
    return Record(record.name.removeprefix("node_"), why, f"sum without (node) ({record})")


ALL_BY_REGIME, ALL_BY_CAUSE = _over_all_nodes(GPUS_BY_REGIME), _over_all_nodes(GPUS_BY_CAUSE)

RULES = (DECODES, MODEL, _NEWEST, OWNER, HANDED_OVER)
REGIME_RULES = (GPUS_BY_REGIME, ALL_BY_REGIME, GPUS_BY_CAUSE, ALL_BY_CAUSE)
