"""`perturb`: one clock test, now, outside the daemon."""

import asyncio
import signal
from collections.abc import AsyncIterator, Iterator, Sequence

import click
import structlog

from gpu_regime.clock_test.driver.control import GuardState
from gpu_regime.clock_test.judging import groups, verdict
from gpu_regime.clock_test.records import ClockTestResult, Permit, Reason, StopError
from gpu_regime.clock_test.recovery import describe_pending, wait_for_restore
from gpu_regime.clock_test.tester import live_tester
from gpu_regime.core.errors import InputError
from gpu_regime.core.gpus import GpuSelector
from gpu_regime.core.pipeline import Pipeline
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation
from gpu_regime.system.clock import Clock
from gpu_regime.system.supervision import cancel
from gpu_regime.terminal.drawing import fields, line, show
from gpu_regime.terminal.printable import printable

log = structlog.get_logger()

# For the driver, the engines and the cluster to answer for the first time.
_START_SECONDS = 15.0
_POLL_SECONDS = 0.05
_PHASES = {"baseline": "1/3 baseline", "low": "2/3 low clock", "recovery": "3/3 baseline again"}


class OneTest:
    def __init__(self, settings: Settings, clock: Clock, permit: Permit | None) -> None:
        self._settings, self._clock = settings, clock
        self._tester = live_tester(settings, clock, permit)
        self._phase_shown: str | None = None
        self._stopped: str | None = None  # why

    async def run(
        self,
        observations: AsyncIterator[tuple[Observation, Settings]],
        selectors: Sequence[GpuSelector],
        command: Sequence[str],
    ) -> list[str]:
        """Prints its phases and its results, and returns what went wrong."""
        tester, failures = self._tester, []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, "interrupted")
        watching = asyncio.create_task(self._watch(observations))
        try:
            indexes = await self._find(selectors)
            for uuid, result in (await tester.test(list(indexes), command)).items():
                _print_result(indexes[uuid], result)
        except StopError as error:
            what = "aborted" if any(tester.status().aborts.values()) else "skipped"
            failures.append(f"the test was {what} ({error.reason}): {error}")
        finally:
            await cancel(watching)
            await wait_for_restore(tester.locks, interrupt=False)
            await tester.close()
            await tester.locks.permit.flush()
        for uuid, report in tester.locks.outcomes.items():
            if report.fault and report.state is not GuardState.UNTOUCHED:
                click.echo(printable(f"{uuid}: {report.fault}"), err=True)
        if tester.status().restore_pending:
            failures += describe_pending(tester.locks)
            failures.append("A GPU may still be slow: run gpu-regime restore-clocks.")
        return failures

    def _stop(self, why: str) -> None:
        self._stopped = why
        if self._tester.experiment:
            self._tester.experiment.stop(Reason.SHUTDOWN, why)

    async def _watch(self, observations: AsyncIterator[tuple[Observation, Settings]]) -> None:
        try:
            await Pipeline().watch(observations, self._observe, self._tester.under_test)
        except Exception as error:
            # A fault of ours, which must not pass for a GPU that stopped answering.
            log.exception("the sampling loop failed")
            self._stop(f"gpu-regime's own sampling failed: {error!r}")

    def _observe(self, pipeline: Pipeline) -> None:
        self._tester.observe(pipeline.snapshot())
        experiment = self._tester.experiment
        if experiment and experiment.phase and experiment.phase != self._phase_shown:
            self._phase_shown = experiment.phase
            unset = " (dry run: not set)" if self._settings.perturbation.dry_run else ""
            chosen = experiment.plan if experiment.phase == "low" else None
            low = f", {chosen.low_mhz} MHz{unset}" if chosen else ""
            click.echo(_PHASES[experiment.phase] + low, err=True)

    async def _find(self, selectors: Sequence[GpuSelector]) -> dict[str, int]:
        """The index of each selected GPU by its UUID, once the node's sources have answered."""
        give_up_at = self._clock.monotonic() + _START_SECONDS + self._settings.interval
        while not self._ready(selectors) and self._clock.monotonic() < give_up_at:
            await self._clock.sleep(_POLL_SECONDS)
            if self._stopped:
                raise StopError(Reason.SHUTDOWN, self._stopped)
        snapshot = self._tester.snapshot
        known = {status.gpu.uuid: status.gpu.index for status in snapshot.gpus}
        if not known:
            fault = snapshot.source_faults.get("nvml") or "the driver lists no GPU"
            raise StopError(Reason.SOURCE_LOST, fault)
        for selector in selectors:
            if not groups.selected([selector], snapshot):
                indexes = ", ".join(map(str, known.values()))
                raise InputError(f"there is no GPU {selector}: this node has {indexes}")
        chosen = groups.selected(selectors, snapshot)
        return {uuid: index for uuid, index in known.items() if uuid in chosen}

    def _ready(self, selectors: Sequence[GpuSelector]) -> bool:
        snapshot, cluster = self._tester.snapshot, self._settings.kubernetes
        if not snapshot.gpus:
            return bool(snapshot.source_faults.get("nvml"))  # waiting would not help
        if cluster.enabled and not snapshot.source_faults.keys() >= set(cluster.sources):
            return False
        statuses = groups.members(groups.selected(selectors, snapshot), snapshot)
        engines_up = all(engine.up for engine in groups.engines_of(statuses))
        return engines_up and all(x.up for x in statuses) and not self._tester.locks.pending()


def _print_result(index: int, result: ClockTestResult) -> None:
    title = f"GPU {index}: {result.verdict}" + (f" ({result.cause})" if result.cause else "")
    show([line(title), line("  ", result.reason), fields(_figures(result), label_width=12)])
    if summary := verdict.describe_energy(result):
        show([line("  ", summary)])


def _figures(result: ClockTestResult) -> Iterator[tuple[str, str]]:
    if result.sensitivity is not None:
        yield "sensitivity", f"{result.sensitivity:z.2f} ({result.confidence} confidence)"
        yield "SM clock", f"{result.base_clock_mhz:.0f} to {result.low_clock_mhz:.0f} MHz"
        yield "rate from", str(result.rate_source)
    if result.base_power_watts is not None:
        yield "power", f"{result.base_power_watts:.0f} to {result.low_power_watts:.0f} W"
    if result.base_step_joules is not None:
        unit = "J a run" if result.rate_source == "command" else "J a step"
        yield "energy", f"{result.base_step_joules:,.2f} to {result.low_step_joules:,.2f} {unit}"
    if result.live_regime:
        agreement = {True: " (agrees)", False: " (disagrees)", None: ""}[result.agrees]
        yield "live label", result.live_regime + agreement
