"""One workload: is it as fast as it was, why not, and how much more can it take?"""

from grafana_foundation_sdk.builders.common import ScaleDistributionConfig
from grafana_foundation_sdk.builders.prometheus import Dataquery
from grafana_foundation_sdk.models.common import GraphThresholdsStyleMode, ScaleDistribution

from gpu_regime.fleet.curve.judge import SLOWER_RATIO
from grafana import board, panels
from grafana.panels import RATIO, Figure, Panel, now, over_time
from grafana.queries import GPU, JUDGED, firing, of_service, one_per, select, with_owner

_REVISION = "workload_namespace, revision, gpu_model"
_LEGEND = "{{workload_namespace}} {{revision}} on {{gpu_model}}"
_GROUP = "job, instance, engine_id"
_SECONDS = "batch:gpu_regime_decode_seconds:rate2m"
_DRAM_SECONDS = "batch:gpu_regime_decode_dram_active_seconds:rate2m"
# Tuned dense models reach the lower edge, and copy kernels the upper.
_BAND = ((None, "transparent"), (0.7, "green"), (0.9, "transparent"))
_ROOF = ((0.001, 0.001), (1, 1), (10, 1))


def _recorded(record: str) -> str:
    return select(record, "namespace", "workload")


def _raw(metric: str) -> str:
    return select(f"gpu_regime_{metric}")


def _mean(expr: str) -> str:
    return f"avg by ({_REVISION}) ({with_owner(expr)})"


def _by_revision(metric: str, prefix: str = "") -> Dataquery:
    return over_time(_mean(_raw(metric)), prefix + _LEGEND)


def _rate(metric: str) -> str:
    return f"rate({_raw(metric)}[$__rate_interval])"


def _share(part: str, whole: str) -> str:
    """The quotient of two counters of each GPU, by revision."""
    rates = (with_owner(f"{_rate(each)} > 0") for each in (part, whole))
    return " / ".join(f"sum by ({_REVISION}) ({each})" for each in rates)


def _traffic(name: str) -> str:
    """The rate of one of the exporter's counters of each engine, by revision."""
    engines = one_per(_GROUP, with_owner(_raw("engine_info")))
    rate = _rate(f"traffic_{name}_total")
    return f"sum by ({_REVISION}) ({rate} * on ({_GROUP}) group_left ({_REVISION}) {engines})"


def _latency(seconds: str, count: str) -> Dataquery:
    """From the exporter, or else from the fleet service."""
    mean = f"{_traffic(seconds)} / ({_traffic(count)} > 0)"
    return over_time(f"{mean} or on () {_served(seconds)}", _LEGEND)


def _served(name: str) -> str:
    """The greatest, as two copies of the fleet service give each figure twice."""
    return f"max by (model, {_REVISION}) ({of_service(name)})"


def _speed() -> list[Panel]:
    decode_only = _share("engine_decode_request_seconds_total", "engine_decode_tokens_total")
    inter_token = panels.lines(
        "Inter-token latency",
        "The mean gap between tokens that users get, and its target (dashed). The decode-only "
        "figure leaves out the prefill of other requests that interrupts them.",
        "s",
        _latency("inter_token_seconds", "tokens"),
        over_time(_served("token_time_target_seconds"), "target on {{gpu_model}}"),
        over_time(decode_only, f"decode only, {_LEGEND}"),
    )
    slowdown = panels.lines(
        "Slowdown at like load",
        "Inter-token latency over that of the workload's baseline at the same load, from the "
        "fleet service. GpuDecodeSlower pages above the dashed threshold. A gap is no verdict: "
        "there is no baseline yet, the load is unlike any in it, or the service is down.",
        "suffix:x",
        over_time(_served("slowdown_ratio"), _LEGEND),
        over_time(f"vector({SLOWER_RATIO})", "threshold"),
    )
    first_token = panels.lines(
        "Time to first token",
        "The mean wait for a request's first token, with its time in the queue.",
        "s",
        _latency("first_token_seconds", "first_tokens"),
    )
    speed = (panels.dashed(inter_token, "B"), panels.dashed(slowdown, "B"), first_token)
    return [each.span(8).height(9) for each in speed]


def _capacity() -> list[Panel]:
    def total(name: str) -> str:
        return f"sum without (revision) ({_served(name)})"

    legend = "{{model}} on {{gpu_model}}"
    used = panels.lines(
        "Capacity in use",
        "The request rate over what the replicas take within the latency target, from the fleet "
        "service. A gap is not known, as with too little history.",
        RATIO,
        over_time(_served("capacity_used_ratio"), legend),
        over_time("vector(1)", "full"),
    )
    replicas = panels.lines(
        "Replicas",
        "Those that serve, and those needed for the present traffic and its bursts (dashed).",
        "none",
        over_time(total("replicas"), f"serving, {legend}"),
        over_time(_served("replicas_needed"), f"needed, {legend}"),
    )
    rate = panels.lines(
        "Requests",
        "Requests a second, and the most that the replicas take within the target (dashed).",
        "reqps",
        over_time(_served("requests_per_second"), legend),
        over_time(
            f"{_served('capacity_requests_per_second')} * {total('replicas')}",
            f"capacity, {legend}",
        ),
    )
    queue = panels.lines(
        "Queue",
        "Requests that wait for a place in a batch. GpuWorkloadSaturated names the shortage.",
        "none",
        over_time(f"{_traffic('waiting_seconds')} or on () {_served('waiting_requests')}", _LEGEND),
    )
    return [*(panels.dashed(each, "B").span(6) for each in (used, replicas, rate)), queue.span(6)]


