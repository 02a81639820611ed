"""The fleet: where GPU time goes, and where the exporter cannot see."""

import re

from gpu_regime.core.decode.records import Blindness
from grafana import board, panels
from grafana.panels import RATIO, Figure, Panel, now, over_time
from grafana.queries import (
    CHOSEN_GPUS,
    JUDGED,
    RULES_PATH,
    copy_label,
    drill_down,
    firing,
    of_service,
    select,
    with_owner,
)

_ROWS = 20
_WORKLOAD = "cluster, workload_namespace, workload, model, gpu_model"
_REVISION = f"{_WORKLOAD}, revision"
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
    by_regime = "node_workload:gpu_regime_state_seconds:rate2m"
    return select(by_regime, "namespace", "workload", "node", also=also)


def _hours(by: str, also: str = "") -> str:
    """Adds up the two-minute rates end to end, however often the ruler recorded them."""
    return f"sum_over_time(sum by ({by}) ({_gpus(also)})[$__range:2m]) / 30"


def _totals() -> list[Panel]:
    latency, working = _gpus('regime="latency"'), _gpus('regime!~"idle|unknown"')
    trouble = panels.steps((None, "text"), (1, "red"))
    working_copies = select("cluster:gpu_regime_fleet_working:max", job=False)
    judged = select(JUDGED, "namespace", "workload", job=False)
    totals = [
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
            f"sum({select('node:gpu_regime_gpus_missing:count', 'node')}"
            f" or last_over_time({select('node:gpu_regime_gpus_lost:decided', 'node')}[7d])"
            f" or 0 * {select('node:gpu_regime_gpus_expected:count', 'node')})",
        ).thresholds(trouble),
        panels.number(
            "Exporters down",
            "Targets that Prometheus cannot scrape. Their GPUs are missing from every other panel.",
            "none",
            f"sum(1 - {select('instance:gpu_regime_exporter:up', 'node')})",
        ).thresholds(trouble),
        panels.number(
            "Fleet service",
            "Whether gpu-regime fleet runs and has read Prometheus in its last pass.",
            "none",
            f"min({working_copies}) or max(cluster:gpu_regime_fleet_working:max) or vector(0)",
        )
        .mappings([panels.words({"0": "Down or stale", "1": "Working"})])
        .thresholds(panels.steps((None, "red"), (1, "text"))),
        panels.number(
            "Workloads not judged",
            "They have no baseline yet, or the fleet service is down or stale. GpuDecodeSlower "
            "cannot begin for them.",
            "none",
            f"sum(1 - {judged})",
        ).thresholds(panels.steps((None, "text"), (1, "orange"))),
    ]
    return [each.span(4) for each in totals]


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
        over_time(f"sum by (regime) ({_gpus()})", "{{regime}}"),
    )
    return [
        panels.in_regime_colours(hours).decimals(1).span(8),
        panels.in_regime_colours(panels.stacked(timeline)).span(16),
    ]


def _causes() -> Panel:
    gpus = select("node_workload:gpu_regime_advice:gpus", "namespace", "workload", "node")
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
    held = 'workload!="(none)", regime=~"%s"'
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


def _verdicts() -> Panel:
    def figure(name: str) -> str:
        return f"max by ({_WORKLOAD}) ({of_service(name)})"

    panel = panels.rows(
        "Slowdown and capacity",
        "From the fleet service. The slowdown is inter-token latency over the baseline's at like "
        "load, for the slowest revision. An empty cell is not known.",
        _WORKLOAD_COLUMNS | {"model": "Model", "gpu_model": "GPU model"},
        Figure("Has a baseline", figure("judged"), "bool_yes_no"),
        Figure("Slowdown", figure("slowdown_ratio"), "suffix:x", 2),
        Figure("Capacity in use", figure("capacity_used_ratio"), RATIO, 0),
        Figure("Saturated", figure("saturated"), "bool_yes_no"),
        Figure("Stale", figure("stale"), "bool_yes_no"),
        sort_by="-Slowdown",
    )
    return panels.linked(panel, "Workload", "Decode health", _DECODE_LINK)


def _worst_decode() -> Panel:
    def figure(name: str) -> str:
        series = select(f"revision:gpu_regime_decode_{name}", "namespace", "workload")
        return f"min by ({_REVISION}) ({series})"

    dram = figure("dram_active:ratio5m")
    worst = f"bottomk({_ROWS}, {dram} and on ({_REVISION}) {CHOSEN_GPUS})"
    panel = panels.rows(
        "Worst decode dram%",
        "Over the last five minutes, as the alerts see it: by workload, revision and GPU model, "
        "over all of its nodes.",
        _WORKLOAD_COLUMNS | {"revision": "Revision", "model": "Model", "gpu_model": "GPU model"},
        Figure("dram%", worst, RATIO, 0),
        Figure("Threshold", f"{figure('dram_threshold:ratio')} and {worst}", RATIO, 0),
        sort_by="dram%",
    )
    return panels.linked(panel, "Workload", "Decode health", _DECODE_LINK)


def _alerts() -> Panel:
    names = set(re.findall(r"- alert: (\w+)", RULES_PATH.read_text()))
    columns = {"alertname": "Alert", "severity": "Severity", "node": "Node"}
    return panels.rows(
        "Firing alerts",
        "All of this job's and the fleet service's, whatever node or workload is chosen. See "
        "docs/runbooks.md.",
        columns | _WORKLOAD_COLUMNS | {"revision": "Revision"},
        Figure("", firing("|".join(sorted(names))), "none"),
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
            _verdicts().span(24),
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
