"""The /api/v1/gpus document. A value that is not known is null.

Keys may be added within version 1, and never change or go. Most are the names of the records'
fields, and a test compares them with docs/reference/api.md, so a renamed field breaks nobody.
"""

from typing import TypeAlias

import msgspec

from gpu_regime import __version__
from gpu_regime.clock_test.judging import wording
from gpu_regime.clock_test.judging.verdict import describe_energy
from gpu_regime.clock_test.records import ClockTestResult
from gpu_regime.collectors.engines.tips import advice_and_gains
from gpu_regime.core.advice.guidance import is_decode_low, throttle_reasons
from gpu_regime.core.decode.records import DecodeHealth
from gpu_regime.core.gpus import GpuSample
from gpu_regime.core.ownership import owner_of
from gpu_regime.core.regime.rule import BALANCED_RATIO, LOW_RATIO, ROOF_RATIO
from gpu_regime.core.regime.timeline import TIMELINE_SECONDS
from gpu_regime.core.snapshot import GpuStatus
from gpu_regime.server.disagreements import disagreements
from gpu_regime.server.node_report import NodeReport
from gpu_regime.server.notices import gpu_notices, node_notices
from gpu_regime.server.trend import State, Trend
from gpu_regime.server.words import before_and_now, estimate_note, words_of

Json: TypeAlias = dict[str, object]

_RULE = {"low_ratio": LOW_RATIO, "balanced_ratio": BALANCED_RATIO, "roof_ratio": ROOF_RATIO}
# The fields that are shown of a record. Where the key has another name, it is written key=field.
_ENGINE = """id up fault kind model=model_name stalled running waiting batch_size step_seconds
    context_tokens inter_token_seconds first_token_seconds requests_per_second
    preemptions_per_second kv_usage_ratio prefix_hit_ratio shortage"""
_VERDICT = """regime confidence confidence_reason=doubt source reason cause below_roof
    compute_active_ratio=compute_ratio dram_active_ratio=dram_ratio sm_active_ratio"""
_SAMPLE = """gpu_busy_ratio memory_busy_ratio sm_clock_mhz memory_clock_mhz power_watts
    power_limit_watts temperature_celsius memory_used_bytes"""
_TOTALS = "energy_joules=joules throttled_seconds link_bytes"
_DECODE = """unobservable_cause=blindness reason dram_active_ratio=dram_ratio source stalled
    busy_seconds phase_seconds"""
_ROOFLINE = """intensity ridge regime floor_step_seconds step_over_floor mbu_ratio mfu_ratio
    kv_dominates note"""
_RESULT = """time=finished_at verdict cause reason confidence sensitivity base_clock_mhz
    low_clock_mhz rate_source live_regime agrees base_power_watts low_power_watts base_step_joules
    low_step_joules energy_saving_ratio slowdown_ratio"""
_POINT = """dram_active_ratio=dram_ratio inter_token_seconds token_seconds batch_size
    tokens_per_second"""
# What a chart needs of a trend's time, and of each of those figures.
_POINT_DECIMALS = (1, 3, 5, 5, 1, 1)


def render(report: NodeReport) -> bytes:
    return msgspec.json.encode(document(report))


def document(report: NodeReport) -> Json:
    snapshot, window = report.snapshot, report.clock_test.next_window
    return {
        "version": 1,
        "exporter_version": __version__,
        **_shown(report, "mode replay_file config_last_reload_successful=reload_successful"),
        **_shown(snapshot, "time=wall_time last_sample_time gpus_expected driver_work"),
        "notices": node_notices(report),
        "timeline_seconds": TIMELINE_SECONDS,
        "rule": _RULE,
        "sources": [
            {"source": source, "up": fault is None, "fault": fault}
            for source, fault in snapshot.source_faults.items()
        ],
        "engines": [
            _shown(each, _ENGINE, placement_fault=snapshot.unplaced_engines.get(each.id))
            for each in snapshot.engines
        ],
        "clock_test": {
            **_shown(report.clock_test, "enabled journal_fault"),
            "next_window": window and {"start": window[0], "end": window[1]},
            "restore_pending": sorted(report.restore_pending),
            "summary": wording.node_summary(report),
        },
        "gpus": [_gpu(gpu, report) for gpu in snapshot.gpus],
    }


