"""The /api/v1/gpus document. Every key is spelt out here, so that a renamed record breaks nobody.

A value that is not known is null. Keys may be added within version 1, and never change or go.
"""

from typing import TypeAlias

import msgspec

from gpu_regime import __version__
from gpu_regime.clock_test.judging import energy, wording
from gpu_regime.clock_test.records import ClockTestResult
from gpu_regime.core.advice.guidance import advice_and_gains, is_decode_low, throttle_reasons
from gpu_regime.core.decode.records import DecodeHealth
from gpu_regime.core.engines import EngineStatus
from gpu_regime.core.gpus import GpuSample, Links
from gpu_regime.core.ownership import owner_of
from gpu_regime.core.regime.recent import TIMELINE_SECONDS
from gpu_regime.core.regime.records import Source
from gpu_regime.core.regime.rule import BALANCED_RATIO, LOW_RATIO, ROOF_RATIO
from gpu_regime.core.roofline.models import LiveRoofline
from gpu_regime.core.roofline.records import Gain
from gpu_regime.core.snapshot import GpuStatus
from gpu_regime.server.disagreements import disagreements
from gpu_regime.server.node_report import NodeReport
from gpu_regime.server.notices import Notice, estimate_note, gpu_notices, node_notices
from gpu_regime.server.trend.records import State, Trend
from gpu_regime.server.trend.wording import before_and_now

API_VERSION = 1

Json: TypeAlias = dict[str, object]

# The key of each figure of a trend's Point, in its order, and the decimals that a chart needs.
_TREND_FIGURES = {
    "time": 1,
    "dram_active_ratio": 3,
    "inter_token_seconds": 5,
    "token_seconds": 5,
    "batch_size": 1,
    "tokens_per_second": 1,
}


def render(report: NodeReport) -> bytes:
    return msgspec.json.encode(document(report))


def document(report: NodeReport) -> Json:
    snapshot, clock_test = report.snapshot, report.clock_test
    window = clock_test.next_window
    return {
        "version": API_VERSION,
        "exporter_version": __version__,
        "mode": report.mode,
        "replay_file": report.replay_file,
        "time": snapshot.wall_time,
        "last_sample_time": snapshot.last_sample_time,
        "config_last_reload_successful": report.reload_successful,
        "gpus_expected": snapshot.gpus_expected,
        "driver_work": snapshot.driver_work,
        "notices": [_notice(notice) for notice in node_notices(report)],
        "timeline_seconds": TIMELINE_SECONDS,
        "rule": {
            "low_ratio": LOW_RATIO,
            "balanced_ratio": BALANCED_RATIO,
            "roof_ratio": ROOF_RATIO,
        },
        "sources": [
            {"source": source, "up": fault is None, "fault": fault}
            for source, fault in snapshot.source_faults.items()
        ],
        "engines": [
            _engine(engine, snapshot.unplaced_engines.get(engine.id)) for engine in snapshot.engines
        ],
        "clock_test": {
            "enabled": clock_test.enabled,
            "next_window": {"start": window[0], "end": window[1]} if window else None,
            "restore_pending": sorted(report.restore_pending),
            "journal_fault": clock_test.journal_fault,
            "summary": wording.node_summary(report),
        },
        "gpus": [_gpu(gpu, report) for gpu in snapshot.gpus],
    }


