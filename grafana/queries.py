"""How variables enter queries and links, and the joins that panels share."""

from deploy.rules.gpus import OWNER
from deploy.rules.spec import GPU, one_per

_LABELS = {"namespace": "workload_namespace"}


def matching(*variables: str) -> str:
    """Label matchers in which a variable's value stays text.

    Grafana's default escaping lets a double quote through. A raw string has only the backtick to
    fear, and no variable offers a value that holds one.
    """
    names = ("cluster", "job", *variables)
    return ", ".join(f"{_LABELS.get(name, name)}=~`${{{name}:regex}}`" for name in names)


def select(metric: object, *variables: str, also: str = "") -> str:
    return f"{metric}{{{matching(*variables)}{', ' if also else ''}{also}}}"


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