def _shown(record: object, keys: str, **more: object) -> Json:
    """Those fields of a record. Each is null if there is no record."""
    pairs = (each.rpartition("=") for each in keys.split())
    return {key or field: record and getattr(record, field) for key, _, field in pairs} | more


def _gpu(gpu: GpuStatus, report: NodeReport) -> Json:
    advice, gains = advice_and_gains(gpu)
    trend, to_unix = report.trends.get(gpu.key), report.snapshot.wall_time - report.snapshot.at
    result = None if gpu.instance else report.clock_test.results.get(gpu.key.uuid)
    pods = [_shown(pod, "namespace name=pod image") for pod in gpu.workloads]
    return {
        **_shown(gpu.gpu, "gpu=index uuid name driver mig_enabled"),
        **_shown(gpu.instance, "gpu_instance_id mig_profile=profile"),
        **_shown(gpu, "up fault role seconds=state_seconds"),
        "notices": gpu_notices(gpu, report),
        **_shown(gpu.verdict, _VERDICT),
        "estimate_note": estimate_note(gpu),
        "paused": gpu.up and gpu.under_test,
        "timeline": [
            {"start": span.start + to_unix, "end": span.end + to_unix, "regime": span.regime}
            for span in gpu.timeline
        ],
        "advice": advice,
        "disagreements": disagreements(gpu, result),
        "nvml": gpu.sample and _nvml(gpu.sample, gpu),
        "links": gpu.links and msgspec.structs.asdict(gpu.links),
        "totals": gpu.sample and _shown(gpu.totals, _TOTALS),
        "decode": gpu.decode and _decode(gpu.decode, gpu),
        "trend": trend and _trend(trend, gpu),
        "roofline": gpu.roofline and _shown(gpu.roofline, _ROOFLINE, gains=gains),
        "engine_ids": [engine.id for engine in gpu.engines],
        "workload": _shown(
            owner_of(gpu), "namespace name=workload revision engine model", pods=pods
        ),
        "clock_test": _clock_test(gpu, result, report),
        "words": words_of(gpu, result),
    }


def _clock_test(gpu: GpuStatus, result: ClockTestResult | None, report: NodeReport) -> Json:
    status, uuid = report.clock_test, gpu.key.uuid
    stop = status.stops.get(uuid)
    return {
        "summary": wording.gpu_summary(gpu, report),
        "phase": status.phases.get(uuid),
        "locked_mhz": status.locked_mhz.get(uuid),
        "restore_pending": uuid in report.restore_pending,
        "excluded": status.exclusions.get(uuid),
        "last_stop": stop and _shown(stop, "time=at aborted reason detail"),
        "last_result": result and _shown(result, _RESULT, energy_summary=describe_energy(result)),
    }


def _nvml(sample: GpuSample, gpu: GpuStatus) -> Json:
    reasons = None if sample.throttle_mask is None else throttle_reasons(gpu)
    highest = _shown(gpu.gpu, "max_sm_clock_mhz max_memory_clock_mhz memory_total_bytes")
    return _shown(sample, _SAMPLE, **highest, throttle_reasons=reasons)


def _decode(decode: DecodeHealth, gpu: GpuStatus) -> Json:
    judged = [each.seconds for each in decode.by_batch.values()]
    return _shown(decode, _DECODE) | {
        "observable": decode.blindness is None,
        "threshold_ratio": gpu.threshold_ratio,
        "below_threshold": is_decode_low(gpu),
        "judged_seconds": sum(judged) if judged else None,
    }


def _trend(trend: Trend, gpu: GpuStatus) -> Json:
    """Columns of rounded figures, since the page asks for all of them every second."""

    def state(of: State) -> Json:
        return _shown(of.figures, _POINT, revision=of.revision)

    points, columns = trend.points, _shown(None, f"time {_POINT}")
    for index, (key, decimals) in enumerate(zip(list(columns), _POINT_DECIMALS, strict=True)):
        columns[key] = [(value := point[index]) and round(value, decimals) for point in points]
    if (change := trend.change) is None:
        return columns | {"change": None}
    told = {"since": change.since, "text": before_and_now(change, gpu)}
    states = {"before": state(change.before), "now": state(change.now)}
    return columns | {"change": {**told, "finding": None, "meaning": None, **states}}
