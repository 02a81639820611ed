"""What is told of one GPU, as pairs of a label and a text."""

from collections.abc import Iterator, Sequence

from gpu_regime.core.quantities import duration, percent
from gpu_regime.status.document import Engine, Gpu, Node, Roofline, Totals
from gpu_regime.status.wording import against_threshold, bound, joined, moment, since, span

_LINKS = {"nvlink": "NVLink", "c2c": "C2C", "pcie": "PCIe"}


def brief(gpu: Gpu, node: Node, *, full: bool = False) -> Iterator[tuple[str, str]]:
    for engine in node.engines_on(gpu):
        if serving := _serving(engine):
            yield "Serving", serving
    if gpu.reason:
        basis = joined(gpu.source, f"{gpu.confidence} confidence")
        yield "Counters", f"{'Before the lock: ' * gpu.paused}{gpu.reason} ({basis})"
    if gpu.estimate_note:
        yield "Estimate", gpu.estimate_note
    if gpu.confidence_reason:
        yield "Low confidence", gpu.confidence_reason
    for notice in () if gpu.needs_attention else gpu.notices:
        if notice.text != gpu.clock_test.summary:
            yield "Note", notice.text
    yield from _clock_test(gpu, node, full=full)
    for each in gpu.disagreements:
        yield "Disagreement", each.text


def _clock_test(gpu: Gpu, node: Node, *, full: bool) -> Iterator[tuple[str, str]]:
    test = gpu.clock_test
    # That the test is off is said once, at the end.
    if test.summary and ((full and node.clock_test.enabled) or test.phase or test.last_stop):
        yield "Clock test", test.summary
    if result := test.last_result:
        minutes = max(node.time - result.time, 0) // 60
        ago = f"{minutes:.0f} min ago" if minutes else "just now"
        when = ago if minutes < 90 else moment(result.time)
        yield "Last result", f"{bound(result.verdict)}, {when}. {result.reason}"
        if full and result.sensitivity is not None:
            key = "where 1 follows the SM clock and 0 ignores it"
            yield "Sensitivity", f"{result.sensitivity:.2f}, {key}."
        if result.energy_summary:
            yield "Energy", result.energy_summary


def facts(gpu: Gpu, node: Node) -> Iterator[tuple[str, str]]:
    if gpu.fault:
        yield "Fault", gpu.fault
    yield from brief(gpu, node, full=True)
    if gpu.roofline:
        yield "Arithmetic", _arithmetic(gpu.roofline)
    if decode := gpu.decode:
        text = decode.reason or "No decode to judge in the last window."
        if decode.dram_active_ratio is not None:
            text = "{}, against a threshold of {}".format(*against_threshold(decode))
        yield "Decode dram%", text
    if change := gpu.trend and gpu.trend.change:
        yield "Change", f"{since(change.since, node)} {change.text}"
    if gpu.advice:
        yield from _listed("Helps", [f"+ {each}" for each in gpu.advice.helps])
        yield from _listed("Will not help", [f"- {each}" for each in gpu.advice.will_not_help])
    workload = gpu.workload
    pods = [joined(f"{pod.namespace}/{pod.name}", pod.image) for pod in workload.pods]
    yield from _listed("Pods", pods)
    if workload.engine or workload.model:
        yield "Engine", joined(workload.engine, workload.model)
    yield "Device", joined(gpu.name, gpu.mig_profile and f"MIG {gpu.mig_profile}", gpu.uuid)
    if links := _links(gpu.links or {}):
        yield "Links", links
    if totals := gpu.totals and _totals(gpu.totals):
        yield "Since start", totals


def _serving(engine: Engine) -> str:
    between, first, kv_usage = (
        engine.inter_token_seconds,
        engine.first_token_seconds,
        engine.kv_usage_ratio,
    )
    return joined(
        f"{duration(between)} between tokens in the last minute" if between else None,
        f"first token after {duration(first)}" if first else None,
        None if engine.running is None else f"{engine.running:,.0f} running",
        None if engine.waiting is None else f"{engine.waiting:,.0f} waiting",
        None if kv_usage is None else f"KV cache {percent(kv_usage)} full",
    )


def _links(rates: dict[str, float | None]) -> str:
    return ", ".join(
        f"{name} {rate / 1e6:,.0f} MB/s {way}"
        for link, name in _LINKS.items()
        for direction, way in (("receive", "in"), ("transmit", "out"))
        if (rate := rates.get(f"{link}_{direction}")) is not None
    )


def _totals(totals: Totals) -> str:
    energy = None if totals.energy_joules is None else f"{totals.energy_joules / 3600:,.0f} Wh"
    throttled = (
        f"{span(seconds)} throttled ({reason.replace('_', ' ')})"
        for reason, seconds in totals.throttled_seconds.items()
        if seconds >= 1
    )
    return joined(energy, *throttled)


def _arithmetic(roofline: Roofline) -> str:
    sentences = []
    if roofline.intensity is not None:
        ridge = "" if roofline.ridge is None else f" against a ridge of {roofline.ridge:.0f}"
        says = f": {bound(roofline.regime)}" if roofline.regime else ""
        sentences.append(f"{roofline.intensity:.1f} FLOPs a byte{ridge}{says}.")
    if (floor := roofline.floor_step_seconds) and roofline.step_over_floor:
        step = floor * roofline.step_over_floor
        sentences.append(
            f"A decode-only step takes {duration(step)}; its floor is {duration(floor)}."
        )
    if roofline.mbu_ratio is not None:
        sentences.append(f"It uses {percent(roofline.mbu_ratio)} of peak memory bandwidth (MBU).")
    if roofline.mfu_ratio is not None:
        sentences.append(f"It uses {percent(roofline.mfu_ratio, 1)} of peak FLOPs (MFU).")
    return " ".join(filter(None, (*sentences, roofline.note)))


def _listed(label: str, items: Sequence[str]) -> Iterator[tuple[str, str]]:
    return (("" if number else label, item) for number, item in enumerate(items))
