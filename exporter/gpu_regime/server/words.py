"""A GPU's figures in words, so that the page and the terminal say the same."""

import math
from collections.abc import Iterator

from gpu_regime.clock_test.judging.verdict import describe_energy
from gpu_regime.clock_test.records import ClockTestResult
from gpu_regime.core.advice.guidance import throttle_reasons
from gpu_regime.core.engines import EngineStatus
from gpu_regime.core.ownership import owner_of
from gpu_regime.core.quantities import duration, percent, scaled, span
from gpu_regime.core.regime.evidence import DRAM_PER_MEMORY_BUSY
from gpu_regime.core.regime.records import Source
from gpu_regime.core.roofline.models import LiveRoofline
from gpu_regime.core.snapshot import GpuStatus
from gpu_regime.server.trend import Change, Point

SOURCES = {Source.GPM: "GPM counters", Source.DCGM: "dcgm-exporter", Source.NVML: "plain NVML"}
_LINKS = {"nvlink": "NVLink", "c2c": "C2C", "pcie": "PCIe"}
_RATES = {"GB/s": 1e9, "MB/s": 1e6}
_ENERGIES = {"MWh": 3.6e9, "kWh": 3.6e6, "Wh": 3.6e3}


def words_of(gpu: GpuStatus, result: ClockTestResult | None) -> dict[str, object]:
    """The `words` of the API's document. `result` is the last one of this GPU's clock test."""
    owner = owner_of(gpu)
    name = owner.workload or next((each.pod for each in gpu.workloads), None)
    namespace = "" if owner.namespace in (None, name) else f"{owner.namespace}/"
    pods = joined(*(f"{each.namespace}/{each.pod}" for each in gpu.workloads))
    slowest = max((each.inter_token_seconds or 0.0 for each in gpu.engines), default=0.0)
    waiting = sum(each.waiting or 0 for each in gpu.engines)
    return {
        "workload": name and namespace + name,
        "pods": ("Job" if owner.namespace == "slurm" else "Pod", pods) if pods else None,
        "inter_token": duration(slowest) if slowest else None,
        "serving": joined(_between_tokens(slowest), waiting and f"{waiting:,.0f} waiting"),
        "decode_dram": against_threshold(gpu),
        "arithmetic": gpu.roofline and " ".join(_arithmetic(gpu.roofline)),
        # These two are pairs of a label and a text.
        "facts": [(label, text) for label, text in _facts(gpu) if text],
        "last_result": list(_of_result(result)) if result else [],
    }


def joined(*parts: object) -> str:
    """Those that are text, so that a part can be written as `value and f"{value} ms"`."""
    return ", ".join(each for each in parts if each and isinstance(each, str))


def throttled_by(gpu: GpuStatus) -> str:
    return joined(*throttle_reasons(gpu)).replace("_", " ")


def estimate_note(gpu: GpuStatus) -> str | None:
    """Of a GPU whose DRAM activity is not measured: what is."""
    measured = gpu.sample and gpu.sample.memory_busy_ratio
    if gpu.verdict is None or gpu.verdict.source is not Source.NVML or measured is None:
        return None
    return (
        f"DRAM activity is an estimate: {DRAM_PER_MEMORY_BUSY} times NVML's memory utilisation, "
        f"which was last measured at {measured:.0%}."
    )


def requests(engine: EngineStatus) -> str:
    late, kv_usage = engine.first_token_seconds, engine.kv_usage_ratio
    return joined(
        engine.waiting is not None and f"{engine.waiting:,.0f} waiting",
        engine.running is not None and f"{engine.running:,.0f} running",
        late and f"the first token after {duration(late)}",
        kv_usage is not None and f"the KV cache {percent(kv_usage)} full",
    )


def before_and_now(change: Change, gpu: GpuStatus) -> str:
    estimated = gpu.verdict is not None and gpu.verdict.source is Source.NVML
    sentences = []
    for when, state in (("Before", change.before), ("Now", change.now)):
        revision = f", on {state.revision or 'no known revision'}" * change.is_rollout
        sentences.append(f"{when}{revision}: {_point(state.figures, estimated) or 'no figure'}.")
    return " ".join(sentences)


def _point(point: Point, estimated: bool) -> str:
    def figure(value: float) -> str:
        return f"{value:.1f}".removesuffix(".0") if value < 10 else f"{value:,.0f}"

    seconds = point.inter_token_seconds or point.token_seconds
    only = "" if point.inter_token_seconds else " (decode only)"
    return joined(
        seconds and f"{figure(seconds * 1000)} ms a token{only}",
        point.batch_size and f"batch {figure(point.batch_size)}",
        point.tokens_per_second and f"{figure(point.tokens_per_second)} tokens/s",
        point.dram_ratio is not None and f"dram% {'about ' * estimated}{point.dram_ratio:.0%}",
    )


