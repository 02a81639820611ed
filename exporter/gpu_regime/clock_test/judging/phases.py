"""What the ticks of one phase add up to."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpu_regime.clock_test.judging.groups import engines_of
from gpu_regime.clock_test.judging.readback import WORKING_RATIO
from gpu_regime.clock_test.judging.verdict import BUSY_RATIO, MeasuredPhase, RateSource
from gpu_regime.core.engines import EngineStatus
from gpu_regime.core.gpus import THROTTLE_REASONS
from gpu_regime.core.regime.records import Evidence
from gpu_regime.core.snapshot import GpuStatus

# A GPU passes its power limit only briefly. Laptops at times report several times their limit.
_MOST_POWER_PER_LIMIT = 1.5


class GpuPoint(Struct, frozen=True):
    clock_mhz: float
    busy_ratio: float
    power_capped: bool
    evidence: Evidence | None
    power_watts: float | None


class EnginePoint(Struct, frozen=True):
    at: float
    steps_total: float
    running: float
    prompt_tokens_total: float | None
    prefill_cost_seconds: float | None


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

    def clock_mhz(self) -> float | None:
        """Of the slowest GPU, which sets the pace of work that is split over several."""
        uuids = self.ticks[0].gpus if self.ticks else ()
        clocks = [mean(point.clock_mhz for point in self.working(uuid)) for uuid in uuids]
        return min(filter(None, clocks), default=None)

    def power_watts(self, uuid: str) -> float | None:
        """The mean over work and pauses alike. None unless most ticks have a reading."""
        known = [watts for tick in self.ticks if (watts := tick.gpus[uuid].power_watts)]
        return mean(known) if 2 * len(known) > len(self.ticks) else None

    def counters(self) -> tuple[float | None, float | None]:
        """Pipes and dram. A low reading of only some pipes proves nothing, so it is not given."""
        # DCGM's values can be a minute old, and so of whatever ran before the baseline.
        evidence = [p.evidence for p in self.points() if p.evidence and not p.evidence.doubtful]
        pipes = mean(each.compute_ratio for each in evidence)
        if (pipes or 0) < BUSY_RATIO and not all(each.all_pipes_measured for each in evidence):
            pipes = None
        return pipes, mean(each.dram_ratio for each in evidence)

    def measure(self, source: RateSource) -> MeasuredPhase | None:
        """None when no GPU was seen at work."""
        clock = self.clock_mhz()
        if clock is None:
            return None
        if source is RateSource.COMMAND:
            return MeasuredPhase(1 / self.seconds, clock)
        if source is RateSource.PIPES:
            rate = mean(
                point.evidence.compute_ratio * point.clock_mhz
                for point in self.points()
                if point.evidence and point.evidence.compute_ratio is not None
            )
            return MeasuredPhase(rate, clock)
        points = engine_points(self.ticks, next(iter(self.ticks[0].engines), ""))
        if not (rate := steps_per_second(points)):
            return MeasuredPhase(None, clock)
        first, last, prompt_tokens = points[0], points[-1], None
        if first.prompt_tokens_total is not None and last.prompt_tokens_total is not None:
            tokens = last.prompt_tokens_total - first.prompt_tokens_total
            prompt_tokens = tokens / (last.steps_total - first.steps_total)
        batch = mean(point.running for point in points)
        return MeasuredPhase(rate, clock, batch, prompt_tokens, last.prefill_cost_seconds)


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
    return PhaseSample(at, gpus, {each.id: _engine_point(each) for each in engines_of(statuses)})


def _engine_point(engine: EngineStatus) -> EnginePoint | None:
    at, steps, running = engine.sampled_at, engine.steps_total, engine.running
    if at is None or steps is None or running is None:
        return None
    return EnginePoint(at, steps, running, engine.prompt_tokens_total, engine.prefill_cost_seconds)


def engine_points(ticks: Iterable[PhaseSample], engine_id: str) -> list[EnginePoint]:
    """One for each scrape, though a slow engine's may show in several ticks."""
    points = (tick.engines.get(engine_id) for tick in ticks)
    return list({point.at: point for point in points if point}.values())


def steps_per_second(points: Sequence[EnginePoint]) -> float | None:
    """None unless the engine had work at every scrape, since idle time is not slowness."""
    if len(points) < 2 or not all(point.running for point in points):
        return None
    return (points[-1].steps_total - points[0].steps_total) / (points[-1].at - points[0].at)


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
