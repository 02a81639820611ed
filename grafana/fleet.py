"""The fleet: where GPU time goes, and where the exporter cannot see."""

from deploy.rules import decode, faults, nodes, regressed, slower
from deploy.rules.document import GROUPS
from deploy.rules.gpus import (
    ALL_BY_CAUSE,
    ALL_BY_REGIME,
    GPUS_BY_CAUSE,
    GPUS_BY_REGIME,
    NO_WORKLOAD,
)
from deploy.rules.spec import INTERVAL, REVISION, Alert, Record
from gpu_regime.core.decode.records import Blindness
from grafana import board, panels
from grafana.panels import RATIO, Figure, Panel, now, over_time
from grafana.queries import CHOSEN_GPUS, copy_label, drill_down, select, with_owner

_ROWS = 20
_SAMPLES_AN_HOUR = round(3600 / INTERVAL.total_seconds())
_WORKLOAD_COLUMNS = {
    "cluster": "Cluster",
    "workload_namespace": "Namespace",
    "workload": "Workload",
}
_GPU_COLUMNS = {"node": "Node", "gpu": "GPU", "gpu_instance_id": "MIG", "workload": "Workload"}
_DECODE_LINK = drill_down(board.DECODE_UID, "namespace", workload="workload")

EVIDENCE_FIXES = {
    "nvml": "An estimate. Set gpm.enabled on Hopper or later, or dcgm.url on older GPUs.",
    "dcgm": "If it lasts, switch on dcgm-exporter's SM_ACTIVE and FP64, FP32 and FP16 pipes.",
    "gpm": "A counter is missing, or the work has just changed. If it lasts: gpu-regime doctor.",
    "none": "No figures. A MIG instance needs GPM or dcgm.url. Otherwise: gpu-regime doctor.",
}
BLINDNESS_FIXES = {
    Blindness.NO_ENGINE.value: "If it serves an LLM, list the engine, or declare role: decode.",
    Blindness.ENGINE_DOWN.value: "Check the engine's metrics flag, port and network policy.",
    Blindness.NO_PHASE.value: "Upgrade the engine, or declare role: decode if it only decodes.",
    Blindness.CONTRADICTORY.value: "Scrape each replica at an address of its own.",
    Blindness.NO_DRAM.value: "No DRAM figure. Set gpm.enabled or dcgm.url.",
}


def _gpus(also: str = "") -> str:
    return select(GPUS_BY_REGIME, "namespace", "workload", "node", also=also)


def _of_chosen_nodes(by_node: Record, over_all: Record) -> str:
    """Reads the few series of `over_all` while Node is All, and else the chosen nodes' own.

    A label that a series lacks matches All, which is .*, and matches no node's name.
    """
    unless_all = "no_such_label!~`${node:regex}`"
    chosen = select(by_node, "namespace", "workload", "node", also=unless_all)
    return f"{select(over_all, 'namespace', 'workload', 'node')} or {chosen}"


def _hours(by: str, also: str = "") -> str:
    return f"sum by ({by}) (sum_over_time({_gpus(also)}[$__range])) / {_SAMPLES_AN_HOUR}"


def _totals() -> list[Panel]:
    latency, working = _gpus('regime="latency"'), _gpus('regime!~"idle|unknown"')
    trouble = panels.steps((None, "text"), (1, "red"))
    return [
        panels.number(
            "GPUs", "GPUs and MIG instances in the selection.", "none", f"count({CHOSEN_GPUS})"
        ),
        panels.number(
            "Latency-bound",
            "The share of working GPUs that mostly wait, over the last two minutes.",
            RATIO,
            f"(sum({latency}) or vector(0)) / sum({working})",
        ).decimals(0),
        panels.number(
            "GPUs lost",
            "Expected and not answering, on the chosen nodes. Planned driver work counts too.",
            "none",
            f"sum({select(faults.MISSING, 'node')})",
        ).thresholds(trouble),
        panels.number(
            "Exporters down",
            "Targets that Prometheus cannot scrape. Their GPUs are missing from every other panel.",
            "none",
            f"sum(1 - {select(nodes.TARGET_UP, 'node')})",
        ).thresholds(trouble),
    ]


def _regimes() -> list[Panel]:
    hours = panels.bars(
        "GPU-hours by regime",
        "Over the dashboard's time range. A MIG instance counts as one GPU.",
        "suffix: GPU-h",
        now(_hours("regime"), "{{regime}}"),
    )
    timeline = panels.lines(
        "Regime timeline",
        "How many GPUs are in each regime.",
        "none",
        over_time(
            f"sum by (regime) ({_of_chosen_nodes(GPUS_BY_REGIME, ALL_BY_REGIME)})", "{{regime}}"
        ),
    )
    return [
        panels.in_regime_colours(hours).decimals(1).span(8),
        panels.in_regime_colours(panels.stacked(timeline)).span(16),
    ]


