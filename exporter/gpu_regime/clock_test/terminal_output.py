"""What `perturb` prints."""

from collections.abc import Iterator

from rich.progress import Progress

from gpu_regime.clock_test.judging import energy
from gpu_regime.clock_test.records import ClockTestResult
from gpu_regime.clock_test.tester import Tester
from gpu_regime.core.snapshot import Snapshot
from gpu_regime.system.clock import Clock
from gpu_regime.terminal.drawing import console, fields, line, show

_POLL_SECONDS = 0.1
_PHASES = {"baseline": "1/3 baseline", "low": "2/3 low clock", "recovery": "3/3 baseline again"}


async def show_phases(tester: Tester, clock: Clock, *, with_bar: bool) -> None:
    """A line for each phase, on standard error. A terminal may get a bar for the phase too."""
    shown, stderr = None, console(stderr=True)
    with Progress(
        console=stderr, transient=True, disable=not (with_bar and stderr.is_terminal)
    ) as bar:
        task = bar.add_task("", total=None)
        while True:
            if (experiment := tester.experiment) and experiment.phase:
                options = experiment.settings.perturbation
                if experiment.phase != shown:
                    shown = experiment.phase
                    low = f", {experiment.low_mhz} MHz{' (dry run: not set)' * options.dry_run}"
                    stderr.print(_PHASES[shown] + (low if shown == "low" else ""))
                    bar.reset(task, total=options.phase)
                if experiment.phase_ends_at:
                    left_seconds = experiment.phase_ends_at - clock.monotonic()
                    bar.update(task, completed=options.phase - left_seconds)
            await clock.sleep(_POLL_SECONDS)


def print_results(results: dict[str, ClockTestResult], snapshot: Snapshot) -> None:
    indexes = {status.gpu.uuid: status.gpu.index for status in snapshot.gpus}
    for uuid, result in results.items():
        cause = f" ({result.cause})" if result.cause else ""
        title = f"GPU {indexes.get(uuid, uuid)}: {result.verdict}{cause}"
        show([line(title), line("  ", result.reason), fields(_figures(result), label_width=12)])
        if summary := energy.describe(result):
            show([line("  ", summary)])


def _figures(result: ClockTestResult) -> Iterator[tuple[str, str]]:
    if result.sensitivity is not None:
        yield "sensitivity", f"{result.sensitivity:z.2f} ({result.confidence} confidence)"
        yield "SM clock", f"{result.base_clock_mhz:.0f} to {result.low_clock_mhz:.0f} MHz"
        yield "rate from", str(result.rate_source)
    if result.base_power_watts is not None:
        yield "power", f"{result.base_power_watts:.0f} to {result.low_power_watts:.0f} W"
    if result.base_step_joules is not None:
        step = "run" if result.rate_source == "command" else "step"
        yield (
            "energy",
            f"{result.base_step_joules:,.2f} to {result.low_step_joules:,.2f} J a {step}",
        )
    if result.live_regime:
        agreement = {True: " (agrees)", False: " (disagrees)", None: ""}[result.agrees]
        yield "live label", result.live_regime + agreement
