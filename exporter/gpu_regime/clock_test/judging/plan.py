"""Judges a test's phases: whether to lock, whether to unlock early, and the result."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct

from gpu_regime.clock_test.judging import phases, verdict
from gpu_regime.clock_test.judging.phases import GpuPoint, Phase, PhaseSample, engine_points, mean
from gpu_regime.clock_test.judging.readback import WORKING_RATIO, is_above, is_at, is_below
from gpu_regime.clock_test.judging.verdict import RateSource, doubted
from gpu_regime.clock_test.records import ClockTestResult, Reason, StopError
from gpu_regime.core.clock_test_settings import ClockTestSettings
from gpu_regime.core.gpus import Gpu
from gpu_regime.core.regime.records import Source
from gpu_regime.core.settings import Settings

# At half the clock memory-bound work slows too (A100 STREAM: 0.30), and at this it does not (0.00).
LOW_CLOCK_RATIO = 0.75
# Two spans between them, so that a phase has halves to compare.
_FEWEST_TICKS = 3
# A GeForce card's highest clock is the end of a table that it never reaches: a working RTX 4080
# SUPER runs at 89% of it, with no lock and no throttle reason.
_GEFORCE_WORKING_CLOCK_RATIO = 0.85
# Counting whole steps then errs by 2%, which is 0.07 in sensitivity.
_FEWEST_STEPS = 50
# With gaps in the work, pipes x clock read 0.31 and 0.80 for jobs whose true sensitivity is 0.
_PIPES_BUSY_RATIO = 0.9
# Pipes gave the right sensitivity for A100 STREAM at 1.5%, and nonsense for an LSTM at 0.1%.
_FAINTEST_PIPE_RATIO = 0.01
# A DCGM value covers one refresh period and may be one old; the third is for our own polling.
_DCGM_SETTLE_REFRESHES = 3
# A burst that slows one half of the low phase by this much moves the sensitivity by 0.25.
_MOST_LOW_DRIFT_RATIO = 0.15
# The shortest span judged. One step more or less in it is 5%, and compute-bound work at 1.33
# times its step time is 12% under the default limit.
_JUDGED_STEPS = 20
_JUDGED_SECONDS = 1.0
CLOCK_CHANGED = "someone else has set or reset the clock"


class Plan(Struct, frozen=True):
    baseline: Phase
    source: RateSource
    base_mhz: float
    low_mhz: int
    unpinned_mhz: dict[str, float]  # by UUID: the least that it runs at with no new lock
    skip_seconds: float  # of each phase, while a slow source catches up


def plan(baseline: Phase, gpus: Sequence[Gpu], settings: Settings, *, timed: bool) -> Plan:
    """Raises StopError unless locking is both safe and likely to tell something."""
    if len(baseline.ticks) < _FEWEST_TICKS:
        raise StopError(
            Reason.NO_RATE,
            f"the baseline had {len(baseline.ticks)} samples and needs {_FEWEST_TICKS}: make "
            f"{'the command run' if timed else 'perturbation.phase'} longer or interval shorter",
        )
    unpinned_mhz = {
        gpu.uuid: _unpinned_mhz(gpu, baseline.working(gpu.uuid), settings.perturbation)
        for gpu in gpus
    }
    source, skip_seconds = RateSource.COMMAND, 0.0
    if not timed:
        source, skip_seconds = _live_source(baseline, settings)
        _check_steady(baseline.since(skip_seconds), source)
    base_mhz = baseline.clock_mhz()
    assert base_mhz is not None  # every GPU was seen at work
    low_mhz = round(LOW_CLOCK_RATIO * base_mhz)
    return Plan(baseline, source, base_mhz, low_mhz, unpinned_mhz, skip_seconds)


def check_slowdown(baseline: Phase, low: Sequence[PhaseSample], max_slowdown: float) -> None:
    """Step time, which is the time between a request's tokens, against the baseline's."""
    for engine_id in low[-1].engines:
        usual = _busy_steps_per_second(baseline, engine_id)
        points = engine_points(low, engine_id)
        if not usual or not points:
            continue
        start = points[-1].at - max(_JUDGED_SECONDS, _JUDGED_STEPS / usual)
        earlier = [index for index, point in enumerate(points) if point.at <= start]
        now = phases.steps_per_second(points[earlier[-1] :]) if earlier else None
        if now is not None and now * max_slowdown < usual:
            raise StopError(
                Reason.LATENCY,
                f"engine {engine_id} fell from {usual:.1f} to {now:.1f} steps a second, "
                f"and perturbation.max_slowdown is {max_slowdown:g}",
            )


def check_clocks(low: Sequence[PhaseSample], low_mhz: int) -> None:
    """Only after a clock was seen at our lock does another clock prove that lock gone."""
    for uuid, point in low[-1].gpus.items():
        works_freely = point.busy_ratio >= WORKING_RATIO and not point.power_capped
        moved = not is_at(point.clock_mhz, low_mhz) and (point.clock_mhz > low_mhz or works_freely)
        if moved and any(is_at(tick.gpus[uuid].clock_mhz, low_mhz) for tick in low):
            raise StopError(Reason.LOCK_LOST, CLOCK_CHANGED)


def conclude(
    chosen: Plan, three: Sequence[Phase], finished_at: float, *, dry_run: bool
) -> dict[str, ClockTestResult]:
    """By UUID. The GPUs of a group share a verdict, and each has its own power."""
    source, uuids = chosen.source, chosen.unpinned_mhz.keys()
    result = ClockTestResult(finished_at, "", None, "", None, chosen.base_mhz, None, source.value)
    if dry_run:
        reason = f"A dry run: a real test would have locked {chosen.low_mhz} MHz."
        return dict.fromkeys(uuids, doubted(result, "dry_run", reason))
    settled = [phase.since(chosen.skip_seconds) for phase in three]
    measured = [each for phase in settled if (each := phase.measure(source))]
    if len(measured) < len(three):
        result = doubted(result, "load_moved", "The work stopped during the test.")
    else:
        result = verdict.judge(result, measured, *three[0].counters())
    if still_low(chosen, three[2]):
        reason = "The driver accepted the unlock, and the clock stayed low."
        result = doubted(result, "clock_stayed_low", reason)
    # A burst that no counter shows, such as a prompt that has not ended, makes the halves differ.
    if result.sensitivity is not None and _drift(settled[1], source) > _MOST_LOW_DRIFT_RATIO:
        reason = "The load moved: the rate was not steady at the low clock."
        result = doubted(result, "load_moved", reason)
    rates = [each.rate for each in measured]
    return {
        uuid: verdict.with_energy(result, rates, [phase.power_watts(uuid) for phase in settled])
        for uuid in uuids
    }


def still_low(chosen: Plan, recovery: Phase) -> list[str]:
    """GPUs that stayed at the low clock although the driver accepted the unlock."""
    return [
        uuid
        for uuid in sorted(chosen.unpinned_mhz)
        if (working := recovery.working(uuid))
        and all(is_at(x.clock_mhz, chosen.low_mhz) and not x.power_capped for x in working)
    ]


def _unpinned_mhz(gpu: Gpu, working: Sequence[GpuPoint], options: ClockTestSettings) -> float:
    """Raises StopError for a GPU that is idle or looks pinned."""
    if not working:
        raise StopError(Reason.IDLE, f"GPU {gpu.index} is idle")
    fastest, last = max(point.clock_mhz for point in working), working[-1]
    capped = [point.clock_mhz for point in working if point.power_capped]
    _check_unpinned(gpu, fastest, options, capped=2 * len(capped) >= len(working))
    # A power cap's flag can lag the clock, so any clock seen under the cap is explained by it.
    usual_mhz = min(capped, default=fastest)
    # A pin that is set during the baseline shows in its last sample.
    if is_below(last.clock_mhz, usual_mhz) and not last.power_capped:
        raise StopError(
            Reason.PINNED,
            f"GPU {gpu.index} fell from {usual_mhz:.0f} to {last.clock_mhz:.0f} MHz with no "
            "power cap to explain it, so it looks newly pinned",
        )
    return usual_mhz


def _check_unpinned(gpu: Gpu, mhz: float, options: ClockTestSettings, *, capped: bool) -> None:
    """A lock cannot be read back, and ours would erase it, so it is inferred from the clock."""
    at = f"GPU {gpu.index} works at {mhz:.0f} MHz"
    if pinned := options.pinned_clocks:
        # Were it above the range, "restoring" would leave the GPU slower than we found it.
        if is_above(mhz, pinned.max_mhz) or (is_below(mhz, pinned.min_mhz) and not capped):
            raise StopError(Reason.PINNED, f"{at}, which is outside perturbation.pinned_clocks")
        return
    if options.assume_unpinned:
        return
    if not (highest := gpu.max_sm_clock_mhz):
        raise StopError(Reason.UNSUPPORTED, f"GPU {gpu.index} does not report its highest clock")
    geforce = "GeForce" in (gpu.name or "")
    low = mhz < _GEFORCE_WORKING_CLOCK_RATIO * highest if geforce else is_below(mhz, highest)
    if low and not capped:
        raise StopError(
            Reason.PINNED,
            f"{at} of {highest:.0f} with no power cap to explain it, so it looks pinned: if you "
            "pin it, give the range as perturbation.pinned_clocks, and if nobody does, set "
            "perturbation.assume_unpinned",
        )


def _live_source(baseline: Phase, settings: Settings) -> tuple[RateSource, float]:
    """With how much more of each phase to leave out."""
    engines = baseline.ticks[0].engines
    # Steps of two engines do not add up to the rate of anything.
    seen = engine_points(baseline.ticks, *engines) if len(engines) == 1 else []
    if len(seen) >= _FEWEST_TICKS and seen[-1].steps_total - seen[0].steps_total >= _FEWEST_STEPS:
        return RateSource.ENGINE, 0.0
    points = baseline.points()
    pipes = [x.evidence for x in points if x.evidence and x.evidence.compute_ratio is not None]
    # Evidence that takes its dram from NVML may still take its pipes from DCGM.
    from_gpm = all(each.source is Source.GPM for each in pipes)
    lag = 0.0 if from_gpm else _DCGM_SETTLE_REFRESHES * settings.dcgm.refresh
    fresh = lag <= baseline.seconds / 2 and len(baseline.since(lag).ticks) >= _FEWEST_TICKS
    if not fresh or (mean(each.compute_ratio for each in pipes) or 0) < _FAINTEST_PIPE_RATIO:
        lack = "there are no pipe counters fresh enough to use"
    elif (busy := sum(point.busy_ratio for point in points) / len(points)) < _PIPES_BUSY_RATIO:
        lack = f"at {busy:.0%} busy the GPU's pipes are not a rate"
    else:
        return RateSource.PIPES, lag
    raise StopError(Reason.NO_RATE, f"no single engine counted enough steps, and {lack}")


def _busy_steps_per_second(phase: Phase, engine_id: str) -> float | None:
    points = engine_points(phase.ticks, engine_id)
    spans = [(one, then) for one, then in pairwise(points) if one.running and then.running]
    seconds = sum(then.at - one.at for one, then in spans)
    steps = sum(then.steps_total - one.steps_total for one, then in spans)
    return steps / seconds if seconds else None


def _drift(phase: Phase, source: RateSource) -> float:
    """Between the rates of its two halves."""
    if source is RateSource.COMMAND or len(phase.ticks) < _FEWEST_TICKS:
        return 0.0
    rates = [each.rate for half in phase.halves() if (each := half.measure(source)) and each.rate]
    return verdict.gap(*rates) if len(rates) == 2 else 0.0


def _check_steady(baseline: Phase, source: RateSource) -> None:
    early, late = (half.measure(source) for half in baseline.halves())
    if not (early and late and early.rate and late.rate):
        raise StopError(Reason.UNSTEADY, "the work paused during the baseline")
    if verdict.gap(early.batch or 0, late.batch or 0) > verdict.BATCH_TOLERANCE_RATIO:
        raise StopError(Reason.UNSTEADY, "the engine's batch moved during the baseline")
    if (drift := verdict.gap(early.rate, late.rate)) > verdict.BASELINE_TOLERANCE_RATIO:
        raise StopError(Reason.UNSTEADY, f"the rate moved by {drift:.0%} during the baseline")
