"""One GPU: its regime, the evidence for it, and what to do about it."""

from grafana_foundation_sdk.models.common import GraphThresholdsStyleMode

from gpu_regime.core.advice.by_regime import ADVICE
from gpu_regime.core.regime.records import REGIME_COLOURS, Regime
from gpu_regime.core.regime.rule import BALANCED_RATIO, LOW_RATIO, ROOF_RATIO
from grafana import board, panels
from grafana.panels import GUIDE_COLOUR, RATIO, Figure, Panel, over_time
from grafana.queries import OWNER, copy_label, drill_down, select

_OWNER = select(OWNER, "node", "gpu")
_MIG = "gpu_instance_id"
_LOW, _HIGH = LOW_RATIO, BALANCED_RATIO
# One stroke: around the latency corner, up the diagonal, and around the balanced corner.
_BORDERS = (
    *((0, _LOW), (_LOW, _LOW), (_LOW, 0), (_LOW, _LOW)),
    *((_HIGH, _HIGH), (_HIGH, 1), (_HIGH, _HIGH), (1, _HIGH)),
)


def _series(metric: str, also: str = "") -> str:
    return select(f"gpu_regime_{metric}", "gpu", also=also)


def _here(expr: str, *by: str) -> str:
    """On the chosen node, as one series across changes of the exporter's pod."""
    return f"max by ({', '.join((_MIG, *by))}) ({expr} and on (job, instance, uuid) {_OWNER})"


def _value(metric: str, *by: str) -> str:
    return _here(_series(metric), *by)


def _identity() -> Panel:
    evidence = _value("evidence_info", "source", "confidence")
    owner = f"max by ({_MIG}, gpu_model, workload_namespace, workload, revision, uuid) ({_OWNER})"
    columns = {"gpu_model": "GPU model", _MIG: "MIG", "workload_namespace": "Namespace"}
    columns |= {"workload": "Workload", "revision": "Revision", "source": "Source"}
    expr = (
        f"{owner} * on ({_MIG}) group_left (source, confidence) topk by ({_MIG}) (1, {evidence})"
        f" or on ({_MIG}) {owner}"
    )
    panel = panels.rows(
        "This GPU",
        "Who uses it, and what its label rests on. A GPU that does not answer has no source.",
        columns | {"confidence": "Confidence", "uuid": "UUID"},
        Figure("", expr, "none"),
    )
    url = drill_down(board.DECODE_UID, workload="workload")
    return panels.linked(panel, "Workload", "Decode health", url).span(24).height(4)


def _timeline() -> Panel:
    numbered = {str(number): regime for number, regime in enumerate(Regime, 1)}
    state = _series("state", 'regime="%s"')
    states = " or ".join(
        f"{number} * ({_here(state % regime)} == 1)" for number, regime in numbered.items()
    )
    return panels.timeline(
        "Regime timeline",
        "The label at each point, with a row for each MIG instance. A gap is no answer.",
        over_time(f"max by ({_MIG}) ({states})", f"regime {{{{{_MIG}}}}}"),
        panels.words(
            {number: regime.value for number, regime in numbered.items()},
            {number: REGIME_COLOURS[regime] for number, regime in numbered.items()},
        ),
    )


def _axes() -> list[Panel]:
    compute, dram = _value("compute_active_ratio"), _value("dram_active_ratio")
    plane = panels.plane(
        "Compute against dram",
        "Each dot is a moment of the time range. The lines are the rule's regions: latency at the "
        "lower left, memory above, compute to the right, balanced at the upper right. A GPU with "
        "only NVML's estimate has no compute figure, and so no dots.",
        ("compute", "dram"),
        _BORDERS,
        over_time(panels.at_x(compute, dram, _MIG), ""),
    )
    history = panels.lines(
        "Compute and dram",
        f"The busiest arithmetic pipe, and DRAM activity. Both under {_LOW:.0%} is latency, both "
        f"over {_HIGH:.0%} is balanced, and {ROOF_RATIO:.0%} is the roof. nvidia-smi's "
        "utilisation is there to compare: it is near 100% in every regime.",
        RATIO,
        over_time(compute, f"compute {{{{{_MIG}}}}}"),
        over_time(dram, f"dram {{{{{_MIG}}}}}"),
        over_time(_value("nvml_gpu_busy_ratio"), "nvidia-smi utilisation"),
    )
    levels = [(level, GUIDE_COLOUR) for level in (None, _LOW, _HIGH, ROOF_RATIO)]
    panels.marked(history, GraphThresholdsStyleMode.DASHED, *levels)
    colours = (REGIME_COLOURS[Regime.COMPUTE], REGIME_COLOURS[Regime.MEMORY], GUIDE_COLOUR)
    for letter, colour in zip("ABC", colours, strict=True):
        history.override_by_query(letter, [panels.setting("color", panels.fixed(colour).build())])
    return [
        plane.min(0).max(1).max_data_points(200).span(8).height(10),
        history.span(16).height(10),
    ]


