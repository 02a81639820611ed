"""One workload's decode: is it as fast as it was, and if not, why not?"""

from grafana_foundation_sdk.builders.common import ScaleDistributionConfig
from grafana_foundation_sdk.builders.prometheus import Dataquery
from grafana_foundation_sdk.models.common import GraphThresholdsStyleMode, ScaleDistribution

from deploy.rules import baseline, decode, low, regressed, replicas, serving, slower
from deploy.rules.spec import GPU, SCOPE, one_per
from gpu_regime.core.slowdown import SLOWER_RATIO
from grafana import board, panels
from grafana.panels import RATIO, Figure, Panel, now, over_time
from grafana.queries import select, with_owner

_REVISION = "workload_namespace, revision, gpu_model"
_LEGEND = "{{workload_namespace}} {{revision}} on {{gpu_model}}"
_GROUP = f"{SCOPE}, instance, engine_id"
# Tuned dense models reach the lower edge, and copy kernels the upper.
_BAND = ((None, "transparent"), (0.7, "green"), (0.9, "transparent"))
_ROOF = ((0.001, 0.001), (1, 1), (10, 1))


def _recorded(record: object) -> str:
    return select(record, "namespace", "workload")


def _raw(metric: str) -> str:
    return select(f"gpu_regime_{metric}")


def _mean(expr: str) -> str:
    return f"avg by ({_REVISION}) ({with_owner(expr)})"


def _by_revision(metric: str, prefix: str = "") -> Dataquery:
    return over_time(_mean(_raw(metric)), prefix + _LEGEND)


def _speed() -> list[Panel]:
    def line(expr: str, prefix: str = "") -> Dataquery:
        return over_time(f"max by ({_REVISION}) ({expr})", prefix + _LEGEND)

    token_time = panels.lines(
        "Time per token",
        "What a request waits for each token, without prefill, and the baseline for the same "
        "batch sizes (dashed). A baseline needs half an hour of decode.",
        "s",
        line(_recorded(replicas.TOKEN_TIME)),
        line(_recorded(slower.USUAL_TOKEN_TIME), "baseline, "),
    )
    tokens = _recorded(replicas.TOKENS_PER_GPU)
    per_gpu = panels.lines(
        "Tokens per GPU",
        "Tokens a second, and what the same batch would make at the baseline's time per token "
        "(dashed).",
        "suffix: tokens/s",
        line(tokens),
        line(f"{tokens} * {_recorded(slower.TOKEN_TIME_CHANGE)}", "baseline, "),
    )
    slowdown = panels.lines(
        "Slowdown at like load",
        "The median replica's time per token over its baseline, less what a larger batch or "
        "context can explain. GpuDecodeSlower pages above the line.",
        "suffix:x",
        line(_recorded(slower.SLOWDOWN)),
        over_time(f"vector({SLOWER_RATIO})", "pages"),
    )
    return [panels.dashed(each, "B").span(8).height(9) for each in (token_time, per_gpu, slowdown)]


def _slowest_replicas() -> Panel:
    slowdown = select(slower.SIBLING_SLOWDOWN, "namespace", "workload", "node")
    panel = panels.rows(
        "Slowest replicas",
        "Time per token over the median replica's, at like load, over five minutes. "
        f"GpuReplicaSlow warns above {SLOWER_RATIO}.",
        {"workload_pod": "Pod", "node": "Node", "revision": "Revision"},
        Figure("Slowdown", f"topk(20, avg_over_time({slowdown}[5m]))", "suffix:x", 2),
        sort_by="-Slowdown",
    )
    return panel.span(24)


def _bandwidth() -> list[Panel]:
    def total(record: object, by: str = _REVISION) -> str:
        return f"sum by ({by}) ({_recorded(record)})"

    dram = panels.lines(
        "Decode dram%",
        "DRAM activity while the engine decodes, over all of the workload's nodes, against its "
        "threshold. Tuned dense models reach the green band; small and MoE models do not. Large "
        "batches that are compute-bound are left out.",
        RATIO,
        over_time(f"{total(decode.DRAM_SECONDS)} / ({total(decode.SECONDS)} > 0)", _LEGEND),
        over_time(f"max by (threshold) ({_recorded(decode.THRESHOLD)})", "threshold"),
    )
    panels.marked(panels.dashed(dram, "B"), GraphThresholdsStyleMode.AREA, *_BAND)
    by = f"{_REVISION}, batch"
    normal = panels.lines(
        "Against its baseline",
        "Decode dram% by batch size, and the workload's learnt normal (dashed). "
        "GpuDecodeDramRegressed compares the two.",
        RATIO,
        over_time(
            f"{total(decode.DRAM_SECONDS, by)} / ({total(decode.SECONDS, by)} > 0)",
            _LEGEND + ", batch {{batch}}",
        ),
        over_time(
            f"max by (gpu_model, batch) ({_recorded(baseline.DRAM)} and "
            f"ignoring (revision) {_recorded(decode.SECONDS)} > 0)",
            "baseline on {{gpu_model}}, batch {{batch}}",
        ),
    )
    return [dram.height(9), panels.dashed(normal, "B").max(1).height(9)]


