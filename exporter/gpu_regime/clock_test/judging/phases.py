"""What the ticks of one phase add up to."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpu_regime.clock_test.judging.groups import engines_of
from gpu_regime.clock_test.judging.readback import WORKING_RATIO
from gpu_regime.clock_test.judging.verdict import BUSY_RATIO, MeasuredPhase, RateSource
from gpu_regime.core.gpus import THROTTLE_REASONS
from gpu_regime.core.regime.records import Evidence, Source
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import GpuStatus
from gpu_regime.core.traffic_totals import ratio

# Two spans between them, so that a phase has halves to compare.
FEWEST_TICKS = 3
# NVML's utilisation looks back up to 1 s, and a queue takes a moment to find its new level.
_SETTLE_SECONDS = 2.0
# A DCGM value covers one refresh period and may be one old; the third is for our own polling.
_DCGM_SETTLE_REFRESHES = 3
# Counting whole steps then errs by 2%, which is 0.07 in sensitivity.
_FEWEST_STEPS = 50
# Pipes gave the right sensitivity for A100 STREAM at 1.5%, and nonsense for an LSTM at 0.1%.
_FAINTEST_PIPE_RATIO = 0.01
# A GPU passes its power limit only briefly. Laptops at times report several times their limit.
_MOST_POWER_PER_LIMIT = 1.5


class GpuPoint(Struct, frozen=True):
    clock_mhz: float
    busy_ratio: float
    power_capped: bool
    evidence: Evidence | None
    power_watts: float | None = None


class EnginePoint(Struct, frozen=True):
    at: float
    steps_total: float
    running: float
    prompt_tokens_total: float | None = None
    prefill_cost_seconds: float | None = None


class PhaseSample(Struct, frozen=True):
    at: float
    gpus: dict[str, GpuPoint]
    engines: dict[str, EnginePoint | None]  # None for one that counts no steps


class Phase(Struct, frozen=True):
    started_at: float
    seconds: float
    ticks: tuple[PhaseSample, ...]

    def since(self, seconds: float) -> "Phase":
        start = self.started_at + seconds
        return Phase(start, self.seconds - seconds, tuple(t for t in self.ticks if t.at >= start))

    def halves(self) -> tuple["Phase", "Phase"]:
        middle = len(self.ticks) // 2
        return (
            Phase(self.started_at, self.seconds / 2, self.ticks[: middle + 1]),
            Phase(self.ticks[middle].at, self.seconds / 2, self.ticks[middle:]),
        )

    def working(self, uuid: str) -> list[GpuPoint]:
        return [t.gpus[uuid] for t in self.ticks if t.gpus[uuid].busy_ratio >= WORKING_RATIO]

    def points(self) -> list[GpuPoint]:
        return [point for tick in self.ticks for point in tick.gpus.values()]


def tick_of(at: float, statuses: Sequence[GpuStatus]) -> PhaseSample | None:
    """None unless every GPU has just answered."""
    gpus = {}
    for status in statuses:
        sample = status.sample
        if not (status.fresh and sample and sample.sm_clock_mhz) or sample.gpu_busy_ratio is None:
            return None
        capped = bool((sample.throttle_mask or 0) & THROTTLE_REASONS["power_cap"])
        watts, limit = sample.power_watts, sample.power_limit_watts
        if watts and limit and watts > _MOST_POWER_PER_LIMIT * limit:
            watts = None
        gpus[status.gpu.uuid] = GpuPoint(
            sample.sm_clock_mhz, sample.gpu_busy_ratio, capped, status.evidence, watts
        )
    engines = {
        engine.id: None
        if engine.sampled_at is None or engine.steps_total is None or engine.running is None
        else EnginePoint(
            engine.sampled_at,
            engine.steps_total,
            engine.running,
            engine.prompt_tokens_total,
            engine.prefill_cost_seconds,
        )
        for engine in engines_of(statuses)
    }
    return PhaseSample(at, gpus, engines)


def settle_seconds(settings: Settings) -> float:
    """How much of a phase's start is left out."""
    return min(_SETTLE_SECONDS, settings.perturbation.phase / 4)


