"""Where the clock test stands, in the sentences that the page and the terminal both show."""

from gpu_regime.clock_test.records import ClockTestReport
from gpu_regime.core.snapshot import GpuStatus

_PHASES = {
    "baseline": "A clock test is timing the work at the usual clock, and will then lower it.",
    "recovery": "A clock test has restored the clock, and is timing the work again.",
}


def node_summary(report: ClockTestReport) -> str:
    """Of our own locks. One that an administrator has set cannot be read from the driver."""
    status = report.clock_test
    if status.journal_fault:
        return "Cannot tell whether a clock test has left a GPU locked."
    indexes = {gpu.key.uuid: gpu.gpu.index for gpu in report.snapshot.gpus}
    groups: dict[tuple[bool, int | None], list[str]] = {}
    locked = status.locked_mhz.keys() | report.restore_pending
    # A lock is on record by UUID, also while the driver cannot say which GPU that is.
    for uuid in sorted(locked, key=lambda each: (indexes.get(each, -1), each)):
        state = (uuid in report.restore_pending, status.locked_mhz.get(uuid))
        groups.setdefault(state, []).append(str(indexes.get(uuid, uuid)))
    sentences = []
    for (pending, mhz), names in groups.items():
        noun, verb = ("GPU", "is") if len(names) == 1 else ("GPUs", "are")
        subject = f"{noun} {', '.join(names)} {'may still be' if pending else verb}"
        sentences.append(f"{subject} locked{_at(mhz)} by a clock test.")
    return " ".join(sentences) or "No GPU is locked by a clock test."


def running(uuid: str, report: ClockTestReport) -> str | None:
    phase = report.clock_test.phases.get(uuid)
    if phase is None:
        return None
    if mhz := report.clock_test.locked_mhz.get(uuid):
        return (
            f"A clock test has locked its SM clock{_at(mhz)}. "
            "Its regime and figures are paused, and date from before the lock."
        )
    # Another process's real test may run beside a daemon's dry run, and is told of above.
    if report.clock_test.dry_run:
        return f"A dry run of the clock test is in its {phase} phase. It changes no clock."
    return _PHASES.get(phase, f"A clock test is in its {phase} phase.")


def gpu_summary(gpu: GpuStatus, report: ClockTestReport) -> str | None:
    """What is going on, or why no test gives a result. None if the last result says it all."""
    status, uuid = report.clock_test, gpu.key.uuid
    if gpu.instance:
        return "A MIG instance has no clock of its own."
    if now := running(uuid, report):
        return now
    if uuid in report.restore_pending:
        return f"Its clock may still be locked{_at(status.locked_mhz.get(uuid))}."
    if exclusion := status.exclusions.get(uuid):
        return f"It is left out of the test: {exclusion.detail.removesuffix('.')}."
    if stop := status.stops.get(uuid):
        how = "aborted" if stop.aborted else "skipped"
        return f"The last try was {how}: {stop.detail.removesuffix('.')}."
    if uuid in status.results:
        return None
    return "It has not had its turn yet." if status.enabled else "The clock test is off."


def _at(mhz: int | None) -> str:
    return f" at {mhz} MHz" if mhz else ""
