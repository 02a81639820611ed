"""From a baseline to the decision to lock, and from three phases to a result."""

from collections.abc import Sequence

from msgspec import Struct

from gpu_regime.clock_test.judging import energy, phases, verdict
from gpu_regime.clock_test.judging.phases import GpuPoint, Phase
from gpu_regime.clock_test.judging.readback import is_above, is_at, is_below
from gpu_regime.clock_test.judging.verdict import RateSource
from gpu_regime.clock_test.records import ClockTestResult, Reason, StopError
from gpu_regime.core.clock_test_settings import ClockTestSettings
from gpu_regime.core.gpus import Gpu
from gpu_regime.core.settings import Settings

# At half the clock memory-bound work slows too (A100 STREAM: 0.30), and at this it does not (0.00).
LOW_CLOCK_RATIO = 0.75
# A GeForce card's highest clock is the end of a table that it never reaches: a working RTX 4080
# SUPER runs at 89% of it, with no lock and no throttle reason.
_GEFORCE_WORKING_CLOCK_RATIO = 0.85
# With gaps in the work, pipes x clock read 0.31 and 0.80 for jobs whose true sensitivity is 0.
_PIPES_BUSY_RATIO = 0.9
# A burst that slows one half of the low phase by this much moves the sensitivity by 0.25.
_MOST_LOW_DRIFT_RATIO = 0.15


class Plan(Struct, frozen=True):
    source: RateSource
    base_mhz: float
    low_mhz: int
    unpinned_mhz: dict[str, float]  # by UUID: the least that it runs at with no new lock
    skip_seconds: float = 0.0  # of each phase, while a slow source catches up


def plan(baseline: Phase, gpus: Sequence[Gpu], settings: Settings, *, timed: bool) -> Plan:
    """Raises StopError unless locking is both safe and likely to tell something."""
    if len(baseline.ticks) < phases.FEWEST_TICKS:
        longer = "the command run longer" if timed else "perturbation.phase longer"
        raise StopError(
            Reason.NO_RATE,
            f"the baseline had {len(baseline.ticks)} samples and needs {phases.FEWEST_TICKS}: "
            f"make {longer} or interval shorter",
        )
    unpinned_mhz = {}
    for gpu in gpus:
        working = baseline.working(gpu.uuid)
        if not working:
            raise StopError(Reason.IDLE, f"GPU {gpu.index} is idle")
        _check_unpinned(gpu, working, settings.perturbation)
        unpinned_mhz[gpu.uuid] = _unpinned_mhz(working)
        _check_no_new_pin(gpu, working)
    source, skip_seconds = (RateSource.COMMAND, 0.0) if timed else _live_source(baseline, settings)
    if not timed:
        _check_steady(baseline.since(skip_seconds), source)
    base_mhz = phases.clock_mhz(baseline)
    assert base_mhz is not None  # every GPU was seen at work
    return Plan(source, base_mhz, round(LOW_CLOCK_RATIO * base_mhz), unpinned_mhz, skip_seconds)


def conclude(
    chosen: Plan, three: Sequence[Phase], finished_at: float
) -> dict[str, ClockTestResult]:
    """By UUID. The GPUs of a group share a verdict, and each has its own power."""
    settled = [phase.since(chosen.skip_seconds) for phase in three]
    first, low, second = (phases.measure(phase, chosen.source) for phase in settled)
    if not (first and low and second):
        stopped = inconclusive(
            chosen, "load_moved", "The work stopped during the test.", finished_at
        )
        return dict.fromkeys(chosen.unpinned_mhz, stopped)
    pipes, dram = phases.counters(three[0])
    result = verdict.judge(
        (first, low, second),
        chosen.source,
        pipes_ratio=pipes,
        dram_ratio=dram,
        finished_at=finished_at,
    )
    # A burst that no counter shows, such as a prompt that has not ended, makes the halves differ.
    if result.sensitivity is not None and _drift(settled[1], chosen.source) > _MOST_LOW_DRIFT_RATIO:
        reason = "The load moved: the rate was not steady at the low clock."
        result = verdict.doubted(result, "load_moved", reason)
    rates = [first.rate, low.rate, second.rate]
    return {
        uuid: energy.added_to(result, rates, [phases.power_watts(each, uuid) for each in settled])
        for uuid in chosen.unpinned_mhz
    }


def inconclusive(chosen: Plan, cause: str, reason: str, finished_at: float) -> ClockTestResult:
    return ClockTestResult(
        finished_at,
        verdict.INCONCLUSIVE,
        cause,
        reason,
        base_clock_mhz=chosen.base_mhz,
        rate_source=chosen.source.value,
    )