def engine_points(ticks: Iterable[PhaseSample], engine_id: str) -> list[EnginePoint]:
    """One for each scrape, though a slow engine's may show in several ticks."""
    points = (tick.engines.get(engine_id) for tick in ticks)
    return list({point.at: point for point in points if point}.values())


def steps_per_second(points: Sequence[EnginePoint]) -> float | None:
    """None unless the engine had work at every scrape, since idle time is not slowness."""
    if len(points) < 2 or not all(point.running for point in points):
        return None
    return (points[-1].steps_total - points[0].steps_total) / (points[-1].at - points[0].at)


def has_engine_rate(phase: Phase) -> bool:
    # Steps of two engines do not add up to the rate of anything.
    if len(phase.ticks[0].engines) != 1:
        return False
    points = engine_points(phase.ticks, *phase.ticks[0].engines)
    return len(points) >= FEWEST_TICKS and (
        points[-1].steps_total - points[0].steps_total >= _FEWEST_STEPS
    )


def pipes_settle_seconds(phase: Phase, settings: Settings) -> float | None:
    """How much more of each phase to leave out, or None if the pipes give no rate."""
    evidence = [point.evidence for point in phase.points()]
    pipes = _mean(each.compute_ratio for each in evidence if each)
    if pipes is None or pipes < _FAINTEST_PIPE_RATIO:
        return None
    # Evidence that takes its dram from NVML may still take its pipes from DCGM.
    if all(e.source is Source.GPM for e in evidence if e and e.compute_ratio is not None):
        return 0.0
    seconds = _DCGM_SETTLE_REFRESHES * settings.dcgm.refresh
    usable = seconds <= phase.seconds / 2 and len(phase.since(seconds).ticks) >= FEWEST_TICKS
    return seconds if usable else None


def clock_mhz(phase: Phase) -> float | None:
    """Of the slowest GPU, which sets the pace of work that is split over several."""
    uuids = phase.ticks[0].gpus if phase.ticks else ()
    clocks = [_mean(point.clock_mhz for point in phase.working(uuid)) for uuid in uuids]
    return min((clock for clock in clocks if clock), default=None)


def power_watts(phase: Phase, uuid: str) -> float | None:
    """The mean over work and pauses alike. None unless most ticks have a reading."""
    known = [watts for tick in phase.ticks if (watts := tick.gpus[uuid].power_watts)]
    return _mean(known) if 2 * len(known) > len(phase.ticks) else None


def measure(phase: Phase, source: RateSource) -> MeasuredPhase | None:
    """None when no GPU was seen at work."""
    clock = clock_mhz(phase)
    if clock is None:
        return None
    if source is RateSource.COMMAND:
        return MeasuredPhase(1 / phase.seconds, clock)
    if source is RateSource.PIPES:
        rate = _mean(
            point.evidence.compute_ratio * point.clock_mhz
            for point in phase.points()
            if point.evidence and point.evidence.compute_ratio is not None
        )
        return MeasuredPhase(rate, clock)
    points = engine_points(phase.ticks, next(iter(phase.ticks[0].engines), ""))
    batch = _mean(point.running for point in points)
    cost = points[-1].prefill_cost_seconds if points else None
    return MeasuredPhase(steps_per_second(points), clock, batch, _prompt_tokens(points), cost)


def _prompt_tokens(points: Sequence[EnginePoint]) -> float | None:
    """In each step."""
    if not points or None in (points[0].prompt_tokens_total, points[-1].prompt_tokens_total):
        return None
    tokens = (points[-1].prompt_tokens_total or 0.0) - (points[0].prompt_tokens_total or 0.0)
    return ratio(tokens, points[-1].steps_total - points[0].steps_total)


def counters(phase: Phase) -> tuple[float | None, float | None]:
    """Pipes and dram. A low reading of only some pipes proves nothing, so it is not given."""
    # DCGM's values can be a minute old, and so of whatever ran before the baseline.
    evidence = [p.evidence for p in phase.points() if p.evidence and not p.evidence.doubtful]
    pipes = _mean(each.compute_ratio for each in evidence)
    if pipes is not None and pipes < BUSY_RATIO and not all(e.all_pipes_measured for e in evidence):
        pipes = None
    return pipes, _mean(each.dram_ratio for each in evidence)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