def _slowest_replicas() -> Panel:
    replica = "replica, node, revision"
    panel = panels.rows(
        "Slow replicas",
        "Replicas whose inter-token latency is above that of the others at like load, from the "
        "fleet service. GpuReplicaSlow warns of each.",
        {"replica": "Replica", "node": "Node", "revision": "Revision"},
        Figure(
            "Slowdown",
            f"max by ({replica}) ({of_service('replica_slowdown_ratio')})",
            "suffix:x",
            2,
        ),
        sort_by="-Slowdown",
    )
    return panel.no_value("None known").span(24).height(5)


def _bandwidth() -> list[Panel]:
    def total(record: str, by: str = _REVISION) -> str:
        return f"sum by ({by}) ({_recorded(record)})"

    threshold = _recorded("revision:gpu_regime_decode_dram_threshold:ratio")
    baseline = _recorded("baseline:gpu_regime_decode_dram_active:median1d")
    dram = panels.lines(
        "Decode dram%",
        "DRAM activity while the engine decodes, over all of the workload's nodes, against its "
        "threshold. Tuned dense models reach the green band; small and MoE models do not. Large "
        "batches that are compute-bound are left out.",
        RATIO,
        over_time(f"{total(_DRAM_SECONDS)} / ({total(_SECONDS)} > 0)", _LEGEND),
        over_time(f"max by (threshold) ({threshold})", "threshold"),
    )
    panels.marked(panels.dashed(dram, "B"), GraphThresholdsStyleMode.AREA, *_BAND)
    by = f"{_REVISION}, batch"
    normal = panels.lines(
        "Against its baseline",
        "Decode dram% by batch size, and the workload's median of the last day (dashed). "
        "GpuDecodeDramRegressed compares the two.",
        RATIO,
        over_time(
            f"{total(_DRAM_SECONDS, by)} / ({total(_SECONDS, by)} > 0)",
            _LEGEND + ", batch {{batch}}",
        ),
        over_time(
            f"max by (gpu_model, batch) (last_over_time({baseline}[15m]) and "
            f"ignoring (revision, threshold) {_recorded(_SECONDS)} > 0)",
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
        "Step time, decode only",
        "The time of one decode step, without the prefill that users also wait for.",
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
    rates = with_owner(_rate("engine_phase_seconds_total"))
    phases = panels.lines(
        "Phase shares",
        "The engines' time in decode, prefill and idle.",
        RATIO,
        over_time(f"avg by (phase) ({rates})", "{{phase}}"),
    )
    tokens = panels.lines(
        "Tokens per GPU",
        "Generated tokens a second.",
        "suffix: tokens/s",
        over_time(_mean(_rate("engine_generated_tokens_total")), _LEGEND),
    )
    coverage = panels.lines(
        "Busy time that could be judged",
        "Seconds with much prefill, or with idle gaps, say nothing of decode dram%. It covers "
        "all of the workload's nodes, while they have half a GPU's worth of work.",
        RATIO,
        over_time(_recorded("revision:gpu_regime_engine_judged:ratio5m"), _LEGEND),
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
        each.span(6).height(9)
        for each in (tokens, panels.stacked(phases).max(1), coverage.max(1), roofline)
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
    def of_serving(label: str, *within: str) -> str:
        return f"label_values({select(JUDGED, *within, job=False)}, {label})"

    marked = "GpuDecodeDramLow|GpuDecodeDramRegressed|GpuDecodeSlower|GpuWorkloadSaturated"
    alerts = f"max by (alertname) ({firing(marked, 'namespace', 'workload')})"
    return board.render(
        board.DECODE_UID,
        "Whether one workload is as fast as it was, why not, and how much more it can take.",
        "1h",
        [
            board.variable("namespace", "Namespace", of_serving("workload_namespace"), many=True),
            board.variable("workload", "Workload", of_serving("workload", "namespace"), many=False),
            board.owner_variable("node", "Node", "namespace", "workload", many=True),
        ],
        [
            *(*_speed(), *_capacity(), *_bandwidth(), *_steps(), *_phases()),
            *(_slowest_replicas(), _worst_gpus(), _slowest_rank()),
        ],
        [board.annotation("Alerts", alerts, "{{alertname}}", "red")],
    )
