"""What `perturb` prints."""

import sys

import click

from gpu_regime.clock_test.judging import energy
from gpu_regime.clock_test.records import ClockTestResult
from gpu_regime.clock_test.tester import Tester
from gpu_regime.core.snapshot import Snapshot
from gpu_regime.system.clock import Clock
from gpu_regime.terminal.printable import printable

_POLL_SECONDS = 0.1
_PHASES = {"baseline": "1/3 baseline", "low": "2/3 low clock", "recovery": "3/3 baseline again"}


async def show_phases(tester: Tester) -> None:
    """A line for each phase, which on a terminal counts down."""
    shown, clock, terminal = None, Clock(), sys.stderr.isatty()
    while True:
        experiment = tester.experiment
        if experiment and experiment.phase:
            line = _PHASES[experiment.phase]
            if experiment.phase == "low":
                dry = " (dry run: not set)" if experiment.settings.perturbation.dry_run else ""
                line += f", {experiment.low_mhz} MHz{dry}"
            if experiment.phase != shown:
                click.echo(("\x1b[K" if terminal else "") + line, err=True)
                shown = experiment.phase
            elif terminal and experiment.phase_ends_at:
                left = max(experiment.phase_ends_at - clock.monotonic(), 0)
                click.echo(f"\x1b[K    {left:.0f}s left\r", nl=False, err=True)
        await clock.sleep(_POLL_SECONDS)


def print_results(results: dict[str, ClockTestResult], snapshot: Snapshot) -> None:
    if sys.stderr.isatty():
        click.echo("\x1b[K", nl=False, err=True)
    indexes = {status.gpu.uuid: status.gpu.index for status in snapshot.gpus}
    for uuid, result in results.items():
        cause = f" ({result.cause})" if result.cause else ""
        lines = [f"GPU {indexes.get(uuid, uuid)}: {result.verdict}{cause}", f"  {result.reason}"]
        if result.sensitivity is not None:
            sensitivity = round(result.sensitivity, 2) + 0.0  # never -0.00
            lines += [
                f"  sensitivity  {sensitivity:.2f} ({result.confidence} confidence)",
                f"  SM clock     {result.base_clock_mhz:.0f} to {result.low_clock_mhz:.0f} MHz",
                f"  rate from    {result.rate_source}",
            ]
        if result.base_power_watts is not None:
            watts = f"{result.base_power_watts:.0f} to {result.low_power_watts:.0f} W"
            lines.append(f"  power        {watts}")
        if result.base_step_joules is not None:
            step = "run" if result.rate_source == "command" else "step"
            joules = f"{result.base_step_joules:,.2f} to {result.low_step_joules:,.2f} J"
            lines.append(f"  energy       {joules} a {step}")
        if result.live_regime:
            agreement = {True: " (agrees)", False: " (disagrees)", None: ""}[result.agrees]
            lines.append(f"  live label   {result.live_regime}{agreement}")
        if summary := energy.describe(result):
            lines.append(f"  {summary}")
        click.echo("\n".join(map(printable, lines)))