def _gpu(gpu: GpuStatus, report: NodeReport) -> Json:
    verdict, owner, trend = gpu.verdict, owner_of(gpu), report.trends.get(gpu.key)
    advice, gains = advice_and_gains(gpu)
    to_unix = report.snapshot.wall_time - report.snapshot.at
    result = None if gpu.instance else report.clock_test.results.get(gpu.key.uuid)
    return {
        "gpu": gpu.gpu.index,
        "uuid": gpu.key.uuid,
        "gpu_instance_id": gpu.key.gpu_instance_id,
        "name": gpu.gpu.name,
        "driver": gpu.gpu.driver,
        "mig_enabled": gpu.gpu.mig_enabled,
        "mig_profile": gpu.instance and gpu.instance.profile,
        "up": gpu.up,
        "fault": gpu.fault,
        "notices": [_notice(notice) for notice in gpu_notices(gpu, report)],
        "regime": verdict and verdict.regime,
        "confidence": verdict and verdict.confidence,
        "confidence_reason": verdict and verdict.doubt,
        "estimate_note": estimate_note(gpu),
        "paused": gpu.up and gpu.under_test,
        "source": verdict and verdict.source,
        "reason": verdict and verdict.reason,
        "cause": verdict and verdict.cause,
        "below_roof": verdict and verdict.below_roof,
        "compute_active_ratio": verdict and verdict.compute_ratio,
        "dram_active_ratio": verdict and verdict.dram_ratio,
        "sm_active_ratio": verdict and verdict.sm_active_ratio,
        "seconds": gpu.state_seconds,
        "timeline": [
            {"start": span.start + to_unix, "end": span.end + to_unix, "regime": span.regime}
            for span in gpu.timeline
        ],
        "advice": advice
        and {
            "id": advice.id,
            "title": advice.title,
            "helps": advice.helps,
            "will_not_help": advice.will_not_help,
        },
        "disagreements": [
            {"between": each.between, "text": each.text} for each in disagreements(gpu, result)
        ],
        "nvml": gpu.sample and _nvml(gpu.sample, gpu),
        "links": gpu.links and _links(gpu.links),
        "totals": _totals(gpu) if gpu.sample else None,
        "role": gpu.role,
        "decode": gpu.decode and _decode(gpu.decode, gpu),
        "trend": trend and _trend(trend, gpu),
        "roofline": gpu.roofline and _roofline(gpu.roofline, gains),
        "engine_ids": [engine.id for engine in gpu.engines],
        "workload": {
            "namespace": owner.namespace,
            "name": owner.workload,
            "revision": owner.revision,
            "engine": owner.engine,
            "model": owner.model,
            "pods": [
                {"namespace": pod.namespace, "name": pod.pod, "image": pod.image}
                for pod in gpu.workloads
            ],
        },
        "clock_test": _gpu_clock_test(gpu, result, report),
    }


def _gpu_clock_test(gpu: GpuStatus, result: ClockTestResult | None, report: NodeReport) -> Json:
    status, uuid = report.clock_test, gpu.key.uuid
    stop, exclusion = status.stops.get(uuid), status.exclusions.get(uuid)
    return {
        "summary": wording.gpu_summary(gpu, report),
        "phase": status.phases.get(uuid),
        "locked_mhz": status.locked_mhz.get(uuid),
        "restore_pending": uuid in report.restore_pending,
        "excluded": exclusion and {"reason": exclusion.reason, "detail": exclusion.detail},
        "last_stop": stop
        and {
            "time": stop.at,
            "aborted": stop.aborted,
            "reason": stop.reason,
            "detail": stop.detail,
        },
        "last_result": result and _result(result),
    }


def _notice(notice: Notice) -> Json:
    return {
        "id": notice.id,
        "severity": notice.severity,
        "text": notice.text,
        "weight": notice.weight,
        "since": notice.since,
        "detail": notice.detail,
        "action": notice.action,
    }


def _links(links: Links) -> Json:
    return {
        "pcie_transmit": links.pcie_transmit,
        "pcie_receive": links.pcie_receive,
        "nvlink_transmit": links.nvlink_transmit,
        "nvlink_receive": links.nvlink_receive,
        "c2c_transmit": links.c2c_transmit,
        "c2c_receive": links.c2c_receive,
    }


def _totals(gpu: GpuStatus) -> Json:
    return {
        "energy_joules": gpu.totals.joules,
        "throttled_seconds": gpu.totals.throttled_seconds,
        "link_bytes": gpu.totals.link_bytes,
    }


def _nvml(sample: GpuSample, gpu: GpuStatus) -> Json:
    return {
        "gpu_busy_ratio": sample.gpu_busy_ratio,
        "memory_busy_ratio": sample.memory_busy_ratio,
        "sm_clock_mhz": sample.sm_clock_mhz,
        "max_sm_clock_mhz": gpu.gpu.max_sm_clock_mhz,
        "memory_clock_mhz": sample.memory_clock_mhz,
        "max_memory_clock_mhz": gpu.gpu.max_memory_clock_mhz,
        "power_watts": sample.power_watts,
        "power_limit_watts": sample.power_limit_watts,
        "temperature_celsius": sample.temperature_celsius,
        "memory_used_bytes": sample.memory_used_bytes,
        "memory_total_bytes": gpu.gpu.memory_total_bytes,
        "throttle_reasons": None if sample.throttle_mask is None else throttle_reasons(gpu),
    }