def _between_tokens(seconds: float | None) -> str:
    return f"{duration(seconds)} between tokens in the last minute" if seconds else ""


def against_threshold(gpu: GpuStatus) -> tuple[str, str] | None:
    """Decode dram% and its threshold, rounded so that they do not seem equal unless they are."""
    ratio, threshold = gpu.decode.dram_ratio if gpu.decode else None, gpu.threshold_ratio
    if ratio is None or threshold is None:
        return None
    now, limit = percent(ratio), round(threshold * 100, 1)
    if (round(ratio * 100) - limit) * (ratio - threshold) <= 0:
        now = f"{(math.floor if ratio < threshold else math.ceil)(ratio * 1000) / 10:g}%"
    return now, f"{limit:g}%"


def _arithmetic(roofline: LiveRoofline) -> Iterator[str]:
    if roofline.intensity is not None:
        ridge = "" if roofline.ridge is None else f" against a ridge of {roofline.ridge:.0f}"
        says = f": {roofline.regime}-bound" if roofline.regime else ""
        yield f"{roofline.intensity:.1f} FLOPs a byte{ridge}{says}."
    if (floor := roofline.floor_step_seconds) and (step := roofline.step_seconds):
        yield f"A decode-only step takes {duration(step)}; its floor is {duration(floor)}."
    if roofline.mbu_ratio is not None:
        yield f"It uses {percent(roofline.mbu_ratio)} of peak memory bandwidth (MBU)."
    if roofline.mfu_ratio is not None:
        yield f"It uses {percent(roofline.mfu_ratio, 1)} of peak FLOPs (MFU)."
    if roofline.note:
        yield roofline.note


def _of_result(result: ClockTestResult) -> Iterator[tuple[str, str | None]]:
    if result.sensitivity is not None:
        key = "where 1 follows the SM clock and 0 ignores it"
        yield "Sensitivity", f"{result.sensitivity:.2f}, {key}"
    if result.base_clock_mhz and result.low_clock_mhz:
        yield "Clock", f"{result.base_clock_mhz:.0f} to {result.low_clock_mhz:.0f} MHz"
    yield from (("Confidence", result.confidence), ("Energy", describe_energy(result)))


def _facts(gpu: GpuStatus) -> Iterator[tuple[str, str]]:
    for engine in gpu.engines:
        between, hits = _between_tokens(engine.inter_token_seconds), engine.prefix_hit_ratio
        batch = engine.batch_size and f"batch {engine.batch_size:,.0f}"
        cache = hits is not None and f"{percent(hits)} prefix hits"
        yield "Serving", joined(between, requests(engine), batch, cache)
        yield "Engine", joined(engine.id, engine.kind, engine.model_name, engine.fault)
    if decode := gpu.decode:
        text = decode.reason or "No decode to judge in the last window."
        if (both := against_threshold(gpu)) and decode.source:
            basis = "an estimate from" if decode.source is Source.NVML else "from"
            text = f"{both[0]} against a threshold of {both[1]}, {basis} {SOURCES[decode.source]}"
        yield "Decode dram%", text
    for pod in gpu.workloads:
        yield "Job" if pod.is_job else "Pod", joined(f"{pod.namespace}/{pod.pod}", pod.image)
    profile = gpu.instance and gpu.instance.profile
    yield "Device", joined(gpu.gpu.name, profile and f"MIG {profile}", gpu.key.uuid)
    yield "NVML", _nvml(gpu)
    yield "Links", joined(*(_link(gpu, link) for link in _LINKS))
    throttled = (
        f"{span(seconds)} throttled ({reason.replace('_', ' ')})"
        for reason, seconds in gpu.totals.throttled_seconds.items()
        if seconds >= 1
    )
    joules = gpu.totals.joules
    yield "Since start", joined(joules and scaled(joules, _ENERGIES), *throttled)


def _link(gpu: GpuStatus, link: str) -> str:
    ways = [
        f"{scaled(rate, _RATES)} {way}"
        for direction, way in (("receive", "in"), ("transmit", "out"))
        if (rate := getattr(gpu.links, f"{link}_{direction}", None)) is not None
    ]
    return f"{_LINKS[link]} {' and '.join(ways)}" if ways else ""


def _nvml(gpu: GpuStatus) -> str:
    def reading(value: float | None, unit: str, most: float | None = None) -> str:
        return "" if value is None else f"{value:.0f}{f' of {most:.0f}' if most else ''} {unit}"

    if (sample := gpu.sample) is None:
        return ""
    return joined(
        sample.gpu_busy_ratio is not None and f"{percent(sample.gpu_busy_ratio)} busy",
        reading(sample.sm_clock_mhz, "MHz", gpu.gpu.max_sm_clock_mhz),
        reading(sample.power_watts, "W", sample.power_limit_watts),
        reading(sample.temperature_celsius, "°C"),
        throttled_by(gpu),
    )