def _advice() -> Panel:
    """The metric names a row of the advice table, and value mappings hold that table's text."""
    longest = max(
        len(part) for each in ADVICE.values() for part in (each.helps, each.will_not_help)
    )
    current = _value("advice_info", "advice")
    lines = " or ".join(copy_label(current, "advice", "helps", f"/{n}") for n in range(longest))
    panel = panels.rows(
        "What helps, and what will not",
        "For the regime of this moment, the likeliest first. An idle GPU gets no advice.",
        {_MIG: "MIG", "case": "Case", "helps": "Helps", "futile": "Will not help"},
        Figure("", copy_label(copy_label(lines, "helps", "case"), "helps", "futile"), "none"),
    )
    columns: dict[str, dict[str, tuple[str, ...]]] = {
        "Case": {key: (each.title,) for key, each in ADVICE.items()},
        "Helps": {key: each.helps for key, each in ADVICE.items()},
        "Will not help": {key: each.will_not_help for key, each in ADVICE.items()},
    }
    for column, table in columns.items():
        # An empty text would count as no mapping, and show the key.
        texts = {
            f"{key}/{n}": items[n] if n < len(items) else " "
            for key, items in table.items()
            for n in range(longest)
        }
        panels.worded(panel, column, texts)
    return panel.filterable(False).span(24)


def _device() -> list[Panel]:
    clocks = panels.lines(
        "Clocks",
        "SM and memory clocks, under their maxima. A clock test lowers the SM clock for a phase.",
        "hertz",
        over_time(_value("sm_clock_hertz"), "SM"),
        over_time(_value("memory_clock_hertz"), "memory"),
        over_time(_value("sm_clock_max_hertz"), "SM maximum"),
        over_time(_value("memory_clock_max_hertz"), "memory maximum"),
    )
    throttled = f"rate({_series('throttled_seconds_total')}[$__rate_interval])"
    throttling = panels.lines(
        "Throttling",
        "Share of time held below full clocks. A busy GPU at its power cap is normal.",
        RATIO,
        over_time(_here(throttled, "reason"), "{{reason}}"),
    )
    power = panels.lines(
        "Power",
        "Draw, under its limit. Full utilisation at a low draw suggests tiny kernels.",
        "watt",
        over_time(_value("power_watts"), "draw"),
        over_time(_value("power_limit_watts"), "limit"),
    )
    temperature = panels.lines(
        "Temperature",
        "Of the GPU's core.",
        "celsius",
        over_time(_value("temperature_celsius"), "core"),
    )
    panels.dashed(panels.dashed(clocks, "C"), "D")
    return [
        each.span(6) for each in (clocks, throttling.max(1), panels.dashed(power, "B"), temperature)
    ]


def _links() -> Panel:
    traffic = f"rate({_series('link_bytes_total')}[$__rate_interval])"
    return panels.lines(
        "Links",
        "NVLink and PCIe traffic. A GPU that waits with busy links waits for other GPUs or for "
        "copies from the host; with quiet links, for the host or a slower rank.",
        "Bps",
        over_time(_here(traffic, "link", "direction"), "{{link}} {{direction}}"),
    )


def _clock_test() -> Panel:
    def figure(metric: str, also: str = "") -> str:
        beside = f"group_left () {_here(_series(f'perturbation_{metric}', also))}"
        return f"{_value('perturbation_result_info', 'verdict', 'cause')} * on () {beside}"

    return panels.rows(
        "Last clock test",
        "Sensitivity is 1 if work slows in step with the SM clock, and 0 if not at all. Tests are "
        "marked on the time axes. This is empty until a test has run.",
        {"verdict": "Verdict", "cause": "Cause"},
        Figure("Ended", f"1000 * {figure('last_run_timestamp_seconds')}", "dateTimeFromNow"),
        Figure("Sensitivity", figure("sensitivity"), "none", 2),
        Figure("Agrees with the label", figure("agrees"), "bool_yes_no"),
        Figure("Baseline clock", figure("sm_clock_hertz", 'phase="baseline"'), "hertz"),
        Figure("Low clock", figure("sm_clock_hertz", 'phase="low"'), "hertz"),
    )


def render() -> str:
    # A test is shorter than the step of a long time range.
    tested = f"max_over_time({_series('perturbation_active')}[$__interval])"
    return board.render(
        board.GPU_UID,
        "What limits one GPU, and what would help.",
        "1h",
        [
            board.owner_variable("workload", "Workload", many=True),
            board.owner_variable("node", "Node", "workload", many=False),
            board.owner_variable("gpu", "GPU", "workload", "node", many=False),
        ],
        [
            _identity(),
            _timeline().span(24).height(5),
            *_axes(),
            _advice(),
            *_device(),
            _links().span(24).height(6),
            _clock_test().span(24).height(4),
        ],
        [board.annotation("Clock tests", f"{_here(tested)} == 1", "Clock test", "yellow")],
    )
