"""What a rule is, and the labels and idioms that all of ours share."""

from datetime import timedelta

from msgspec import Struct

# Every aggregation keeps these, so that clusters and jobs in one Prometheus stay apart.
SCOPE = "cluster, job"
NODE = f"{SCOPE}, node"
# With the instance, since two demos or replays have the same UUIDs.
GPU = f"{SCOPE}, instance, uuid, gpu_instance_id"
# With the model, since engines outside Kubernetes are named after their port by default.
WORKLOAD = f"{SCOPE}, workload_namespace, workload, model, gpu_model"
REVISION = f"{WORKLOAD}, revision"

# Set here and not left to the server, since GPU-hours are counted in evaluations.
INTERVAL = timedelta(seconds=30)
# Two scrapes at Prometheus's default interval, and short enough to tell one pod from the next.
RATE = "2m"
# What an alert judges. It also bridges an exporter's restart and a few missed scrapes.
WINDOW = "5m"
# How long Prometheus may be down before state that rules hand on to themselves is lost. Each
# evaluation reads this far back, so a longer time costs more.
MEMORY = "6h"


class Record(Struct, frozen=True):
    name: str
    why: str
    expr: str

    def __str__(self) -> str:
        return self.name


class Alert(Struct, frozen=True):
    name: str
    severity: str
    duration: str
    expr: str
    summary: str
    description: str


class Group(Struct, frozen=True):
    """Rules run in order, so each sees what the ones before it have just recorded."""

    name: str
    rules: tuple[Record | Alert, ...]
    interval: timedelta = INTERVAL


def with_node(expr: str) -> str:
    """`node` outlives a pod. A static target may have none, and there `instance` is as lasting."""
    joined = f'label_join({expr}, "node", "|", "node", "instance")'
    return f'label_replace({joined}, "node", "$1", "node", "[|]?([^|]+).*")'


def one_per(labels: str, expr: str) -> str:
    """Safe on the right of a join: a restart of Prometheus leaves dead series for five minutes."""
    return f"topk by ({labels}) (1, {expr})"


def remembered(name: str) -> str:
    return f"last_over_time({name}[{MEMORY}])"


def while_firing(alert: str, labels: str, expr: str) -> str:
    """Hysteresis. Unlike keep_firing_for, it holds on evidence and lets go at once on recovery."""
    return f'({expr} and on ({labels}) ALERTS{{alertname="{alert}", alertstate="firing"}})'