def _steps() -> list[Panel]:
    batch = panels.lines(
        "Batch",
        "Requests in each decode step. Slower steps push this up at the same traffic.",
        "none",
        _by_revision("decode_batch_size"),
    )
    step = panels.lines(
        "Step time",
        "The time of one decode step, which is the time between a request's tokens.",
        "s",
        _by_revision("decode_step_duration_seconds"),
    )
    floor = panels.lines(
        "Step time over its floor",
        "A multiple of the shortest step that the GPU's peaks allow. Needs the model's shape.",
        "suffix:x",
        _by_revision("roofline_step_over_floor"),
    )
    mbu = panels.lines(
        "MBU",
        "The weight and KV bytes that the steps must read, over peak bandwidth. Well under dram% "
        "means bytes moved for nothing. Needs the model's shape.",
        RATIO,
        _by_revision("model_bandwidth_utilization_ratio"),
    )
    return [each.span(6) for each in (batch, step, floor, mbu.max(1))]


def _phases() -> list[Panel]:
    rates = with_owner(f"rate({_raw('engine_phase_seconds_total')}[$__rate_interval])")
    phases = panels.lines(
        "Phase shares",
        "The engines' time in decode, prefill and idle.",
        RATIO,
        over_time(f"avg by (phase) ({rates})", "{{phase}}"),
    )
    judged, busy = (
        f"sum by ({_REVISION}) ({_recorded(each)})"
        for each in (serving.JUDGED_SECONDS, serving.BUSY_SECONDS)
    )
    coverage = panels.lines(
        "Busy time that could be judged",
        "Seconds with much prefill, or with idle gaps, say nothing of decode dram%.",
        RATIO,
        over_time(f"{judged} / ({busy} > 0)", _LEGEND),
    )
    x = _mean(
        f"{_raw('roofline_intensity_flops_per_byte')} / {_raw('roofline_ridge_flops_per_byte')}"
    )
    roofline = panels.plane(
        "Roofline",
        "A dot for each revision and GPU model, now. Left of the bend, memory is the limit. The "
        "height under the line is what tuning could gain. Needs the model's shape.",
        ("intensity, of the ridge", "FLOPs, of the peak"),
        _ROOF,
        now(panels.at_x(x, _mean(_raw("model_flops_utilization_ratio")), _REVISION)),
    ).scale_distribution(ScaleDistributionConfig().type(ScaleDistribution.LOG).log(10))
    return [
        each.span(8).height(9)
        for each in (panels.stacked(phases).max(1), coverage.max(1), roofline)
    ]


def _of_ranks(metric: str) -> str:
    """For each GPU of each engine that has several."""
    ranks = with_owner(_raw("engine_info"))
    recent = one_per(GPU, f"avg_over_time({_raw(metric)}[5m])")
    several = f"count by ({_GROUP}) ({_raw('engine_info')}) > 1"
    return f"({ranks} * on ({GPU}) group_left () {recent} and on ({_GROUP}) {several})"


def _slowest_rank() -> Panel:
    def of_best(metric: str) -> str:
        ranks = _of_ranks(metric)
        return f"{ranks} / on ({_GROUP}) group_left () max by ({_GROUP}) {ranks}"

    slowest = f"bottomk by ({_GROUP}) (1, {of_best('sm_clock_hertz')})"
    panel = panels.rows(
        "Slowest rank of each tensor-parallel group",
        "Ranks step together, so they share one step time. The one that the others wait for is "
        "taken to be the one with the lowest SM clock over five minutes. 100% means that no rank "
        "lags in clock. A group is an engine's GPUs on one node.",
        {"engine_id": "Engine", "node": "Node", "gpu": "GPU", "revision": "Revision"},
        Figure("SM clock, of the fastest rank's", slowest, RATIO, 0),
        Figure(
            "dram%, of the best rank's",
            f"{of_best('decode_dram_active_ratio')} and {slowest}",
            RATIO,
            0,
        ),
        sort_by="SM clock, of the fastest rank's",
    )
    return panels.linked(panel, "Node", "This GPU", board.GPU_LINK)


def _worst_gpus() -> Panel:
    dram = with_owner(f"avg_over_time({_raw('decode_dram_active_ratio')}[2m])")
    panel = panels.rows(
        "GPUs by decode dram%",
        "The lowest 50, over two minutes. One bad node stands out here; a bad revision does not.",
        {"node": "Node", "gpu": "GPU", "gpu_instance_id": "MIG", "revision": "Revision"},
        Figure("dram%", f"bottomk(50, {dram})", RATIO, 0),
        sort_by="dram%",
    )
    return panels.linked(panel, "Node", "This GPU", board.GPU_LINK)


def render() -> str:
    serving_workloads = f"label_values({select(decode.SECONDS, 'namespace')}, workload)"
    names = f"{low.LOW.name}|{regressed.REGRESSED.name}|{slower.SLOWER.name}"
    firing = select(
        "ALERTS", "namespace", "workload", also=f'alertstate="firing", alertname=~"{names}"'
    )
    return board.render(
        board.DECODE_UID,
        "Decode health",
        "Whether one workload's decode is as fast as it was, and if not, why not.",
        "1h",
        [
            board.owner_variable("namespace", "Namespace", many=True),
            board.variable("workload", "Workload", serving_workloads, many=False),
            board.owner_variable("node", "Node", "namespace", "workload", many=True),
        ],
        [
            *(*_speed(), *_bandwidth(), *_steps(), *_phases()),
            *(_slowest_replicas(), _worst_gpus(), _slowest_rank()),
        ],
        [board.annotation("Alerts", f"max by (alertname) ({firing})", "{{alertname}}", "red")],
    )
