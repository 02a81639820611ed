"""How variables enter queries and links, and the joins that panels share."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
RULES_PATH = ROOT / "deploy/rules/gpu-regime.rules.yaml"
OWNER = "gpu:gpu_regime_owner:info"
JUDGED = "workload:gpu_regime_fleet_judged:max"
# Without the cluster, which a ruler may add to what it records.
GPU = "job, instance, uuid, gpu_instance_id"
_LABELS = {"namespace": "workload_namespace"}


def select(metric: str, *variables: str, also: str = "", job: bool = True) -> str:
    """The metric's series that match the variables, whose values stay text.

    Grafana's default escaping lets a double quote through. A raw string has only the backtick to
    fear, and no variable offers a value that holds one.
    """
    names = ("cluster", *["job"] * job, *variables)
    matchers = [f"{_LABELS.get(name, name)}=~`${{{name}:regex}}`" for name in names]
    return f"{metric}{{{', '.join(filter(None, [*matchers, also]))}}}"


def of_service(name: str) -> str:
    """One of the fleet service's figures. It is scraped in a job of its own."""
    return select(f"gpu_regime_workload_{name}", "namespace", "workload", job=False)


def firing(names: str, *variables: str) -> str:
    """The chosen job's alerts, and those of the fleet service, which have no job."""
    matchers = f'job=~`${{job:regex}}|`, alertstate="firing", alertname=~"{names}"'
    return select("ALERTS", *variables, also=matchers, job=False)


def one_per(labels: str, expr: str) -> str:
    """Safe on the right of a join: a restart of Prometheus leaves dead series for five minutes."""
    return f"topk by ({labels}) (1, {expr})"


CHOSEN_GPUS = select(OWNER, "namespace", "workload", "node")


def with_owner(expr: str) -> str:
    """A per-GPU expression, on the chosen GPUs only and with their owners' labels."""
    labels = "node, workload_namespace, workload, revision, gpu_model"
    return f"({expr}) * on ({GPU}) group_left ({labels}) {one_per(GPU, CHOSEN_GPUS)}"


def copy_label(expr: str, source: str, target: str, suffix: str = "") -> str:
    return f'label_replace({expr}, "{target}", "$1{suffix}", "{source}", "(.*)")'


def drill_down(uid: str, *kept: str, **from_row: str) -> str:
    """A link to another dashboard. `from_row` gives variables the values of a row's fields."""
    parts = ["${__url_time_range}"]
    parts += [f"${{{name}:queryparam}}" for name in ("datasource", "cluster", "job", *kept)]
    parts += [
        f"var-{name}=${{__data.fields.{field}:percentencode}}" for name, field in from_row.items()
    ]
    return f"/d/{uid}?{'&'.join(parts)}"
