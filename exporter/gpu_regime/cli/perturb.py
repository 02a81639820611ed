"""gpu-regime perturb"""

import asyncio
import shutil
import signal
import sys
from collections.abc import Sequence

import click
import structlog

from gpu_regime.cli.options import config_option
from gpu_regime.clock_test.judging import energy, groups
from gpu_regime.clock_test.records import ClockTestResult, GuardState, Reason, StopError
from gpu_regime.core.errors import InputError
from gpu_regime.core.gpus import GpuSelector
from gpu_regime.core.settings import LogSettings
from gpu_regime.core.snapshot import Snapshot
from gpu_regime.server.clock_test_wiring import Tester, live_tester
from gpu_regime.server.config.checked import Configuration, load
from gpu_regime.server.live import LiveNode
from gpu_regime.server.logs import command_logs
from gpu_regime.server.loop import Tick, watch
from gpu_regime.server.recovery import describe_pending, wait_for_restore
from gpu_regime.server.supervision import cancel
from gpu_regime.system.clock import Clock
from gpu_regime.terminal.printable import printable

log = structlog.get_logger()

# For the driver, the engines and the cluster to answer for the first time.
_START_SECONDS = 15.0
_POLL_SECONDS = 0.05
_PHASES = {"baseline": "1/3 baseline", "low": "2/3 low clock", "recovery": "3/3 baseline again"}


class _Perturb(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Only what follows `--` is ever run, so that `--gpu 0 1` names two GPUs."""
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["timed"] = tuple(args[end + 1 :])
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["--gpu INDEX|UUID ...", "[--config FILE]", "[-- COMMAND...]"]


@click.command(cls=_Perturb, context_settings={"allow_extra_args": True})
@click.option(
    "--gpu",
    "gpus",
    metavar="INDEX|UUID",
    multiple=True,
    required=True,
    help="A GPU to test. Several are tested together, as those of one engine must be.",
)
@config_option
@click.pass_context
def command(ctx: click.Context, gpus: tuple[str, ...], config_path: str | None) -> None:
    """Lower the SM clock now, and see whether the work slows.

    It measures the live workload or, after --, times three runs of COMMAND. It needs root, and
    ignores perturbation.enabled and the maintenance windows. Status 1 means that the test was
    skipped or aborted.
    """
    selectors = [_selector(word) for each in (*gpus, *ctx.args) for word in each.split(",")]
    timed = ctx.meta["timed"]
    if timed and not shutil.which(timed[0]):
        raise InputError(f"{timed[0]}: no such program")
    configuration = load(config_path)
    with command_logs(LogSettings(level="error")):
        asyncio.run(_Session(configuration).run(selectors, timed))


def _selector(word: str) -> GpuSelector:
    if word.isascii() and word.isdigit() and len(word) < 10:
        return int(word)
    if word.startswith(("GPU-", "MIG-")):
        return word
    raise InputError(f'"{word}" is neither a GPU\'s index nor its UUID; a command goes after --')


class _Session:
    def __init__(self, configuration: Configuration) -> None:
        self._configuration, self._settings = configuration, configuration.settings
        self._clock = Clock()
        self._snapshot = Snapshot(0, 0)
        self._stopped: str | None = None  # why

    async def run(self, selectors: Sequence[GpuSelector], timed: Sequence[str]) -> None:
        node = LiveNode(lambda: self._configuration, self._clock)
        tester = live_tester(self._settings, self._clock, node.permit)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, tester, "interrupted")
        tasks = [asyncio.create_task(job) for job in (self._watch(node, tester), _show(tester))]
        failures = []
        try:
            uuids = await self._find(selectors, tester)
            results = await tester.test(uuids, timed)
            _print(results, self._snapshot)
        except StopError as error:
            what = "aborted" if any(tester.status().aborts.values()) else "skipped"
            failures.append(f"the test was {what} ({error.reason}): {error}")
        finally:
            await cancel(*tasks)
            await wait_for_restore(tester.locks, self._clock, interrupt=False)
            await tester.close()
            if node.permit:
                await node.permit.flush()
            await node.close()
        for uuid, report in tester.locks.outcomes.items():
            if report.fault and report.state is not GuardState.UNTOUCHED:
                click.echo(printable(f"{uuid}: {report.fault}"), err=True)
        if tester.status().restore_pending:
            failures += describe_pending(tester.locks)
            failures.append("A GPU may still be slow: run gpu-regime restore-clocks.")
        if failures:
            raise click.ClickException("\n".join(map(printable, failures)))

    def _stop(self, tester: Tester, why: str) -> None:
        self._stopped = why
        if tester.experiment:
            tester.experiment.stop(Reason.SHUTDOWN, why)

    async def _watch(self, node: LiveNode, tester: Tester) -> None:
        def keep(tick: Tick) -> None:
            self._snapshot = tick.snapshot
            tester.observe(tick.snapshot)

        try:
            await watch(node.observations(), keep, locked=tester.under_test)
        except Exception as error:
            # A fault of ours, which must not pass for a GPU that stopped answering.
            log.exception("the sampling loop failed")
            self._stop(tester, f"gpu-regime's own sampling failed: {error!r}")

    async def _find(self, selectors: Sequence[GpuSelector], tester: Tester) -> list[str]:
        give_up_at = self._clock.monotonic() + _START_SECONDS + self._settings.interval
        while not self._ready(selectors, tester) and self._clock.monotonic() < give_up_at:
            await self._clock.sleep(_POLL_SECONDS)
            if self._stopped:
                raise StopError(Reason.SHUTDOWN, self._stopped)
        snapshot = self._snapshot
        known = {status.gpu.uuid: status.gpu.index for status in snapshot.gpus}
        if not known:
            fault = snapshot.source_faults.get("nvml") or "the driver lists no GPU"
            raise StopError(Reason.SOURCE_LOST, fault)
        for selector in selectors:
            if not groups.selected([selector], snapshot):
                indexes = ", ".join(map(str, known.values()))
                raise InputError(f"there is no GPU {selector}: this node has {indexes}")
        return sorted(groups.selected(selectors, snapshot), key=known.__getitem__)

    def _ready(self, selectors: Sequence[GpuSelector], tester: Tester) -> bool:
        snapshot, cluster = self._snapshot, self._settings.kubernetes
        if not snapshot.gpus:
            return bool(snapshot.source_faults.get("nvml"))  # waiting would not help
        awaited = {"apiserver", "kubelet"} if cluster.pod_resources_socket else {"apiserver"}
        if cluster.enabled and not awaited <= snapshot.source_faults.keys():
            return False
        statuses = groups.members(list(groups.selected(selectors, snapshot)), snapshot)
        return (
            not tester.locks.pending()
            and all(status.up for status in statuses)
            and all(engine.up for engine in groups.engines_of(statuses))
        )


async def _show(tester: Tester) -> None:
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
        await clock.sleep(2 * _POLL_SECONDS)


def _print(results: dict[str, ClockTestResult], snapshot: Snapshot) -> None:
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
