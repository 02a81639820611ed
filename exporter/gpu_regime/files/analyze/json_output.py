"""What `gpu-regime analyze --json` prints."""

import json
from typing import Any

import msgspec

from gpu_regime.core.profile import totals
from gpu_regime.core.profile.records import Sums
from gpu_regime.files.logs.observations import MADE_UP_UUID_PREFIX
from gpu_regime.files.summary import GpuSummary, Summary, WorkloadSummary

JSON_VERSION = 1


def as_json(summary: Summary, notes: list[str]) -> str:
    document = {
        "version": JSON_VERSION,
        "span_seconds": round(summary.span_seconds, 3),
        "gpus": [_gpu_document(gpu) for gpu in summary.gpus],
        "workloads": [_workload_document(each) for each in summary.workloads],
        "notes": notes,
    }
    return json.dumps(document, indent=2)


def _gpu_document(summary: GpuSummary) -> dict[str, Any]:
    gpu, verdict, sums = summary.gpu, summary.verdict, summary.sums
    return {
        "node": gpu.node,
        "gpu": gpu.index,
        "gpu_instance_id": summary.gpu_instance_id,
        "uuid": None if gpu.uuid.startswith(MADE_UP_UUID_PREFIX) else gpu.uuid,
        "name": gpu.name,
        "workloads": [owner._asdict() for owner in summary.owners],
        "regime": verdict.regime,
        "confidence": verdict.confidence,
        "source": verdict.source,
        "reason": verdict.reason,
        "cause": verdict.cause,
        "straggler": summary.straggler,
        "below_roof": verdict.below_roof,
        "compute_active_ratio": _rounded(verdict.compute_ratio, 4),
        "dram_active_ratio": _rounded(verdict.dram_ratio, 4),
        **_sums_document(sums),
        "throttled_seconds": {
            reason: round(each, 3) for reason, each in sums.device.throttled_seconds.items()
        },
        "timeline": [
            {
                "start_seconds": round(span.start, 3),
                "end_seconds": round(span.end, 3),
                "regime": span.regime,
            }
            for span in summary.timeline
        ],
        "advice": msgspec.to_builtins(summary.advice),
    }


def _workload_document(summary: WorkloadSummary) -> dict[str, Any]:
    tokens = totals.token_totals(summary.sums)
    return {
        **summary.key._asdict(),
        "gpus": summary.gpus,
        "regime": summary.verdict.regime,
        "cause": summary.verdict.cause,
        **_sums_document(summary.sums),
        "step_seconds": _rounded(totals.step_seconds(tokens), 6),
        "token_seconds": _rounded(totals.token_seconds(tokens), 6),
        "tokens_per_second": _rounded(summary.tokens_per_second, 3),
    }


def _sums_document(sums: Sums) -> dict[str, Any]:
    regimes = totals.regime_seconds(sums)
    causes = totals.seconds_by(sums, lambda label: label.cause)
    return {
        "decode_dram_active_ratio": _rounded(totals.decode_dram_ratio(sums), 4),
        "decode_seconds": round(totals.decode_totals(sums).seconds, 3),
        "seconds": {regime: round(each, 3) for regime, each in regimes.items()},
        "cause_seconds": {cause: round(each, 3) for cause, each in causes.items() if cause},
        "gap_seconds": round(totals.gap_seconds(sums), 3),
        "energy_joules": _rounded(sums.device.joules, 1),
        "link_bytes": {name: round(each) for name, each in sums.device.link_bytes.items()},
    }


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)
