"""The clock test."""

from collections.abc import Iterable

from gpu_regime.clock_test.records import ClockTestResult
from gpu_regime.core.gpus import GpuKey
from gpu_regime.core.snapshot import GpuStatus
from gpu_regime.server.metrics.spec import (
    PREFIX,
    Metric,
    Reading,
    Subject,
    by_label,
    of_gpu,
    of_node,
)
from gpu_regime.server.node_report import NodeReport


def _result(gpu: GpuStatus, report: NodeReport) -> ClockTestResult | None:
    return None if gpu.instance else report.clock_test.results.get(gpu.key.uuid)


def _active(gpu: GpuStatus, report: NodeReport) -> bool | None:
    return None if gpu.instance else gpu.key.uuid in report.clock_test.phases


def _restore_pending(report: NodeReport) -> Iterable[tuple[Subject, Reading]]:
    """Also for a GPU that the driver does not list, which is when it matters most."""
    pending = report.restore_pending
    indexes = {gpu.key.uuid: gpu.gpu.index for gpu in report.snapshot.gpus}
    for uuid in [*indexes, *sorted(pending - indexes.keys())]:
        yield (GpuKey(uuid), indexes.get(uuid)), uuid in pending


def _by_phase(baseline: float | None, low: float | None, scale: float = 1.0) -> Reading:
    values = {"baseline": baseline, "low": low}
    return {(phase,): value * scale for phase, value in values.items() if value is not None}


METRICS = (
    of_gpu("perturbation_active", "1 during any phase of a clock test.", _active, float),
    Metric(
        f"{PREFIX}perturbation_restore_pending",
        "1 when a clock lock has outlived its test, so that the GPU may be slow.",
        labels=(),
        per_gpu=True,
        read=_restore_pending,
    ),
    of_node(
        "perturbation_journal_damaged",
        "1 when the clock journal cannot be read, so that any GPU here may be slow.",
        lambda report: report.clock_test.journal_fault is not None,
    ),
    of_gpu(
        "perturbation_sensitivity",
        "The last test's sensitivity: 1 if work slows in step with the SM clock, 0 if not at all.",
        _result,
        lambda result: result.sensitivity,
    ),
    of_gpu(
        "perturbation_result_info",
        "The last test's verdict: compute, memory, latency, mixed or inconclusive.",
        _result,
        lambda result: {(result.verdict, result.cause): 1},
        ("verdict", "cause"),
    ),
    of_gpu(
        "perturbation_agrees",
        "Whether the last test's verdict was the live label of that moment.",
        _result,
        lambda result: result.agrees,
    ),
    of_gpu(
        "perturbation_sm_clock_hertz",
        "The SM clock achieved in the last test's baseline and low phases.",
        _result,
        lambda result: _by_phase(result.base_clock_mhz, result.low_clock_mhz, scale=1e6),
        ("phase",),
    ),
    of_gpu(
        "perturbation_power_watts",
        "The GPU's mean power in the last test's baseline and low phases.",
        _result,
        lambda result: _by_phase(result.base_power_watts, result.low_power_watts),
        ("phase",),
    ),
    of_gpu(
        "perturbation_step_energy_joules",
        "The GPU's energy for one engine step, or one run of a command, in those phases.",
        _result,
        lambda result: _by_phase(result.base_step_joules, result.low_step_joules),
        ("phase",),
    ),
    of_gpu(
        "perturbation_energy_saving_ratio",
        "The share of energy that the low clock saved on the same work; negative if it took more.",
        _result,
        lambda result: result.energy_saving_ratio,
    ),
    of_gpu(
        "perturbation_slowdown_ratio",
        "The extra time that the same work took at the low clock: 0.1 is a tenth longer.",
        _result,
        lambda result: result.slowdown_ratio,
    ),
    of_gpu(
        "perturbation_last_run_timestamp_seconds",
        "When the last test ended.",
        _result,
        lambda result: result.finished_at,
    ),
    of_node(
        "perturbation_skips_total",
        "Tests that did not start.",
        lambda report: by_label(report.clock_test.skips),
        ("reason",),
    ),
    of_node(
        "perturbation_aborts_total",
        "Tests that were stopped early.",
        lambda report: by_label(report.clock_test.aborts),
        ("reason",),
    ),
)
