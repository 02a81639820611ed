"""The clock test's metrics. Their names say `perturbation`, as the config's section does."""

from collections.abc import Callable, Iterable

from gpu_regime.clock_test.records import ClockTestReport, ClockTestResult
from gpu_regime.core.gpus import GpuKey
from gpu_regime.core.metric_specs import PREFIX, Metric, Reading, Subject, by_label, of_node


def _of_whole_gpus(
    name: str,
    text: str,
    read: Callable[[str, ClockTestReport], Reading],
    labels: tuple[str, ...] = (),
) -> Metric[ClockTestReport]:
    """`read` is given each GPU's UUID. A MIG instance has no clock of its own."""

    def readings(report: ClockTestReport) -> Iterable[tuple[Subject, Reading]]:
        gpus = (gpu for gpu in report.snapshot.gpus if not gpu.instance)
        return [((gpu.key, gpu.gpu.index), read(gpu.key.uuid, report)) for gpu in gpus]

    return Metric(PREFIX + name, text, labels, True, readings)


def _of_result(
    name: str, text: str, read: Callable[[ClockTestResult], Reading], labels: tuple[str, ...] = ()
) -> Metric[ClockTestReport]:
    def reading(uuid: str, report: ClockTestReport) -> Reading:
        result = report.clock_test.results.get(uuid)
        return read(result) if result else None

    return _of_whole_gpus(name, text, reading, labels)


def _restore_pending(report: ClockTestReport) -> Iterable[tuple[Subject, Reading]]:
    """Also for a GPU that the driver does not list, which is when it matters most."""
    pending = report.restore_pending
    indexes = {gpu.key.uuid: gpu.gpu.index for gpu in report.snapshot.gpus}
    for uuid in [*indexes, *sorted(pending - indexes.keys())]:
        yield (GpuKey(uuid), indexes.get(uuid)), uuid in pending


def _by_phase(baseline: float | None, low: float | None, scale: float = 1.0) -> Reading:
    values = {"baseline": baseline, "low": low}
    return {(phase,): value * scale for phase, value in values.items() if value is not None}


METRICS: tuple[Metric[ClockTestReport], ...] = (
    _of_whole_gpus(
        "perturbation_active",
        "1 during any phase of a clock test.",
        lambda uuid, report: uuid in report.clock_test.phases,
    ),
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
    _of_result(
        "perturbation_sensitivity",
        "The last test's sensitivity: 1 if work slows in step with the SM clock, 0 if not at all.",
        lambda result: result.sensitivity,
    ),
    _of_result(
        "perturbation_result_info",
        "The last test's verdict: compute, memory, latency, mixed or inconclusive.",
        lambda result: {(result.verdict, result.cause): 1},
        ("verdict", "cause"),
    ),
    _of_result(
        "perturbation_agrees",
        "Whether the last test's verdict was the live label of that moment.",
        lambda result: result.agrees,
    ),
    _of_result(
        "perturbation_sm_clock_hertz",
        "The SM clock achieved in the last test's baseline and low phases.",
        lambda result: _by_phase(result.base_clock_mhz, result.low_clock_mhz, scale=1e6),
        ("phase",),
    ),
    _of_result(
        "perturbation_power_watts",
        "The GPU's mean power in the last test's baseline and low phases.",
        lambda result: _by_phase(result.base_power_watts, result.low_power_watts),
        ("phase",),
    ),
    _of_result(
        "perturbation_step_energy_joules",
        "The GPU's energy for one engine step, or one run of a command, in those phases.",
        lambda result: _by_phase(result.base_step_joules, result.low_step_joules),
        ("phase",),
    ),
    _of_result(
        "perturbation_energy_saving_ratio",
        "The share of energy that the low clock saved on the same work; negative if it took more.",
        lambda result: result.energy_saving_ratio,
    ),
    _of_result(
        "perturbation_slowdown_ratio",
        "The extra time that the same work took at the low clock: 0.1 is a tenth longer.",
        lambda result: result.slowdown_ratio,
    ),
    _of_result(
        "perturbation_last_run_timestamp_seconds",
        "When the last test ended.",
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