def still_low(chosen: Plan, recovery: Phase) -> set[str]:
    """GPUs that stayed at the low clock although the driver accepted the unlock."""
    return {
        uuid
        for uuid in (recovery.ticks[0].gpus if recovery.ticks else ())
        if (working := recovery.working(uuid))
        and all(is_at(point.clock_mhz, chosen.low_mhz) for point in working)
        and not any(point.power_capped for point in working)
    }


def _check_unpinned(gpu: Gpu, working: Sequence[GpuPoint], options: ClockTestSettings) -> None:
    """A lock cannot be read back, and ours would erase it, so it is inferred from the clock."""
    fastest = max(point.clock_mhz for point in working)
    capped = 2 * sum(point.power_capped for point in working) >= len(working)
    at = f"GPU {gpu.index} works at {fastest:.0f} MHz"
    if pinned := options.pinned_clocks:
        # Were it above the range, "restoring" would leave the GPU slower than we found it.
        if is_above(fastest, pinned.max_mhz) or (is_below(fastest, pinned.min_mhz) and not capped):
            raise StopError(Reason.PINNED, f"{at}, which is outside perturbation.pinned_clocks")
        return
    if options.assume_unpinned:
        return
    if not (highest := gpu.max_sm_clock_mhz):
        raise StopError(Reason.UNSUPPORTED, f"GPU {gpu.index} does not report its highest clock")
    geforce = "GeForce" in (gpu.name or "")
    low = (
        fastest < _GEFORCE_WORKING_CLOCK_RATIO * highest if geforce else is_below(fastest, highest)
    )
    if low and not capped:
        raise StopError(
            Reason.PINNED,
            f"{at} of {highest:.0f} with no power cap to explain it, so it looks pinned: if you "
            "pin it, give the range as perturbation.pinned_clocks, and if nobody does, set "
            "perturbation.assume_unpinned",
        )


def _check_no_new_pin(gpu: Gpu, working: Sequence[GpuPoint]) -> None:
    """A pin that is set during the baseline shows in its last sample."""
    last, before_mhz = working[-1], _unpinned_mhz(working)
    if is_below(last.clock_mhz, before_mhz) and not last.power_capped:
        raise StopError(
            Reason.PINNED,
            f"GPU {gpu.index} fell from {before_mhz:.0f} to {last.clock_mhz:.0f} MHz with no "
            "power cap to explain it, so it looks newly pinned",
        )


def _unpinned_mhz(working: Sequence[GpuPoint]) -> float:
    """A power cap's flag can lag the clock, so any clock seen under the cap is explained by it."""
    capped = [point.clock_mhz for point in working if point.power_capped]
    return min(capped) if capped else max(point.clock_mhz for point in working)


def _live_source(baseline: Phase, settings: Settings) -> tuple[RateSource, float]:
    if phases.has_engine_rate(baseline):
        return RateSource.ENGINE, 0.0
    points = baseline.points()
    busy = sum(point.busy_ratio for point in points) / len(points)
    skip_seconds = phases.pipes_settle_seconds(baseline, settings)
    if busy >= _PIPES_BUSY_RATIO and skip_seconds is not None:
        return RateSource.PIPES, skip_seconds
    lack = (
        "there are no pipe counters fresh enough to use"
        if skip_seconds is None
        else f"at {busy:.0%} busy the GPU's pipes are not a rate"
    )
    raise StopError(Reason.NO_RATE, f"no single engine counted enough steps, and {lack}")


def _drift(phase: Phase, source: RateSource) -> float:
    """Between the rates of its two halves."""
    if source is RateSource.COMMAND or len(phase.ticks) < phases.FEWEST_TICKS:
        return 0.0
    early, late = (phases.measure(half, source) for half in phase.halves())
    return (
        verdict.gap(early.rate, late.rate) if early and late and early.rate and late.rate else 0.0
    )


def _check_steady(baseline: Phase, source: RateSource) -> None:
    early, late = (phases.measure(half, source) for half in baseline.halves())
    if not (early and late and early.rate and late.rate):
        raise StopError(Reason.UNSTEADY, "the work paused during the baseline")
    if verdict.gap(early.batch or 0, late.batch or 0) > verdict.BATCH_TOLERANCE_RATIO:
        raise StopError(Reason.UNSTEADY, "the engine's batch moved during the baseline")
    if (drift := _drift(baseline, source)) > verdict.BASELINE_TOLERANCE_RATIO:
        raise StopError(Reason.UNSTEADY, f"the rate moved by {drift:.0%} during the baseline")