def _decode(decode: DecodeHealth, gpu: GpuStatus) -> Json:
    return {
        "observable": decode.blindness is None,
        "unobservable_cause": decode.blindness,
        "reason": decode.reason,
        "dram_active_ratio": decode.dram_ratio,
        "threshold_ratio": gpu.threshold_ratio,
        "below_threshold": is_decode_low(gpu),
        "source": decode.source,
        "stalled": decode.stalled,
        "judged_seconds": (
            sum(each.seconds for each in decode.by_batch.values()) if decode.by_batch else None
        ),
        "busy_seconds": decode.busy_seconds,
        "phase_seconds": decode.phase_seconds,
    }


def _trend(trend: Trend, gpu: GpuStatus) -> Json:
    """Columns of rounded figures, since the page asks for all of them every second."""
    points, change = trend.points, trend.change
    estimated = gpu.verdict is not None and gpu.verdict.source is Source.NVML
    columns: Json = {
        key: [(value := point[index]) and round(value, decimals) for point in points]
        for index, (key, decimals) in enumerate(_TREND_FIGURES.items())
    }
    return columns | {
        "change": change
        and {
            "since": change.since,
            "text": before_and_now(change, estimated=estimated),
            "finding": None,
            "meaning": None,
            "before": _state(change.before),
            "now": _state(change.now),
        }
    }


def _state(state: State) -> Json:
    _, *figures = zip(_TREND_FIGURES, state.figures, strict=True)
    return {"revision": state.revision, **dict(figures)}


def _roofline(roofline: LiveRoofline, gains: tuple[Gain, ...]) -> Json:
    return {
        "intensity": roofline.intensity,
        "ridge": roofline.ridge,
        "regime": roofline.regime,
        "floor_step_seconds": roofline.floor_step_seconds,
        "step_over_floor": roofline.step_over_floor,
        "mbu_ratio": roofline.mbu_ratio,
        "mfu_ratio": roofline.mfu_ratio,
        "kv_dominates": roofline.kv_dominates,
        "note": roofline.note,
        "gains": [
            {
                "id": gain.id,
                "change": gain.change,
                "speedup": gain.speedup,
                "speedup_range": gain.speedup_range,
                "floor_speedup": gain.floor_speedup,
            }
            for gain in gains
        ],
    }


def _engine(engine: EngineStatus, placement_fault: str | None) -> Json:
    return {
        "id": engine.id,
        "up": engine.up,
        "fault": engine.fault,
        "placement_fault": placement_fault,
        "kind": engine.kind,
        "model": engine.model_name,
        "stalled": engine.stalled,
        "running": engine.running,
        "waiting": engine.waiting,
        "batch_size": engine.batch_size,
        "step_seconds": engine.step_seconds,
        "context_tokens": engine.context_tokens,
        "inter_token_seconds": engine.inter_token_seconds,
        "first_token_seconds": engine.first_token_seconds,
        "requests_per_second": engine.requests_per_second,
        "preemptions_per_second": engine.preemptions_per_second,
        "kv_usage_ratio": engine.kv_usage_ratio,
        "prefix_hit_ratio": engine.prefix_hit_ratio,
        "shortage": engine.shortage,
    }


def _result(result: ClockTestResult) -> Json:
    return {
        "time": result.finished_at,
        "verdict": result.verdict,
        "cause": result.cause,
        "reason": result.reason,
        "confidence": result.confidence,
        "sensitivity": result.sensitivity,
        "base_clock_mhz": result.base_clock_mhz,
        "low_clock_mhz": result.low_clock_mhz,
        "rate_source": result.rate_source,
        "live_regime": result.live_regime,
        "agrees": result.agrees,
        "base_power_watts": result.base_power_watts,
        "low_power_watts": result.low_power_watts,
        "base_step_joules": result.base_step_joules,
        "low_step_joules": result.low_step_joules,
        "energy_saving_ratio": result.energy_saving_ratio,
        "slowdown_ratio": result.slowdown_ratio,
        "energy_summary": energy.describe(result),
    }