def _causes() -> Panel:
    gpus = _of_chosen_nodes(GPUS_BY_CAUSE, ALL_BY_CAUSE)
    cause = f'label_replace({gpus}, "cause", "$1", "advice", "(?:latency_)?(.*)")'
    panel = panels.lines(
        "Why GPUs wait",
        "GPUs that are latency-bound or throttled, by the likely cause. The GPU dashboard gives "
        "the advice for each.",
        "none",
        over_time(f"sum by (cause) ({cause})", "{{cause}}"),
    )
    return panels.stacked(panel).span(24)


def _waste() -> Panel:
    by = ", ".join(_WORKLOAD_COLUMNS)
    held = f'workload!="{NO_WORKLOAD}", regime=~"%s"'
    worst = f"topk({_ROWS}, {_hours(by, held % 'latency|idle')})"
    panel = panels.rows(
        "Workloads that waste most",
        "GPU-hours over the time range that a workload held and left idle or latency-bound.",
        _WORKLOAD_COLUMNS,
        Figure("Wasted GPU-hours", worst, "none", 1),
        Figure("Of which latency-bound", f"{_hours(by, held % 'latency')} and {worst}", "none", 1),
        sort_by="-Wasted GPU-hours",
    )
    url = drill_down(board.FLEET_UID, "namespace", workload="workload")
    return panels.linked(panel, "Workload", "Show only this workload", url)


def _worst_decode() -> Panel:
    def figure(record: object) -> str:
        return f"min by ({REVISION}) ({select(record, 'namespace', 'workload')})"

    worst = f"bottomk({_ROWS}, {figure(decode.DRAM)} and on ({REVISION}) {CHOSEN_GPUS})"
    panel = panels.rows(
        "Worst decode dram%",
        "Over the last five minutes, as the alerts see it: by workload, revision and GPU model, "
        "over all of its nodes. A baseline needs 30 minutes of decode.",
        _WORKLOAD_COLUMNS | {"revision": "Revision", "model": "Model", "gpu_model": "GPU model"},
        Figure("dram%", worst, RATIO, 0),
        Figure("Threshold", f"{figure(decode.THRESHOLD)} and {worst}", RATIO, 0),
        Figure("Of baseline", f"{figure(regressed.DRAM_CHANGE)} and {worst}", RATIO, 0),
        Figure("Slowdown", f"{figure(slower.SLOWDOWN)} and {worst}", "suffix:x", 2),
        sort_by="dram%",
    )
    return panels.linked(panel, "Workload", "Decode health", _DECODE_LINK)


def _alerts() -> Panel:
    names = {rule.name for group in GROUPS for rule in group.rules if isinstance(rule, Alert)}
    firing = select("ALERTS", also=f'alertstate="firing", alertname=~"{"|".join(sorted(names))}"')
    columns = {"alertname": "Alert", "severity": "Severity", "node": "Node"}
    return panels.rows(
        "Firing alerts",
        "All of this job's, whatever node or workload is chosen. See docs/runbooks.md.",
        columns | _WORKLOAD_COLUMNS | {"revision": "Revision"},
        Figure("", firing, "none"),
        sort_by="Severity",
    ).no_value("None firing")


def _with_fix(title: str, text: str, series: str, cause: str, fixes: dict[str, str]) -> Panel:
    panel = panels.rows(
        title,
        text,
        _GPU_COLUMNS | {cause: cause.capitalize(), "fix": "Fix"},
        Figure("", copy_label(with_owner(series), cause, "fix"), "none"),
        sort_by="Node",
    )
    return panels.linked(
        panels.worded(panel, "Fix", fixes), "Node", "This GPU", board.GPU_LINK
    ).span(24)


def render() -> str:
    idle = select("gpu_regime_state", also='regime="idle"')
    at_work = f"unless ignoring (regime, source, confidence) {idle} == 1"
    weak = select("gpu_regime_evidence_info", also='confidence="low"')
    blind = select("gpu_regime_decode_unobservable_info", also='reason!="prefill_role"')
    unused = select("gpu_regime_decode_unobservable_info", also='reason="no_engine"')
    return board.render(
        board.FLEET_UID,
        "Fleet",
        "Where the fleet's GPU time goes, and which workloads to look at first.",
        "6h",
        [
            board.owner_variable("namespace", "Namespace", many=True),
            board.owner_variable("workload", "Workload", "namespace", many=True),
            board.owner_variable("node", "Node", "namespace", "workload", many=True),
        ],
        [
            *_totals(),
            *_regimes(),
            _causes(),
            _waste(),
            _alerts(),
            _worst_decode().span(24),
            _with_fix(
                "GPUs with weak evidence",
                "GPUs that are not idle and whose label has low confidence.",
                f"{weak} {at_work}",
                "source",
                EVIDENCE_FIXES,
            ),
            _with_fix(
                "GPUs whose decode is not observable",
                "The decode alerts are blind here. That is as it should be for work that is not "
                "LLM serving. Prefill GPUs, and idle ones with no engine, are left out.",
                f"{blind} unless ({unused} and ignoring (regime, reason) {idle} == 1)",
                "reason",
                BLINDNESS_FIXES,
            ),
        ],
    )
